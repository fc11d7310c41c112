"""What a test does when something that it needs is not installed."""

import os

import pytest


def missing(reason):
    """Skip the test, since a newcomer may lack Kaldi or the shared data. In CI, fail it."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)
