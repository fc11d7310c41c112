"""Layers that are one component or node, which has the layer's own name."""

import math
from dataclasses import dataclass

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.settings import setting
from nnetbuild.xconfig.layer import Layer, chosen
from nnetbuild.xconfig.options import LayerOptions, amount
from nnetbuild.xconfig.registry import register
from nnetbuild.xconfig.values import Value

_UPDATE = ("max_change", "l2_regularize", "param_stddev", "learning_rate_factor")


@register("no-op-component")
def no_op(layer: Layer, options: LayerOptions) -> Value:
    """Gives a descriptor a name."""
    return layer.keep("", "NoOp", layer.read(options.input))


@dataclass(kw_only=True)
class RenormOptions(LayerOptions):
    target_rms: float = setting(1.0, above=0)


@register("renorm-component")
def renorm(layer: Layer, options: RenormOptions) -> Value:
    """A NormalizeComponent."""
    return layer.keep("", "Normalize", layer.read(options.input), target_rms=options.target_rms)


@dataclass(kw_only=True)
class BatchNormOptions(RenormOptions):
    include_in_init: bool = setting(False, "No effect")


@register("batchnorm-component")
def batch_norm(layer: Layer, options: BatchNormOptions) -> Value:
    """A BatchNormComponent."""
    return layer.keep("", "BatchNorm", layer.read(options.input), target_rms=options.target_rms)


@dataclass(kw_only=True)
class _UpdateOptions(LayerOptions):
    max_change: float = amount(0.75)
    l2_regularize: float | None = amount()
    param_stddev: float | None = amount()
    learning_rate_factor: float | None = amount()


@dataclass(kw_only=True)
class LinearOptions(_UpdateOptions):
    dim: int = dimension(0, "Default: the input's")
    orthonormal_constraint: float | None = setting(None, "Negative for a floating scale")


@register("linear-component")
def linear(layer: Layer, options: LinearOptions) -> Value:
    """A LinearComponent."""
    source = layer.read(options.input)
    passed = chosen(options, "orthonormal_constraint", *_UPDATE)
    return layer.map("", "Linear", source, options.dim or source.dim, **passed)


@dataclass(kw_only=True)
class AffineComponentOptions(LinearOptions):
    bias_stddev: float | None = amount()


@register("affine-component")
def affine_component(layer: Layer, options: AffineComponentOptions) -> Value:
    """A NaturalGradientAffineComponent."""
    source = layer.read(options.input)
    passed = chosen(options, "orthonormal_constraint", "bias_stddev", *_UPDATE)
    return layer.affine("", source, options.dim or source.dim, **passed)


@dataclass(kw_only=True)
class AffineLayerOptions(LayerOptions):
    dim: int = dimension(0, "Default: the input's")
    param_stddev: float | None = amount(None, "Default: 1/sqrt(fan-in)")
    bias_stddev: float = amount(1.0)
    bias_mean: float = setting(0.0)
    max_change: float = amount(0.75)
    l2_regularize: float = amount(0.0)
    learning_rate_factor: float = amount(1.0, "No effect, as in Kaldi")
    ng_affine_options: str = setting("")


@register("affine-layer")
def affine_layer(layer: Layer, options: AffineLayerOptions) -> Value:
    """A NaturalGradientAffineComponent, with its initial values spelled out."""
    source = layer.read(options.input)
    names = "param_stddev", "bias_stddev", "bias_mean", "max_change", "l2_regularize"
    passed = layer.passed_on(options, "ng_affine_options", *names)
    if passed["param_stddev"] is None:
        passed["param_stddev"] = 1 / math.sqrt(source.dim)
    return layer.affine("", source, options.dim or source.dim, **passed)


@dataclass(kw_only=True)
class PerElementOptions(_UpdateOptions):
    param_mean: float | None = setting(None)


@register("scale-component", "offset-component")
def per_element(layer: Layer, options: PerElementOptions) -> Value:
    """A trained scale, or offset, for each column."""
    kind = "NaturalGradientPerElementScale" if "scale" in layer.words else "PerElementOffset"
    passed = chosen(options, "param_mean", *_UPDATE)
    return layer.keep("", kind, layer.read(options.input), **passed)


@dataclass(kw_only=True)
class DimRangeOptions(LayerOptions):
    dim: int = dimension(0, "Default: the input's")
    dim_offset: int = dimension(0, at_least=0)


@register("dim-range-component")
def dim_range(layer: Layer, options: DimRangeOptions) -> Value:
    """Some columns of a node."""
    source = layer.read(options.input)
    start, dim = options.dim_offset, options.dim or source.dim
    if start + dim > source.dim:
        raise InputError(
            f"dim-offset={start} and dim={dim} reach past the input's {source.dim} columns"
        )
    return layer.columns("", source, start, dim)
