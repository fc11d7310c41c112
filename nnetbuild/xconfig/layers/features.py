"""Layers that prepare the features: fixed transforms, deltas, masking and interleaving."""

from dataclasses import dataclass, replace

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError, quoted
from nnetbuild.settings import setting
from nnetbuild.xconfig.layer import Layer
from nnetbuild.xconfig.options import LayerOptions, amount, frames
from nnetbuild.xconfig.output import Transform
from nnetbuild.xconfig.registry import register
from nnetbuild.xconfig.values import Value, Volume, add, append, offset, scale

_MAX_IDCT_DIM = 4096


@dataclass(kw_only=True)
class _MatrixOptions(LayerOptions):
    dim: int = dimension(0, "Default: the input's")
    affine_transform_file: str | None = setting(None, "Default: the layer's name, with .mat")


@dataclass(kw_only=True)
class FixedAffineOptions(_MatrixOptions):
    delay: int = frames(0, "Of the input against the labels, when the matrix is estimated")
    write_init_config: bool = setting(True, "No effect")


@register("fixed-affine-layer")
def fixed_affine(layer: Layer, options: FixedAffineOptions) -> Value:
    """A transform that is read from a file, usually LDA."""
    source = layer.read(options.input)
    file = options.affine_transform_file or f"{layer.name}.mat"
    transform = Transform(layer.name, source.dim, options.dim or source.dim, options.delay)
    if file not in layer.expansion.files:
        layer.expansion.transforms.setdefault(file, transform)
    return layer.apply("", "FixedAffine", source, transform.output_dim, matrix=file)


@dataclass(kw_only=True)
class IdctOptions(_MatrixOptions):
    cepstral_lifter: float = amount(22.0, "That of the MFCCs; 0 for none")
    include_in_init: bool = setting(False, "No effect")


@register("idct-layer")
def idct(layer: Layer, options: IdctOptions) -> Value:
    """Turns MFCCs back into log mel energies."""
    source = layer.read(options.input)
    dim = options.dim or source.dim
    if max(source.dim, dim) > _MAX_IDCT_DIM:
        raise InputError(
            f"a dimension of {max(source.dim, dim):,} is above this layer's limit of "
            f"{_MAX_IDCT_DIM:,}"
        )
    file = options.affine_transform_file or f"{layer.name}.mat"
    matrix = _idct_matrix(source.dim, dim, options.cepstral_lifter)
    first = layer.expansion.files.setdefault(file, matrix)
    if file in layer.expansion.transforms or not np.array_equal(first, matrix):
        raise InputError(
            f"a layer above keeps another matrix in {quoted(file)}; change affine-transform-file"
        )
    return layer.apply("", "FixedAffine", source, dim, matrix=file)


def _idct_matrix(cepstra: int, bins: int, lifter: float) -> Array:
    """Undoes the lifter and the orthonormal DCT-II. The last column is a bias of zero."""
    index = np.arange(cepstra)
    basis = np.cos(np.outer(np.arange(bins) + 0.5, index) * np.pi / bins)
    basis *= np.sqrt(np.where(index, 2, 1) / bins)
    if lifter:
        with np.errstate(all="ignore"):
            weights = 1 + lifter / 2 * np.sin(np.pi * index / lifter)
        if not np.all(np.abs(weights) > 1e-6):
            raise InputError(f"cepstral-lifter={lifter:g} erases a cepstrum, so it has no inverse")
        basis /= weights
    return np.pad(basis, ((0, 0), (0, 1))).astype(np.float32)


@register("delta-layer")
def delta(layer: Layer, options: LayerOptions) -> Value:
    """The input and its first and second differences, with batch norm."""
    source = layer.read(options.input)
    # A Sum may give a node only one scale, so each other scale reads a copy.
    helper = replace(layer, name=source.node_name())
    one, two = (helper.columns(suffix, source, 0, source.dim) for suffix in ("_copy1", "_copy2"))
    first = add(offset(scale(-1.0, one), -1), offset(source, 1))
    second = add(offset(source, -2), offset(source, 2), offset(scale(-2.0, two), 0))
    return layer.keep(
        "", "BatchNorm", helper.keep("_2", "NoOp", append(offset(source, 0), first, second))
    )


@dataclass(kw_only=True)
class SpecAugmentOptions(LayerOptions):
    freq_max_proportion: float = setting(0.5, above=0, below=1)
    time_zeroed_proportion: float = setting(0.2, above=0, below=1)
    time_mask_max_frames: int = frames(20, at_least=1)
    include_in_init: bool = setting(False, "No effect")


@register("spec-augment-layer")
def spec_augment(layer: Layer, options: SpecAugmentOptions) -> Value:
    """Masks a band of frequencies and stretches of time, in training."""
    masked = layer.keep(
        ".freq-mask",
        "GeneralDropout",
        layer.read(options.input),
        specaugment_max_proportion=options.freq_max_proportion,
    )
    return layer.keep(
        ".time-mask",
        "SpecAugmentTimeMask",
        masked,
        zeroed_proportion=options.time_zeroed_proportion,
        time_mask_max_frames=options.time_mask_max_frames,
    )


@dataclass(kw_only=True)
class CombineOptions(LayerOptions):
    height: int = dimension()
    num_filters1: int = dimension()
    num_filters2: int = dimension()
    num_filters3: int = dimension(0, at_least=0)


@register("combine-feature-maps-layer")
def combine_feature_maps(layer: Layer, options: CombineOptions) -> Value:
    """Interleaves appended (height, filters) maps into one."""
    source, height = layer.read(options.input), options.height
    filters = np.array([options.num_filters1, options.num_filters2, options.num_filters3])
    volume = Volume(1, height, int(filters.sum()))
    if volume.dim != source.dim:
        raise InputError(
            f"height={height} times {volume.z} filters is {volume.dim}, "
            f"but the input has dimension {source.dim}"
        )
    maps = np.split(np.arange(source.dim), height * filters.cumsum()[:-1])
    columns = np.hstack([columns.reshape(height, -1) for columns in maps])
    return layer.apply("", "Permute", source, volume, column_map=tuple(columns.ravel().tolist()))
