"""Kaldi's lang directory: symbols, topology, lexicon and grammar."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from nnetbuild.errors import InputError, quoted
from nnetbuild.graph.grammar import BACKOFF, arpa_to_fst
from nnetbuild.graph.operations import Transducer
from nnetbuild.graph.settings import LangSettings
from nnetbuild.hmm.topology import Topology
from nnetbuild.io.atomic import atomic_write, write_lines
from nnetbuild.io.fst import read_fst, write_fst
from nnetbuild.io.text import read_integer_rows, read_symbols
from nnetbuild.io.writer import Writer
from nnetbuild.text.lexicon import Pronunciation, lexicon_fst, read_lexicon, with_positions

_POSITIONS = {"_B": "begin", "_E": "end", "_I": "internal", "_S": "singleton"}


class Lang:
    """The small files of a lang directory, ours or Kaldi's."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.words = read_symbols(directory / "words.txt")
        self.topology = Topology.load(directory / "topo")
        self.disambiguation = self._integers("phones/disambig.int")
        self.silence = self._integers("phones/optional_silence.int")
        self.oov = self._integers("oov.int") if (directory / "oov.int").exists() else []

    @property
    def phones_file(self) -> Path:
        """The table of the phones' names."""
        return self.directory / "phones.txt"

    @property
    def words_file(self) -> Path:
        """The table of the words."""
        return self.directory / "words.txt"

    def _integers(self, name: str) -> list[int]:
        return [number for row in read_integer_rows(self.directory / name) for number in row]

    def phone_sets(self) -> list[list[int]]:
        """The variants of each phone, by position in the word."""
        return read_integer_rows(self.directory / "phones/sets.int")

    def extra_questions(self) -> list[list[int]]:
        """Sets of phones that a tree may ask about, such as those that begin a word."""
        path = self.directory / "phones/extra_questions.int"
        return read_integer_rows(path) if path.exists() else []

    def pronunciations(self) -> dict[int, list[list[int]]]:
        """The shortest first."""
        rows = read_integer_rows(self.directory / "phones/align_lexicon.int")
        found: dict[int, list[list[int]]] = {}
        for word, _, *phones in sorted((row for row in reversed(rows) if len(row) > 2), key=len):
            found.setdefault(word, []).append(phones)
        return found

    @cached_property
    def _lexicon(self) -> Transducer:
        return Transducer.of(read_fst(self.directory / "L.fst")).sorted_by_output()

    def pronounce(self, words: Sequence[str]) -> Transducer:
        """From phones to these words."""
        phones = self._lexicon.compose(Transducer.linear(self.encode(words)))
        if phones.is_empty:
            raise InputError("the transcript has a symbol with no pronunciation, such as <s>")
        return phones

    def read_grammar(self) -> Transducer:
        """Return G, the language model as a graph."""
        if not (self.directory / "G.fst").exists():
            raise InputError("there is no G.fst; give --lm to 'nnetbuild lang'", self.directory)
        return Transducer.of(read_fst(self.directory / "G.fst"))

    def encode(self, words: Sequence[str]) -> list[int]:
        unknown = [word for word in words if word not in self.words]
        if unknown and not self.oov:
            other_case = {unknown[0].lower(), unknown[0].upper()} & self.words.keys()
            hint = (
                f" (it has {quoted(min(other_case))}: the letter case differs)"
                if other_case
                else ""
            )
            raise InputError(f"the word {quoted(unknown[0])} is not in the lexicon{hint}")
        return [self.words[word] if word in self.words else self.oov[0] for word in words]


def marks_of_lang(directory: Path) -> list[Path]:
    """Return files that every lang directory has."""
    return [directory / "L.fst", directory / "words.txt"]


def lexicon_files(directory: Path) -> list[Path]:
    """Return what training reads of a lang directory. The order is part of a stage's stamp."""
    return [directory / name for name in ("L.fst", "words.txt", "topo", "oov.int", "phones")]


def phones_differ(*files: Path) -> bool:
    """Whether those of the tables that exist disagree, apart from disambiguation symbols."""
    tables = (read_symbols(file) for file in files if file.exists())
    return len({frozenset(item for item in t.items() if item[0][0] != "#") for t in tables}) > 1


