"""Writing a lang directory, from a lexicon and perhaps a language model."""

from collections.abc import Iterable, Sequence
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

from nnetbuild.errors import InputError, quoted
from nnetbuild.graph.grammar import arpa_to_fst, write_symbols
from nnetbuild.graph.lang_layout import LangLayout
from nnetbuild.graph.lexicon import (
    disambiguated,
    disambiguation_symbols,
    lexicon_fst,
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

_ROOT = ("shared", "split")  # A set's HMM states share one root, and a tree may split it.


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
    writer.write_backoff_symbol()
    writer.write_phone_sets()
    writer.write_word_boundaries()
    writer.write_topology()
    writer.write_pronunciations()


class _Row(NamedTuple):
    """A line of a file in phones/: some phones, and the fields before and after them."""

    phones: Sequence[str]
    before: Sequence[str] = ()
    after: Sequence[str] = ()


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
        self._phones = PhoneSet.of(entries, settings)
        self._lexicon = self._phones.marked(entries)
        self.word_ids = _numbered(
            sorted({entry.word for entry in entries}), [BACKOFF], SENTENCE_MARKS
        )

        self._disambiguated = disambiguated(self._lexicon, settings.silence_phone)
        self._marks = disambiguation_symbols(self._disambiguated)
        mark_ids = zip(self._marks, count(max(self._phones.ids.values()) + 1))
        self._phone_ids = {EPSILON: 0, **self._phones.ids, **dict(mark_ids)}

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
            self._disambiguated if is_for_grammar else self._lexicon,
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
        files = self._files
        lists = {
            files.silence: self._phones.silence,
            files.context_independent: self._phones.silence,
            files.nonsilence: self._phones.speech,
            files.optional_silence: [self._settings.silence_phone],
            files.disambiguation: self._marks,
        }
        for path, phones in lists.items():
            self._write_phones(path, (_Row([phone]) for phone in phones))
            write_lines(files.colon_separated(path), [":".join(map(str, self._ids_of(phones)))])

    def write_backoff_symbol(self) -> None:
        write_lines(self._files.backoff_symbols, [BACKOFF])
        write_lines(self._files.backoff_phones, [str(self._phone_ids[BACKOFF])])
        write_lines(self._files.backoff_words, [str(self.word_ids[BACKOFF])])

    def write_phone_sets(self) -> None:
        """Write the sets that share the root of a tree, and questions that tell them apart."""
        roots, questions = self._phones.roots(), self._phones.questions()
        self._write_phones(self._files.phone_sets, map(_Row, roots))
        self._write_phones(self._files.roots, (_Row(phones, _ROOT) for phones in roots))
        self._write_phones(self._files.extra_questions, map(_Row, questions))

    def write_word_boundaries(self) -> None:
        """Write each phone's position in a word, or remove what an earlier run left."""
        path = self._files.word_boundaries
        if self._phones.has_positions:
            rows = (_Row([phone], after=[place]) for phone, place in self._phones.positions())
            self._write_phones(path, rows)
        else:
            path.unlink(missing_ok=True)
            self._files.by_name(path).unlink(missing_ok=True)

    def write_topology(self) -> None:
        speech, silence = self._ids_of(self._phones.speech), self._ids_of(self._phones.silence)
        with atomic_write(self._files.topology) as file:
            Topology.standard(speech, silence).write(Writer(file, binary=False))

    def write_pronunciations(self) -> None:
        """Write each word twice, as Kaldi does, and its phones. Silence is the empty word's."""
        pause = Pronunciation(EPSILON, (self._settings.silence_phone,))
        entries = [pause, *self._lexicon]
        path = self._files.pronunciations
        by_id = ([*[self.word_ids[word]] * 2, *self._ids_of(phones)] for word, phones, _ in entries)
        _write_rows(path, by_id)
        _write_rows(
            self._files.by_name(path), ([word, word, *phones] for word, phones, _ in entries)
        )

    def _write_phones(self, path: Path, rows: Iterable[_Row]) -> None:
        """Write a file with the phones' ids, and its twin with their names."""
        rows = list(rows)
        _write_rows(path, ([*row.before, *self._ids_of(row.phones), *row.after] for row in rows))
        by_name = ([*row.before, *row.phones, *row.after] for row in rows)
        _write_rows(self._files.by_name(path), by_name)


def _numbered(*groups: Iterable[str]) -> dict[str, int]:
    """Return a table of epsilon, which is 0, and then the symbols of each group."""
    return {symbol: number for number, symbol in enumerate(chain([EPSILON], *groups))}


def _write_rows(path: Path, rows: Iterable[Iterable[object]]) -> None:
    write_lines(path, (" ".join(map(str, row)) for row in rows))
