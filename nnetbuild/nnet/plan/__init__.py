"""Internal. Which frames to compute for a request, and computing them."""

from nnetbuild.released import forwarder

__getattr__ = forwarder(__name__)  # This package was once a module.
