"""The `g2p` command."""

import logging
from argparse import Namespace
from collections import defaultdict

from nnetbuild.errors import InputError, some_of
from nnetbuild.io.text import read_text, words_of
from nnetbuild.text.lexicon import read_lexicon
from nnetbuild.text.pronouncing import learned_pronunciations, spelled_pronunciations

log = logging.getLogger(__name__)


def run_g2p(arguments: Namespace) -> None:
    """Print a lexicon line for each word: the lexicon's own, a learned one, or its letters."""
    words = list(dict.fromkeys(words_of(read_text(arguments.words))))
    if not words:
        raise InputError("there are no words; expected one on each line", arguments.words)
    entries = read_lexicon(arguments.lexicon) if arguments.lexicon else []
    listed = defaultdict(list)  # The likeliest pronunciation comes first.
    for entry in sorted(entries, key=lambda entry: -entry.probability):
        listed[entry.word.casefold()].append(entry)
    missing = [word for word in words if word.casefold() not in listed]
    made = learned_pronunciations(missing, entries) if entries else spelled_pronunciations(missing)
    phones = {entry.word: entry.phones for entry in made}
    for word in set(words).difference(missing):
        phones[word] = min(listed[word.casefold()], key=lambda entry: entry.word != word).phones

    unsaid = [word for word in words if word not in phones]
    problem = (
        f"{len(unsaid)} words are tags, or have a digit or an unknown letter: {some_of(unsaid)}"
    )
    if not phones:
        raise InputError(f"no word can be pronounced; {problem}", arguments.words)
    if unsaid:
        log.warning("%s: these get no line: %s", arguments.words, problem)
    for word in words:
        if word in phones:
            print(word, *phones[word])
