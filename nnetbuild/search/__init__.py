"""Internal. Beam search and scoring."""
