"""CTC's alphabet, and its decoding graph.

A CTC model is stored as a Kaldi model whose phones are its tokens, each with one state and one
transition. So output i is transition-id i + 1, and any decoder of HCLG can search its graph.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, pairwise
from pathlib import Path

from nnetbuild.errors import InputError, quoted, some_of
from nnetbuild.graph.grammar import BACKOFF
from nnetbuild.graph.operations import Transducer
from nnetbuild.hmm.topology import HmmState, Topology
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.fst import Arc, Fst
from nnetbuild.io.text import read_symbols

log = logging.getLogger(__name__)

BLANK, SPACE = 0, 1
_RESERVED = ("<blk>", "<space>")
_NOT_SPOKEN = ("<eps>", "<s>", "</s>", BACKOFF)


class Alphabet:
    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = list(tokens)
        self._ids = {token: number for number, token in enumerate(tokens)}

    @classmethod
    def of(cls, words: Iterable[str]) -> "Alphabet":
        return cls([*_RESERVED, *sorted({character for word in words for character in word})])

    @classmethod
    def load(cls, path: Path) -> "Alphabet":
        ids = read_symbols(path)
        tokens = sorted(ids, key=ids.__getitem__)
        if tuple(tokens[:2]) != _RESERVED or sorted(ids.values()) != list(range(len(ids))):
            raise InputError(
                "tokens must be numbered 0, 1, 2, ..., starting with <blk> and <space>",
                path,
            )
        return cls(tokens)

    def save(self, path: Path) -> None:
        write_lines(path, (f"{token} {n}" for token, n in self._ids.items()))

    def transitions(self) -> TransitionModel:
        phones = range(1, len(self.tokens) + 1)
        topology = Topology(((HmmState(0, 0, ((1, 1.0),)), HmmState()),), dict.fromkeys(phones, 0))
        return TransitionModel.monophone(topology, {phone: phone - 1 for phone in phones})

    def encode(self, words: Sequence[str]) -> list[int]:
        if unknown := [c for word in words for c in word if c not in self._ids]:
            raise InputError(f"the character {quoted(unknown[0])} is not among the model's tokens")
        return [SPACE if c == " " else self._ids[c] for c in " ".join(words)]

    def decode(self, frames: Iterable[int]) -> list[str]:
        """The words of one token for each frame."""
        return "".join(" " if t == SPACE else self.tokens[t] for t in collapsed(frames)).split()


def collapsed(frames: Iterable[int]) -> list[int]:
    return [token for token, _ in groupby(frames) if token != BLANK]


def spelling_graph(alphabet: Alphabet, words: Mapping[str, int], grammar: Transducer) -> Fst:
    """From frames of tokens to the grammar's words, each of which is spelled out."""
    spellings, unspellable = {}, []
    for word in (word for word in words if word not in _NOT_SPOKEN):
        try:
            spellings[words[word]] = alphabet.encode([word])
        except InputError:
            unspellable.append(word)
    if not spellings:
        raise InputError("no word can be spelled with the model's tokens; does the case differ?")
    if unspellable:
        log.warning(
            "%d words have a character that the model lacks, and cannot be recognised: %s",
            *(len(unspellable), some_of(unspellable)),
        )
    backoff = len(alphabet.tokens)
    lexicon = Transducer.of(_lexicon(spellings, backoff, words.get(BACKOFF)))
    frames = Transducer.of(_frames_to_tokens(spellings.values(), backoff)).sorted_by_output()
    return frames.compose(lexicon.with_grammar(grammar)).arrays()


def _lexicon(spellings: Mapping[int, list[int]], backoff: int, backoff_word: int | None) -> Fst:
    start, before, after = range(3)
    arcs: list[Arc] = [(start, before, 0, 0, 0.0), (after, before, SPACE, 0, 0.0)]
    if backoff_word:
        arcs += [(state, state, backoff, backoff_word, 0.0) for state in (start, after)]
    num_states = 3
    for word, tokens in spellings.items():
        states = [before, *range(num_states, num_states + len(tokens) - 1), after]
        num_states += len(tokens) - 1
        for (source, target), token in zip(pairwise(states), tokens, strict=True):
            arcs.append((source, target, token, word if source == before else 0, 0.0))
    return Fst.from_arcs(arcs, {start: 0.0, after: 0.0})


def _frames_to_tokens(spellings: Iterable[list[int]], backoff: int) -> Fst:
    """The state is the last frame's token. A token said twice needs a blank between."""
    pairs = {pair for tokens in spellings for pair in pairwise([SPACE, *tokens, SPACE])}
    tokens = sorted({token for _, token in pairs})
    arcs: list[Arc] = [(a, b, b + 1, b, 0.0) for a, b in sorted(pairs) if a != b]
    arcs += [(BLANK, token, token + 1, token, 0.0) for token in tokens]
    arcs += [(token, token, token + 1, 0, 0.0) for token in tokens]
    for state in (BLANK, *tokens):
        arcs += [(state, BLANK, BLANK + 1, 0, 0.0), (state, state, 0, backoff, 0.0)]
    return Fst.from_arcs(arcs, dict.fromkeys((BLANK, *tokens), 0.0))