def prepare_lang(lexicon: Path, lm: Path | None, directory: Path, settings: LangSettings) -> None:
    entries = read_lexicon(lexicon)
    silence = settings.silence_phone
    if settings.oov and all(entry.word != settings.oov for entry in entries):
        entries = sorted([*entries, Pronunciation(settings.oov, (silence,))])
    speech = sorted({phone for entry in entries for phone in entry.phones} - {silence})
    sets = [[silence, *(silence + suffix for suffix in _POSITIONS)]]
    sets += [[phone + suffix for suffix in _POSITIONS] for phone in speech]

    spelled = [with_positions(entry.phones) for entry in entries]
    distinct = _disambiguated(spelled)
    most_homophones = max(Counter(spelled).values())
    marks = [f"#{number}" for number in range(most_homophones + 1)]
    phones = _numbered([*(phone for variants in sets for phone in variants), *marks])
    words = _numbered([*sorted({entry.word for entry in entries}), BACKOFF, "<s>", "</s>"])
    grammar = arpa_to_fst(lm, words) if lm else None  # It may fail, so before any file is written.

    for name, table in (("phones.txt", phones), ("words.txt", words)):
        write_lines(directory / name, (f"{symbol} {number}" for symbol, number in table.items()))
    for name, sequences, backoff in (
        ("L.fst", spelled, None),
        ("L_disambig.fst", distinct, (phones[BACKOFF], words[BACKOFF])),
    ):
        encoded = [
            (words[entry.word], [phones[phone] for phone in sequence], entry.probability)
            for entry, sequence in zip(entries, sequences, strict=True)
        ]
        fst = lexicon_fst(encoded, phones[silence], settings.silence_probability, backoff)
        write_fst(directory / name, fst)
    if grammar:
        write_fst(directory / "G.fst", grammar)
    if settings.oov:
        write_lines(directory / "oov.txt", [settings.oov])
        write_lines(directory / "oov.int", [str(words[settings.oov])])
    stale = ([] if grammar else ["G.fst"]) + ([] if settings.oov else ["oov.txt", "oov.int"])
    for name in stale:
        (directory / name).unlink(missing_ok=True)

    _write_phone_files(directory, phones, sets, marks)
    rows = [("<eps>", (silence,)), *zip((entry.word for entry in entries), spelled, strict=True)]
    write_lines(
        directory / "phones/align_lexicon.int",
        (_joined([words[word]] * 2 + [phones[p] for p in sequence]) for word, sequence in rows),
    )


def _numbered(symbols: Sequence[str]) -> dict[str, int]:
    return {symbol: number for number, symbol in enumerate(["<eps>", *symbols])}


def _joined(numbers: Iterable[int], separator: str = " ") -> str:
    return separator.join(map(str, numbers))


def _disambiguated(sequences: Sequence[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Tell homophones apart. With positions marked, no word is the start of another."""
    totals, seen = Counter(sequences), Counter[tuple[str, ...]]()
    distinct = []
    for sequence in sequences:
        seen[sequence] += 1
        distinct.append((*sequence, f"#{seen[sequence]}") if totals[sequence] > 1 else sequence)
    return distinct


def _write_phone_files(
    directory: Path, phones: Mapping[str, int], sets: list[list[str]], marks: list[str]
) -> None:
    silent, *spoken = ([phones[phone] for phone in variants] for variants in sets)
    speech = [phone for variants in spoken for phone in variants]
    lists = {
        "silence": silent,
        "nonsilence": speech,
        "optional_silence": silent[:1],
        "disambig": [phones[mark] for mark in marks],
    }
    for name, numbers in lists.items():
        write_lines(directory / f"phones/{name}.int", map(str, numbers))
        write_lines(directory / f"phones/{name}.csl", [_joined(numbers, ":")])
    write_lines(directory / "phones/sets.int", map(_joined, [silent, *spoken]))
    by_position = [*zip(*spoken, strict=True), *([phone] for phone in silent)]
    write_lines(directory / "phones/extra_questions.int", map(_joined, by_position))
    positioned = [phone for variants in sets for phone in variants][1:]
    write_lines(
        directory / "phones/word_boundary.int",
        [f"{silent[0]} nonword", *(f"{phones[p]} {_POSITIONS[p[-2:]]}" for p in positioned)],
    )
    with atomic_write(directory / "topo") as file:
        Topology.standard(speech, silent).write(Writer(file, binary=False))
