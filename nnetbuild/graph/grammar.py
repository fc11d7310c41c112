"""An ARPA language model to the grammar G."""

import logging
import math
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from nnetbuild.errors import InputError, located, quoted, some_of
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.fst import Fst, read_fst
from nnetbuild.io.text import Place, read_lines, words_of
from nnetbuild.settings import parse_scalar

log = logging.getLogger(__name__)

BACKOFF = "#0"
_MARKS = ("<s>", "</s>")
_COUNT = re.compile(r"ngram\s*([0-9]{1,2})\s*=\s*([0-9]{1,12})")
_IMPOSSIBLE = -99.0


def arpa_to_fst(path: Path, words: Mapping[str, int]) -> Fst:
    """N-grams with a word outside `words` are dropped."""
    with tempfile.TemporaryDirectory() as folder:
        clean, symbols, output = (Path(folder, name) for name in ("lm.arpa", "words.txt", "G.fst"))
        unigrams: set[str] = set()
        write_lines(clean, _checked_lines(path, unigrams))
        _compare_vocabularies(path, unigrams, set(words) - {"<eps>", BACKOFF, *_MARKS})
        write_lines(symbols, (f"{word} {number}" for word, number in words.items()))
        # In a child, because kaldilm ends its process when it dislikes a model.
        command = [sys.executable, "-m", "kaldilm", f"--disambig-symbol={BACKOFF}"]
        command += [f"--read-symbol-table={symbols}", str(clean), str(output)]
        result = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        if result.returncode:
            reason = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise InputError(f"the language model cannot be compiled: {reason}", path)
        return read_fst(output)


def arpa_words(path: Path) -> set[str]:
    unigrams: set[str] = set()
    for _ in _checked_lines(path, unigrams):
        pass
    return unigrams - set(_MARKS)


def _compare_vocabularies(path: Path, unigrams: set[str], lexicon: set[str]) -> None:
    if not unigrams.issuperset(_MARKS):
        raise InputError("the language model needs the unigrams <s> and </s>", path)
    if not unigrams & lexicon:
        alike = {word.lower() for word in unigrams} & {word.lower() for word in lexicon}
        cause = "; they differ in letter case" if alike else ""
        raise InputError(f"the language model and the lexicon have no word in common{cause}", path)
    for missing, message in (
        (unigrams - lexicon - set(_MARKS), "of the language model are not in the lexicon"),
        (lexicon - unigrams, "of the lexicon are not in the language model"),
    ):
        if missing:
            names = some_of(sorted(missing))
            log.info("%d words %s, and cannot be recognised: %s", len(missing), message, names)


def _checked_lines(path: Path, unigrams: set[str]) -> Iterator[str]:
    """The model in the strict form that kaldilm needs. Fills in `unigrams`."""
    lines = ((place, line.strip()) for place, line in read_lines(path) if line.strip())
    if not any(line == "\\data\\" for _, line in lines):
        raise InputError("this is not an ARPA model: it has no \\data\\ line", path)

    def next_line() -> tuple[Place, str]:
        for found in lines:
            return found
        raise InputError("the model is truncated: it has no \\end\\ line", path)

    counts = []
    place, line = next_line()
    while match := _COUNT.fullmatch(line):
        counts.append(int(match[2]))
        place, line = next_line()
    if not counts:
        raise InputError(f"expected 'ngram 1=COUNT', found {quoted(line)}", place)
    yield "\\data\\"
    yield from (f"ngram {order}={count}" for order, count in enumerate(counts, 1))

    for order, count in enumerate(counts, 1):
        if line != f"\\{order}-grams:":
            raise InputError(f"expected \\{order}-grams:, found {quoted(line)}", place)
        yield f"\n{line}"
        heading, found = place, 0
        while not (current := next_line())[1].startswith("\\"):
            with located(current[0]):
                fields = words_of(current[1])
                yield _checked_ngram(fields, order, order == len(counts))
            if order == 1:
                unigrams.add(fields[1])
            found += 1
        if found != count:
            raise InputError(
                f"there are {found} {order}-grams, but the header says {count}", heading
            )
        place, line = current
    if line != "\\end\\":
        raise InputError(f"expected \\end\\, found {quoted(line)}", place)
    yield "\n\\end\\"


def _checked_ngram(fields: list[str], order: int, is_highest: bool) -> str:
    if len(fields) not in (order + 1, order + 2):
        raise InputError(f"expected a log probability, {order} words and perhaps a backoff weight")
    if reserved := {"<eps>", BACKOFF}.intersection(fields):
        raise InputError(f"{quoted(min(reserved))} is reserved, and cannot be a word")
    numbers = [
        _IMPOSSIBLE if text.lower() == "-inf" else parse_scalar(text, float, "a log probability")
        for text in (fields[0], *fields[order + 1 :])
    ]
    if any(math.fabs(number) > 1e30 for number in numbers):
        raise InputError("a log probability is out of range")
    backoff = [] if is_highest else numbers[1:]
    return "\t".join(map(str, [numbers[0], " ".join(fields[1 : order + 1]), *backoff]))
