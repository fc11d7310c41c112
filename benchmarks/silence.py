#!/usr/bin/env python3
"""The word error rate of `transcribe` when each recording has silence or noise on both sides.

benchmarks/silence.py MODEL_DIR DATA [--every N] [--same-words O=OH] [--stream]
"""

import argparse
from pathlib import Path

import numpy as np

import nnetbuild
from nnetbuild.data.audio import FULL_SCALE, AudioReader
from nnetbuild.data.corpus import read_corpus
from nnetbuild.search.scoring import score
from nnetbuild.search.settings import ScoreSettings

NOISE_SECONDS = 5


def surroundings(samples: np.ndarray, rate: int) -> dict[str, np.ndarray]:
    """Return each kind of padding. Its level is that of the recording's quietest 0.1 s."""
    width = rate // 10
    blocks = samples[: len(samples) - len(samples) % width].reshape(-1, width)
    quietest = blocks[blocks.std(axis=1).argmin()]
    length = NOISE_SECONDS * rate
    white = np.random.default_rng(0).normal(0, quietest.std(), length)
    pink = np.fft.irfft(np.fft.rfft(white) / np.sqrt(np.arange(length // 2 + 1) + 100))
    return {
        "Nothing": np.zeros(0),
        "2 s of zeros": np.zeros(2 * rate),
        "5 s of its own quietest 0.1 s": np.resize(quietest, length),
        "5 s of its own first 0.1 s": np.resize(samples[:width], length),
        "5 s of white noise, as loud": white,
        "5 s of pink noise, 10 dB louder": pink * np.sqrt(10) * white.std() / pink.std(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--every", type=int, default=1, help="Use only every Nth utterance")
    parser.add_argument("--same-words", action="append", default=[])
    parser.add_argument("--stream", action="store_true", help="Give the audio to a stream")
    arguments = parser.parse_args()
    transcriber = nnetbuild.Transcriber(arguments.model)
    reader = AudioReader()
    utterances = read_corpus(arguments.data, prefer_audio=True).utterances[:: arguments.every]

    heard: dict[str, dict[str, list[str]]] = {}
    for utterance in utterances:
        samples, rate = reader.read(utterance.audio)
        for name, padding in surroundings(samples, rate).items():
            padded = np.concatenate([padding, samples, padding]) / FULL_SCALE
            if arguments.stream:
                stream = transcriber.stream(rate)
                words = stream.accept(padded) + stream.finish()
            else:
                words = transcriber(padded, rate)
            heard.setdefault(name, {})[utterance.id] = [word.word for word in words]

    said = {utterance.id: utterance.transcript for utterance in utterances}
    settings = ScoreSettings(same_words=tuple(arguments.same_words))
    print("| On each side | WER % |\n|---|---|")
    for name, hypotheses in heard.items():
        print(f"| {name} | {score(said, hypotheses, settings).wer:.2f} |")


if __name__ == "__main__":
    main()
