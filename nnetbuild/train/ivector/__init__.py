"""Internal. Training an i-vector extractor."""
