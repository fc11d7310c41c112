"""Checking every utterance before the first step, and storing its labels and its target."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.corpus import Utterance
from nnetbuild.errors import InputError, located, some_of
from nnetbuild.features.sources import CorpusFeatures
from nnetbuild.parallel.team import Team
from nnetbuild.piecework.kept import KeptWork
from nnetbuild.piecework.sharing import Task, any_workers, results_of
from nnetbuild.train.objectives.base import Objective
from nnetbuild.train.vector_file import VectorFile, writing_vectors


class Findings(NamedTuple):
    """What checking a list of utterances found."""

    lengths: Array  # Of each, in output frames, or 0 if it is left out.
    skipped: list[str]  # Why each of those is.
    with_unknown_words: list[str]
    digest: str


class _Checked(NamedTuple):
    length: int
    labels: Array
    target: Array
    unknown_words: list[str]
    digest: bytes


def check_utterances(
    utterances: Sequence[Utterance],
    features: CorpusFeatures,
    objective: Objective,
    team: Team,
    kept: KeptWork,
) -> tuple[Findings, VectorFile]:
    """Return the findings, and the labels and then the target of each usable utterance in turn."""
    checker = _Checker(features, objective)
    task = Task(name="checking", make_function=any_workers(checker), result_type=_Checked | str)
    folder = kept.root / "examples"
    check = partial(_check_all, task, utterances, team, kept)
    findings = kept.folder(folder, features.pipeline.dim, Findings, check)
    kept.discard(task.name)
    return findings, VectorFile(folder)


def _check_all(
    task: Task[Utterance, _Checked | str],
    utterances: Sequence[Utterance],
    team: Team,
    kept: KeptWork,
    folder: Path,
) -> Findings:
    lengths = np.zeros(len(utterances), int)
    skipped = []
    with_unknown_words = []
    digest = hashlib.sha256()
    results = results_of(task, utterances, team, kept)
    with writing_vectors(folder) as add:
        for number, (utterance, result) in enumerate(zip(utterances, results, strict=True)):
            if isinstance(result, str):
                skipped.append(f"{utterance.subject}: {result}")
                continue
            lengths[number] = result.length
            add(result.labels)
            add(result.target)
            digest.update(result.digest)
            if result.unknown_words:
                with_unknown_words.append(f"{utterance.id} ({some_of(result.unknown_words)})")
    return Findings(lengths, skipped, with_unknown_words, digest.hexdigest())


@dataclass(frozen=True)
class _Checker:
    features: CorpusFeatures
    objective: Objective

    def __call__(self, utterance: Utterance) -> _Checked | str:
        """Read and check all that an utterance has. A string says why it is left out."""
        objective = self.objective
        features = self.features.frames(utterance)
        frames = len(features)
        labels = self._aligned_pdfs(utterance, frames)
        if not frames:
            return "it has no frames"
        try:
            target = objective.target(utterance, frames)
        except InputError as error:
            if error.where:
                raise
            return str(error)
        return _Checked(
            length=-(-frames // objective.subsampling),
            labels=labels.astype(np.int32),
            target=target.astype(np.int32),
            unknown_words=objective.unknown_words(utterance),
            digest=self._digest_of(utterance, features, np.concatenate([labels, target])),
        )

    def _aligned_pdfs(self, utterance: Utterance, frames: int) -> Array:
        """Return the labels at the objective's frame rate, which need not be the alignments'."""
        alignments = self.objective.alignments
        if not alignments:
            return np.zeros(0, int)
        pdfs = alignments.transitions.pdf_of[alignments.of(utterance, frames)]
        input_frames = np.arange(0, frames, self.objective.subsampling)
        labels: Array = pdfs[input_frames // alignments.subsampling]
        return labels

    def _digest_of(self, utterance: Utterance, features: Array, integers: Array) -> bytes:
        digest = hashlib.sha256(utterance.id.encode())
        digest.update(features.tobytes())
        digest.update(integers.astype("<i4").tobytes())
        if ivectors := self.features.pipeline.ivectors:
            with located(utterance.place, utterance.subject):
                track = ivectors.track(utterance.id, len(features), utterance.speaker)
            digest.update(track.rows.tobytes() + str(track.period).encode())
        return digest.digest()
