"""The network that training starts from, checked against the objective."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from nnetbuild.errors import InputError, located, some_of
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.nnet.edit.output_layer import output_layer, with_new_output
from nnetbuild.nnet.files.sources import Assembly, assemble
from nnetbuild.nnet.network import Network
from nnetbuild.train.objectives.base import Objective
from nnetbuild.train.objectives.choice import Trained

log = logging.getLogger(__name__)

_TRIAL_TARGETS = (1009, 1013)


class Outline(NamedTuple):
    """What can be known of the network before the number of targets is."""

    input_dim: int
    fixed_outputs: int  # The output's dimension, or 0 if that follows $num_targets.
    is_acoustic_model: bool
    trained: Trained | None  # If it is one, and keeps its output layer.


def outline_of(
    sources: Sequence[Path], variables: Mapping[str, object], *, replace_output: bool
) -> Outline | None:
    """None if the network cannot be built until the true sizes are known."""
    dims, mistakes = set(), []
    for count in _TRIAL_TARGETS:
        try:
            network, model, _ = assemble(
                sources, {"num_targets": count, **variables}, allocate=False, allow_missing=True
            )
        except InputError as error:
            mistakes.append(str(error))
            if mistakes == [str(error)] * len(_TRIAL_TARGETS):  # No size is to blame.
                raise
            continue
        dims.add(network.outputs[network.graph.main_output])
        if network is model:
            break
    if mistakes:
        return None
    transitions, trained = model.transitions if model else None, None
    if model and transitions and not replace_output and _keeps_output_layer(network, model):
        trained = Trained(transitions, ModelDirectory.find(sources[0]))
    fixed = dims.pop() if len(dims) == 1 and not replace_output else 0
    return Outline(network.inputs[network.graph.main_input], fixed, bool(transitions), trained)


def starting_network(
    sources: Sequence[Path],
    variables: Mapping[str, object],
    objective: Objective,
    *,
    replace_output: bool,
) -> tuple[Assembly, tuple[str, ...]]:
    """With the names of the outputs to train."""
    transitions = objective.transitions
    network, model, missing = assemble(sources, variables, allow_missing=True)
    if replace_output:
        with located(sources[0]):
            if model is None:
                raise InputError("replace_output is for a trained model, and this is a config")
            replaced = with_new_output(
                network, transitions.num_pdfs, normalized=objective.normalized
            )
        log.info("the output layer is new, for %d pdfs", transitions.num_pdfs)
        if dropped := [name for name in network.outputs if name not in replaced.outputs]:
            log.info("the old pdfs' further outputs are removed: %s", some_of(dropped))
        network = replaced
    elif (
        model
        and model.transitions
        and model.transitions.states != transitions.states
        and _keeps_output_layer(network, model)
    ):
        raise InputError(
            f"this model has {model.transitions.num_pdfs} pdfs and {objective.origin}, from "
            "different trees; give --replace-output to train a new output layer",
            sources[0],
        )
    with located(sources[0]):
        outputs = objective.prepare(network)
    if others := [name for name in network.outputs if name not in outputs]:
        log.warning(
            "only the output '%s' is trained; the layers that serve only %s stay as they are",
            *("' and '".join(outputs), some_of(others)),
        )
    kept = {name: file for name, file in missing.items() if name in network.components}
    return Assembly(network, model, kept), outputs


def _keeps_output_layer(network: Network, model: Network) -> bool:
    layer = output_layer(network)
    if network is model or not layer:
        return network is model
    return network.components[layer[0].component] is model.components.get(layer[0].component)
