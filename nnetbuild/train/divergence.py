"""Recognising a model that has blown up, and finding where."""

import torch
from torch import Tensor

from nnetbuild.data.batches import ChunkShape, Step
from nnetbuild.errors import DivergenceError
from nnetbuild.nnet.graph.nodes import ComponentNode, Node
from nnetbuild.train.resuming import Run
from nnetbuild.train.trainee import Trainee

# Batch norm can keep every number finite long after a model is lost, so size counts too.
# No model that can recover gives its labels a log probability below minus this.
_HOPELESS = 1e5


def is_hopeless(objective_per_frame: float) -> bool:
    """Return whether an objective is NaN, or so low that the model cannot recover."""
    return not objective_per_frame > -_HOPELESS


def first_exploding_component(trainee: Trainee, step: Step, shape: ChunkShape) -> str | None:
    """Return the first component whose output for a step's data is huge or not finite."""
    exploding = []

    def observe(node: Node, output: Tensor) -> None:
        if isinstance(node, ComponentNode) and not output.abs().max() < _HOPELESS:
            exploding.append(node.component)

    with torch.no_grad():
        for batch in step.batches.values():
            trainee.forward(batch, shape, observe)
    return next(iter(exploding), None)


def divergence_error(run: Run, step: int, component: str) -> DivergenceError:
    """Return the error that tells the user what went wrong, and how to go on."""
    settings = run.settings
    return DivergenceError(
        f"training diverged at step {step}: its numbers are non-finite or far "
        f"too large. The first component that went wrong is '{component}'. Lower the learning "
        f"rate (learning_rate, now {settings.learning_rate:g}), or set or lower "
        f"max_param_change (now {settings.max_param_change:g}) and that component's "
        "max-change. 'nnetbuild train' resumes from the last good checkpoint, "
        f"{run.checkpoints.latest()}",
        component,
    )
