"""Convolutions along time and height, over rows that are (height, filters) flattened."""

from dataclasses import dataclass, fields, replace
from typing import Any

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.settings import setting
from nnetbuild.xconfig.layer import Layer, chosen
from nnetbuild.xconfig.layers.steps import StepOptions, step
from nnetbuild.xconfig.options import LayerOptions, amount, frames, proportion
from nnetbuild.xconfig.registry import register
from nnetbuild.xconfig.values import Value, Volume


@dataclass(kw_only=True)
class FilterOptions:
    """How a convolution's filters start and are updated."""

    param_stddev: float | None = amount()
    bias_stddev: float | None = amount()
    max_change: float = amount(0.75)
    learning_rate_factor: float | None = amount()
    l2_regularize: float | None = amount()
    use_natural_gradient: bool | None = setting(None)
    rank_in: int | None = dimension(None)
    rank_out: int | None = dimension(None)
    alpha_in: float | None = amount()
    alpha_out: float | None = amount()
    num_minibatches_history: float | None = amount()


def filter_options(options: FilterOptions) -> dict[str, Any]:
    return chosen(options, *(field.name for field in fields(FilterOptions)))


def feature_map(value: Value, height: int, label: str) -> tuple[Value, Volume]:
    """`value` seen as (height, filters)."""
    if value.dim % height:
        raise InputError(f"{label}={height} does not divide the input's dimension, {value.dim}")
    volume = Volume(1, height, value.dim // height)
    return replace(value, volume=volume), volume


def convolve(
    layer: Layer, suffix: str, value: Value, before: Volume, after: Volume, **options: object
) -> Value:
    return layer.apply(
        suffix,
        "TimeHeightConvolution",
        value,
        after,
        num_filters_in=before.z,
        num_filters_out=after.z,
        height_in=before.y,
        height_out=after.y,
        **options,
    )


@dataclass(kw_only=True)
class ConvOptions(FilterOptions, StepOptions):
    height_in: int = dimension()
    height_out: int = dimension()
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
    chains=("conv", "noconv"),
)
def conv(layer: Layer, options: ConvOptions) -> Value:
    """The steps in the name, in order. `noconv` gives the steps without a convolution."""
    value, volume = feature_map(layer.read(options.input), options.height_in, "height-in")
    for word in layer.words:
        if word == "noconv":
            if (options.height_out, options.num_filters_out or volume.z) != (volume.y, volume.z):
                raise InputError(
                    f"with noconv, height-out must be {volume.y} and num-filters-out {volume.z}, "
                    "as in the input"
                )
        elif word == "conv":
            after = Volume(1, options.height_out, options.num_filters_out)
            passed = _geometry(options) | filter_options(options)
            value, volume = convolve(layer, ".conv", value, volume, after, **passed), after
        else:
            more = chosen(options, "self_repair_lower_threshold") if word == "relu" else {}
            value = step(layer, options, word, value, volume.z, **more)
    return value


def _geometry(options: ConvOptions) -> dict[str, Any]:
    for name in ("num_filters_out", "height_offsets", "time_offsets"):
        if not getattr(options, name):
            raise InputError(f"add the missing option {name.replace('_', '-')}=")
    offsets = chosen(options, "height_offsets", "time_offsets", "required_time_offsets")
    for name, values in offsets.items():
        if values and list(values) != sorted(set(values)):
            raise InputError(f"{name.replace('_', '-')} must be in increasing order, each once")
    height, every = options.height_in, options.height_subsample_out
    least = height - len(offsets["height_offsets"])
    if not least <= options.height_out * every <= height:
        raise InputError(
            f"height-out={options.height_out} times height-subsample-out={every} must be from "
            f"{max(least, 1)} to height-in={height}, so that the filters cover the input"
        )
    return {"height_subsample_out": every, **offsets}


@dataclass(kw_only=True)
class ChannelAverageOptions(LayerOptions):
    dim: int = dimension(doc="The number of filters")


@register("channel-average-layer")
def channel_average(layer: Layer, options: ChannelAverageOptions) -> Value:
    """A SumBlockComponent, scaled to give a mean."""
    source, dim = layer.read(options.input), options.dim
    if source.dim % dim:
        raise InputError(f"dim={dim} does not divide the input's dimension, {source.dim}")
    return layer.map("", "SumBlock", source, dim, scale=dim / source.dim)
