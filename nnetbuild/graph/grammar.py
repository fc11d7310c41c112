"""The grammar G: an ARPA language model as a graph over words."""

import logging
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from nnetbuild.errors import InputError, some_of
from nnetbuild.interpreter import module_command
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.fst import Fst, read_fst
from nnetbuild.lm.arpa import BACKOFF, EPSILON, SENTENCE_MARKS, ArpaReader

log = logging.getLogger(__name__)

NOT_SPOKEN = frozenset([EPSILON, BACKOFF, *SENTENCE_MARKS])  # Of the symbols of a word table.


def arpa_to_fst(path: Path, words: Mapping[str, int]) -> Fst:
    """Return G, labelled with the ids of `words`. N-grams with any other word are dropped."""
    with tempfile.TemporaryDirectory() as folder:
        strict_arpa = Path(folder, "arpa")
        symbols = Path(folder, "symbols")
        output = Path(folder, "grammar")
        unigrams: set[str] = set()
        write_lines(strict_arpa, strict_lines(path, unigrams))
        _compare_vocabularies(path, unigrams, set(words) - NOT_SPOKEN)
        write_symbols(symbols, words)
        # In a child, because kaldilm ends its process when it dislikes a model.
        command = [
            *module_command("kaldilm"),
            f"--disambig-symbol={BACKOFF}",
            f"--read-symbol-table={symbols}",
            str(strict_arpa),
            str(output),
        ]
        result = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        if result.returncode:
            last_line = result.stderr.decode(errors="replace").strip().split("\n")[-1]
            raise InputError(f"the language model cannot be compiled: {last_line}", path)
        return read_fst(output)


def write_symbols(path: Path, symbols: Mapping[str, int]) -> None:
    """Write an OpenFst symbol table, given the id of each symbol."""
    write_lines(path, (f"{symbol} {number}" for symbol, number in symbols.items()))


def strict_lines(path: Path, unigrams: set[str]) -> Iterator[str]:
    """Yield an ARPA model as kaldilm needs it, and add its words to `unigrams`.

    It has no comments, tabs between the fields, and no back-off weights in the highest order.
    """
    reader = ArpaReader(path)
    yield "\\data\\"
    for order, count in enumerate(reader.counts, 1):
        yield f"ngram {order}={count}"
    for section in reader.sections():
        yield f"\n\\{section.order}-grams:"
        while ngram := reader.next_ngram():
            words = " ".join(ngram.words)
            if section.order == 1:
                unigrams.add(words)
            if ngram.backoff is None or section.is_highest:
                yield f"{ngram.log_probability}\t{words}"
            else:
                yield f"{ngram.log_probability}\t{words}\t{ngram.backoff}"
    yield "\n\\end\\"


def _compare_vocabularies(path: Path, unigrams: set[str], lexicon: set[str]) -> None:
    """Refuse a model that does not go with the lexicon, and log the words that only one has."""
    if not unigrams.issuperset(SENTENCE_MARKS):
        raise InputError("the language model needs the unigrams <s> and </s>", path)
    if not unigrams & lexicon:
        alike = {word.lower() for word in unigrams} & {word.lower() for word in lexicon}
        cause = "; they differ in letter case" if alike else ""
        raise InputError(f"the language model and the lexicon have no word in common{cause}", path)
    model_words = unigrams - set(SENTENCE_MARKS)
    _log_lost_words(model_words - lexicon, "of the language model are not in the lexicon")
    _log_lost_words(lexicon - model_words, "of the lexicon are not in the language model")


def _log_lost_words(words: set[str], why: str) -> None:
    if words:
        examples = some_of(sorted(words))
        log.info("%d words %s, and cannot be recognised: %s", len(words), why, examples)
