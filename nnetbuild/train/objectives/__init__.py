"""What a network can be trained for: cross-entropy, LF-MMI or CTC."""
