"""The i-vectors that a network is trained on, from an extractor."""

from pathlib import Path

from nnetbuild.data.corpus import Corpus
from nnetbuild.features.ivector.extraction import IvectorJob, extract_ivectors
from nnetbuild.features.ivector.online import OnlineExtractor
from nnetbuild.features.ivector.options import IvectorTableOptions
from nnetbuild.model_dir.extractor import ExtractorDirectory
from nnetbuild.parallel.team import Team
from nnetbuild.train.feature_choice import feature_dim

# As in Kaldi, speakers start afresh often, so that the network learns to meet new ones.
_TRAINING_TABLE = IvectorTableOptions(utts_per_spk_max=2)


def extract_for_training(
    corpus: Corpus, extractor: ExtractorDirectory, directory: Path, team: Team
) -> None:
    """Write a directory of online i-vectors for a training corpus that has features."""
    job = IvectorJob(
        online=OnlineExtractor(extractor.read_for_features(feature_dim(corpus, None))),
        extractor_id=extractor.read_id(),
        table=_TRAINING_TABLE,
    )
    extract_ivectors(corpus, directory, job, team)
