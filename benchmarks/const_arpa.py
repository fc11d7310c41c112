"""Making a G.carpa with Kaldi's programs."""

import shlex
from pathlib import Path

from timing import measure

from nnetbuild.io.atomic import write_lines
from nnetbuild.io.text import read_symbols
from nnetbuild.lm.arpa import SENTENCE_END, SENTENCE_START, arpa_words

# Puts ids in place of an ARPA file's words, as Kaldi's map_arpa_lm.pl does.
WORDS_TO_IDS = r"""
NR == FNR { ids[$1] = $2; next }
/^\\/ { order = substr($1, 2, 1) + 0; print; next }
order && NF { for (i = 2; i <= order + 1; i++) $i = ids[$i] }
{ print }
"""


def write_carpa(arpa: Path, words: Path, folder: Path) -> None:
    """Write a gzipped ARPA model as G.carpa, and its words.txt, which continues `words`."""
    ids = read_symbols(words)
    for word in arpa_words(arpa):
        ids.setdefault(word, len(ids))
    write_lines(folder / "words.txt", (f"{word} {number}" for word, number in ids.items()))
    marks = f"--bos-symbol={ids[SENTENCE_START]} --eos-symbol={ids[SENTENCE_END]}"
    with_ids = f"zcat {shlex.quote(str(arpa))} | awk '{WORDS_TO_IDS}' words.txt -"
    measure(f"{with_ids} | arpa-to-const-arpa {marks} - G.carpa", cwd=folder)
