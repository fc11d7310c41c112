"""Limits that turn a typing mistake into a message before it exhausts the machine."""

MAX_DIM = 10_000_000
MAX_PARAMETERS = 2_000_000_000
MAX_NESTING = 100
MAX_CONTEXT = 10_000
MAX_MODULUS = 1_000
MAX_X_COPIES = 10_000
