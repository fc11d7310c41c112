"""Limits that turn a typing mistake into a message before it exhausts the machine."""

MAX_DIM = 10_000_000  # Columns of one node.
MAX_PARAMETERS = 2_000_000_000
MAX_NESTING = 100  # Functions within one another in a descriptor.
MAX_CONTEXT = 10_000  # Frames that a network may look back or ahead.
MAX_MODULUS = 1_000  # Frames after which Round and Switch repeat.
MAX_X_COPIES = 10_000  # Copies of nodes that stand for other values of the x index.
