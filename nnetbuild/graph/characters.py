"""CTC's alphabet, and its decoding graph.

A CTC model is stored as a Kaldi model whose phones are its tokens, each with one state and one
transition. So output i is transition-id i + 1, and any decoder of HCLG can search its graph.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, pairwise
from pathlib import Path

from nnetbuild.errors import InputError, quoted, some_of
from nnetbuild.graph.grammar import NOT_SPOKEN, write_symbols
from nnetbuild.graph.operations import Transducer
from nnetbuild.hmm.topology import HmmState, Topology
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.fst import Arc, Fst
from nnetbuild.io.text import read_symbols
from nnetbuild.lm.arpa import BACKOFF

log = logging.getLogger(__name__)

BLANK = 0
SPACE = 1
_FIRST_TOKENS = ["<blk>", "<space>"]


class Alphabet:
    """The tokens of a CTC model's outputs: the blank, the space between words, and characters."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = list(tokens)
        self._ids = {token: number for number, token in enumerate(tokens)}

    @classmethod
    def of(cls, words: Iterable[str]) -> "Alphabet":
        """Return the smallest alphabet that can spell these words."""
        characters = {character for word in words for character in word}
        return cls(_FIRST_TOKENS + sorted(characters))

    @classmethod
    def load(cls, path: Path) -> "Alphabet":
        """Read and check a table of `token id` lines."""
        ids = read_symbols(path)
        tokens = sorted(ids, key=lambda token: ids[token])
        are_consecutive = sorted(ids.values()) == list(range(len(ids)))
        if tokens[: len(_FIRST_TOKENS)] != _FIRST_TOKENS or not are_consecutive:
            raise InputError(
                "tokens must be numbered 0, 1, 2, ..., starting with <blk> and <space>", path
            )
        return cls(tokens)

    def save(self, path: Path) -> None:
        """Write what `load` reads."""
        write_symbols(path, self._ids)

    def transitions(self) -> TransitionModel:
        """Return the model in which token i is pdf i, phone i + 1 and transition-id i + 1."""
        phones = range(1, len(self.tokens) + 1)
        state = HmmState(forward_class=0, self_loop_class=0, transitions=((1, 1.0),))
        hmm = (state, HmmState())
        topology = Topology((hmm,), dict.fromkeys(phones, 0))
        return TransitionModel.monophone(topology, {phone: phone - 1 for phone in phones})

    def encode(self, words: Sequence[str]) -> list[int]:
        """Return the tokens that spell these words, with a space between each two."""
        for character in "".join(words):
            if character not in self._ids:
                problem = f"the character {quoted(character)} is not among the model's tokens"
                raise InputError(problem)
        text = " ".join(words)
        return [SPACE if character == " " else self._ids[character] for character in text]

    def decode(self, frames: Iterable[int]) -> list[str]:
        """Return the words that are spelled by a token for each frame."""
        characters = (" " if token == SPACE else self.tokens[token] for token in collapsed(frames))
        return "".join(characters).split()


def collapsed(frames: Iterable[int]) -> list[int]:
    """Return what a token for each frame means in CTC: repeats are merged, and blanks dropped."""
    return [token for token, _ in groupby(frames) if token != BLANK]


def spelling_graph(alphabet: Alphabet, words: Mapping[str, int], grammar: Transducer) -> Fst:
    """Return the graph from frames of tokens to the grammar's words, each of them spelled out."""
    spellings = _spellings(alphabet, words)
    backoff_token = len(alphabet.tokens)  # The first id that is free.
    lexicon = Transducer.of(_tokens_to_words(spellings, backoff_token, words.get(BACKOFF)))
    frames = Transducer.of(_frames_to_tokens(spellings.values(), backoff_token))
    return frames.sorted_by_output().compose(lexicon.with_grammar(grammar)).arrays()


def _spellings(alphabet: Alphabet, words: Mapping[str, int]) -> dict[int, list[int]]:
    """Return the tokens of each word that can be spelled, by its id, and warn of the others."""
    spellings = {}
    unspellable = []
    for word, word_id in words.items():
        if word in NOT_SPOKEN:
            continue
        try:
            spellings[word_id] = alphabet.encode([word])
        except InputError:
            unspellable.append(word)
    if not spellings:
        raise InputError("no word can be spelled with the model's tokens; does the case differ?")
    if unspellable:
        log.warning(
            "%d words have a character that the model lacks, and cannot be recognised: %s",
            len(unspellable),
            some_of(unspellable),
        )
    return spellings


def _tokens_to_words(
    spellings: Mapping[int, list[int]], backoff_token: int, backoff_word: int | None
) -> Fst:
    """Return the lexicon, in which words are parted by spaces."""
    num_states = 3
    start, before_word, after_word = range(num_states)
    arcs: list[Arc] = [(start, before_word, 0, 0, 0.0), (after_word, before_word, SPACE, 0, 0.0)]
    if backoff_word:
        arcs += [(state, state, backoff_token, backoff_word, 0.0) for state in (start, after_word)]
    for word, tokens in spellings.items():
        inner_states = range(num_states, num_states + len(tokens) - 1)
        num_states += len(inner_states)
        path = [before_word, *inner_states, after_word]
        for (source, target), token in zip(pairwise(path), tokens, strict=True):
            output = word if source == before_word else 0
            arcs.append((source, target, token, output, 0.0))
    return Fst.from_arcs(arcs, {start: 0.0, after_word: 0.0})


def _frames_to_tokens(spellings: Iterable[list[int]], backoff_token: int) -> Fst:
    """Return the graph that does what `collapsed` does. Its state is the last frame's token.

    Tokens follow each other directly only where some word has them so, which keeps it small.
    """
    pairs = {pair for spelling in spellings for pair in pairwise([SPACE, *spelling, SPACE])}
    tokens = sorted({token for _, token in pairs})

    def frame(previous: int, token: int, output: int) -> Arc:
        return (previous, token, token + 1, output, 0.0)

    # A token that is said twice needs a blank between.
    arcs = [frame(previous, token, token) for previous, token in sorted(pairs) if previous != token]
    arcs += [frame(BLANK, token, output=token) for token in tokens]
    arcs += [frame(token, token, output=0) for token in tokens]
    states = [BLANK, *tokens]
    for state in states:
        arcs.append(frame(state, BLANK, output=0))
        arcs.append((state, state, 0, backoff_token, 0.0))
    return Fst.from_arcs(arcs, dict.fromkeys(states, 0.0))
