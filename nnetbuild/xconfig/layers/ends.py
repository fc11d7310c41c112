"""A network's inputs and outputs."""

import math
from dataclasses import dataclass

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.settings import setting
from nnetbuild.xconfig.layer import Layer
from nnetbuild.xconfig.options import LayerOptions, amount, frames
from nnetbuild.xconfig.registry import register
from nnetbuild.xconfig.values import Value, shifted


@dataclass(kw_only=True)
class InputOptions:
    dim: int = dimension()


@register("input")
def input_node(layer: Layer, options: InputOptions) -> Value:
    """An input of the network."""
    layer.write("input-node", "", dim=options.dim)
    return layer.node("", options.dim)


@dataclass(kw_only=True)
class OutputOptions(LayerOptions):
    dim: int = dimension(0, "Default: the input's")
    objective_type: str = setting("linear", choices=("linear", "quadratic"))
    output_delay: int = frames(0)


@register("output")
def output_node(layer: Layer, options: OutputOptions) -> None:
    """An output with no components of its own."""
    source = layer.read(options.input)
    if options.dim not in (0, source.dim):
        layer.warn(f"dim={options.dim} has no effect: this output has its input's, {source.dim}")
    _finish(layer, options, source)


@dataclass(kw_only=True)
class OutputLayerOptions(OutputOptions):
    bottleneck_dim: int = dimension(0, "Adds a linear component before the affine one")
    orthonormal_constraint: float = setting(1.0, "Of the bottleneck", above=0)
    include_log_softmax: bool = setting(True)
    ng_affine_options: str = setting("")
    ng_linear_options: str = setting("")
    learning_rate_factor: float | None = amount()
    l2_regularize: float | None = amount()
    max_change: float = amount(1.5)
    param_stddev: float = amount(0.0)
    bias_stddev: float = amount(0.0)


@register("output-layer")
def output_layer(layer: Layer, options: OutputLayerOptions) -> None:
    """An affine component that starts at zero, a log-softmax, and an output."""
    value = layer.read(options.input)
    dim = options.dim or value.dim
    rates = "learning_rate_factor", "l2_regularize"
    if bottleneck := options.bottleneck_dim:
        if bottleneck >= min(value.dim, dim):
            raise InputError(
                f"bottleneck-dim={bottleneck} must be less than both the input's dimension, "
                f"{value.dim}, and dim={dim}"
            )
        linear = layer.passed_on(
            options,
            "ng_linear_options",
            *rates,
            orthonormal_constraint=options.orthonormal_constraint,
            param_stddev=options.orthonormal_constraint / math.sqrt(value.dim),
            max_change=0.75,
        )
        value = layer.map(".linear", "Linear", value, bottleneck, **linear)
    affine = layer.passed_on(
        options, "ng_affine_options", *rates, "max_change", "param_stddev", "bias_stddev"
    )
    value = layer.affine(".affine", value, dim, **affine)
    if options.include_log_softmax:
        value = layer.keep(".log-softmax", "LogSoftmax", value)
    _finish(layer, options, value)


def _finish(layer: Layer, options: OutputOptions, value: Value) -> None:
    delayed = shifted(value, options.output_delay)
    layer.write("output-node", "", input=delayed.text, objective=options.objective_type)
