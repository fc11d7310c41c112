"""A network and settings that suit the amount and the kind of speech in a corpus."""

from collections.abc import Iterator
from math import inf
from typing import Any, NamedTuple

from nnetbuild.prepare.survey import Survey

_SPEEDS = [0.9, 1.0, 1.1]
_MOST_PERTURBED_HOURS = 300
_MOST_DOUBLED_HOURS = 200  # Up to this size, more epochs make up for a lack of perturbed copies.

_WIDEBAND_RATE = 16000
_WIDEBAND_FEATURES = {"sample_frequency": _WIDEBAND_RATE, "num_mel_bins": 40, "high_freq": -400}
_TELEPHONE_FEATURES = {"sample_frequency": 8000, "num_mel_bins": 30, "high_freq": -200}
_TELEPHONE_SECONDS_IN_AN_HOUR = 360  # With more narrowband speech, the model is a telephone model.

_FRAMES_IN_AN_HOUR = 360_000
_LONGEST_CHUNK = 300  # Frames.
_MINIBATCH_FRAMES = 4000  # For each `_MINIBATCH_DIM` of the network's dimension.
_MINIBATCH_DIM = 512
_SMALLEST_MINIBATCH = 4  # Chunks.
_FEWEST_STEPS_IN_AN_EPOCH = 100

# In place of the speaker's mean, which a stream does not have, the network meets many conditions.
_AUGMENTATION = {
    "norm_means": False,
    "gain": 15,
    "colouring": 1,
    "lowest_snr": 15,
    "frequency_warp": 1.5,
    "frequency_mask": 5,
}

_NARROWEST_FOR_BF16 = 512  # Below it, building kernels for each length costs what they save.
_MOST_SHALLOW_LAYERS = 6  # A deeper TDNN starts with layers that look at every frame.


class Size(NamedTuple):
    """A factorized TDNN and its training, for up to `hours` of speech."""

    hours: float
    filters: tuple[int, ...]  # Of each convolution in front of it.
    dim: int
    bottleneck: int
    layers: int
    l2: float
    epochs: int
    rate: float
    phone_lm_order: int


_SIZES = (
    Size(0.5, (16, 32), 192, 48, layers=4, l2=0.03, epochs=12, rate=0.004, phone_lm_order=1),
    Size(2, (24, 32), 256, 64, layers=5, l2=0.03, epochs=8, rate=0.004, phone_lm_order=1),
    Size(20, (32, 32, 64, 64), 512, 96, layers=7, l2=0.03, epochs=7, rate=25e-4, phone_lm_order=4),
    Size(200, (64,) * 4, 1024, 128, layers=10, l2=0.01, epochs=6, rate=0.001, phone_lm_order=4),
    Size(inf, (128,) * 4, 1536, 160, layers=13, l2=0.008, epochs=4, rate=0.001, phone_lm_order=4),
)


def size_for(hours: float) -> Size:
    """Return the smallest size that is meant for this much speech."""
    return next(size for size in _SIZES if hours <= size.hours)


def recipe_sections(training: Survey, size: Size) -> dict[str, Any]:
    """Return a recipe's section `train`, after `features` and `perturb` where they apply."""
    has_audio = not training.corpus.has_features
    is_perturbed = has_audio and training.hours <= _MOST_PERTURBED_HOURS
    doubles_epochs = not is_perturbed and size.hours <= _MOST_DOUBLED_HOURS
    sections: dict[str, Any] = {}
    if has_audio:
        sections["features"] = _feature_settings(training)
    if is_perturbed:
        sections["perturb"] = {"speeds": _SPEEDS}
    copies = len(_SPEEDS) if is_perturbed else 1
    sections["train"] = {
        "objective": "lfmmi",
        "phone_lm_order": size.phone_lm_order,
        "epochs": 2 * size.epochs if doubles_epochs else size.epochs,
        "minibatch_size": _minibatch_size(training, size, copies),
        "learning_rate": size.rate,
    }
    if size.dim >= _NARROWEST_FOR_BF16:
        sections["train"]["precision"] = "auto"
    if has_audio:
        sections["train"] |= _AUGMENTATION
    return sections


def _feature_settings(training: Survey) -> dict[str, int]:
    """Return features of the band that nearly all the speech has."""
    narrowband_seconds = sum(
        seconds for rate, seconds in training.seconds_by_rate.items() if rate < _WIDEBAND_RATE
    )
    is_telephone = narrowband_seconds > _TELEPHONE_SECONDS_IN_AN_HOUR * training.hours
    return _TELEPHONE_FEATURES if is_telephone else _WIDEBAND_FEATURES


def _minibatch_size(training: Survey, size: Size, copies: int) -> int:
    """Return the chunks in a minibatch: more for a wide network, fewer for a small corpus."""
    frames = _FRAMES_IN_AN_HOUR * training.hours
    chunk_frames = min(frames / max(len(training.usable), 1), _LONGEST_CHUNK)
    minibatch_frames = min(
        _MINIBATCH_FRAMES * max(1, size.dim // _MINIBATCH_DIM),
        copies * frames / _FEWEST_STEPS_IN_AN_EPOCH,
    )
    return max(_SMALLEST_MINIBATCH, round(minibatch_frames / chunk_frames))


def xconfig_lines(size: Size, *, reads_filters: bool) -> Iterator[str]:
    """Yield the lines of a factorized TDNN, with one output for LF-MMI and one to regularize it.

    If it `reads_filters`, and not features of an unknown kind, convolutions come first.
    """
    l2 = f"l2-regularize={size.l2}"
    yield "input name=input dim=$feat_dim"
    yield "batchnorm-component name=input-norm"
    strides = [3] * size.layers
    if reads_filters:
        yield from (f"{line} {l2}" for line in _convolution_lines(size))
        yield f"relu-batchnorm-layer name=tdnn1 dim={size.dim} {l2}"
    else:
        yield f"relu-batchnorm-layer name=tdnn1 input=Append(-2,-1,0,1,2) dim={size.dim} {l2}"
        if size.layers > _MOST_SHALLOW_LAYERS:
            strides = [1, 1, 0, *strides[1:]]

    dims = f"dim={size.dim} bottleneck-dim={size.bottleneck}"
    for number, stride in enumerate(strides, start=2):
        yield f"tdnnf-layer name=tdnnf{number} {dims} time-stride={stride} {l2}"

    small_dim = 3 * size.bottleneck // 2
    yield f"linear-component name=prefinal-l dim={small_dim} orthonormal-constraint=-1 {l2}"
    outputs = {
        "chain": "name=output include-log-softmax=false",
        "xent": "name=output-xent learning-rate-factor=5",
    }
    dims = f"small-dim={small_dim} big-dim={size.dim}"
    for head, output in outputs.items():
        yield f"prefinal-layer name=prefinal-{head} input=prefinal-l {dims} {l2}"
        yield f"output-layer {output} dim=$num_targets l2-regularize={size.l2 / 2}"


def _convolution_lines(size: Size) -> Iterator[str]:
    """Yield convolutions that halve the height twice. Only the first reads every frame."""
    for index, filters in enumerate(size.filters):
        offsets = "time-offsets=-3,0,3 height-offsets=-1,0,1"
        if not index:
            offsets = "time-offsets=-3,-2,-1,0,1,2,3 height-offsets=-2,-1,0,1,2"
        subsampling = 2 if index in (0, len(size.filters) // 2) else 1
        yield (
            f"conv-relu-batchnorm-layer name=cnn{index + 1} num-filters-out={filters} "
            f"height-subsample-out={subsampling} {offsets}"
        )
