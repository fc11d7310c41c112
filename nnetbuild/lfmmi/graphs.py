"""All the graphs of LF-MMI training, for one tree."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError
from nnetbuild.graph.denominator import Denominator
from nnetbuild.graph.expansion import in_context, pdf_graph
from nnetbuild.graph.lang import Lang
from nnetbuild.graph.numerator import Numerator
from nnetbuild.graph.operations import Transducer
from nnetbuild.hmm.clustering import counted_tree
from nnetbuild.hmm.context import Hmms, Segments, divided_up, windows_of
from nnetbuild.hmm.topology import Topology
from nnetbuild.io.fst import Fst, write_fst
from nnetbuild.io.objects import writing_object
from nnetbuild.io.text import words_of
from nnetbuild.lm.phone_lm import PhoneCounts
from nnetbuild.model_dir.directory import ModelDirectory

_PHONE_LM_ORDER = 4
_PHONE_LM_EXTRA_STATES = 2000

# For a flat start, each transcript is said in several random ways if there are few of them.
_WANTED_SAMPLES = 30_000
_MOST_SAMPLES_EACH = 10
_SILENCE_BETWEEN_WORDS = 0.2  # Probabilities.
_SILENCE_AT_EDGE = 0.8

Source = str | os.PathLike[str]
Transcript = str | Sequence[str]


class ChainGraphs:
    """A tree, its denominator graph, and a lexicon to make numerators with.

    Public: `load`, `flat_start`, `numerator`, `num_pdfs` and `save`.
    """

    def __init__(self, hmms: Hmms, denominator: Denominator, lang: Lang | None) -> None:
        self.hmms = hmms
        self.denominator = denominator
        self.lang = lang
        self.phone_lm: Fst | None = None  # Known only if the denominator was estimated here.
        self.num_pdfs = hmms.transitions.num_pdfs
        self._no_costs = np.zeros(hmms.transitions.num_ids + 1)

    @classmethod
    def load(cls, directory: Source, lang: Source) -> "ChainGraphs":
        """Read the graphs of a chain model's directory, with `tree`, `den.fst` and `final.mdl`."""
        model = ModelDirectory.find(Path(directory))
        lexicon = Lang(Path(lang))
        if not model.model_file.exists():
            model = ModelDirectory(model.files, model.files.untrained_transitions)
        hmms = model.read_hmms(model.read_transitions())
        model.check_phones(hmms.transitions.topology, lexicon)
        return cls(hmms, model.read_denominator(hmms.transitions.num_pdfs), lexicon)

    @classmethod
    def flat_start(
        cls, lang: Source, transcripts: Iterable[Transcript], *, leaves: int = 0
    ) -> "ChainGraphs":
        """Make graphs from transcripts alone. The tree has two pdfs a phone, or up to `leaves`."""
        lexicon = Lang(Path(lang))
        sentences = [_words(transcript) for transcript in transcripts]
        counts = sample_phones(lexicon, sentences, _PHONE_LM_ORDER)
        hmms = flat_start_hmms(lexicon, counts, leaves)
        return cls.estimated(hmms, counts.model(_PHONE_LM_EXTRA_STATES), lexicon)

    @classmethod
    def estimated(cls, hmms: Hmms, phone_lm: Fst, lang: Lang | None) -> "ChainGraphs":
        """Make graphs whose denominator comes from this language model of phones."""
        graphs = cls(hmms, Denominator.of(phone_lm, hmms), lang)
        graphs.phone_lm = phone_lm
        return graphs

    def numerator(self, transcript: Transcript) -> Numerator:
        """Return every way to say the words, with or without silence, at any pace."""
        if self.lang is None:
            raise InputError("a numerator from a transcript needs a lang directory")
        phones = self.lang.pronounce(_words(transcript)).arrays().input_acceptor()
        contexts, windows = in_context(Transducer.of(phones).without_epsilons(), self.hmms)
        return Numerator.of(pdf_graph(contexts, windows, self.hmms, self._no_costs))

    def aligned_numerator(
        self, segments: Segments, subsampling: int, tolerance: tuple[int, int]
    ) -> Numerator:
        """Return the ways to say the aligned phones, each near to where the alignment has it.

        `tolerance` is how many input frames earlier a phone may start, and later it may end.
        """
        tree = self.hmms.tree
        num_phones = len(segments.phones)
        # Label n stands for the nth phone, counting from 1, and label 0 for epsilon.
        windows = [(), *windows_of(segments.phones, tree.width, tree.centre)]
        arcs = [(label - 1, label, label, label, 0.0) for label in range(1, num_phones + 1)]
        phones = Fst.from_arcs(arcs, {num_phones: 0.0})
        graph = pdf_graph(phones, windows, self.hmms, self._no_costs)

        longest_hmm = max(map(len, self.hmms.transitions.topology.hmms))
        labels = _latest_outputs(graph, rounds=longest_hmm)
        earlier, later = tolerance
        first = divided_up(segments.bounds[labels - 1] - earlier, subsampling)
        end = divided_up(segments.bounds[labels] + later, subsampling)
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


