"""Kaldi's xconfig: one line for each layer, expanded to config lines."""
