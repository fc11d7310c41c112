"""Internal. Changing a network."""
