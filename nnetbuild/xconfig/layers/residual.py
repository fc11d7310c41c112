"""Residual blocks of two 3 x 3 convolutions, or of a 3 x 3 between two 1 x 1."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.settings import setting
from nnetbuild.xconfig.builder import LayerBuilder
from nnetbuild.xconfig.layers.convolution import (
    FilterOptions,
    as_feature_map,
    convolve,
    filter_options,
)
from nnetbuild.xconfig.options import LayerOptions, frames, proportion
from nnetbuild.xconfig.registry import register
from nnetbuild.xconfig.values import Value, Volume, add


@dataclass(kw_only=True)
class _BlockOptions(FilterOptions, LayerOptions):
    num_bottleneck_filters: int = dimension(0, "Makes it three convolutions")
    time_period: int = frames(1, at_least=1)
    allow_zero_padding: bool = setting(True, "Along time")
    self_repair_scale: float = proportion(2e-5)
    self_repair_lower_threshold1: float = proportion(0.05)
    self_repair_lower_threshold2: float = proportion(0.05)
    self_repair_lower_threshold3: float = proportion(0.05)


class _Convolution(NamedTuple):
    """One of a block's convolutions."""

    volume_out: Volume
    is_3x3: bool  # Otherwise its filters are 1 x 1.


def _convolutions(options: _BlockOptions, volume_out: Volume) -> list[_Convolution]:
    """Return the convolutions, in order, of a block that gives `volume_out`."""
    if not options.num_bottleneck_filters:
        return [_Convolution(volume_out, is_3x3=True), _Convolution(volume_out, is_3x3=True)]
    bottleneck = replace(volume_out, z=options.num_bottleneck_filters)
    return [
        _Convolution(bottleneck, is_3x3=False),
        _Convolution(bottleneck, is_3x3=True),
        _Convolution(volume_out, is_3x3=False),
    ]


def _conv_options(
    options: _BlockOptions, convolution: _Convolution, time_period: int, height_period: int = 1
) -> dict[str, Any]:
    """Return the options of a component whose 3 x 3 filters have their taps these periods apart."""
    return {
        "height_offsets": (-height_period, 0, height_period) if convolution.is_3x3 else 0,
        "time_offsets": (-time_period, 0, time_period) if convolution.is_3x3 else 0,
        "required_time_offsets": 0 if options.allow_zero_padding else None,
        **filter_options(options),
    }


def _relu(
    layer: LayerBuilder, options: _BlockOptions, number: int, source: Value, num_filters: int
) -> Value:
    """Apply the ReLU that goes with the block's convolution `number`, which counts from 1."""
    return layer.apply_same_dim(
        f".relu{number}",
        "RectifiedLinear",
        source,
        block_dim=num_filters,
        self_repair_scale=options.self_repair_scale,
        self_repair_lower_threshold=getattr(options, f"self_repair_lower_threshold{number}"),
    )


@dataclass(kw_only=True)
class ResOptions(_BlockOptions):
    """The shape of a res-block, and where its bypass starts."""

    height: int = dimension()
    num_filters: int = dimension(0, "Default: the input's")
    height_period: int = frames(1, at_least=1)
    bypass_source: str = setting("noop", choices=("noop", "input", "relu", "batchnorm"))


@register("res-block")
def res_block(layer: LayerBuilder, options: ResOptions) -> Value:
    """Apply a block that keeps its shape, with a ReLU and batch norm before each convolution."""
    source, volume = as_feature_map(layer.read(options.input), options.height, "height")
    if options.num_filters not in (0, volume.z):
        raise InputError(
            f"num-filters={options.num_filters}, but an input of dimension {source.dim} and "
            f"height={volume.y} has {volume.z}"
        )
    value = source
    for number, convolution in enumerate(_convolutions(options, volume), start=1):
        value = _relu(layer, options, number, value, volume.z)
        value = layer.apply_same_dim(f".batchnorm{number}", "BatchNorm", value, block_dim=volume.z)
        conv_options = _conv_options(
            options, convolution, options.time_period, options.height_period
        )
        value = convolve(
            layer, f".conv{number}", value, volume, convolution.volume_out, **conv_options
        )
        volume = convolution.volume_out
    if options.bypass_source == "noop":
        return layer.apply_same_dim(".noop", "NoOp", add(source, value))
    if options.bypass_source == "input":
        return add(value, source)
    first_relu_or_batchnorm = layer.declare_node(f".{options.bypass_source}1", volume)
    return add(value, first_relu_or_batchnorm)


@dataclass(kw_only=True)
class Res2Options(_BlockOptions):
    """The heights and filters of a res2-block."""

    num_filters: int = dimension()
    height: int = dimension(0, "Stands for height-in and height-out")
    height_in: int = dimension(0)
    height_out: int = dimension(0, "height-in, or about half of it")


@register("res2-block")
def res2_block(layer: LayerBuilder, options: Res2Options) -> Value:
    """Apply a block with batch norm, a scale and offset, and a ReLU after each convolution.

    It may change the number of filters, and halve the height. Its bypass is then a convolution too.
    """
    height_in, height_out = _heights(options)
    value, volume = as_feature_map(layer.read(options.input), height_in, "height-in")
    volume_out = Volume(x=1, y=height_out, z=options.num_filters)
    block_stride = 1 if height_in == height_out else 2
    if options.time_period % block_stride and not options.num_bottleneck_filters:
        raise InputError("time-period must be even in a block that halves the height")

    bypass = value
    if volume != volume_out:
        bypass = convolve(
            layer,
            ".conv_bypass",
            value,
            volume,
            volume_out,
            height_offsets=0,
            time_offsets=0,
            height_subsample_out=block_stride,
            **filter_options(options),
        )

    convolutions = _convolutions(options, volume_out)
    for number, convolution in enumerate(convolutions, start=1):
        stride = block_stride if number == 1 else 1
        value = convolve(
            layer,
            f".conv{number}",
            value,
            volume,
            convolution.volume_out,
            **_conv_options(options, convolution, options.time_period // stride),
            height_subsample_out=stride,
        )
        volume = convolution.volume_out
        value = layer.apply_same_dim(f".batchnorm{number}", "BatchNorm", value, block_dim=volume.z)
        value = layer.apply_same_dim(
            f".scaleoffset{number}", "ScaleAndOffset", value, block_dim=volume.z
        )
        if number == len(convolutions):
            value = add(value, bypass)
        value = _relu(layer, options, number, value, volume.z)
    return value


def _heights(options: Res2Options) -> tuple[int, int]:
    """Return the heights of the block's input and output."""
    height_in = options.height_in
    height_out = options.height_out
    if not (height_in or height_out) and options.height:
        return options.height, options.height
    if not (height_in and height_out):
        raise InputError("give either height=, or both height-in= and height-out=")
    is_about_half = abs(2 * height_out - height_in) <= 2
    if height_in != height_out and not is_about_half:
        raise InputError(
            f"height-out={height_out} must be height-in={height_in}, or about half of it"
        )
    return height_in, height_out
