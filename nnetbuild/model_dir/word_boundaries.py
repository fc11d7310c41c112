"""Where in a word each phone comes: Kaldi's word_boundary.int, or the marks on phones' names."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from nnetbuild.errors import InputError, located, quoted, suggestion
from nnetbuild.graph.lang_layout import LangLayout
from nnetbuild.graph.lexicon import POSITIONS
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.reads import is_present
from nnetbuild.io.text import read_keyed
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.settings import parse_scalar

_BETWEEN_WORDS = "nonword"
_MARKS = {position: mark for mark, position in POSITIONS.items()} | {_BETWEEN_WORDS: ""}


def marked_phone_names(
    model: ModelDirectory, graph: GraphDirectory, phones: Iterable[int]
) -> dict[int, str]:
    """Return the names of a model's `phones`, which end in marks such as _B if those are known.

    Many published models have word boundaries but no names. Their phones are named by number.
    """
    names = model.read_phone_names() or graph.read_phone_names()
    is_own_graph = graph.root == model.files.graph
    path = model.files.word_boundary if is_own_graph else LangLayout(graph.root).word_boundaries
    if not is_present(path):
        return names
    marks = _read_marks(path)
    if lacking := set(phones) - marks.keys():
        problem = f"the model's phone {min(lacking)} is not here"
        raise InputError(f"{problem}; the file is cut short, or is another model's", path)
    return {
        phone: names.get(phone, str(phone)).removesuffix(mark) + mark
        for phone, mark in marks.items()
    }


def _read_marks(path: Path) -> dict[int, str]:
    marks = {}
    for place, phone, position in read_keyed(path):
        if position not in _MARKS:
            hint = suggestion(position, _MARKS)
            raise InputError(f"{quoted(position)} is no place in a word{hint}", place)
        with located(place):
            marks[parse_scalar(phone, int, "the phone")] = _MARKS[position]
    return marks


def positions_of(names: Mapping[int, str], phones: Iterable[int]) -> dict[int, str]:
    """Return the place of each phone in a word, or nothing if the names have no marks."""
    positions = {
        phone: POSITIONS.get(names.get(phone, "")[-2:], _BETWEEN_WORDS) for phone in phones
    }
    return positions if set(positions.values()) != {_BETWEEN_WORDS} else {}


def silence_phones(names: Mapping[int, str], phones: Sequence[int]) -> tuple[int, ...]:
    """Return the phones that come between words. Failing marks, it is the first, as in Kaldi."""
    positions = positions_of(names, phones)
    between_words = (phone for phone, position in positions.items() if position == _BETWEEN_WORDS)
    return tuple(between_words) or (phones[0],)


def write_word_boundaries(path: Path, positions: Mapping[int, str]) -> None:
    """Write what `positions_of` gives."""
    write_lines(path, (f"{phone} {position}" for phone, position in positions.items()))