def _words(transcript: Transcript) -> list[str]:
    return words_of(transcript if isinstance(transcript, str) else " ".join(transcript))


def _latest_outputs(graph: Fst, rounds: int) -> Array:
    """Return for each arc the greatest output label on it or on the `rounds - 1` arcs before it.

    Only the first arc of a phone says which phone it is, and this passes that on to the others.
    """
    sources = graph.sources
    state_labels = np.zeros(graph.num_states, int)
    for _ in range(rounds):
        arc_labels: Array = np.maximum(graph.arcs["output"], state_labels[sources])
        np.maximum.at(state_labels, graph.arcs["target"], arc_labels)
    return arc_labels


def flat_start_hmms(lang: Lang, counts: PhoneCounts, leaves: int) -> Hmms:
    """Return chain HMMs whose tree, of up to `leaves` pdfs, comes from counts of phones alone."""
    tree = counted_tree(counts.pairs(), lang.phone_sets(), leaves)
    return Hmms(tree, tree.transitions(Topology.chain(lang.topology.phones)))


def sample_phones(lang: Lang, transcripts: Sequence[Sequence[str]], order: int) -> PhoneCounts:
    """Count random ways to say each transcript. One with an unknown word is passed over."""
    counts = PhoneCounts(order)
    random = np.random.default_rng(0)
    pronunciations = lang.pronunciations()
    samples_each = np.clip(_WANTED_SAMPLES // max(len(transcripts), 1), 1, _MOST_SAMPLES_EACH)
    last_problem = "there are none"
    for words in transcripts:
        try:
            word_ids = lang.encode(words)
        except InputError as error:
            last_problem = str(error)
            continue
        choices = [pronunciations.get(word) or [[]] for word in word_ids]
        for _ in range(samples_each):
            counts.add(_random_phones(choices, lang.silence, random))
    if counts.is_empty:
        raise InputError(f"no transcript can be used: {last_problem}", lang.directory)
    return counts


def _random_phones(
    choices: Sequence[list[list[int]]], silence: list[int], random: np.random.Generator
) -> list[int]:
    """Return the phones of a sentence with random pauses, given each word's pronunciations."""
    # The chance of a pause at the start, and then after each word.
    chances = (
        [_SILENCE_AT_EDGE] + [_SILENCE_BETWEEN_WORDS] * (len(choices) - 1) + [_SILENCE_AT_EDGE]
    )
    pause_draws, choice_draws = random.random((2, len(chances))).tolist()
    phones = []
    if pause_draws[0] < chances[0] or not choices:
        phones += silence
    for position, pronunciations in enumerate(choices, 1):
        phones += pronunciations[int(choice_draws[position] * len(pronunciations))]
        if pause_draws[position] < chances[position]:
            phones += silence
    return phones
