"""From a corpus to an i-vector extractor: a PCA, then the UBM, then the model of speakers."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.corpus import Corpus
from nnetbuild.data.stored_features import cmvn_statistics
from nnetbuild.errors import InputError, located
from nnetbuild.features.ivector.extractor import Extractor
from nnetbuild.features.ivector.front_end import FramePairs, FrontEnd
from nnetbuild.features.ivector.options import OnlineIvectorOptions
from nnetbuild.features.ivector.posteriors import pruned_posteriors
from nnetbuild.features.online_cmvn import OnlineCmvn, OnlineCmvnOptions
from nnetbuild.features.options import FeatureOptions
from nnetbuild.features.sources import PlainFeatures
from nnetbuild.features.splicing import Splice, SpliceOptions
from nnetbuild.train.ivector.pca import estimate_pca
from nnetbuild.train.ivector.settings import ExtractorSettings
from nnetbuild.train.ivector.subset import Segment, read_subset
from nnetbuild.train.ivector.subspace import AssignedSegment, train_subspace
from nnetbuild.train.ivector.ubm import train_ubm

log = logging.getLogger(__name__)

# The front end is that of Kaldi's recipes.
_SPLICE = SpliceOptions(left_context=3, right_context=3)
_PCA_DIM = 40
_STRIDE = 2  # Spliced frames overlap so much that every second one is enough.

_MOST_GAUSSIANS = 512
_FRAMES_PER_GAUSSIAN = 2000
_FEWEST_FRAMES_PER_GAUSSIAN = 100
_LARGEST_IVECTOR = 100
_SMALLEST_IVECTOR = 2
_FRAMES_PER_DIMENSION = 5000
_SEGMENTS_PER_DIMENSION = 4


def train_extractor(
    corpus: Corpus,
    settings: ExtractorSettings,
    *,
    features: FeatureOptions | None = None,
    cmvn: OnlineCmvnOptions | None = None,
    seed: int = 0,
) -> Extractor:
    """Return an extractor for the corpus's features, or for these `features` of its audio."""
    random = np.random.default_rng(seed)
    segments = read_subset(corpus, PlainFeatures(features), settings.max_frames, random)
    with located(corpus.path):
        num_gaussians, ivector_dim = _choose_sizes(segments, settings)
        front_end = _train_front_end(segments, cmvn or OnlineCmvnOptions(), settings)
    for_ubm, for_statistics, ends = _take_frames(segments, front_end)
    ubm = train_ubm(for_ubm, num_gaussians, random)

    usual = OnlineIvectorOptions()
    options = replace(usual, posterior_scale=_STRIDE * usual.posterior_scale)
    assigned = [
        AssignedSegment(
            for_statistics[start:end], pruned_posteriors(ubm, for_ubm[start:end], options)
        )
        for start, end in zip([0, *ends], ends, strict=False)
    ]
    del for_ubm
    subspace = train_subspace(assigned, len(ubm.weights), ivector_dim, settings.num_iters, random)
    return Extractor(front_end, ubm, subspace)


def _choose_sizes(segments: Sequence[Segment], settings: ExtractorSettings) -> tuple[int, int]:
    """Return the number of Gaussians and the i-vectors' dimension: as given, or to fit the data."""
    num_frames = sum(len(segment.features) for segment in segments)
    fitting_gaussians = np.clip(num_frames // _FRAMES_PER_GAUSSIAN, 1, _MOST_GAUSSIANS)
    num_gaussians = settings.num_gauss or int(fitting_gaussians)
    needed = num_gaussians * _FEWEST_FRAMES_PER_GAUSSIAN
    if num_frames < needed:
        raise InputError(
            f"there are {num_frames:,} frames to train on, and num-gauss={num_gaussians} needs "
            f"{needed:,}; give more speech or fewer Gaussians"
        )
    supported = min(num_frames // _FRAMES_PER_DIMENSION, len(segments) // _SEGMENTS_PER_DIMENSION)
    fitting_dim = np.clip(supported, _SMALLEST_IVECTOR, _LARGEST_IVECTOR)
    ivector_dim = settings.ivector_dim or int(fitting_dim)
    log.info(
        "%d frames in %d segments, for %d Gaussians and i-vectors of dimension %d",
        num_frames,
        len(segments),
        num_gaussians,
        ivector_dim,
    )
    return num_gaussians, ivector_dim


def _train_front_end(
    segments: Sequence[Segment], cmvn: OnlineCmvnOptions, settings: ExtractorSettings
) -> FrontEnd:
    global_statistics = np.sum([cmvn_statistics(segment.features) for segment in segments], axis=0)

    def spliced_frames() -> Iterator[Array]:
        speakers: dict[str, Array] = {}
        for speaker, features in segments:
            piece = OnlineCmvn(cmvn, global_statistics, speakers.get(speaker))
            yield Splice(_SPLICE).run(piece.run(features))[::_STRIDE]
            speakers[speaker] = piece.speaker_statistics

    return FrontEnd(
        cmvn=cmvn,
        global_statistics=global_statistics,
        splice=_SPLICE,
        transform=estimate_pca(spliced_frames(), _PCA_DIM),
        normalizes_both=settings.online_cmvn_iextractor,
    )


def _take_frames(segments: list[Segment], front_end: FrontEnd) -> tuple[Array, Array, Array]:
    """Return all frames for the UBM, those for the statistics, and where each segment's end.

    The list is emptied on the way, so that the frames take the features' place in memory.
    """
    ends = np.cumsum([len(segment.features[::_STRIDE]) for segment in segments])
    for_ubm = np.empty((ends[-1], len(front_end.transform)), np.float32)
    for_statistics = np.empty_like(for_ubm)
    speakers: dict[str, Array] = {}
    segments.reverse()
    for end in ends:
        speaker, features = segments.pop()
        piece = FramePairs(front_end, speakers.get(speaker))
        pairs = piece.run(features)[::_STRIDE]
        speakers[speaker] = piece.cmvn.speaker_statistics
        for_ubm[end - len(pairs) : end] = pairs[:, 0]
        for_statistics[end - len(pairs) : end] = pairs[:, 1]
    return for_ubm, for_statistics, ends
