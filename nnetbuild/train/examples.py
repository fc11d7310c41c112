"""Features paired with their labels and targets, all checked before the first step."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

from nnetbuild.arrays import Array
from nnetbuild.data.batches import LoadedUtterance, Mixing, UtterancePool
from nnetbuild.data.corpus import Corpus, Utterance
from nnetbuild.errors import InputError, some_of
from nnetbuild.features.ivector.tables import FurtherInputs
from nnetbuild.features.pipeline import NetworkInputs
from nnetbuild.features.sources import CorpusFeatures
from nnetbuild.parallel.team import Team
from nnetbuild.piecework.kept import KeptWork
from nnetbuild.train.checking import check_utterances
from nnetbuild.train.objectives.base import Objective

log = logging.getLogger(__name__)

SKIPPED_FILE = "skipped.txt"
_PROBLEMS_SHOWN = 10


@dataclass(slots=True)
class Example:
    """An utterance that can be trained on. Its arrays wait in a file."""

    utterance: Utterance
    length: int  # In output frames.
    number: int  # Among all examples.


class Examples:
    """The usable utterances of a corpus, in `all`. Each line of `skipped` says why one is not.

    The leader makes this, with the team's help, and may send it to the others.
    """

    def __init__(
        self,
        corpus: Corpus,
        features: CorpusFeatures,
        objective: Objective,
        team: Team,
        kept: KeptWork,
    ) -> None:
        self.objective = objective
        self.ivectors = features.pipeline.ivectors
        self._features = features
        shards = corpus.shards
        # Each node trains on its own shards, if the nodes take equal shares of every step.
        are_alike = len(set(map(len, team.ranks_by_node))) == 1
        lanes = len(team.ranks_by_node) if shards and are_alike else 1
        self.mixing = Mixing(lanes, shards.count_to_mix(lanes) if shards else 0)
        self._is_remote = shards is not None and not shards.store.is_local
        self._evaluated: dict[int, NetworkInputs] = {}

        alignments = objective.alignments
        utterances = alignments.utterances if alignments else corpus.utterances
        findings, self._vectors = check_utterances(utterances, features, objective, team, kept)
        usable = compress(zip(utterances, findings.lengths.tolist(), strict=True), findings.lengths)
        self.all = [Example(*pair, number) for number, pair in enumerate(usable)]
        self.digest = findings.digest  # By which a resumed run knows its data.
        self.skipped = findings.skipped
        self._report_skipped(corpus)
        self._report_unknown_words(findings.with_unknown_words)
        if alignments:  # These were reported when the alignments were read.
            self.skipped += [
                f"{item.subject}: it has no alignment" for item in alignments.unaligned
            ]

    def labels(self, example: Example) -> Array:
        """Return the aligned pdfs, (output frames,), which are none without alignments."""
        return self._vectors[2 * example.number]

    def target(self, example: Example) -> Array:
        """Return what the objective's `target` gave for the example."""
        return self._vectors[2 * example.number + 1]

    def whole(self, example: Example) -> tuple[Example, Array, FurtherInputs]:
        """Return the example with the features and the further inputs that decoding would give."""
        inputs = self._evaluated.get(example.number) or self._features.inputs(example.utterance)
        if self._is_remote:  # Or each checkpoint might fetch the held-out utterances again.
            self._evaluated[example.number] = inputs
        return example, inputs.frames, inputs.vectors

    def pool(self, chosen: Sequence[Example]) -> UtterancePool:
        """Return some of the examples in the form that minibatches are cut from."""
        return UtterancePool(
            lengths=[example.length for example in chosen],
            load=lambda index: self._load(chosen[index]),
            members=[member for example in chosen if (member := example.utterance.member)],
        )

    def _load(self, example: Example) -> LoadedUtterance:
        utterance = example.utterance
        features = self._features.frames(utterance)
        ivector_at = None
        if self.ivectors:
            ivector_at = self.ivectors.track(utterance.id, example.length, utterance.speaker).at
        return LoadedUtterance(features, self.labels(example), self.target(example), ivector_at)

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

    def _report_unknown_words(self, named: Sequence[str]) -> None:
        if named:
            log.warning(
                "%d of %d utterances have unknown words, which are trained as the lexicon's oov "
                "word: %s",
                len(named),
                self._checked_count,
                some_of(named, _PROBLEMS_SHOWN),
            )
