#!/usr/bin/env python3
"""Wall and CPU time on one thread and on two: training, and decoding a corpus.

Training is of Kaldi's AN4 chain model, and is the difference between two epochs and one. Decoding
is a whole command, from audio, less one of a single utterance.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from timing import NNETBUILD, SHARED, an4_features, measure

from nnetbuild.data.corpus import read_corpus

WAYS = {
    "One thread": ("--threads=1",),
    "Two threads": ("--threads=2",),
    "Two workers": ("--threads=1", "--workers=2"),
}


def seconds_between(folder: Path, shorter: list[object], longer: list[object]) -> np.ndarray:
    """Return how many more seconds, of wall and of CPU, one command takes than another."""
    usages = []
    for command in (shorter, longer):
        with tempfile.TemporaryDirectory() as out:
            threads = 2 if "--threads=2" in command else 1
            usage = measure(*NNETBUILD, *command, f"--dir={out}", cwd=folder, threads=threads)
        usages.append(np.array([usage.wall, usage.cpu]))
    return usages[1] - usages[0]


def print_rows(task: str, seconds: dict[str, np.ndarray]) -> None:
    """Print each way's wall time, and how it compares with the first."""
    first_wall, first_cpu = next(iter(seconds.values()))
    for way, (wall, cpu) in seconds.items():
        figures = f"{wall:.1f} | {first_wall / wall:.2f} | {cpu / first_cpu:.2f}"
        print(f"| {task} | {way} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="The model directory to decode with")
    parser.add_argument("data", type=Path, help="Whole recordings to decode")
    parser.add_argument("--every", type=int, default=1, help="Use only every Nth of those")
    arguments = parser.parse_args()
    an4 = SHARED / "kaldi-an4"
    print("| | | Wall seconds | Times as fast | Times the CPU |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        utterances = read_corpus(arguments.data.resolve()).utterances[:: arguments.every]
        lines = [json.dumps({"audio_filepath": str(one.audio.source)}) for one in utterances]
        (folder / "one.jsonl").write_text(lines[0])
        (folder / "all.jsonl").write_text("\n".join(lines))
        seconds = {}
        for way in ("One thread", "Two threads"):
            decode = "decode", f"--model={arguments.model.resolve()}", *WAYS[way]
            commands = ([*decode, f"--data={part}.jsonl"] for part in ("one", "all"))
            seconds[way] = seconds_between(folder, *commands)
        print_rows("Decoding", seconds)

        paths = f"--net={an4}/chain/final.mdl", f"--data={an4_features(folder)}", f"--ali={an4}/tri"
        train = "train", *paths, "--chunk-width=150", "--minibatch-size=32", "--held-out-fraction=0"
        for way, flags in WAYS.items():
            commands = ([*train, *flags, f"--epochs={epochs}"] for epochs in (1, 2))
            seconds[way] = seconds_between(folder, *commands)
        print_rows("Training", seconds)


if __name__ == "__main__":
    main()
