"""Internal. Config lines, options and descriptors, with their source positions."""
