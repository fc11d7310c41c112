"""Layers that are one component or node, which has the layer's own name."""

import math
from dataclasses import dataclass

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.settings import setting
from nnetbuild.xconfig.builder import LayerBuilder
from nnetbuild.xconfig.options import LayerOptions, non_negative, pick
from nnetbuild.xconfig.registry import register
from nnetbuild.xconfig.values import Value

_UPDATE_FIELDS = ("max_change", "l2_regularize", "param_stddev", "learning_rate_factor")


@register("no-op-component")
def no_op(layer: LayerBuilder, options: LayerOptions) -> Value:
    """Give a descriptor a name, so that it is one node."""
    return layer.apply_same_dim("", "NoOp", layer.read(options.input))


@dataclass(kw_only=True)
class RenormOptions(LayerOptions):
    """The root mean square that a row is scaled to."""

    target_rms: float = setting(1.0, above=0)


@register("renorm-component")
def renorm(layer: LayerBuilder, options: RenormOptions) -> Value:
    """Apply a NormalizeComponent."""
    source = layer.read(options.input)
    return layer.apply_same_dim("", "Normalize", source, target_rms=options.target_rms)


@dataclass(kw_only=True)
class BatchNormOptions(RenormOptions):
    """The root mean square that each column is scaled to, over a minibatch."""

    include_in_init: bool = setting(False, "No effect")


@register("batchnorm-component")
def batch_norm(layer: LayerBuilder, options: BatchNormOptions) -> Value:
    """Apply a BatchNormComponent."""
    source = layer.read(options.input)
    return layer.apply_same_dim("", "BatchNorm", source, target_rms=options.target_rms)


@dataclass(kw_only=True)
class _UpdateOptions(LayerOptions):
    max_change: float = non_negative(0.75)
    l2_regularize: float | None = non_negative()
    param_stddev: float | None = non_negative()
    learning_rate_factor: float | None = non_negative()


@dataclass(kw_only=True)
class LinearOptions(_UpdateOptions):
    """The size and constraint of a matrix, and how it starts and is updated."""

    dim: int = dimension(0, "Default: the input's")
    orthonormal_constraint: float | None = setting(None, "Negative for a floating scale")


@register("linear-component")
def linear(layer: LayerBuilder, options: LinearOptions) -> Value:
    """Apply a LinearComponent."""
    source = layer.read(options.input)
    component_options = pick(options, "orthonormal_constraint", *_UPDATE_FIELDS)
    return layer.apply_new_dim("", "Linear", source, options.dim or source.dim, **component_options)


@dataclass(kw_only=True)
class AffineComponentOptions(LinearOptions):
    """The options of a linear component, and how the bias starts."""

    bias_stddev: float | None = non_negative()


@register("affine-component")
def affine_component(layer: LayerBuilder, options: AffineComponentOptions) -> Value:
    """Apply a NaturalGradientAffineComponent."""
    source = layer.read(options.input)
    component_options = pick(options, "orthonormal_constraint", "bias_stddev", *_UPDATE_FIELDS)
    return layer.affine("", source, options.dim or source.dim, **component_options)


@dataclass(kw_only=True)
class AffineLayerOptions(LayerOptions):
    """The size of an affine layer, and how it starts and is updated."""

    dim: int = dimension(0, "Default: the input's")
    param_stddev: float | None = non_negative(None, "Default: 1/sqrt(fan-in)")
    bias_stddev: float = non_negative(1.0)
    bias_mean: float = setting(0.0)
    max_change: float = non_negative(0.75)
    l2_regularize: float = non_negative(0.0)
    learning_rate_factor: float = non_negative(1.0, "No effect, as in Kaldi")
    ng_affine_options: str = setting("")


@register("affine-layer")
def affine_layer(layer: LayerBuilder, options: AffineLayerOptions) -> Value:
    """Apply a NaturalGradientAffineComponent, with its initial values spelled out."""
    source = layer.read(options.input)
    component_options = layer.merge_options(
        options,
        "ng_affine_options",
        fields=("param_stddev", "bias_stddev", "bias_mean", "max_change", "l2_regularize"),
    )
    if component_options["param_stddev"] is None:
        component_options["param_stddev"] = 1 / math.sqrt(source.dim)
    return layer.affine("", source, options.dim or source.dim, **component_options)


@dataclass(kw_only=True)
class PerElementOptions(_UpdateOptions):
    """How each column's scale or offset starts and is updated."""

    param_mean: float | None = setting(None)


@register("scale-component", "offset-component")
def per_element(layer: LayerBuilder, options: PerElementOptions) -> Value:
    """Apply a trained scale, or a trained offset, to each column."""
    kind = "NaturalGradientPerElementScale" if "scale" in layer.type_words else "PerElementOffset"
    component_options = pick(options, "param_mean", *_UPDATE_FIELDS)
    return layer.apply_same_dim("", kind, layer.read(options.input), **component_options)


@dataclass(kw_only=True)
class DimRangeOptions(LayerOptions):
    """The first column that is taken, and how many are."""

    dim: int = dimension(0, "Default: the input's")
    dim_offset: int = dimension(0, at_least=0)


@register("dim-range-component")
def dim_range(layer: LayerBuilder, options: DimRangeOptions) -> Value:
    """Take a range of the columns of a node."""
    source = layer.read(options.input)
    start = options.dim_offset
    dim = options.dim or source.dim
    if start + dim > source.dim:
        raise InputError(
            f"dim-offset={start} and dim={dim} reach past the input's {source.dim} columns"
        )
    return layer.dim_range("", source, start=start, dim=dim)
