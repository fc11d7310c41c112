#!/usr/bin/env python3
"""Word error rates of one directory in Vosk and here, and of the model that it was exported from.

    benchmarks/deployment.py VOSK_DIR DATA [--original MODEL_DIR] [--every N] [--same-words O=OH]

Each utterance is a new speaker's, and streams get 0.2 s at a time. `--ways` leaves some out.
"""

import argparse
import time
from functools import cache
from pathlib import Path

import numpy as np
import vosk
from streaming import our_file, our_stream, vosk_stream

import nnetbuild
from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import read_corpus
from nnetbuild.parallel.devices import use_threads
from nnetbuild.search.scoring import score
from nnetbuild.search.settings import ScoreSettings

WAYS = ("vosk", "stream", "files", "original-stream", "original-files")


@cache
def loaded(folder: Path, *, by_vosk: bool = False) -> vosk.Model | nnetbuild.Transcriber:
    """Return a model, which is read once."""
    vosk.SetLogLevel(-1)
    return vosk.Model(str(folder)) if by_vosk else nnetbuild.Transcriber(folder)


def words_by(way: str, folder: Path, samples: np.ndarray, rate: int) -> list[str]:
    """Return a recording's words."""
    if way == "vosk":
        return vosk_stream(loaded(folder, by_vosk=True), samples, rate)
    if way.endswith("stream"):
        return our_stream(loaded(folder), samples, rate, asks=False)
    return our_file(loaded(folder), samples, rate)


def main() -> None:
    """Print a row for each way, as soon as it is done."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--original", type=Path)
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--same-words", nargs="*", default=[])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    arguments = parser.parse_args()
    use_threads(1)
    scoring = ScoreSettings(same_words=tuple(arguments.same_words))
    utterances = read_corpus(arguments.data).utterances[:: arguments.every]
    references = {utterance.id: utterance.transcript for utterance in utterances}
    reader = AudioReader()

    print("| Way | WER % | Errors | Words equal to Vosk's, % | CPU seconds, with loading |")
    print("|---|---|---|---|---|")
    vosks_words = None
    for way in arguments.ways:
        folder = arguments.original if way.startswith("original") else arguments.model
        if not folder:
            continue
        started = time.process_time()
        words = {}
        for utterance in utterances:
            samples, rate = reader.read(utterance.audio, 0)
            whole_numbers = samples.round().clip(-32768, 32767).astype(np.int16)
            words[utterance.id] = words_by(way, folder, whole_numbers, rate)
        seconds = time.process_time() - started
        vosks_words = words if way == "vosk" else vosks_words
        agreement = f"{100 - score(vosks_words, words, scoring).wer:.2f}" if vosks_words else ""
        result = score(references, words, scoring)
        errors = f"{result.errors} / {result.words}"
        print(f"| {way} | {result.wer:.2f} | {errors} | {agreement} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
