"""From a corpus to a directory of online i-vectors, as Kaldi's extract_ivectors_online.sh."""

import hashlib
import logging
import math
import pickle
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from nnetbuild.arrays import Array
from nnetbuild.data.corpus import Corpus, Utterance
from nnetbuild.errors import InputError
from nnetbuild.features.ivector.online import NEW_SPEAKER, OnlineExtractor
from nnetbuild.features.ivector.options import IvectorTableOptions
from nnetbuild.features.ivector.tables import EXTRACTOR_ID_FILE, PERIOD_FILE, SCRIPT_FILE
from nnetbuild.features.options import FeatureOptions
from nnetbuild.features.sources import PlainFeatures
from nnetbuild.io.atomic import owned_directory, write_lines
from nnetbuild.io.tables import write_archive
from nnetbuild.parallel.team import Team
from nnetbuild.piecework.kept import keeping_work
from nnetbuild.piecework.sharing import Task, results_of

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class IvectorJob:
    """How the i-vectors of a corpus are computed."""

    online: OnlineExtractor
    extractor_id: str
    features: FeatureOptions | None = None  # For a corpus of audio.
    table: IvectorTableOptions = field(default_factory=IvectorTableOptions)

    def digest(self) -> str:
        """Return a digest of the options and of the extractor's parameters."""
        return hashlib.sha256(pickle.dumps(self)).hexdigest()


class _SpeakerFollower:
    """Computes the i-vectors of one run of a speaker's utterances after another, on one worker."""

    def __init__(self, job: IvectorJob, team: Team) -> None:
        self._job = job
        self._features = PlainFeatures(job.features)

    def __call__(self, utterances: Sequence[Utterance]) -> list[Array]:
        speaker = NEW_SPEAKER
        ivectors = []
        for utterance in utterances:
            piece = self._job.online.start(speaker)
            ivectors.append(piece.run(self._checked_features(utterance)))
            speaker = piece.speaker_state()
        return ivectors

    def _checked_features(self, utterance: Utterance) -> Array:
        features = self._features.read(utterance)
        dim = self._job.online.extractor.front_end.feature_dim
        if len(features) and features.shape[1] != dim:
            raise InputError(
                f"{utterance.subject}: the features have dimension {features.shape[1]}, "
                f"but the extractor takes {dim}",
                utterance.place,
            )
        return features


def extract_ivectors(corpus: Corpus, directory: Path, job: IvectorJob, team: Team) -> None:
    """Write a directory that `--online-ivector-dir` takes."""
    directory = directory.absolute()
    script = directory / SCRIPT_FILE
    archive = script.with_suffix(".ark")
    runs = speaker_runs(corpus.utterances, job.table.utts_per_spk_max)
    num_rows = 0
    task = Task(
        name="i-vectors",
        settings=job.digest(),
        make_function=partial(_SpeakerFollower, job),
        result_type=list[Array],
    )
    with (
        owned_directory(directory),
        keeping_work(directory) as kept,
        threadpool_limits(1, user_api="blas"),  # The products are too small to share.
        write_archive(archive, script, compress=job.table.compress, sort_script=True) as add,
    ):
        for run, ivectors in zip(runs, results_of(task, runs, team, kept), strict=True):
            for utterance, rows in zip(run, ivectors, strict=True):
                if not len(rows):
                    log.warning("%s: %s has no frames", utterance.place, utterance.subject)
                add(utterance.id, rows if len(rows) else np.zeros((0, 0), np.float32))
                num_rows += len(rows)
        script.unlink(missing_ok=True)  # An earlier table must never lie beside these two files.
        write_lines(directory / PERIOD_FILE, [str(job.online.options.ivector_period)])
        write_lines(directory / EXTRACTOR_ID_FILE, [job.extractor_id])
    log.info("%d utterances, %d i-vectors", len(corpus.utterances), num_rows)


def speaker_runs(utterances: Sequence[Utterance], longest: int | None) -> list[list[Utterance]]:
    """Return each speaker's utterances, cut into nearly equal runs of at most `longest`."""
    by_speaker = defaultdict(list)
    for utterance in utterances:
        by_speaker[utterance.speaker].append(utterance)
    runs = []
    for spoken in by_speaker.values():
        num_runs = math.ceil(len(spoken) / longest) if longest else 1
        bounds = [number * len(spoken) // num_runs for number in range(num_runs + 1)]
        runs += [spoken[start:end] for start, end in pairwise(bounds)]
    return runs
