"""What a test does when something that it needs is not installed."""

import os

import pytest


def missing(reason):
    """Newcomers may lack Kaldi or the shared data. CI must have both."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
