#!/usr/bin/env python3
"""Synthesize the demo's connected digits with espeak-ng: synthesize.py nnetbuild/demo/corpus

Each voice is one Opus file, cut by `segments`. No test voice is used in training.
"""

import io
import math
import subprocess
import sys
from itertools import cycle
from pathlib import Path

import numpy as np
import soundfile
import soxr

RATE = 16000
PRONUNCIATIONS = {
    "ZERO": "Z IH R OW",
    "ONE": "W AH N",
    "TWO": "T UW",
    "THREE": "TH R IY",
    "FOUR": "F AO R",
    "FIVE": "F AY V",
    "SIX": "S IH K S",
    "SEVEN": "S EH V AH N",
    "EIGHT": "EY T",
    "NINE": "N AY N",
}
VOICES = {
    "train": "m1 m2 m3 m4 m5 m6 f1 f2 f3 f4 klatt klatt2 klatt3 Alex Andy Annie Denis Lee Michael "
    "adam anika aunty benjamin david ed grandpa linda max paul steph",
    "test": "m7 f5 Alicia Gene belinda john quincy zac",
}
ACCENTS = ("en-us", "en-gb", "en-gb-x-rp", "en-us", "en-gb-scotland")
UTTERANCES_PER_VOICE = 12
LEVEL = 0.06  # The standard deviation of the speech.
FRAME_SAMPLES = RATE // 100  # `segments` gives times in hundredths of a second.


def speak(words: list[str], voice: str, random: np.random.Generator) -> np.ndarray:
    """Return the samples of words at a random speed and pitch, between silences, in noise."""
    speed = random.integers(140, 210)
    pitch = random.integers(30, 70)
    command = ["espeak-ng", "--stdout", "-z", "-v", voice, "-s", str(speed), "-p", str(pitch)]
    wav = subprocess.run([*command, " ".join(words).lower()], capture_output=True, check=True)
    speech, rate = soundfile.read(io.BytesIO(wav.stdout))
    speech = soxr.resample(speech, rate, RATE)
    speech *= LEVEL / speech.std()
    speech = np.pad(speech, random.integers(RATE // 10, RATE // 4, size=2))
    samples = speech + coloured_noise(len(speech), random)
    whole_frames = len(samples) // FRAME_SAMPLES
    return samples[: whole_frames * FRAME_SAMPLES].clip(-1, 1)


def coloured_noise(length: int, random: np.random.Generator) -> np.ndarray:
    """Return noise between white and pink, 5 to 25 dB below the speech."""
    tilt = np.arange(1, length // 2 + 2) ** -random.uniform(0, 0.5)
    noise = np.fft.irfft(np.fft.rfft(random.standard_normal(length)) * tilt, length)
    decibels = random.uniform(5, 25)
    return noise * LEVEL / noise.std() * 10 ** (-decibels / 20)


def write_set(directory: Path, voices: list[str], random: np.random.Generator) -> None:
    """Write a Kaldi data directory with one recording of each voice."""
    directory.mkdir(parents=True, exist_ok=True)
    tables: dict[str, list[str]] = {"wav.scp": [], "segments": [], "text": [], "utt2spk": []}
    for voice, accent in zip(voices, cycle(ACCENTS)):
        speaker = f"synth_{voice.lower()}"
        utterances = []
        start = 0.0
        for number in range(UTTERANCES_PER_VOICE):
            words = random.choice(list(PRONUNCIATIONS), random.integers(3, 8)).tolist()
            utterances.append(speak(words, f"{accent}+{voice}", random))
            key = f"{speaker}-{number:02d}"
            end = start + len(utterances[-1]) / RATE
            tables["segments"].append(f"{key} {speaker} {start:.2f} {end:.2f}")
            tables["text"].append(f"{key} {' '.join(words)}")
            tables["utt2spk"].append(f"{key} {speaker}")
            start = end
        file = directory / f"{speaker}.opus"
        samples = np.concatenate(utterances)
        soundfile.write(file, samples, RATE, "OPUS", format="OGG", compression_level=0.95)
        tables["wav.scp"].append(f"{speaker} {file.name}")
    for name, lines in tables.items():
        write_lines(directory / name, sorted(lines))


def write_lines(path: Path, lines: list[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines))


def uniform_arpa_lines() -> list[str]:
    """Return a language model in which each digit, and the end, is equally likely."""
    words = ["</s>", *PRONUNCIATIONS]
    unigrams = ["-99\t<s>", *(f"{-math.log10(len(words)):.4f}\t{word}" for word in words)]
    return ["\\data\\", f"ngram 1={len(unigrams)}", "", "\\1-grams:", *unigrams, "", "\\end\\"]


def main(corpus: Path) -> None:
    """Write both sets, the lexicon and the language model into the folder `corpus`."""
    random = np.random.default_rng(0)
    for name, voices in VOICES.items():
        write_set(corpus / name, voices.split(), random)
    write_lines(corpus / "lexicon.txt", [" ".join(entry) for entry in PRONUNCIATIONS.items()])
    write_lines(corpus / "lm.arpa", uniform_arpa_lines())


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
