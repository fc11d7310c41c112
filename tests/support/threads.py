"""Running part of a test on several of torch's threads."""

from contextlib import contextmanager

import torch


@contextmanager
def on_threads(count):
    """Within this, torch has so many threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
