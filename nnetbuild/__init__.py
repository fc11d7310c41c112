"""Kaldi's nnet3 in PyTorch.

The names in `__all__` are the public Python interface. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nnetbuild.errors import DivergenceError, InputError, NnetbuildError
from nnetbuild.released import keep_old_paths_importable

if TYPE_CHECKING:
    from nnetbuild.cli.main import main
    from nnetbuild.io.timed_text import Word
    from nnetbuild.lfmmi.graphs import ChainGraphs
    from nnetbuild.lfmmi.loss import LFMMILoss
    from nnetbuild.nnet.components.custom import register_component
    from nnetbuild.nnet.files.sources import load, save
    from nnetbuild.nnet.network import Network
    from nnetbuild.optim.sgd import NaturalGradientSGD
    from nnetbuild.recognize.transcription import Transcriber

__version__ = "0.1.0"
__all__ = [
    "ChainGraphs",
    "DivergenceError",
    "InputError",
    "LFMMILoss",
    "NaturalGradientSGD",
    "Network",
    "NnetbuildError",
    "Transcriber",
    "Word",
    "load",
    "main",
    "register_component",
    "save",
]

# Imported on first use, so that `nnetbuild --help` does not wait for torch.
_LAZY = {
    "ChainGraphs": "nnetbuild.lfmmi.graphs",
    "LFMMILoss": "nnetbuild.lfmmi.loss",
    "Transcriber": "nnetbuild.recognize.transcription",
    "Word": "nnetbuild.io.timed_text",
    "load": "nnetbuild.nnet.files.sources",
    "main": "nnetbuild.cli.main",
    "register_component": "nnetbuild.nnet.components.custom",
    "save": "nnetbuild.nnet.files.sources",
    "Network": "nnetbuild.nnet.network",
    "NaturalGradientSGD": "nnetbuild.optim.sgd",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'nnetbuild' has no attribute '{name}'")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


keep_old_paths_importable()
