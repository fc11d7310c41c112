"""Internal. Recipe stages and their runner."""
