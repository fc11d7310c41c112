"""Triton kernels. Each has a counterpart in plain torch: its reference, and its fallback."""
