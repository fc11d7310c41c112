"""3D convolution and max pooling, which take their input's sizes from the layer before."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.settings import setting
from nnetbuild.xconfig.builder import LayerBuilder
from nnetbuild.xconfig.layers.convolution import FilterOptions, filter_options
from nnetbuild.xconfig.layers.modifiers import ModifierOptions, apply_modifier
from nnetbuild.xconfig.registry import MODIFIERS, register
from nnetbuild.xconfig.values import Value, Volume


@dataclass(kw_only=True)
class _VolumeOptions(ModifierOptions):
    input_x_dim: int = dimension(0, "Default: worked out")
    input_y_dim: int = dimension(0, "Default: worked out")
    input_z_dim: int = dimension(0, "Default: worked out")
    input_vectorization_order: str | None = setting(
        None, "Default: worked out", choices=("zyx", "yzx")
    )


def _input_volume(source: Value, options: _VolumeOptions) -> Volume:
    """Return the sizes that are given, with the others taken from `source` or its dimension."""
    given = {"x": options.input_x_dim, "y": options.input_y_dim, "z": options.input_z_dim}
    given = {axis: size for axis, size in given.items() if size}
    if source.volume is None and len(given) < 2:
        raise InputError(
            "the parts of the input have different shapes, so they do not form a volume; "
            "give two of input-x-dim, input-y-dim and input-z-dim"
        )
    inherited = source.volume or Volume(x=1, y=source.dim, z=1)

    sizes = dict(given)
    # x and then z are inherited while another size is still open. The last is what remains.
    for axis in "xz":
        if len(sizes) < 2:
            sizes.setdefault(axis, getattr(inherited, axis))
    remaining = max(1, source.dim // math.prod(sizes.values()))
    volume = Volume(
        x=sizes.get("x", remaining), y=sizes.get("y", remaining), z=sizes.get("z", remaining)
    )
    if volume.dim != source.dim:
        spelled = " ".join(f"input-{axis}-dim={size}" for axis, size in given.items())
        raise InputError(
            f"{spelled} does not fit the input, which has dimension {source.dim} "
            f"({inherited.x} x {inherited.y} x {inherited.z})"
        )
    # A flat row that is split into planes is features followed by their deltas.
    order = "yzx" if volume.z > 1 and inherited.z == 1 else inherited.order
    return replace(volume, order=options.input_vectorization_order or order)


def _apply_type_words(
    layer: LayerBuilder, options: _VolumeOptions, apply_core: Callable[[Value, Volume], Value]
) -> Value:
    """Apply the words of the layer's type in order, with `apply_core` for conv3d or maxpool."""
    value = layer.read(options.input)
    volume = _input_volume(value, options)
    value = replace(value, volume=volume)
    for word in layer.type_words:
        # A modifier's blocks lie within one x slice, so overlapping windows share its result.
        slice_dim = volume.y * volume.z
        if word == "renorm":
            value = layer.apply_same_dim(
                ".renorm", "Normalize", value, block_dim=slice_dim, target_rms=options.target_rms
            )
        elif word in MODIFIERS:
            block_dim = volume.z if volume.order == "zyx" else slice_dim
            value = apply_modifier(layer, options, word, value, block_dim)
        else:
            value = apply_core(value, volume)
            volume = value.volume or volume
    return value


def _num_positions(
    axis: str, size: int, *, label: str, extent: int, stride: int, pad: int = 0
) -> int:
    """Return how many windows of `extent` fit along an axis. Messages call the extent `label`."""
    padded_size = size + 2 * pad
    if extent > padded_size:
        problem = f"{label}={extent} is larger than the input's {axis} size of {size}"
        if pad:
            problem += f", with {pad} of padding on each side"
        if axis == "x":
            problem += "; splice more frames, as in input=Append(-2,-1,0,1,2)"
        raise InputError(problem)
    return 1 + (padded_size - extent) // stride


@dataclass(kw_only=True)
class Conv3dOptions(FilterOptions, _VolumeOptions):
    """The number of filters, and their size, stride and padding along each axis."""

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


@register("conv3d-layer", "conv3d-relu-layer", "conv3d-relu-batchnorm-layer", cores=("conv3d",))
def conv3d(layer: LayerBuilder, options: Conv3dOptions) -> Value:
    """Apply a CuDNN3DConvolutionComponent among the modifiers in the layer's type."""
    return _apply_type_words(layer, options, partial(_convolve, layer, options))


def _convolve(layer: LayerBuilder, options: Conv3dOptions, source: Value, volume: Volume) -> Value:
    geometry: dict[str, int | None] = {}
    positions = {}
    for axis in "xyz":
        size = getattr(volume, axis)
        extent = getattr(options, f"filt_{axis}_dim") or size
        stride = getattr(options, f"filt_{axis}_step")
        pad = getattr(options, f"pad_{axis}_dim")
        positions[axis] = _num_positions(
            axis, size, label=f"filt-{axis}-dim", extent=extent, stride=stride, pad=pad
        )
        geometry[f"input_{axis}_dim"] = size
        geometry[f"filt_{axis}_dim"] = extent
        geometry[f"filt_{axis}_step"] = stride
        geometry[f"pad_{axis}_dim"] = pad or None
    return layer.apply(
        ".conv",
        "CuDNN3DConvolution",
        source,
        Volume(x=positions["x"], y=positions["y"], z=positions["z"] * options.num_filters),
        **geometry,
        num_filters=options.num_filters,
        input_vectorization_order=volume.order,
        **filter_options(options),
    )


@dataclass(kw_only=True)
class MaxpoolOptions(_VolumeOptions):
    """The size and stride of a pool along each axis."""

    pool_x_size: int = dimension(1)
    pool_y_size: int = dimension(1)
    pool_z_size: int = dimension(1)
    pool_x_step: int = dimension(0, "Default: pool-x-size")
    pool_y_step: int = dimension(0, "Default: pool-y-size")
    pool_z_step: int = dimension(0, "Default: pool-z-size")


@register("maxpool-layer", "maxpool-relu-batchnorm-layer", cores=("maxpool",))
def maxpool(layer: LayerBuilder, options: MaxpoolOptions) -> Value:
    """Apply a MaxpoolingComponent among the modifiers in the layer's type."""
    return _apply_type_words(layer, options, partial(_pool, layer, options))


def _pool(layer: LayerBuilder, options: MaxpoolOptions, source: Value, volume: Volume) -> Value:
    geometry: dict[str, int] = {}
    positions = {}
    # The component's z is the fastest axis, so in a yzx row it plays the part of y.
    for axis, component_axis in zip(reversed(volume.order), "xyz", strict=True):
        size = getattr(volume, axis)
        extent = getattr(options, f"pool_{axis}_size")
        stride = getattr(options, f"pool_{axis}_step") or extent
        positions[axis] = _num_positions(
            axis, size, label=f"pool-{axis}-size", extent=extent, stride=stride
        )
        geometry[f"input_{component_axis}_dim"] = size
        geometry[f"pool_{component_axis}_size"] = extent
        geometry[f"pool_{component_axis}_step"] = stride
    pooled = Volume(positions["x"], positions["y"], positions["z"], volume.order)
    return layer.apply(".maxpool", "Maxpooling", source, pooled, **geometry)
