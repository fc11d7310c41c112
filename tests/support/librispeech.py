"""The demo's digits, laid out as LibriSpeech is."""

import gzip
import re

import soundfile

from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import read_corpus
from tests.support.paths import DEMO

UNLISTED_WORD = "SEVEN"


def write_part(folder, source, count):
    """Write the first `count` utterances of the data directory `source` as one part."""
    reader = AudioReader()
    for utterance in read_corpus(source).utterances[:count]:
        name = f"{utterance.speaker}-1"
        key = f"{name}-{utterance.id[-2:]}"
        chapter = folder / utterance.speaker / "1"
        chapter.mkdir(parents=True, exist_ok=True)
        samples, rate = reader.read(utterance.audio)
        soundfile.write(chapter / f"{key}.flac", samples / 2**15, rate)
        with (chapter / f"{name}.trans.txt").open("a") as transcripts:
            print(key, *utterance.words, file=transcripts)


def write_language(lexicon, *models):
    """Write a lexicon with stress marks that lacks a word, and models that have <UNK> for it."""
    lines = (DEMO / "corpus/lexicon.txt").read_text().splitlines()
    lines += ["ZERO Z IY R OW"]
    stressed = [re.sub(r"(?<= )([AEIOU]\w)", r"\g<1>1", line) for line in lines]
    kept = [line for line in stressed if not line.startswith(UNLISTED_WORD)]
    lexicon.write_text("\n".join(kept).replace("R OW1", "R OW0") + "\n")
    arpa = (DEMO / "corpus/lm.arpa").read_text().replace(UNLISTED_WORD, "<UNK>")
    for path in models:
        path.write_bytes(gzip.compress(arpa.encode()))
