"""Internal. Reading and writing networks."""

from nnetbuild.released import forwarder

__getattr__ = forwarder(__name__)  # Released pickles name this package as a module.
