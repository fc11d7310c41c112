#!/usr/bin/env python3
"""CPU time beside Vosk's on one thread, and what a long stream does to memory.

    benchmarks/streaming.py VOSK_DIR DATA [--every N] [--rounds N] [--minutes N]

Each utterance gets a stream of its own. Loading the model and reading the audio are not counted.
"""

import argparse
import json
import time
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median

import kaldialign
import numpy as np
import vosk

import nnetbuild
from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import read_corpus
from nnetbuild.parallel.devices import use_threads

PIECE_SECONDS = 0.2
SETTLING_MINUTES = 5


def pieces_of(samples: np.ndarray, rate: int) -> list[bytes]:
    """Return the samples as a microphone would give them."""
    step = round(PIECE_SECONDS * rate)
    return [samples[start : start + step].tobytes() for start in range(0, len(samples), step)]


def vosk_stream(model: vosk.Model, samples: np.ndarray, rate: int) -> list[str]:
    """Return Vosk's words."""
    recognizer = vosk.KaldiRecognizer(model, rate)
    recognizer.SetWords(True)
    results = []
    for piece in pieces_of(samples, rate):
        if recognizer.AcceptWaveform(piece):
            results.append(recognizer.Result())
    results.append(recognizer.FinalResult())
    return [word for result in results for word in json.loads(result)["text"].split()]


def our_stream(
    model: nnetbuild.Transcriber, samples: np.ndarray, rate: int, *, asks: bool
) -> list[str]:
    """Return a stream's words. If it `asks`, it takes the partial ones after every piece."""
    stream = model.stream(rate)
    words = []
    for piece in pieces_of(samples, rate):
        words += stream.accept(piece)
        if asks:
            _ = stream.partial
    return [word.word for word in words + stream.finish()]


def our_file(model: nnetbuild.Transcriber, samples: np.ndarray, rate: int) -> list[str]:
    """Return the words of a recording that is given whole."""
    return [word.word for word in model(samples, rate)]


def compare(folder: Path, recordings: list[tuple[np.ndarray, int]], rounds: int) -> None:
    """Print a table. The ways take turns on each recording, so slow spells fall on all."""
    vosk.SetLogLevel(-1)
    theirs, ours = vosk.Model(str(folder)), nnetbuild.Transcriber(folder)
    ways = {
        "Vosk": partial(vosk_stream, theirs),
        "A stream": partial(our_stream, ours, asks=False),
        "Files": partial(our_file, ours),
        "A stream that is asked for partial words": partial(our_stream, ours, asks=True),
    }
    for way in ways.values():
        way(*recordings[0])
    seconds = {name: np.zeros(rounds) for name in ways}
    words: dict[str, list[str]] = {name: [] for name in ways}
    for number in range(rounds):
        for recording in recordings:
            for name, way in ways.items():
                started = time.process_time()
                words[name] += way(*recording)
                seconds[name][number] += time.process_time() - started

    duration = sum(len(samples) / rate for samples, rate in recordings)
    print(f"{duration:.0f} s of audio\n")
    print("| | CPU ms for a second | Of Vosk's time | Words unlike Vosk's, % |\n|---|---|---|---|")
    for name in ways:
        ratio = median(seconds[name] / seconds["Vosk"])
        cost = 1000 * median(seconds[name]) / duration
        unlike = 100 * kaldialign.edit_distance(words["Vosk"], words[name])["err_rate"]
        print(f"| {name} | {cost:.1f} | {ratio:.2f} | {unlike:.1f} |")


def resident_megabytes() -> float:
    """Return the memory that this process holds now."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmRSS"].split()[0]) / 1024


def follow_memory(folder: Path, recordings: list[tuple[np.ndarray, int]], minutes: int) -> None:
    """Give one stream the recordings over and over, and print the memory early and at the end."""
    rate = recordings[0][1]
    stream = nnetbuild.Transcriber(folder).stream(rate)
    pieces = cycle(pieces_of(np.concatenate([samples for samples, _ in recordings]), rate))
    for minute in range(1, minutes + 1):
        for _ in range(round(60 / PIECE_SECONDS)):
            stream.accept(next(pieces))
        if minute in (1, SETTLING_MINUTES, minutes):
            print(f"after {minute} min: {resident_megabytes():.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--every", type=int, default=1, help="Use only every Nth utterance")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--minutes", type=int, help="Follow the memory of so long a stream instead")
    arguments = parser.parse_args()
    use_threads(1)
    reader = AudioReader()
    utterances = read_corpus(arguments.data, prefer_audio=True).utterances[:: arguments.every]
    audio = (reader.read(utterance.audio) for utterance in utterances)
    recordings = [(samples.round().astype(np.int16), rate) for samples, rate in audio]
    if arguments.minutes:
        follow_memory(arguments.model, recordings, arguments.minutes)
    else:
        compare(arguments.model, recordings, arguments.rounds)


if __name__ == "__main__":
    main()
