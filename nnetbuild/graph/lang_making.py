"""Writing a lang directory, from a lexicon and perhaps a language model."""

from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from nnetbuild.errors import InputError, quoted
from nnetbuild.graph.grammar import arpa_to_fst, write_symbols
from nnetbuild.graph.lang_layout import LangLayout
from nnetbuild.graph.lexicon import (
    disambiguated,
    disambiguation_symbols,
    lexicon_fst,
    with_positions,
)
from nnetbuild.graph.phone_set import PhoneSet
from nnetbuild.graph.pronunciation_counts import PronunciationCounts
from nnetbuild.graph.settings import LangSettings
from nnetbuild.hmm.topology import Topology
from nnetbuild.io.atomic import atomic_write, write_lines
from nnetbuild.io.fst import Fst, write_fst
from nnetbuild.io.writer import Writer
from nnetbuild.lm.arpa import BACKOFF, EPSILON, SENTENCE_MARKS
from nnetbuild.text.lexicon import Pronunciation, read_lexicon


def prepare_lang(
    lexicon: Path,
    lm: Path | None,
    directory: Path,
    settings: LangSettings,
    counts: PronunciationCounts | None = None,
) -> None:
    """Write a lang directory, as Kaldi's prepare_lang.sh does, with a grammar if `lm` is given.

    With `counts`, the probabilities of pronunciations and of pauses are estimated from them.
    """
    entries = read_lexicon(lexicon)
    if settings.oov and all(entry.word != settings.oov for entry in entries):
        phone = settings.oov_phone or settings.silence_phone
        entries = sorted([*entries, Pronunciation(settings.oov, (phone,))])
    elif settings.oov_phone and not any(settings.oov_phone in entry.phones for entry in entries):
        problem = f"{quoted(settings.oov or '')} has other phones here, so oov_phone does not apply"
        raise InputError(problem, lexicon)
    pauses = None
    if counts:
        entries = counts.weighted(entries)
        pauses = counts.pause_probabilities(entries) if settings.silence_probability else None
    writer = _LangWriter(entries, pauses, LangLayout(directory), settings)
    # This may fail, so it comes before any file is written.
    grammar = arpa_to_fst(lm, writer.word_ids) if lm else None

    writer.write_symbol_tables()
    writer.write_lexicons()
    writer.write_grammar(grammar)
    writer.write_oov()
    writer.write_phone_lists()
    writer.write_phone_sets()
    writer.write_word_boundaries()
    writer.write_topology()
    writer.write_pronunciations()


class _LangWriter:
    """Numbers the phones and words of a lexicon, and writes each file in terms of those ids."""

    def __init__(
        self,
        entries: Sequence[Pronunciation],
        pauses: Sequence[float] | None,
        files: LangLayout,
        settings: LangSettings,
    ) -> None:
        self._pauses = pauses
        self._files = files
        self._settings = settings
        self._lexicon = [with_positions(entry) for entry in entries]
        self.word_ids = _numbered(
            sorted({entry.word for entry in entries}), [BACKOFF], SENTENCE_MARKS
        )

        self._phones = phones = PhoneSet(entries, settings)
        marks = disambiguation_symbols(self._lexicon)
        self._phone_ids = _numbered(phones.silence, phones.speech, marks)
        self._optional_silence = self._phone_ids[settings.silence_phone]
        self._silence = self._ids_of(phones.silence)
        self._speech = self._ids_of(phones.speech)
        self._disambiguation = self._ids_of(marks)

    def _ids_of(self, phones: Iterable[str]) -> list[int]:
        return [self._phone_ids[phone] for phone in phones]

    def write_symbol_tables(self) -> None:
        write_symbols(self._files.phones, self._phone_ids)
        write_symbols(self._files.words, self.word_ids)

    def write_lexicons(self) -> None:
        write_fst(self._files.lexicon, self._lexicon_fst(is_for_grammar=False))
        # Given one that is not sorted, Kaldi's mkgraph.sh only warns, and leaves out paths.
        for_grammar = self._lexicon_fst(is_for_grammar=True).sorted_by_output()
        write_fst(self._files.disambiguated_lexicon, for_grammar)

    def _lexicon_fst(self, *, is_for_grammar: bool) -> Fst:
        return lexicon_fst(
            disambiguated(self._lexicon) if is_for_grammar else self._lexicon,
            self._phone_ids,
            self.word_ids,
            silence_phone=self._settings.silence_phone,
            silence_probability=self._settings.silence_probability,
            pauses=self._pauses,
            passes_backoff=is_for_grammar,
        )

    def write_grammar(self, grammar: Fst | None) -> None:
        """Write the grammar, or remove one that an earlier run left."""
        if grammar:
            write_fst(self._files.grammar, grammar)
        else:
            self._files.grammar.unlink(missing_ok=True)

    def write_oov(self) -> None:
        """Write the word for unknown words, or remove one that an earlier run left."""
        if word := self._settings.oov:
            write_lines(self._files.oov_word, [word])
            write_lines(self._files.oov_id, [str(self.word_ids[word])])
        else:
            self._files.oov_word.unlink(missing_ok=True)
            self._files.oov_id.unlink(missing_ok=True)

    def write_phone_lists(self) -> None:
        lists = {
            self._files.silence: self._silence,
            self._files.nonsilence: self._speech,
            self._files.optional_silence: [self._optional_silence],
            self._files.disambiguation: self._disambiguation,
        }
        for path, phones in lists.items():
            write_lines(path, map(str, phones))
            write_lines(self._files.colon_separated(path), [":".join(map(str, phones))])

    def write_phone_sets(self) -> None:
        """Write the sets that share the root of a tree, and questions that tell them apart."""
        _write_rows(self._files.phone_sets, map(self._ids_of, self._phones.roots()))
        _write_rows(self._files.extra_questions, map(self._ids_of, self._phones.questions()))

    def write_word_boundaries(self) -> None:
        lines = [f"{self._phone_ids[phone]} {place}" for phone, place in self._phones.positions()]
        write_lines(self._files.word_boundaries, lines)

    def write_topology(self) -> None:
        with atomic_write(self._files.topology) as file:
            Topology.standard(self._speech, self._silence).write(Writer(file, binary=False))

    def write_pronunciations(self) -> None:
        """Write each word twice, as Kaldi does, and its phones. Silence is the empty word's."""
        pause = Pronunciation(EPSILON, (self._settings.silence_phone,))
        rows = []
        for entry in [pause, *self._lexicon]:
            word = self.word_ids[entry.word]
            rows.append([word, word, *self._ids_of(entry.phones)])
        _write_rows(self._files.pronunciations, rows)


def _numbered(*groups: Iterable[str]) -> dict[str, int]:
    """Return a table of epsilon, which is 0, and then the symbols of each group."""
    return {symbol: number for number, symbol in enumerate(chain([EPSILON], *groups))}


def _write_rows(path: Path, rows: Iterable[Iterable[int]]) -> None:
    write_lines(path, (" ".join(map(str, row)) for row in rows))
