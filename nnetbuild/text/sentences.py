"""Text with a sentence on each line, either plain or after an utterance's id."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from nnetbuild.errors import quoted
from nnetbuild.io.text import keyed_lines, read_lines, words_of

log = logging.getLogger(__name__)

_LIKE_AN_ID = re.compile(r"[0-9_]|\w-\w+-\w")


def read_sentences(path: Path, has_ids: bool | None = None) -> list[list[str]]:
    """Return the words of each line that is not blank. With `has_ids` None, the file shows that."""
    lines = list(read_lines(path))
    rows = [words for _, line in lines if (words := words_of(line))]
    if has_ids is None and rows:
        has_ids = _begin_with_ids(rows, path)
    if has_ids:
        return [words_of(text) for _, _, text in keyed_lines(iter(lines))]
    return rows


def _begin_with_ids(rows: Sequence[Sequence[str]], path: Path) -> bool:
    """Say whether the first words are ids, which are unlike the others, and log the answer."""
    firsts = [row[0] for row in rows]
    words = {word for row in rows for word in row[1:]}
    # An id comes once, but a table with a few repeats should be refused, not taken for plain text.
    mostly_unique = 2 * len(set(firsts)) > len(firsts)
    are_apart = len(set(firsts) - words) == len(firsts)
    like_ids = sum(bool(_LIKE_AN_ID.search(first)) and first not in words for first in firsts)
    in_data_directory = path.name == "text" and any(path.parent.glob("*.scp"))
    differ_in_case = "".join(firsts).islower() and "".join(words).isupper()
    if in_data_directory or differ_in_case or (mostly_unique and 2 * like_ids > len(firsts)):
        log.info("%s: each line begins with an id, such as %s", path, quoted(firsts[0]))
        return True
    if are_apart:  # Ids of letters alone look like words, and only the file's name tells.
        has_ids = path.name == "text"
        reading = "an id" if has_ids else "a word"
        log.warning("%s: the first field of each line is taken for %s", path, reading)
        return has_ids
    log.info("%s: plain sentences, without ids", path)
    return False
