"""The inputs that a network needs besides its features."""

from nnetbuild.errors import InputError, quoted
from nnetbuild.nnet.draft import upstream
from nnetbuild.nnet.network import Network


def ivector_dim(network: Network, *, given: bool) -> int | None:
    """None if it takes no i-vectors. An input that the main output never reads may be left out."""
    graph = network.graph
    needed = upstream(graph.nodes, [graph.main_output])
    further = {name: dim for name, dim in graph.inputs.items() if name != graph.main_input}
    if others := [name for name in further if name in needed and name != "ivector"]:
        raise InputError(
            f"the network also needs the input {quoted(others[0])}, which only the Python call "
            "can give"
        )
    return further.get("ivector") if given or "ivector" in needed else None
