"""The network that training starts from, checked against the objective."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from nnetbuild.errors import InputError, located, some_of
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.nnet.edit.output_layer import output_layer, with_new_output
from nnetbuild.nnet.files.sources import Assembly, assemble
from nnetbuild.nnet.further_inputs import ivector_dim
from nnetbuild.nnet.missing_files import MissingFile
from nnetbuild.nnet.network import Network
from nnetbuild.train.objectives.base import Objective
from nnetbuild.train.objectives.sources import TrainedModel

log = logging.getLogger(__name__)

# What changes between these two values of $num_targets depends on it.
_TRIAL_TARGETS = (1009, 1013)


class Outline(NamedTuple):
    """What can be known of the network before the number of targets is. By default, nothing."""

    input_dim: int = 0
    fixed_outputs: int = 0  # The output's dimension, or 0 if that follows $num_targets.
    directory: ModelDirectory | None = None  # If it starts from an acoustic model.
    trained: TrainedModel | None = None  # If it also keeps that model's output layer.
    takes_ivectors: bool = False  # Known only if it starts from an acoustic model.


class Start(NamedTuple):
    """The network before its first step."""

    network: Network
    outputs: tuple[str, ...]  # Those that are trained.
    missing: dict[str, MissingFile]  # Files that are yet to be estimated, by component.
    model_file: Path | None  # If it comes from a model or a checkpoint.


def outline_of(
    files: Sequence[Path], variables: Mapping[str, object], *, replace_output: bool
) -> Outline:
    """Return the outline of the network that these files describe, without allocating it."""
    trials = _trial_assemblies(files, variables)
    if not trials:
        return Outline()
    output_dims = {trial.network.outputs[trial.network.graph.main_output] for trial in trials}
    fixed_outputs = output_dims.pop() if len(output_dims) == 1 and not replace_output else 0
    network, model, _ = trials[-1]
    input_dim = network.inputs[network.graph.main_input]
    if not model or not model.transitions:
        return Outline(input_dim, fixed_outputs)
    directory = ModelDirectory.find(files[0])
    keeps_output = not replace_output and _keeps_output_layer(network, model)
    trained = TrainedModel(model.transitions, directory) if keeps_output else None
    with located(files[0]):
        takes_ivectors = bool(ivector_dim(network, given=False))
    return Outline(input_dim, fixed_outputs, directory, trained, takes_ivectors)


def _trial_assemblies(files: Sequence[Path], variables: Mapping[str, object]) -> list[Assembly]:
    """Build the network for each trial size. Return nothing if it needs the true size."""
    trials = []
    mistakes = []
    for count in _TRIAL_TARGETS:
        trial_variables = {"num_targets": count, **variables}
        try:
            trial = assemble(files, trial_variables, allocate=False, allow_missing=True)
        except InputError as error:
            mistakes.append(str(error))
            if mistakes.count(str(error)) == len(_TRIAL_TARGETS):  # No size is to blame.
                raise
            continue
        trials.append(trial)
        if trial.network is trial.model:  # A model has no variables.
            break
    return [] if mistakes else trials


def starting_network(
    files: Sequence[Path],
    variables: Mapping[str, object],
    objective: Objective,
    *,
    replace_output: bool,
) -> Start:
    """Build the network, and fit it to the objective. New weights come from torch's generator."""
    network, model, missing = assemble(files, variables, allow_missing=True)
    with located(files[0]):
        if replace_output:
            if model is None:
                raise InputError("replace_output is for a trained model, and this is a config")
            network = _with_output_for(objective, network)
        elif model:
            _check_same_tree(network, model, objective)
        outputs = objective.prepare(network)
    if untrained := [name for name in network.outputs if name not in outputs]:
        log.warning(
            "only the output '%s' is trained; the layers that serve only %s stay as they are",
            "' and '".join(outputs),
            some_of(untrained),
        )
    return Start(
        network=network,
        outputs=outputs,
        missing={name: file for name, file in missing.items() if name in network.components},
        model_file=files[0] if model else None,
    )


def _with_output_for(objective: Objective, network: Network) -> Network:
    num_pdfs = objective.transitions.num_pdfs
    replaced = with_new_output(network, num_pdfs, normalized=objective.normalized)
    log.info("the output layer is new, for %d pdfs", num_pdfs)
    if dropped := [name for name in network.outputs if name not in replaced.outputs]:
        log.info("the old pdfs' further outputs are removed: %s", some_of(dropped))
    return replaced


def _check_same_tree(network: Network, model: Network, objective: Objective) -> None:
    """Refuse to go on training a model's output layer for pdfs that mean something else."""
    if not model.transitions or model.transitions.states == objective.transitions.states:
        return
    if _keeps_output_layer(network, model):
        raise InputError(
            f"this model has {model.transitions.num_pdfs} pdfs and {objective.origin}, from "
            "different trees; give --replace-output to train a new output layer"
        )


def _keeps_output_layer(network: Network, model: Network) -> bool:
    """Return whether a network that was built on a model still ends in that model's last layer."""
    if network is model:
        return True
    layer = output_layer(network)
    if not layer:
        return False
    name = layer[0].component
    return network.components[name] is model.components.get(name)
