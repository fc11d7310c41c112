"""Internal. When compiled loops take the place of torch's operations, and on which threads."""
