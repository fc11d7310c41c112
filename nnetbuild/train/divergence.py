"""Recognising a model that has blown up, and finding where."""

from collections.abc import Callable

import torch
from torch import Tensor

from nnetbuild.nnet.graph.nodes import ComponentNode, Node
from nnetbuild.nnet.plan.plan import Observer

# Batch norm can keep every number finite long after a model is lost, so size counts too.
# No model that can recover gives its labels a log probability below minus this.
_HOPELESS = 1e5


def is_hopeless(objective_per_frame: float) -> bool:
    return not objective_per_frame > -_HOPELESS


def first_exploding_component(run: Callable[[Observer], object]) -> str | None:
    """The first component whose output is huge or not finite, when `run` runs the network."""
    exploding = []

    def observe(node: Node, output: Tensor) -> None:
        if isinstance(node, ComponentNode) and not output.abs().max() < _HOPELESS:
            exploding.append(node.component)

    with torch.no_grad():
        run(observe)
    return next(iter(exploding), None)
