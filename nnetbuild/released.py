"""Internal. The module paths of earlier releases, which pickles and programs still name.

A network saved with `torch.save` holds the path of each of its classes. When such a class or a
public name moves, list its old place here. If the old path is also that of a present module, that
module needs the line `__getattr__ = forwarder(__name__)`.
"""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# For each old module, the module that has its names.
_MOVED_MODULES = {
    "nnetbuild.graph.chain": "nnetbuild.lfmmi.graphs",
    "nnetbuild.nnet.files": "nnetbuild.nnet.files.sources",
    "nnetbuild.nnet.nodes": "nnetbuild.nnet.graph.nodes",
    "nnetbuild.recipe.transcription": "nnetbuild.recognize.transcription",
}

# The classes of the graph and the cached plans in a version 1 pickle of a Network. The network
# takes the nodes from that graph and drops the rest, so nothing has to stay compatible with them.
_RETIRED_CLASSES = {
    "nnetbuild.nnet.availability": {"Availability"},
    "nnetbuild.nnet.frames": {"Selection"},
    "nnetbuild.nnet.fused_layer": {"FusedLayer"},
    "nnetbuild.nnet.graph": {"Graph"},
    "nnetbuild.nnet.lowering": {"Action", "Step"},
    "nnetbuild.nnet.lstm_cycle": {"LstmCycle", "_Columns"},
    "nnetbuild.nnet.operation": {"Operation"},
    "nnetbuild.nnet.plan": {"Plan"},
    "nnetbuild.nnet.reading": {"PartReader"},
    "nnetbuild.nnet.recurrence": {"Recurrence", "_Member", "_Run"},
    "nnetbuild.nnet.wiring": {"Block", "Vertex"},
}


class _Retired:
    """Takes the place of any retired class in unpickling. It holds attributes, and does nothing."""

    # Early releases of Python 3.11 pickle a member of an enum, here of Action, by its name.
    COPY = NARROW = ROWS = SHARED = SWEEP = POOL = HOISTED = None

    def __init__(self, *_fields: object) -> None:
        """Accept the fields of a named tuple, or the value of an enum."""


def forwarder(old_module: str) -> Callable[[str], Any]:
    """Return a module `__getattr__` that supplies the names that `old_module` was released with."""

    def find(name: str) -> Any:
        if name in _RETIRED_CLASSES.get(old_module, ()):
            return _Retired
        if old_module in _MOVED_MODULES and not name.startswith("__"):
            return getattr(import_module(_MOVED_MODULES[old_module]), name)
        raise AttributeError(f"module '{old_module}' has no attribute '{name}'")

    return find


class _OldModuleFinder(MetaPathFinder, Loader):
    """Imports an old path as an empty module that forwards its names."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_old = name in _MOVED_MODULES or name in _RETIRED_CLASSES
        return ModuleSpec(name, self) if is_old else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = forwarder(module.__name__)


def keep_old_paths_importable() -> None:
    """Add the finder. It comes last, so it is asked only for modules that do not exist."""
    sys.meta_path.append(_OldModuleFinder())
