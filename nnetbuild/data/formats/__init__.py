"""Internal. The formats that a corpus can have, one in each file."""
