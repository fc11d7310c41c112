"""Features paired with their labels and targets, all checked before the first step."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.batches import Batches
from nnetbuild.data.buckets import Bucketer
from nnetbuild.data.chunks import Chunker
from nnetbuild.data.corpus import Corpus, Utterance
from nnetbuild.data.held_out import held_out_ids
from nnetbuild.data.masking import Masking
from nnetbuild.errors import InputError, located, some_of
from nnetbuild.features.ivector.tables import Track
from nnetbuild.features.sources import CorpusFeatures
from nnetbuild.parallel.team import Team
from nnetbuild.progress import tracked
from nnetbuild.train.objectives.base import Objective
from nnetbuild.train.scratch import Scratch, Stored
from nnetbuild.train.settings import TrainSettings

log = logging.getLogger(__name__)

SKIPPED_FILE = "skipped.txt"
_PROBLEMS_SHOWN = 10


@dataclass(frozen=True, slots=True)
class Example:
    utterance: Utterance
    length: int  # In output frames.
    labels: Stored  # The aligned pdf of each, if there are alignments.
    target: Stored


class _Checked(NamedTuple):
    length: int
    labels: Array
    target: Array
    digest: bytes


class Examples:
    def __init__(
        self,
        corpus: Corpus,
        features: CorpusFeatures,
        objective: Objective,
        scratch: Scratch,
        team: Team,
    ) -> None:
        self.objective, self.ivectors = objective, features.pipeline.ivectors
        self._features, self._scratch = features, scratch
        self.all: list[Example] = []
        self.skipped: list[str] = []  # Each names an utterance and the reason.
        self._digest = hashlib.sha256()
        alignments = objective.alignments
        utterances = alignments.utterances if alignments else corpus.utterances
        self.shards_at_once = corpus.shards.count_to_mix() if corpus.shards else 0
        results = tracked(team.map(self._check, utterances), "checking", len(utterances))
        for utterance, result in zip(utterances, results, strict=True):
            if isinstance(result, str):
                self.skipped.append(result)
                continue
            stored = scratch.add(result.labels), scratch.add(result.target)
            self.all.append(Example(utterance, result.length, *stored))
            self._digest.update(result.digest)
        self._report(corpus, len(utterances))
        if alignments:
            unaligned = (u for u in corpus.utterances if u not in alignments)
            self.skipped += (f"{u.subject}: it has no alignment" for u in unaligned)

    @property
    def digest(self) -> str:
        """By which a resumed run knows its data."""
        return self._digest.hexdigest()

    def load(self, example: Example) -> tuple[Array, Array]:
        return self._features.frames(example.utterance), self._scratch[example.labels]

    def target(self, example: Example) -> Array:
        return self._scratch[example.target]

    def whole(self, example: Example) -> tuple[tuple[Array, Array], Array, dict[str, Array]]:
        """Its labels and target, its features, and the further inputs that decoding would give."""
        inputs = self._features.inputs(example.utterance)
        return (self._scratch[example.labels], self.target(example)), inputs.frames, inputs.vectors

    def track(self, example: Example) -> Track:
        utterance = example.utterance
        return self.ivectors.track(utterance.id, example.length, utterance.speaker)

    def _check(self, utterance: Utterance) -> _Checked | str:
        """A string says why the utterance is left out."""
        objective, features = self.objective, self._features.frames(utterance)
        frames, labels = len(features), np.zeros(0, int)
        if alignments := objective.alignments:
            pdfs = alignments.transitions.pdf_of[alignments.of(utterance, frames)]
            labels = pdfs[np.arange(0, frames, objective.subsampling) // alignments.subsampling]
        try:
            if not frames:
                raise InputError("it has no frames")
            target = objective.target(utterance, frames)
        except InputError as error:
            if error.where:
                raise
            return f"{utterance.subject}: {error}"
        integers = np.concatenate([labels, target]).astype("<i4")
        digest = hashlib.sha256(utterance.id.encode() + features.tobytes() + integers.tobytes())
        if self.ivectors:
            with located(utterance.place, utterance.subject):
                track = self.ivectors.track(utterance.id, frames, utterance.speaker)
            digest.update(track.rows.tobytes() + str(track.period).encode())
        return _Checked(-(-frames // objective.subsampling), labels, target, digest.digest())

    def _report(self, corpus: Corpus, total: int) -> None:
        if 2 * len(self.skipped) > total:
            raise InputError(
                f"{len(self.skipped)} of {total} utterances cannot be trained on; the first is "
                f"{self.skipped[0]}",
                corpus.path,
            )
        for problem in self.skipped[:_PROBLEMS_SHOWN]:
            log.warning("%s", problem)
        if self.skipped:
            log.warning(
                "%d of %d utterances are left out; %s lists them",
                *(len(self.skipped), total, SKIPPED_FILE),
            )
        unknown = ((e.utterance.id, self.objective.unknown_words(e.utterance)) for e in self.all)
        if named := [f"{key} ({some_of(words)})" for key, words in unknown if words]:
            log.warning(
                "%d of %d utterances have unknown words, which are trained as the lexicon's oov "
                "word: %s",
                *(len(named), total, some_of(named, _PROBLEMS_SHOWN)),
            )


def batches_of(
    examples: Examples, chosen: Sequence[Example], settings: TrainSettings, context: tuple[int, int]
) -> Batches[Any]:
    stride, subsampling = settings.label_stride, examples.objective.subsampling
    at_once = examples.shards_at_once
    common: dict[str, Any] = {
        "lengths": [example.length for example in chosen],
        "load": lambda index: examples.load(chosen[index]),
        "width": -(-settings.chunk_width // (stride * subsampling)) * stride,
        "stride": stride,
        "context": context,
        "batch_size": settings.minibatch_size,
        "masking": Masking(
            settings.frequency_mask,
            settings.time_mask,
            settings.mask_count,
            settings.frequency_warp,
        ),
        "subsampling": subsampling,
        "ivectors": (lambda index: examples.track(chosen[index]).at) if examples.ivectors else None,
        "extra_context": (settings.chunk_left_context, settings.chunk_right_context),
        "shards": [example.utterance.shard for example in chosen if at_once],
        "shards_at_once": at_once,
    }
    if not examples.objective.is_sequential:
        return Chunker(**common)
    return Bucketer(
        **common,
        target=lambda index: examples.target(chosen[index]),
        shortest_first=settings.shortest_first,
    )


def hold_out(examples: Sequence[Example], fraction: float) -> tuple[list[Example], list[Example]]:
    """Split into training and held-out examples, the same way for every seed.

    Perturbed copies of a held-out utterance are in neither.
    """
    chosen = held_out_ids([example.utterance for example in examples], fraction)
    training, held_out = [], {}
    for example in examples:
        utterance = example.utterance
        original = utterance.copy_of or utterance.id
        if original not in chosen:
            training.append(example)
        elif original not in held_out or not utterance.copy_of:
            held_out[original] = example
    return training, list(held_out.values())
