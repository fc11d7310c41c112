"""The layers of a TDNN-F, whose weights pass through a semi-orthogonal bottleneck."""

from dataclasses import dataclass
from typing import NamedTuple

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.settings import setting
from nnetbuild.xconfig.builder import LayerBuilder
from nnetbuild.xconfig.options import LayerOptions, frames, non_negative, pick, proportion
from nnetbuild.xconfig.registry import register
from nnetbuild.xconfig.values import Value, add, scale


class _Context(NamedTuple):
    """The frames that each of the two factors reads, in units of time-stride."""

    linear: tuple[int, ...]
    affine: tuple[int, ...]


_CONTEXTS = {
    "default": _Context(linear=(-1, 0), affine=(0, 1)),
    "shift-left": _Context(linear=(-1, 0), affine=(-1, 0)),
    "left-only": _Context(linear=(-1, 0), affine=(0,)),
    "none": _Context(linear=(0,), affine=(0,)),
}


@dataclass(kw_only=True)
class _FactorOptions(LayerOptions):
    l2_regularize: float = non_negative(0.0)
    max_change: float = non_negative(0.75)
    self_repair_scale: float = proportion(1e-5)


@dataclass(kw_only=True)
class TdnnfOptions(_FactorOptions):
    """The sizes, context, dropout and bypass of a TDNN-F layer."""

    dim: int = dimension()
    bottleneck_dim: int = dimension()
    bypass_scale: float = setting(0.66, "0 for no bypass", at_least=-1, at_most=1)
    dropout_proportion: float | None = setting(None, "Adds dropout", at_least=0, below=1)
    time_stride: int = frames(1)
    context: str = setting("default", choices=tuple(_CONTEXTS))


@register("tdnnf-layer")
def tdnnf(layer: LayerBuilder, options: TdnnfOptions) -> Value:
    """Apply two spliced factors, a ReLU, batch norm and dropout, and add the scaled input."""
    source = layer.read(options.input)
    dim = options.dim
    if options.bottleneck_dim >= dim:
        raise InputError(f"bottleneck-dim={options.bottleneck_dim} must be less than dim={dim}")
    if options.bypass_scale and dim != source.dim:
        raise InputError(
            f"the bypass adds an input of dimension {source.dim} to an output of dim={dim}; "
            "make them equal, or give bypass-scale=0"
        )
    value = _spliced_factors(layer, options, source)
    value = _relu(layer, options, value)
    value = layer.apply_same_dim(".batchnorm", "BatchNorm", value)
    if options.dropout_proportion is not None:
        value = layer.apply_same_dim(
            ".dropout",
            "GeneralDropout",
            value,
            dropout_proportion=options.dropout_proportion,
            continuous=True,
        )
    if options.bypass_scale:
        bypass = scale(options.bypass_scale, source)
        value = layer.apply_same_dim(".noop", "NoOp", add(bypass, value))
    return value


def _spliced_factors(layer: LayerBuilder, options: TdnnfOptions, source: Value) -> Value:
    """Narrow `source` to the bottleneck and widen it again, each time over a few frames."""
    stride = options.time_stride
    context = _CONTEXTS[options.context if stride else "none"]
    update_options = pick(options, "l2_regularize", "max_change")
    narrowed = layer.apply_new_dim(
        ".linear",
        "Tdnn",
        source,
        options.bottleneck_dim,
        **update_options,
        use_bias=False,
        time_offsets=tuple(stride * unit for unit in context.linear),
        orthonormal_constraint=-1.0,  # A negative one lets the matrix's scale float.
    )
    return layer.apply_new_dim(
        ".affine",
        "Tdnn",
        narrowed,
        options.dim,
        **update_options,
        time_offsets=tuple(stride * unit for unit in context.affine),
    )


@dataclass(kw_only=True)
class PrefinalOptions(_FactorOptions):
    """The two sizes of the layer that comes before a TDNN-F's output."""

    big_dim: int = dimension()
    small_dim: int = dimension()


@register("prefinal-layer")
def prefinal(layer: LayerBuilder, options: PrefinalOptions) -> Value:
    """Widen to big-dim with a ReLU and narrow to small-dim, with batch norm after each."""
    if options.small_dim >= options.big_dim:
        raise InputError(
            f"small-dim={options.small_dim} must be less than big-dim={options.big_dim}"
        )
    update_options = pick(options, "l2_regularize", "max_change")
    value = layer.affine(".affine", layer.read(options.input), options.big_dim, **update_options)
    value = _relu(layer, options, value)
    value = layer.apply_same_dim(".batchnorm1", "BatchNorm", value)
    value = layer.apply_new_dim(
        ".linear", "Linear", value, options.small_dim, **update_options, orthonormal_constraint=-1
    )
    return layer.apply_same_dim(".batchnorm2", "BatchNorm", value)


def _relu(layer: LayerBuilder, options: _FactorOptions, source: Value) -> Value:
    return layer.apply_same_dim(
        ".relu", "RectifiedLinear", source, self_repair_scale=options.self_repair_scale
    )
