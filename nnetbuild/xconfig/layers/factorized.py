"""The layers of a TDNN-F, whose weights pass through a semi-orthogonal bottleneck."""

from dataclasses import dataclass

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.settings import setting
from nnetbuild.xconfig.layer import Layer, chosen
from nnetbuild.xconfig.options import LayerOptions, amount, frames, proportion
from nnetbuild.xconfig.registry import register
from nnetbuild.xconfig.values import Value, add, scale

# The frames that the two factors read, in units of time-stride.
_CONTEXTS = {
    "default": ((-1, 0), (0, 1)),
    "shift-left": ((-1, 0), (-1, 0)),
    "left-only": ((-1, 0), (0,)),
    "none": ((0,), (0,)),
}


@dataclass(kw_only=True)
class _FactorOptions(LayerOptions):
    l2_regularize: float = amount(0.0)
    max_change: float = amount(0.75)
    self_repair_scale: float = proportion(1e-5)


@dataclass(kw_only=True)
class TdnnfOptions(_FactorOptions):
    dim: int = dimension()
    bottleneck_dim: int = dimension()
    bypass_scale: float = setting(0.66, "0 for no bypass", at_least=-1, at_most=1)
    dropout_proportion: float | None = setting(None, "Adds dropout", at_least=0, below=1)
    time_stride: int = frames(1)
    context: str = setting("default", choices=tuple(_CONTEXTS))


@register("tdnnf-layer")
def tdnnf(layer: Layer, options: TdnnfOptions) -> Value:
    """Two spliced factors, ReLU, batch norm, and a scaled bypass."""
    source, dim = layer.read(options.input), options.dim
    if options.bottleneck_dim >= dim:
        raise InputError(f"bottleneck-dim={options.bottleneck_dim} must be less than dim={dim}")
    if options.bypass_scale and dim != source.dim:
        raise InputError(
            f"the bypass adds an input of dimension {source.dim} to an output of dim={dim}; "
            "make them equal, or give bypass-scale=0"
        )
    stride = options.time_stride
    first, second = (
        tuple(stride * unit for unit in units)
        for units in _CONTEXTS[options.context if stride else "none"]
    )
    update = chosen(options, "l2_regularize", "max_change")
    value = layer.map(
        ".linear",
        "Tdnn",
        source,
        options.bottleneck_dim,
        **update,
        use_bias=False,
        time_offsets=first,
        orthonormal_constraint=-1.0,
    )
    value = layer.map(".affine", "Tdnn", value, dim, **update, time_offsets=second)
    value = layer.keep(".batchnorm", "BatchNorm", _relu(layer, options, value))
    if (dropped := options.dropout_proportion) is not None:
        value = layer.keep(
            ".dropout", "GeneralDropout", value, dropout_proportion=dropped, continuous=True
        )
    if options.bypass_scale:
        value = layer.keep(".noop", "NoOp", add(scale(options.bypass_scale, source), value))
    return value


@dataclass(kw_only=True)
class PrefinalOptions(_FactorOptions):
    big_dim: int = dimension()
    small_dim: int = dimension()


@register("prefinal-layer")
def prefinal(layer: Layer, options: PrefinalOptions) -> Value:
    """Widens to big-dim with a ReLU and narrows to small-dim, with batch norm after each."""
    big, small = options.big_dim, options.small_dim
    if small >= big:
        raise InputError(f"small-dim={small} must be less than big-dim={big}")
    update = chosen(options, "l2_regularize", "max_change")
    value = layer.affine(".affine", layer.read(options.input), big, **update)
    value = layer.keep(".batchnorm1", "BatchNorm", _relu(layer, options, value))
    value = layer.map(".linear", "Linear", value, small, **update, orthonormal_constraint=-1)
    return layer.keep(".batchnorm2", "BatchNorm", value)


def _relu(layer: Layer, options: _FactorOptions, value: Value) -> Value:
    repair = options.self_repair_scale
    return layer.keep(".relu", "RectifiedLinear", value, self_repair_scale=repair)
