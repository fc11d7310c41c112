"""Writing an ONNX file: translate the network, perhaps quantize it, and check it first."""

import logging
from functools import partial
from pathlib import Path

from nnetbuild.errors import InputError, quoted, some_of
from nnetbuild.export.quantization import quantize
from nnetbuild.export.sliced_network import sliced_network
from nnetbuild.export.translation import translate
from nnetbuild.export.verification import verify
from nnetbuild.io.atomic import write_bytes
from nnetbuild.nnet.graph.checked import Graph
from nnetbuild.nnet.network import Network

log = logging.getLogger(__name__)

_MOST_PARAMETERS = 500_000_000  # An ONNX file holds 2 GB.
# Relative to the output's root mean square.
_FLOAT_TOLERANCE = 1e-3
_INT8_TOLERANCE = 0.5


def export_onnx(network: Network, path: Path, *, stride: int = 1, int8: bool = False) -> None:
    """Write an ONNX model that gives every `stride`-th frame of the network's outputs.

    With `int8`, most matrix products have 8-bit weights. Nothing is written unless ONNX Runtime
    agrees with the network, which is left in evaluation mode.
    """
    if network.num_parameters > _MOST_PARAMETERS:
        raise InputError(f"an ONNX file cannot hold more than {_MOST_PARAMETERS:,} parameters")
    network.eval()
    outputs = _outputs_to_export(network.graph)
    translation = translate(sliced_network(network), outputs, stride)
    check = partial(
        verify, network=network, inputs=translation.inputs, outputs=outputs, stride=stride
    )
    model = translation.model.SerializeToString()
    error = check(model, tolerance=_FLOAT_TOLERANCE)
    if int8:
        model = quantize(model, excluded_nodes=translation.feature_nodes)
        error = check(model, tolerance=_INT8_TOLERANCE)
    write_bytes(path, model)
    log.info("wrote %s; on random input, ONNX Runtime differs by %.1e of the output", path, error)


def _outputs_to_export(graph: Graph) -> list[str]:
    """Return the main output and those that need no more context, and warn of any others."""
    main = graph.main_output
    main_left, main_right = graph.context(main)
    exported = [main]
    left_out = []
    for name in graph.outputs:
        left, right = graph.context(name)
        if left > main_left or right > main_right:
            left_out.append(name)
        elif name != main:
            exported.append(name)
    if left_out:
        log.warning(
            "%s need more context than %s, and are left out", some_of(left_out), quoted(main)
        )
    return exported
