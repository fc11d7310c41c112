"""Internal. A loaded model, and transcribing, aligning and decoding with it."""
