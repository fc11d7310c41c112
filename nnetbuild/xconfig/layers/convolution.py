"""Convolutions along time and height, over rows that are (height, filters) flattened."""

from dataclasses import dataclass, fields, replace
from typing import Any

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.settings import setting
from nnetbuild.xconfig.builder import LayerBuilder
from nnetbuild.xconfig.layers.modifiers import ModifierOptions, apply_modifier
from nnetbuild.xconfig.options import LayerOptions, dashed, frames, non_negative, pick, proportion
from nnetbuild.xconfig.registry import register
from nnetbuild.xconfig.values import Value, Volume


@dataclass(kw_only=True)
class FilterOptions:
    """How a convolution's filters start and are updated."""

    param_stddev: float | None = non_negative()
    bias_stddev: float | None = non_negative()
    max_change: float = non_negative(0.75)
    learning_rate_factor: float | None = non_negative()
    l2_regularize: float | None = non_negative()
    use_natural_gradient: bool | None = setting(None)
    rank_in: int | None = dimension(None)
    rank_out: int | None = dimension(None)
    alpha_in: float | None = non_negative()
    alpha_out: float | None = non_negative()
    num_minibatches_history: float | None = non_negative()


def filter_options(options: FilterOptions) -> dict[str, Any]:
    """Return the fields of FilterOptions, to hand to a convolution's component."""
    return {field.name: getattr(options, field.name) for field in fields(FilterOptions)}


def as_feature_map(value: Value, height: int, label: str) -> tuple[Value, Volume]:
    """Return `value` seen as (height, filters), and that volume. Messages call `height` `label`."""
    if value.dim % height:
        raise InputError(f"{label}={height} does not divide the input's dimension, {value.dim}")
    volume = Volume(x=1, y=height, z=value.dim // height)
    return replace(value, volume=volume), volume


def convolve(
    layer: LayerBuilder,
    suffix: str,
    source: Value,
    volume_in: Volume,
    volume_out: Volume,
    **options: object,
) -> Value:
    """Apply a TimeHeightConvolutionComponent between two volumes of (1, height, filters)."""
    return layer.apply(
        suffix,
        "TimeHeightConvolution",
        source,
        volume_out,
        num_filters_in=volume_in.z,
        num_filters_out=volume_out.z,
        height_in=volume_in.y,
        height_out=volume_out.y,
        **options,
    )


@dataclass(kw_only=True)
class ConvOptions(FilterOptions, ModifierOptions):
    """The heights, filters and offsets of a convolution along time and height."""

    height_in: int = dimension(0, "Default: that of the input, which is one filter if it has none")
    height_out: int = dimension(0, "Default: height-in / height-subsample-out, rounded down")
    height_subsample_out: int = dimension(1)
    num_filters_out: int = dimension(0, "Required, except with noconv")
    height_offsets: tuple[int, ...] | None = frames(None, "Required, except with noconv")
    time_offsets: tuple[int, ...] | None = frames(None, "Required, except with noconv")
    required_time_offsets: tuple[int, ...] | None = frames(None, "Default: all of them")
    self_repair_scale: float = proportion(2e-5)
    self_repair_lower_threshold: float = proportion(0.05)


@register(
    "conv-layer",
    "conv-relu-layer",
    "conv-renorm-layer",
    "conv-relu-renorm-layer",
    "conv-relu-dropout-layer",
    "conv-relu-batchnorm-layer",
    "conv-relu-batchnorm-so-layer",
    "conv-relu-batchnorm-dropout-layer",
    "relu-conv-layer",
    "relu-conv-renorm-layer",
    "relu-batchnorm-conv-layer",
    "batchnorm-conv-layer",
    "batchnorm-conv-relu-layer",
    "relu-noconv-layer",
    "relu-batchnorm-noconv-layer",
    cores=("conv", "noconv"),
)
def conv(layer: LayerBuilder, options: ConvOptions) -> Value:
    """Apply the words of the layer's type in order. With `noconv` there are only modifiers."""
    value = layer.read(options.input)
    height_in = options.height_in or (value.volume.y if value.volume else value.dim)
    height_out = options.height_out or max(height_in // options.height_subsample_out, 1)
    value, volume = as_feature_map(value, height_in, "height-in")
    for word in layer.type_words:
        if word == "noconv":
            _check_same_volume(height_out, options.num_filters_out, volume)
        elif word == "conv":
            volume_out = Volume(x=1, y=height_out, z=options.num_filters_out)
            conv_options = _checked_geometry(options, height_in, height_out) | filter_options(
                options
            )
            value = convolve(layer, ".conv", value, volume, volume_out, **conv_options)
            volume = volume_out
        else:
            relu_options = pick(options, "self_repair_lower_threshold") if word == "relu" else {}
            value = apply_modifier(layer, options, word, value, block_dim=volume.z, **relu_options)
    return value


def _check_same_volume(height_out: int, filters_out: int, volume: Volume) -> None:
    if height_out != volume.y or filters_out not in (0, volume.z):
        raise InputError(
            f"with noconv, height-out must be {volume.y} and num-filters-out {volume.z}, "
            "as in the input"
        )


def _checked_geometry(options: ConvOptions, height_in: int, height_out: int) -> dict[str, Any]:
    """Return the component's options that say which heights and frames a filter reads."""
    for name in ("num_filters_out", "height_offsets", "time_offsets"):
        if not getattr(options, name):
            raise InputError(f"add the missing option {dashed(name)}=")
    offsets = pick(options, "height_offsets", "time_offsets", "required_time_offsets")
    for name, values in offsets.items():
        if values and list(values) != sorted(set(values)):
            raise InputError(f"{dashed(name)} must be in increasing order, each once")
    stride = options.height_subsample_out
    min_covered = height_in - len(offsets["height_offsets"])
    if not min_covered <= height_out * stride <= height_in:
        raise InputError(
            f"height-out={height_out} times height-subsample-out={stride} must be from "
            f"{max(min_covered, 1)} to height-in={height_in}, "
            "so that the filters cover the input"
        )
    return {"height_subsample_out": stride, **offsets}


@dataclass(kw_only=True)
class ChannelAverageOptions(LayerOptions):
    """The size of a channel average's output."""

    dim: int = dimension(doc="The number of filters")


@register("channel-average-layer")
def channel_average(layer: LayerBuilder, options: ChannelAverageOptions) -> Value:
    """Apply a SumBlockComponent that gives `dim` columns, scaled so that each is a mean."""
    source = layer.read(options.input)
    dim = options.dim
    if source.dim % dim:
        raise InputError(f"dim={dim} does not divide the input's dimension, {source.dim}")
    return layer.apply_new_dim("", "SumBlock", source, dim, scale=dim / source.dim)
