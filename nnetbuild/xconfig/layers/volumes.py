"""3D convolution and max pooling, which take their input's sizes from the layer before."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.settings import setting
from nnetbuild.xconfig.layer import Layer
from nnetbuild.xconfig.layers.convolution import FilterOptions, filter_options
from nnetbuild.xconfig.layers.steps import StepOptions, step
from nnetbuild.xconfig.registry import STEPS, register
from nnetbuild.xconfig.values import Value, Volume


@dataclass(kw_only=True)
class _VolumeOptions(StepOptions):
    input_x_dim: int = dimension(0, "Default: worked out")
    input_y_dim: int = dimension(0, "Default: worked out")
    input_z_dim: int = dimension(0, "Default: worked out")
    input_vectorization_order: str | None = setting(
        None, "Default: worked out", choices=("zyx", "yzx")
    )


def _input_volume(value: Value, options: _VolumeOptions) -> Volume:
    """The sizes that are given, with the others taken from the input or its dimension."""
    x, y, z = options.input_x_dim, options.input_y_dim, options.input_z_dim
    known = value.volume
    if known is None and sum(map(bool, (x, y, z))) < 2:
        raise InputError(
            "the parts of the input have different shapes, so they do not form a volume; "
            "give two of input-x-dim, input-y-dim and input-z-dim"
        )
    known = known or Volume(1, value.dim, 1)
    x = x or (value.dim // (y * z) if y and z else known.x) or 1
    z = z or (value.dim // (x * y) if y else known.z) or 1
    y = y or value.dim // (x * z) or 1
    if x * y * z != value.dim:
        sizes = {axis: getattr(options, f"input_{axis}_dim") for axis in "xyz"}
        given = " ".join(f"input-{axis}-dim={size}" for axis, size in sizes.items() if size)
        raise InputError(
            f"{given} does not fit the input, which has dimension {value.dim} "
            f"({known.x} x {known.y} x {known.z})"
        )
    # A flat row that is split into planes is features followed by their deltas.
    order = "yzx" if z > 1 and known.z == 1 else known.order
    return Volume(x, y, z, options.input_vectorization_order or order)


def _chain(layer: Layer, options: _VolumeOptions, core: Callable[[Value, Volume], Value]) -> Value:
    value = layer.read(options.input)
    volume = _input_volume(value, options)
    value = replace(value, volume=volume)
    for word in layer.words:
        if word not in STEPS:
            value = core(value, volume)
            volume = value.volume or volume
            continue
        # Blocks within one x slice let overlapping windows share the result.
        plane = volume.y * volume.z
        if word == "renorm":
            value = layer.keep(
                ".renorm", "Normalize", value, block_dim=plane, target_rms=options.target_rms
            )
        else:
            value = step(layer, options, word, value, volume.z if volume.order == "zyx" else plane)
    return value


def _positions(axis: str, size: int, label: str, extent: int, stride: int, pad: int = 0) -> int:
    if extent > size + 2 * pad:
        padded = f", with {pad} of padding on each side" if pad else ""
        advice = "; splice more frames, as in input=Append(-2,-1,0,1,2)" if axis == "x" else ""
        raise InputError(
            f"{label}={extent} is larger than the input's {axis} size of {size}{padded}{advice}"
        )
    return 1 + (size + 2 * pad - extent) // stride


@dataclass(kw_only=True)
class Conv3dOptions(FilterOptions, _VolumeOptions):
    num_filters: int = dimension()
    filt_x_dim: int = dimension(0, "Default: all of x")
    filt_y_dim: int = dimension(0, "Default: all of y")
    filt_z_dim: int = dimension(0, "Default: all of z")
    filt_x_step: int = dimension(1, aliases=("filt-x-stride",))
    filt_y_step: int = dimension(1, aliases=("filt-y-stride",))
    filt_z_step: int = dimension(1, aliases=("filt-z-stride",))
    pad_x_dim: int = dimension(0, "Zeros on both sides", at_least=0)
    pad_y_dim: int = dimension(0, at_least=0)
    pad_z_dim: int = dimension(0, at_least=0)
    use_natural_gradient: bool = setting(True)


@register("conv3d-layer", "conv3d-relu-layer", "conv3d-relu-batchnorm-layer", chains=("conv3d",))
def conv3d(layer: Layer, options: Conv3dOptions) -> Value:
    """A CuDNN3DConvolutionComponent among the steps in the name."""

    def convolve(value: Value, volume: Volume) -> Value:
        geometry: dict[str, int | None] = {}
        counts = []
        for axis in "xyz":
            size = getattr(volume, axis)
            extent = getattr(options, f"filt_{axis}_dim") or size
            stride, pad = getattr(options, f"filt_{axis}_step"), getattr(options, f"pad_{axis}_dim")
            counts.append(_positions(axis, size, f"filt-{axis}-dim", extent, stride, pad))
            geometry |= {f"input_{axis}_dim": size, f"filt_{axis}_dim": extent}
            geometry |= {f"filt_{axis}_step": stride, f"pad_{axis}_dim": pad or None}
        return layer.apply(
            ".conv",
            "CuDNN3DConvolution",
            value,
            Volume(counts[0], counts[1], counts[2] * options.num_filters),
            **geometry,
            num_filters=options.num_filters,
            input_vectorization_order=volume.order,
            **filter_options(options),
        )

    return _chain(layer, options, convolve)


@dataclass(kw_only=True)
class MaxpoolOptions(_VolumeOptions):
    pool_x_size: int = dimension(1)
    pool_y_size: int = dimension(1)
    pool_z_size: int = dimension(1)
    pool_x_step: int = dimension(0, "Default: pool-x-size")
    pool_y_step: int = dimension(0, "Default: pool-y-size")
    pool_z_step: int = dimension(0, "Default: pool-z-size")


@register("maxpool-layer", "maxpool-relu-batchnorm-layer", chains=("maxpool",))
def maxpool(layer: Layer, options: MaxpoolOptions) -> Value:
    """A MaxpoolingComponent among the steps in the name."""

    def pool(value: Value, volume: Volume) -> Value:
        geometry: dict[str, int] = {}
        counts = {}
        # The component's z is the fastest axis, so in a yzx row it plays the part of y.
        for axis, part in zip(reversed(volume.order), "xyz", strict=True):
            size, extent = getattr(volume, axis), getattr(options, f"pool_{axis}_size")
            stride = getattr(options, f"pool_{axis}_step") or extent
            counts[axis] = _positions(axis, size, f"pool-{axis}-size", extent, stride)
            geometry |= {f"input_{part}_dim": size, f"pool_{part}_size": extent}
            geometry[f"pool_{part}_step"] = stride
        pooled = Volume(counts["x"], counts["y"], counts["z"], volume.order)
        return layer.apply(".maxpool", "Maxpooling", value, pooled, **geometry)

    return _chain(layer, options, pool)
