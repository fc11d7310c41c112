"""Internal. Reading and writing networks."""

from nnetbuild.released import forwarder

__getattr__ = forwarder(__name__)  # This package was once a module.
