"""Features paired with their labels and targets, all checked before the first step."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.batches import LoadedUtterance, UtterancePool
from nnetbuild.data.corpus import Corpus, Utterance
from nnetbuild.errors import InputError, located, some_of
from nnetbuild.features.ivector.tables import FurtherInputs
from nnetbuild.features.sources import CorpusFeatures
from nnetbuild.parallel.team import Team
from nnetbuild.progress import tracked
from nnetbuild.train.objectives.base import Objective
from nnetbuild.train.scratch import Scratch, Stored

log = logging.getLogger(__name__)

SKIPPED_FILE = "skipped.txt"
_PROBLEMS_SHOWN = 10


@dataclass(frozen=True, slots=True)
class Example:
    """An utterance that can be trained on. Its arrays wait in a scratch file."""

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
    """The usable utterances of a corpus, in `all`. Each line of `skipped` says why one is not.

    Every worker of the team makes one, and they share the checking.
    """

    def __init__(
        self,
        corpus: Corpus,
        features: CorpusFeatures,
        objective: Objective,
        scratch: Scratch,
        team: Team,
    ) -> None:
        self.objective = objective
        self.ivectors = features.pipeline.ivectors
        self.all: list[Example] = []
        self.skipped: list[str] = []
        self._features = features
        self._scratch = scratch
        self._shards_at_once = corpus.shards.count_to_mix() if corpus.shards else 0
        self._digest = hashlib.sha256()

        alignments = objective.alignments
        self._add(alignments.utterances if alignments else corpus.utterances, team)
        self._report_skipped(corpus)
        self._report_unknown_words()
        if alignments:  # These were reported when the alignments were read.
            for utterance in corpus.utterances:
                if utterance not in alignments:
                    self.skipped.append(f"{utterance.subject}: it has no alignment")

    @property
    def digest(self) -> str:
        """A digest of all the examples, by which a resumed run knows its data."""
        return self._digest.hexdigest()

    def labels(self, example: Example) -> Array:
        """Return the aligned pdfs, (output frames,), which are none without alignments."""
        return self._scratch[example.labels]

    def target(self, example: Example) -> Array:
        """Return what the objective's `target` gave for the example."""
        return self._scratch[example.target]

    def whole(self, example: Example) -> tuple[Example, Array, FurtherInputs]:
        """Return the example with the features and the further inputs that decoding would give."""
        inputs = self._features.inputs(example.utterance)
        return example, inputs.frames, inputs.vectors

    def pool(self, chosen: Sequence[Example]) -> UtterancePool:
        """Return some of the examples in the form that minibatches are cut from."""
        shards = [example.utterance.shard for example in chosen] if self._shards_at_once else []
        return UtterancePool(
            lengths=[example.length for example in chosen],
            load=lambda index: self._load(chosen[index]),
            shards=shards,
            shards_at_once=self._shards_at_once,
        )

    def _load(self, example: Example) -> LoadedUtterance:
        utterance = example.utterance
        features = self._features.frames(utterance)
        ivector_at = None
        if self.ivectors:
            ivector_at = self.ivectors.track(utterance.id, example.length, utterance.speaker).at
        return LoadedUtterance(features, self.labels(example), self.target(example), ivector_at)

    def _add(self, utterances: Sequence[Utterance], team: Team) -> None:
        results = tracked(team.map(self._check, utterances), "checking", len(utterances))
        for utterance, result in zip(utterances, results, strict=True):
            if isinstance(result, str):
                self.skipped.append(result)
                continue
            labels = self._scratch.add(result.labels)
            target = self._scratch.add(result.target)
            self.all.append(Example(utterance, result.length, labels, target))
            self._digest.update(result.digest)

    def _check(self, utterance: Utterance) -> _Checked | str:
        """Read and check all that an utterance has. A string says why it is left out."""
        features = self._features.frames(utterance)
        frames = len(features)
        labels = self._aligned_pdfs(utterance, frames)
        if not frames:
            return f"{utterance.subject}: it has no frames"
        try:
            target = self.objective.target(utterance, frames)
        except InputError as error:
            if error.where:
                raise
            return f"{utterance.subject}: {error}"
        digest = self._digest_of(utterance, features, np.concatenate([labels, target]))
        return _Checked(-(-frames // self.objective.subsampling), labels, target, digest)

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
        if self.ivectors:
            with located(utterance.place, utterance.subject):
                track = self.ivectors.track(utterance.id, len(features), utterance.speaker)
            digest.update(track.rows.tobytes() + str(track.period).encode())
        return digest.digest()

    @property
    def _checked_count(self) -> int:
        return len(self.all) + len(self.skipped)

    def _report_skipped(self, corpus: Corpus) -> None:
        """Warn of the utterances that are left out, and refuse the corpus if most are."""
        if len(self.skipped) > len(self.all):
            raise InputError(
                f"{len(self.skipped)} of {self._checked_count} utterances cannot be trained on; "
                f"the first is {self.skipped[0]}",
                corpus.path,
            )
        for problem in self.skipped[:_PROBLEMS_SHOWN]:
            log.warning("%s", problem)
        if self.skipped:
            log.warning(
                "%d of %d utterances are left out; %s lists them",
                len(self.skipped),
                self._checked_count,
                SKIPPED_FILE,
            )

    def _report_unknown_words(self) -> None:
        named = []
        for example in self.all:
            if words := self.objective.unknown_words(example.utterance):
                named.append(f"{example.utterance.id} ({some_of(words)})")
        if named:
            log.warning(
                "%d of %d utterances have unknown words, which are trained as the lexicon's oov "
                "word: %s",
                len(named),
                self._checked_count,
                some_of(named, _PROBLEMS_SHOWN),
            )
