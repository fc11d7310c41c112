"""Internal. Workers, devices and threads."""
