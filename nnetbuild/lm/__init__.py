"""Internal. N-gram language models."""
