"""A network's inputs and outputs."""

import math
from dataclasses import dataclass

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.settings import setting
from nnetbuild.xconfig.builder import LayerBuilder
from nnetbuild.xconfig.options import LayerOptions, frames, non_negative
from nnetbuild.xconfig.registry import register
from nnetbuild.xconfig.values import Value, shifted

_BOTTLENECK_MAX_CHANGE = 0.75


@dataclass(kw_only=True)
class InputOptions:
    """The size of an input."""

    dim: int = dimension()


@register("input")
def input_node(layer: LayerBuilder, options: InputOptions) -> Value:
    """Write an input of the network."""
    layer.write_line("input-node", "", dim=options.dim)
    return layer.declare_node("", options.dim)


@dataclass(kw_only=True)
class OutputOptions(LayerOptions):
    """The objective of an output, and the frames by which it is delayed."""

    dim: int = dimension(0, "Default: the input's")
    objective_type: str = setting("linear", choices=("linear", "quadratic"))
    output_delay: int = frames(0)


@register("output")
def output_node(layer: LayerBuilder, options: OutputOptions) -> None:
    """Write an output that has no components in front of it."""
    source = layer.read(options.input)
    if options.dim not in (0, source.dim):
        layer.warn(f"dim={options.dim} has no effect: this output has its input's, {source.dim}")
    _write_output(layer, options, source)


@dataclass(kw_only=True)
class OutputLayerOptions(OutputOptions):
    """The options of an output, and of the components in front of it."""

    bottleneck_dim: int = dimension(0, "Adds a linear component before the affine one")
    orthonormal_constraint: float = setting(1.0, "Of the bottleneck", above=0)
    include_log_softmax: bool = setting(True)
    ng_affine_options: str = setting("")
    ng_linear_options: str = setting("")
    learning_rate_factor: float | None = non_negative()
    l2_regularize: float | None = non_negative()
    max_change: float = non_negative(1.5)
    param_stddev: float = non_negative(0.0)
    bias_stddev: float = non_negative(0.0)


@register("output-layer")
def output_layer(layer: LayerBuilder, options: OutputLayerOptions) -> None:
    """Write an affine component that starts at zero, a log-softmax, and an output."""
    value = layer.read(options.input)
    dim = options.dim or value.dim
    if options.bottleneck_dim:
        value = _bottleneck(layer, options, value, dim)
    affine_options = layer.merge_options(
        options,
        "ng_affine_options",
        fields=(
            "learning_rate_factor",
            "l2_regularize",
            "max_change",
            "param_stddev",
            "bias_stddev",
        ),
    )
    value = layer.affine(".affine", value, dim, **affine_options)
    if options.include_log_softmax:
        value = layer.apply_same_dim(".log-softmax", "LogSoftmax", value)
    _write_output(layer, options, value)


def _bottleneck(layer: LayerBuilder, options: OutputLayerOptions, source: Value, dim: int) -> Value:
    """Narrow `source` with a semi-orthogonal matrix, for an output of `dim` columns."""
    if options.bottleneck_dim >= min(source.dim, dim):
        raise InputError(
            f"bottleneck-dim={options.bottleneck_dim} must be less than both the input's "
            f"dimension, {source.dim}, and dim={dim}"
        )
    linear_options = layer.merge_options(
        options,
        "ng_linear_options",
        fields=("learning_rate_factor", "l2_regularize"),
        fixed={
            "orthonormal_constraint": options.orthonormal_constraint,
            # Each row starts at about the length that the constraint holds it to.
            "param_stddev": options.orthonormal_constraint / math.sqrt(source.dim),
            "max_change": _BOTTLENECK_MAX_CHANGE,
        },
    )
    return layer.apply_new_dim(
        ".linear", "Linear", source, options.bottleneck_dim, **linear_options
    )


def _write_output(layer: LayerBuilder, options: OutputOptions, source: Value) -> None:
    delayed = shifted(source, options.output_delay)
    layer.write_line("output-node", "", input=delayed.text, objective=options.objective_type)
