"""Kaldi's pitch features (Ghahremani and others, 2014), as its online decoder computes them."""
