"""Internal. The i-vectors that tell a network who is speaking."""
