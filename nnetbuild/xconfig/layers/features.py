"""Layers that prepare the features: fixed transforms, deltas, masking and interleaving."""

from dataclasses import dataclass, replace

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError, quoted
from nnetbuild.settings import setting
from nnetbuild.xconfig.builder import LayerBuilder
from nnetbuild.xconfig.options import LayerOptions, frames, non_negative
from nnetbuild.xconfig.output import Transform
from nnetbuild.xconfig.registry import register
from nnetbuild.xconfig.values import Value, Volume, add, append, offset, scale

_MAX_IDCT_DIM = 4096
_MIN_LIFTER_WEIGHT = 1e-6


@dataclass(kw_only=True)
class _MatrixOptions(LayerOptions):
    dim: int = dimension(0, "Default: the input's")
    affine_transform_file: str | None = setting(None, "Default: the layer's name, with .mat")


@dataclass(kw_only=True)
class FixedAffineOptions(_MatrixOptions):
    """The file and size of a fixed transform, and how it is estimated."""

    delay: int = frames(0, "Of the input against the labels, when the matrix is estimated")
    write_init_config: bool = setting(True, "No effect")


@register("fixed-affine-layer")
def fixed_affine(layer: LayerBuilder, options: FixedAffineOptions) -> Value:
    """Apply a transform, usually LDA, that is read from a file or that training estimates."""
    source = layer.read(options.input)
    file = options.affine_transform_file or f"{layer.name}.mat"
    transform = Transform(
        node=layer.name,
        input_dim=source.dim,
        output_dim=options.dim or source.dim,
        delay=options.delay,
    )
    if file not in layer.expansion.files:
        layer.expansion.transforms.setdefault(file, transform)
    return layer.apply("", "FixedAffine", source, transform.output_dim, matrix=file)


@dataclass(kw_only=True)
class IdctOptions(_MatrixOptions):
    """The file and size of an inverse DCT, and the lifter that it undoes."""

    cepstral_lifter: float = non_negative(22.0, "That of the MFCCs; 0 for none")
    include_in_init: bool = setting(False, "No effect")


@register("idct-layer")
def idct(layer: LayerBuilder, options: IdctOptions) -> Value:
    """Turn MFCCs back into log mel energies."""
    source = layer.read(options.input)
    dim = options.dim or source.dim
    largest_dim = max(source.dim, dim)
    if largest_dim > _MAX_IDCT_DIM:
        raise InputError(
            f"a dimension of {largest_dim:,} is above this layer's limit of {_MAX_IDCT_DIM:,}"
        )
    file = options.affine_transform_file or f"{layer.name}.mat"
    matrix = _idct_matrix(source.dim, dim, options.cepstral_lifter)
    stored = layer.expansion.files.setdefault(file, matrix)
    if file in layer.expansion.transforms or not np.array_equal(stored, matrix):
        raise InputError(
            f"a layer above keeps another matrix in {quoted(file)}; change affine-transform-file"
        )
    return layer.apply("", "FixedAffine", source, dim, matrix=file)


def _idct_matrix(cepstra: int, bins: int, lifter: float) -> Array:
    """Return the matrix, (bins, cepstra + 1), that undoes the lifter and the orthonormal DCT-II.

    The lifter L multiplies cepstrum k by 1 + L/2 sin(pi k / L). The last column is a bias of zero.
    """
    index = np.arange(cepstra)
    basis = np.cos(np.outer(np.arange(bins) + 0.5, index) * np.pi / bins)
    basis *= np.sqrt(np.where(index, 2, 1) / bins)
    if lifter:
        with np.errstate(all="ignore"):
            weights = 1 + lifter / 2 * np.sin(np.pi * index / lifter)
        if not np.all(np.abs(weights) > _MIN_LIFTER_WEIGHT):
            raise InputError(f"cepstral-lifter={lifter:g} erases a cepstrum, so it has no inverse")
        basis /= weights
    return np.pad(basis, ((0, 0), (0, 1))).astype(np.float32)


@register("delta-layer")
def delta(layer: LayerBuilder, options: LayerOptions) -> Value:
    """Append the input's first and second differences to it, and apply batch norm.

    They are x(t+1) - x(t-1), and x(t-2) + x(t+2) - 2 x(t).
    """
    source = layer.read(options.input)
    # As in Kaldi, the inner nodes are named after the input, and not after this layer.
    inner = replace(layer, name=source.node_name())
    # A Sum may give a node only one scale, so each other scale reads a copy.
    copy1 = inner.dim_range("_copy1", source, start=0, dim=source.dim)
    copy2 = inner.dim_range("_copy2", source, start=0, dim=source.dim)
    deltas = add(offset(scale(-1.0, copy1), -1), offset(source, 1))
    delta_deltas = add(offset(source, -2), offset(source, 2), offset(scale(-2.0, copy2), 0))
    appended = inner.apply_same_dim("_2", "NoOp", append(offset(source, 0), deltas, delta_deltas))
    return layer.apply_same_dim("", "BatchNorm", appended)


@dataclass(kw_only=True)
class SpecAugmentOptions(LayerOptions):
    """How much of the frequencies and of the time is masked."""

    freq_max_proportion: float = setting(0.5, above=0, below=1)
    time_zeroed_proportion: float = setting(0.2, above=0, below=1)
    time_mask_max_frames: int = frames(20, at_least=1)
    include_in_init: bool = setting(False, "No effect")


@register("spec-augment-layer")
def spec_augment(layer: LayerBuilder, options: SpecAugmentOptions) -> Value:
    """Mask a band of frequencies and stretches of time, in training."""
    masked = layer.apply_same_dim(
        ".freq-mask",
        "GeneralDropout",
        layer.read(options.input),
        specaugment_max_proportion=options.freq_max_proportion,
    )
    return layer.apply_same_dim(
        ".time-mask",
        "SpecAugmentTimeMask",
        masked,
        zeroed_proportion=options.time_zeroed_proportion,
        time_mask_max_frames=options.time_mask_max_frames,
    )


@dataclass(kw_only=True)
class CombineOptions(LayerOptions):
    """The height of two or three feature maps, and the filters of each."""

    height: int = dimension()
    num_filters1: int = dimension()
    num_filters2: int = dimension()
    num_filters3: int = dimension(0, at_least=0)


@register("combine-feature-maps-layer")
def combine_feature_maps(layer: LayerBuilder, options: CombineOptions) -> Value:
    """Interleave appended maps of (height, filters) into one that has all their filters."""
    source = layer.read(options.input)
    height = options.height
    filters = np.array([options.num_filters1, options.num_filters2, options.num_filters3])
    volume = Volume(x=1, y=height, z=int(filters.sum()))
    if volume.dim != source.dim:
        raise InputError(
            f"height={height} times {volume.z} filters is {volume.dim}, "
            f"but the input has dimension {source.dim}"
        )
    map_ends = height * filters.cumsum()
    columns_by_map = np.split(np.arange(source.dim), map_ends[:-1])
    interleaved = np.hstack([columns.reshape(height, -1) for columns in columns_by_map])
    column_map = tuple(interleaved.ravel().tolist())
    return layer.apply("", "Permute", source, volume, column_map=column_map)
