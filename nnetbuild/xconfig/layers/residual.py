"""Residual blocks of two 3 x 3 convolutions, or of a 3 x 3 between two 1 x 1."""

from dataclasses import dataclass, replace
from typing import Any

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.settings import setting
from nnetbuild.xconfig.layer import Layer
from nnetbuild.xconfig.layers.convolution import (
    FilterOptions,
    convolve,
    feature_map,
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


def _stages(options: _BlockOptions, output: Volume) -> list[tuple[Volume, bool]]:
    """Each convolution's output, and whether its filter is 3 x 3."""
    if not options.num_bottleneck_filters:
        return [(output, True), (output, True)]
    narrow = replace(output, z=options.num_bottleneck_filters)
    return [(narrow, False), (narrow, True), (output, False)]


def _filter(options: _BlockOptions, wide: bool, time: int, height: int = 1) -> dict[str, Any]:
    return {
        "height_offsets": (-height, 0, height) if wide else 0,
        "time_offsets": (-time, 0, time) if wide else 0,
        "required_time_offsets": 0 if options.allow_zero_padding else None,
        **filter_options(options),
    }


def _relu(layer: Layer, options: _BlockOptions, number: int, value: Value, filters: int) -> Value:
    return layer.keep(
        f".relu{number}",
        "RectifiedLinear",
        value,
        block_dim=filters,
        self_repair_scale=options.self_repair_scale,
        self_repair_lower_threshold=getattr(options, f"self_repair_lower_threshold{number}"),
    )


@dataclass(kw_only=True)
class ResOptions(_BlockOptions):
    height: int = dimension()
    num_filters: int = dimension(0, "Default: the input's")
    height_period: int = frames(1, at_least=1)
    bypass_source: str = setting("noop", choices=("noop", "input", "relu", "batchnorm"))


@register("res-block")
def res_block(layer: Layer, options: ResOptions) -> Value:
    """ReLU and batch norm come before each convolution. The shape stays the same."""
    source, volume = feature_map(layer.read(options.input), options.height, "height")
    if options.num_filters not in (0, volume.z):
        raise InputError(
            f"num-filters={options.num_filters}, but an input of dimension {source.dim} and "
            f"height={volume.y} has {volume.z}"
        )
    value = source
    for number, (after, wide) in enumerate(_stages(options, volume), 1):
        value = _relu(layer, options, number, value, volume.z)
        value = layer.keep(f".batchnorm{number}", "BatchNorm", value, block_dim=volume.z)
        passed = _filter(options, wide, options.time_period, options.height_period)
        value, volume = convolve(layer, f".conv{number}", value, volume, after, **passed), after
    if options.bypass_source == "noop":
        return layer.keep(".noop", "NoOp", add(source, value))
    if options.bypass_source == "input":
        return add(value, source)
    return add(value, layer.node(f".{options.bypass_source}1", volume))


@dataclass(kw_only=True)
class Res2Options(_BlockOptions):
    num_filters: int = dimension()
    height: int = dimension(0, "Stands for height-in and height-out")
    height_in: int = dimension(0)
    height_out: int = dimension(0, "height-in, or about half of it")


@register("res2-block")
def res2_block(layer: Layer, options: Res2Options) -> Value:
    """Batch norm, a scale and offset, and ReLU follow each convolution. The shape may change."""
    height_in, height_out = _heights(options)
    source, first = feature_map(layer.read(options.input), height_in, "height-in")
    last = Volume(1, height_out, options.num_filters)
    every = 1 if height_in == height_out else 2
    if options.time_period % every and not options.num_bottleneck_filters:
        raise InputError("time-period must be even in a block that halves the height")
    bypass = source
    if first != last:
        passed = {"height_offsets": 0, "time_offsets": 0, "height_subsample_out": every}
        passed |= filter_options(options)
        bypass = convolve(layer, ".conv_bypass", source, first, last, **passed)
    value, volume, stages = source, first, _stages(options, last)
    for number, (after, wide) in enumerate(stages, 1):
        stride = every if number == 1 else 1
        passed = _filter(options, wide, options.time_period // stride)
        passed["height_subsample_out"] = stride
        value, volume = convolve(layer, f".conv{number}", value, volume, after, **passed), after
        value = layer.keep(f".batchnorm{number}", "BatchNorm", value, block_dim=after.z)
        value = layer.keep(f".scaleoffset{number}", "ScaleAndOffset", value, block_dim=after.z)
        if number == len(stages):
            value = add(value, bypass)
        value = _relu(layer, options, number, value, after.z)
    return value


def _heights(options: Res2Options) -> tuple[int, int]:
    before, after = options.height_in, options.height_out
    if not (before or after) and options.height:
        return options.height, options.height
    if not (before and after):
        raise InputError("give either height=, or both height-in= and height-out=")
    if before != after and abs(2 * after - before) > 2:
        raise InputError(f"height-out={after} must be height-in={before}, or about half of it")
    return before, after
