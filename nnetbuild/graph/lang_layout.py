"""The names of the files in a lang directory, which are Kaldi's."""

from pathlib import Path


class LangLayout:
    """The path of each file of a lang directory. An `.int` file holds ids, not names."""

    def __init__(self, root: Path) -> None:
        self.words = root / "words.txt"
        self.phones = root / "phones.txt"
        self.topology = root / "topo"
        self.lexicon = root / "L.fst"
        self.disambiguated_lexicon = root / "L_disambig.fst"
        self.grammar = root / "G.fst"
        self.oov_word = root / "oov.txt"  # The word that stands for those outside the lexicon.
        self.oov_id = root / "oov.int"

        self.phone_folder = folder = root / "phones"
        # These have a phone on each line.
        self.silence = folder / "silence.int"
        self.nonsilence = folder / "nonsilence.int"
        self.optional_silence = folder / "optional_silence.int"
        self.disambiguation = folder / "disambig.int"
        self.context_independent = folder / "context_indep.int"
        # These have a set of phones on each line.
        self.phone_sets = folder / "sets.int"
        self.extra_questions = folder / "extra_questions.int"

        self.roots = folder / "roots.int"  # The same sets, each after `shared split`.
        self.word_boundaries = folder / "word_boundary.int"  # Lines of `phone position`.
        self.pronunciations = folder / "align_lexicon.int"  # Lines of `word word phone ...`.

        # The grammar's disambiguation symbols: their names, and their ids as phones and as words.
        self.backoff_symbols = folder / "wdisambig.txt"
        self.backoff_phones = folder / "wdisambig_phones.int"
        self.backoff_words = folder / "wdisambig_words.int"

    @staticmethod
    def by_name(by_id: Path) -> Path:
        """Return the file that has names where this one has ids."""
        return by_id.with_suffix(".txt")

    @staticmethod
    def colon_separated(phone_list: Path) -> Path:
        """Return the file that has the same phones on one line, for Kaldi's command lines."""
        return phone_list.with_suffix(".csl")
