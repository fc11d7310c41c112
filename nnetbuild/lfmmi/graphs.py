"""All the graphs of LF-MMI training, for one tree."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from nnetbuild.errors import InputError
from nnetbuild.graph.denominator import Denominator
from nnetbuild.graph.expansion import in_context, pdf_graph
from nnetbuild.graph.lang import Lang
from nnetbuild.graph.numerator import Numerator
from nnetbuild.graph.operations import Transducer
from nnetbuild.hmm.clustering import counted_tree
from nnetbuild.hmm.context import Hmms, Segments, windows_of
from nnetbuild.hmm.topology import Topology
from nnetbuild.io.fst import Fst, write_fst
from nnetbuild.io.objects import writing_object
from nnetbuild.io.text import words_of
from nnetbuild.lm.phone_lm import PhoneCounts
from nnetbuild.model_dir.directory import ModelDirectory

PHONE_LM_ORDER, PHONE_LM_STATES = 4, 2000

_SAMPLED_TRANSCRIPTS, _MOST_SAMPLES = 30_000, 10
_SILENCE_BETWEEN, _SILENCE_AT_EDGE = 0.2, 0.8

Source = str | os.PathLike[str]
Transcript = str | Sequence[str]


def _words(transcript: Transcript) -> list[str]:
    return words_of(transcript if isinstance(transcript, str) else " ".join(transcript))


class ChainGraphs:
    """A tree, its denominator graph, and a lexicon to make numerators with.

    Public: `load`, `flat_start`, `numerator`, `num_pdfs` and `save`.
    """

    def __init__(self, hmms: Hmms, denominator: Denominator, lang: Lang | None) -> None:
        self.hmms, self.denominator, self.lang = hmms, denominator, lang
        self.phone_lm: Fst | None = None
        self.num_pdfs = hmms.transitions.num_pdfs
        self._no_costs = np.zeros(hmms.transitions.num_ids + 1)

    @classmethod
    def load(cls, directory: Source, lang: Source) -> "ChainGraphs":
        """From a chain model's directory, with `tree`, `den.fst` and `final.mdl`."""
        model, lexicon = ModelDirectory.find(Path(directory)), Lang(Path(lang))
        if not model.model_file.exists():
            model = ModelDirectory(model.files, model.files.untrained_transitions)
        hmms = model.read_hmms(model.read_transitions())
        model.check_phones(hmms.transitions.topology, lexicon)
        return cls(hmms, model.read_denominator(hmms.transitions.num_pdfs), lexicon)

    @classmethod
    def flat_start(
        cls, lang: Source, transcripts: Iterable[Transcript], *, leaves: int = 0
    ) -> "ChainGraphs":
        """From transcripts alone. The tree has two pdfs for each phone, or up to `leaves`."""
        lexicon = Lang(Path(lang))
        counts = sample_phones(lexicon, list(map(_words, transcripts)), PHONE_LM_ORDER)
        hmms = flat_start_hmms(lexicon, counts, leaves)
        return cls.estimated(hmms, counts.model(PHONE_LM_STATES), lexicon)

    @classmethod
    def estimated(cls, hmms: Hmms, phone_lm: Fst, lang: Lang | None) -> "ChainGraphs":
        graphs = cls(hmms, Denominator.of(phone_lm, hmms), lang)
        graphs.phone_lm = phone_lm
        return graphs

    def numerator(self, transcript: Transcript) -> Numerator:
        """Every way to say the words, with or without silence, at any pace."""
        if self.lang is None:
            raise InputError("a numerator from a transcript needs a lang directory")
        phones = self.lang.pronounce(_words(transcript)).arrays().input_acceptor()
        graph, windows = in_context(Transducer.of(phones).without_epsilons(), self.hmms)
        return Numerator.of(pdf_graph(graph, windows, self.hmms, self._no_costs))

    def aligned_numerator(
        self, segments: Segments, subsampling: int, tolerance: tuple[int, int]
    ) -> Numerator:
        """The aligned phones, each within `tolerance` input frames of where it is."""
        tree, count = self.hmms.tree, len(segments.phones)
        windows = [(), *windows_of(segments.phones, tree.width, tree.centre)]
        line = Fst.from_arcs([(n, n + 1, n + 1, n + 1, 0.0) for n in range(count)], {count: 0.0})
        graph = pdf_graph(line, windows, self.hmms, self._no_costs)
        # Only the first arc of a phone says which it is, so pass that on to the others.
        numbers, sources = np.zeros(graph.num_states, int), graph.sources
        for _ in range(max(map(len, self.hmms.transitions.topology.hmms))):
            owners = np.maximum(graph.arcs["output"], numbers[sources])
            np.maximum.at(numbers, graph.arcs["target"], owners)
        first = -((tolerance[0] - segments.bounds[owners - 1]) // subsampling)
        end = -(-(segments.bounds[owners] + tolerance[1]) // subsampling)
        return Numerator.of(graph, first, end)

    def save(self, directory: Source) -> None:
        """Write the files that Kaldi keeps in a chain model's directory."""
        files = ModelDirectory.at(Path(directory)).files
        self.hmms.tree.save(files.tree)
        write_fst(files.denominator, self.denominator.graph)
        write_fst(files.normalization, self.denominator.normalization)
        if self.phone_lm:
            write_fst(files.phone_lm, self.phone_lm)
        with writing_object(files.untrained_transitions) as writer:
            self.hmms.transitions.write(writer)


def flat_start_hmms(lang: Lang, counts: PhoneCounts, leaves: int) -> Hmms:
    tree = counted_tree(counts.pairs(), lang.phone_sets(), leaves)
    return Hmms(tree, tree.transitions(Topology.chain(lang.topology.phones)))


def sample_phones(lang: Lang, transcripts: Sequence[Sequence[str]], order: int) -> PhoneCounts:
    """Count random ways to say each transcript. One with an unknown word is passed over."""
    counts, random = PhoneCounts(order), np.random.default_rng(0)
    pronunciations, problem = lang.pronunciations(), "there are none"
    samples = np.clip(_SAMPLED_TRANSCRIPTS // max(len(transcripts), 1), 1, _MOST_SAMPLES)
    for words in transcripts:
        try:
            choices = [pronunciations.get(word) or [[]] for word in lang.encode(words)]
        except InputError as error:
            problem = str(error)
            continue
        chances = [_SILENCE_AT_EDGE, *[_SILENCE_BETWEEN] * (len(words) - 1), _SILENCE_AT_EDGE]
        for pauses, picks in random.random((samples, 2, len(chances))).tolist():
            phones = list(lang.silence) if pauses[0] < chances[0] or not words else []
            for n, ways in enumerate(choices, 1):
                phones += ways[int(picks[n] * len(ways))]
                phones += lang.silence if pauses[n] < chances[n] else []
            counts.add(phones)
    if not counts.after:
        raise InputError(f"no transcript can be used: {problem}", lang.directory)
    return counts
