"""What a network is given besides its features: i-vectors and extra context."""

import logging

from nnetbuild.errors import InputError, quoted
from nnetbuild.nnet.edit.draft import upstream
from nnetbuild.nnet.network import Network

log = logging.getLogger(__name__)


def ivector_dim(network: Network, *, given: bool) -> int | None:
    """Return the dimension of the i-vectors to feed a network, or None if it is to get none.

    I-vectors that the main output never reads are fed only if they were `given`. Raises
    InputError if that output needs any other input besides the features.
    """
    graph = network.graph
    needed = upstream(graph.nodes, [graph.main_output])
    further = {name: dim for name, dim in graph.inputs.items() if name != graph.main_input}
    for name in further:
        if name in needed and name != "ivector":
            raise InputError(
                f"the network also needs the input {quoted(name)}, which only the Python call "
                "can give"
            )
    return further.get("ivector") if given or "ivector" in needed else None


def warn_of_unused_context(network: Network, extra_context: tuple[int, int]) -> None:
    """Warn if extra frames on the left or right were asked for, but would never be read."""
    if any(extra_context) and not network.graph.has_choices:
        log.warning("extra context changes nothing: the network reads only the frames it requires")
