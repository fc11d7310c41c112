"""Which features a network is trained on, and how they are normalized."""

import logging
from dataclasses import replace

from nnetbuild.data.corpus import Corpus
from nnetbuild.data.stored_features import StoredFeatures
from nnetbuild.features.online_cmvn import OnlineNormalization
from nnetbuild.features.options import CmvnOptions, FeatureOptions
from nnetbuild.features.pipeline import Normalization
from nnetbuild.model_dir.cmvn_files import read_normalization
from nnetbuild.train.settings import TrainSettings
from nnetbuild.train.start import Outline

log = logging.getLogger(__name__)

_DEFAULT_DIM = 40


def feature_dim(corpus: Corpus, options: FeatureOptions | None) -> int:
    """Return `$feat_dim`: that of the stored features, or else of those that will be computed."""
    if not corpus.has_features:
        return options.dim if options else _DEFAULT_DIM
    matrices = map(StoredFeatures().read, corpus.utterances)
    return next((matrix.shape[1] for matrix in matrices if len(matrix)), 1)


def choose_features(outline: Outline) -> FeatureOptions:
    """Return the features to compute when the user names none: a model's, or log mel filters."""
    dim = outline.input_dim or _DEFAULT_DIM
    if outline.directory:
        return outline.directory.read_feature_options(dim)
    log.info("computing %d log mel filters; --mfcc-config or --fbank-config chooses others", dim)
    return FeatureOptions(num_mel_bins=dim)


def choose_cmvn(settings: TrainSettings, outline: Outline) -> Normalization:
    """Return the normalization. A trained model keeps the one it knows, unless told otherwise."""
    inherited = read_normalization(outline.directory.files) if outline.directory else CmvnOptions()
    means = inherited.norm_means if settings.norm_means is None else settings.norm_means
    variances = inherited.norm_vars if settings.norm_vars is None else settings.norm_vars
    if isinstance(inherited, OnlineNormalization):
        options = replace(inherited.options, norm_means=means, norm_vars=variances)
        return replace(inherited, options=options)
    return replace(inherited, norm_means=means, norm_vars=variances)
