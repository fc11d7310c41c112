"""Internal. The module paths of earlier releases, which pickles and programs still name.

A network saved with `torch.save` holds the path of each of its classes. When such a class or a
public name moves, list its old place here.
"""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# For each old module, where its names are now.
_MOVED_MODULES = {
    "nnetbuild.graph.chain": "nnetbuild.lfmmi.graphs",
    "nnetbuild.nnet.availability": "nnetbuild.nnet.graph.availability",
    "nnetbuild.nnet.files": "nnetbuild.nnet.files.sources",
    "nnetbuild.nnet.frames": "nnetbuild.nnet.graph.frames",
    "nnetbuild.nnet.fused_layer": "nnetbuild.nnet.plan.fused_layer",
    "nnetbuild.nnet.graph": "nnetbuild.nnet.graph.checked",
    "nnetbuild.nnet.lowering": "nnetbuild.nnet.plan.lowering",
    "nnetbuild.nnet.lstm_cycle": "nnetbuild.nnet.plan.lstm_cycle",
    "nnetbuild.nnet.nodes": "nnetbuild.nnet.graph.nodes",
    "nnetbuild.nnet.operation": "nnetbuild.nnet.plan.operation",
    "nnetbuild.nnet.plan": "nnetbuild.nnet.plan.plan",
    "nnetbuild.nnet.reading": "nnetbuild.nnet.plan.reading",
    "nnetbuild.nnet.recurrence": "nnetbuild.nnet.plan.recurrence",
    "nnetbuild.nnet.wiring": "nnetbuild.nnet.graph.wiring",
    "nnetbuild.recipe.transcription": "nnetbuild.recognize.transcription",
}


def forwarder(old_module: str) -> Callable[[str], Any]:
    """Return a module `__getattr__` that finds the names of `old_module` where they are now."""

    def find(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(import_module(_MOVED_MODULES[old_module]), name)

    return find


class _MovedModuleFinder(MetaPathFinder, Loader):
    """Imports an old path as an empty module that forwards its names."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED_MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = forwarder(module.__name__)


def keep_old_paths_importable() -> None:
    """Add the finder. It comes last, so it is asked only for modules that do not exist."""
    sys.meta_path.append(_MovedModuleFinder())
