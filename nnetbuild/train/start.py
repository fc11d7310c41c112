"""The network that training starts from, checked against the alignments."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from nnetbuild.errors import InputError, located, some_of
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.nnet.files import Assembly, assemble
from nnetbuild.nnet.network import Network
from nnetbuild.nnet.output_layer import output_layer, with_new_output
from nnetbuild.train.objective import CrossEntropy

log = logging.getLogger(__name__)


def starting_network(
    sources: Sequence[Path],
    variables: Mapping[str, object],
    transitions: TransitionModel,
    ali: Path,
    *,
    replace_output: bool,
) -> Assembly:
    network, model, missing = assemble(sources, variables, allow_missing=True)
    if replace_output:
        with located(sources[0]):
            if model is None:
                raise InputError("replace_output is for a trained model, and this is a config")
            replaced = with_new_output(network, transitions.num_pdfs)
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
            f"this model, with {model.transitions.num_pdfs} pdfs, and {ali / 'final.mdl'}, with "
            f"{transitions.num_pdfs} pdfs, have different trees; give --replace-output to train "
            "a new output layer",
            sources[0],
        )
    CrossEntropy.check(network, transitions.num_pdfs)
    main = network.graph.main_output
    if others := [name for name in network.outputs if name != main]:
        log.warning(
            "only the output '%s' is trained; the layers that serve only %s stay as they are",
            *(main, some_of(others)),
        )
    kept = {name: file for name, file in missing.items() if name in network.components}
    return Assembly(network, model, kept)


def _keeps_output_layer(network: Network, model: Network) -> bool:
    layer = output_layer(network)
    if network is model or not layer:
        return network is model
    return network.components[layer[0].component] is model.components.get(layer[0].component)
