"""Internal. Words and their pronunciations."""
