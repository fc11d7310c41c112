"""What an objective is made from: a trained model, alignments, a lang directory."""

import logging
from dataclasses import dataclass
from pathlib import Path

from nnetbuild.data.corpus import Corpus
from nnetbuild.errors import InputError
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.parallel.team import Team
from nnetbuild.piecework.kept import KeptWork
from nnetbuild.train.alignments import Alignments

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainedModel:
    """A model whose outputs keep their meaning in further training."""

    transitions: TransitionModel
    directory: ModelDirectory


@dataclass(frozen=True, kw_only=True)
class Sources:
    """What the user gave, beside the data, that says what the network's outputs mean."""

    ali: Path | None = None
    lang: Path | None = None
    trained: TrainedModel | None = None
    fixed_outputs: int = 0  # The network's output dimension, or 0 if that is $num_targets.


def inherited_subsampling(directory: ModelDirectory, wanted: int, usual: int = 1) -> int:
    """Return the frame subsampling factor of a model or of alignments.

    `wanted` is the user's setting, or 0. It may repeat the factor, but not change it. `usual` is
    what such a model has if it records none.
    """
    file = directory.files.subsampling
    if usual > 1 and not directory.recorded_subsampling():
        log.info("%s has no %s; it is taken as %d", directory.root, file.name, wanted or usual)
        return wanted or usual
    factor = directory.read_subsampling()
    if wanted and wanted != factor:
        raise InputError(
            f"the frame_subsampling_factor here is {factor}, not {wanted}", directory.root
        )
    return factor


def require_transcripts(corpus: Corpus) -> None:
    """Raise an InputError if a corpus has no transcripts."""
    if not corpus.has_transcripts:
        raise InputError("there are no transcripts to train on", corpus.path)


@dataclass(frozen=True)
class Material:
    """The data that an objective is made for, and the means to work through all of it."""

    corpus: Corpus
    alignments: Alignments | None  # Those of `Sources.ali`.
    team: Team
    kept: KeptWork
