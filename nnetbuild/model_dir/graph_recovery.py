"""The tree and the lexicon of a model directory that has neither, from its decoding graph."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

from nnetbuild.errors import InputError, located
from nnetbuild.graph.recovery.new_words import PhoneSpeller
from nnetbuild.graph.recovery.pronunciations import GraphLexicon, Phones
from nnetbuild.graph.recovery.tree import tree_of
from nnetbuild.hmm.context import Hmms
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.reads import is_present
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.model_dir.word_boundaries import marked_phone_names, positions_of
from nnetbuild.text.lexicon import Pronunciation
from nnetbuild.text.pronouncing import learned_pronunciations

Pronunciations = Mapping[str, Sequence[Phones]]

_MOST_EXAMPLES = 100_000  # Words to learn pronunciations from.


@dataclass(frozen=True)
class Recovered:
    """What it takes to make further graphs for a model. Phones go by their ids."""

    hmms: Hmms
    pronunciations: Pronunciations
    silence: int  # The phone that may come between words.
    phone_names: Mapping[int, str]  # As `marked_phone_names` gives them. There may be none.

    def with_words(self, lexicon: Iterable[Pronunciation]) -> Self:
        """Return it with these pronunciations too. In place of phones, they may have words."""
        known = self.pronunciations
        spell = self._speller()
        added: dict[str, Sequence[Phones]] = {}
        for entry in lexicon:
            earlier = added.get(entry.word) or known.get(entry.word, ())
            added[entry.word] = sorted({*earlier, spell(entry)})
        if not added:
            return self
        return replace(self, pronunciations=ChainMap(added, known))  # type: ignore[arg-type]

    def guessed(self, words: Iterable[str]) -> list[Pronunciation]:
        """Return entries for `with_words`, learned from the known words, for those that are new."""
        known = self.pronunciations
        missing = {word for word in words if word not in known}
        if not missing:
            return []
        unmarked = self._speller().unmarked
        chosen = islice(known, 0, None, len(known) // _MOST_EXAMPLES + 1)
        examples = [Pronunciation(word, unmarked(way)) for word in chosen for way in known[word]]
        return learned_pronunciations(missing, examples)

    def _speller(self) -> PhoneSpeller:
        phones = self.hmms.transitions.topology.phones
        return PhoneSpeller(phones, self.phone_names, self.pronunciations)


class _ByName(Pronunciations):
    def __init__(self, lexicon: GraphLexicon, names: Mapping[int, str]) -> None:
        self._lexicon = lexicon
        self._ids = {names[word]: word for word in lexicon}

    def __getitem__(self, word: str) -> Sequence[Phones]:
        return self._lexicon[self._ids[word]]

    def __contains__(self, word: object) -> bool:
        return word in self._ids

    def __iter__(self) -> Iterator[str]:
        return iter(self._ids)

    def __len__(self) -> int:
        return len(self._ids)


def hmms_of(directory: ModelDirectory, transitions: TransitionModel) -> Hmms:
    """Return the transition model with its tree. A published model's may come from its graph."""
    files = directory.files
    if is_present(files.tree) or not (files.is_deployed and files.graph.exists()):
        return directory.read_hmms(transitions)
    return recover(directory, GraphDirectory(files.graph), transitions).hmms


def recover(
    directory: ModelDirectory, graph: GraphDirectory, transitions: TransitionModel
) -> Recovered:
    """Read the pronunciations out of a model's graph, and the tree too unless it has one."""
    fst, words = graph.read()
    phones = transitions.topology.phones
    names = marked_phone_names(directory, graph, phones)
    positions = positions_of(names, phones)
    nonwords = {phone for phone, place in positions.items() if place == "nonword"}
    word_ends = {phone for phone, place in positions.items() if place in ("end", "singleton")}
    with located(graph.graph_file):
        if fst.arcs["input"].max(initial=0) > transitions.num_ids:
            raise InputError(f"this is not the graph of {directory.model_file}")
        lexicon = GraphLexicon(fst, transitions, nonwords, word_ends)
        if not lexicon:
            raise InputError("no word can be read from this graph without word_boundary.int")
        if is_present(directory.files.tree):
            hmms = directory.read_hmms(transitions)
        else:
            hmms = Hmms(tree_of(fst, transitions), transitions)
    return Recovered(hmms, _ByName(lexicon, words), lexicon.silence, names)
