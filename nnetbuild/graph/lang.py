"""Reading a lang directory: symbols, topology, lexicon and grammar."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from nnetbuild.errors import InputError, quoted
from nnetbuild.graph.lang_layout import LangLayout
from nnetbuild.graph.operations import Transducer
from nnetbuild.hmm.topology import Topology
from nnetbuild.io.fst import Fst, read_fst
from nnetbuild.io.reads import is_present
from nnetbuild.io.text import read_integer_rows, read_symbols


class Lang:
    """A lang directory, ours or Kaldi's. The small files are read at once, and others on demand.

    `words` has the id of each word. `disambiguation`, `silence` and `oov` are lists of ids: of
    the disambiguation symbols, of the phone between words, and of the word for unknown words.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        files = self.files
        self.words = read_symbols(files.words)
        self.topology = Topology.load(files.topology)
        self.disambiguation = _read_ids(files.disambiguation)
        self.silence = _read_ids(files.optional_silence)
        self.oov = _read_ids(files.oov_id) if files.oov_id.exists() else []

    def __getstate__(self) -> dict[str, object]:
        # OpenFst's objects cannot be pickled or copied, and this one can be read again.
        return {name: value for name, value in vars(self).items() if name != "_lexicon"}

    @property
    def files(self) -> LangLayout:
        """The paths of the directory's files."""
        return LangLayout(self.directory)

    @property
    def phones_file(self) -> Path:
        """The table of the phones' names."""
        return self.files.phones

    @property
    def words_file(self) -> Path:
        """The table of the words."""
        return self.files.words

    def noise_phones(self) -> list[int]:
        """Return the phones that are neither speech nor a pause, such as an unknown word's."""
        silent = _read_ids(self.files.silence) if is_present(self.files.silence) else []
        return [phone for phone in silent if phone not in self.silence]

    def phone_sets(self) -> list[list[int]]:
        """Return for each phone the ids of its variants, one for each position in a word."""
        return read_integer_rows(self.files.phone_sets)

    def extra_questions(self) -> list[list[int]]:
        """Return sets of phones that a tree may ask about, such as those that begin a word."""
        path = self.files.extra_questions
        return read_integer_rows(path) if path.exists() else []

    def pronunciations(self) -> dict[int, list[list[int]]]:
        """Return each word's sequences of phones, by id: the shortest first, then the latest."""
        rows = [row for row in read_integer_rows(self.files.pronunciations) if len(row) > 2]
        rows.reverse()
        rows.sort(key=len)
        by_word: dict[int, list[list[int]]] = {}
        for word, _, *phones in rows:
            by_word.setdefault(word, []).append(phones)
        return by_word

    def encode(self, words: Sequence[str]) -> list[int]:
        """Return the ids of words. An unknown word is a mistake, unless there is an `oov`."""
        return [self.words[word] if word in self.words else self._oov_id(word) for word in words]

    def _oov_id(self, word: str) -> int:
        if self.oov:
            return self.oov[0]
        problem = f"the word {quoted(word)} is not in the lexicon"
        if other_cases := {word.lower(), word.upper()} & self.words.keys():
            problem += f" (it has {quoted(min(other_cases))}: the letter case differs)"
        raise InputError(problem)

    def pronounce(self, words: Sequence[str]) -> Transducer:
        """Return the graph from every sequence of phones that says these words, to the words."""
        phones = self._lexicon.compose(Transducer.linear(self.encode(words)))
        if phones.is_empty:
            raise InputError("the transcript has a symbol with no pronunciation, such as <s>")
        return phones

    @cached_property
    def _lexicon(self) -> Transducer:
        return Transducer.of(read_fst(self.files.lexicon)).sorted_by_output()

    def read_grammar(self) -> Fst:
        """Return G, the language model as a graph."""
        path = self.files.grammar
        if not path.exists():
            problem = f"there is no {path.name}; give --lm to 'nnetbuild lang'"
            raise InputError(problem, self.directory)
        return read_fst(path)


def _read_ids(path: Path) -> list[int]:
    return [number for row in read_integer_rows(path) for number in row]


def marks_of_lang(directory: Path) -> list[Path]:
    """Return files that every lang directory has."""
    files = LangLayout(directory)
    return [files.lexicon, files.words]


def lexicon_files(directory: Path) -> list[Path]:
    """Return what training reads of a lang directory. The order is part of a stage's stamp."""
    files = LangLayout(directory)
    return [files.lexicon, files.words, files.topology, files.oov_id, files.phone_folder]


def phones_differ(*tables: Path) -> bool:
    """Return whether those phone tables that exist disagree, apart from disambiguation symbols."""
    return len({_real_phones(table) for table in tables if table.exists()}) > 1


def _real_phones(table: Path) -> frozenset[tuple[str, int]]:
    symbols = read_symbols(table).items()
    return frozenset((name, number) for name, number in symbols if not name.startswith("#"))
