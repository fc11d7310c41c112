"""Internal. Words: how they are spelled, and how they are said."""
