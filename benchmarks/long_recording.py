#!/usr/bin/env python3
"""Time and peak memory of `compute` and `decode` on one recording, of 15 minutes and of an hour.

The recording is AN4's test set, joined and repeated.
"""

import tempfile
from pathlib import Path

import numpy as np
from timing import NNETBUILD, SHARED, measure

from nnetbuild.data.corpus import read_transcripts
from nnetbuild.io.tables import read_table, write_table

AN4 = SHARED / "kaldi-an4"
DECODE = "decode", f"--model={AN4}/chain/final.mdl", f"--graph={AN4}/chain/graph", "--data=."
COMMANDS = {
    **{
        f"compute, {name}": (
            "compute",
            SHARED / f"benchmark-nets/{name}.config",
            "scp:feats.scp",
            "ark:/dev/null",
        )
        for name in ("cnn", "lstm")
    },
    "decode": (*DECODE, "--dir=out"),
    "decode, with lattices and times": (*DECODE, "--dir=out", "--lattices", "--ctm"),
}


def write_recording(folder: Path, minutes: int) -> None:
    """Write a data directory with one utterance of at least this length."""
    features = dict(read_table(f"ark:{AN4}/test_hires/feats.ark"))
    transcripts = read_transcripts(AN4 / "test_hires/text")
    keys = []
    frames = 0
    while frames < 6000 * minutes:
        keys.append(list(features)[len(keys) % len(features)])
        frames += len(features[keys[-1]])
    with write_table(f"ark,scp:{folder}/feats.ark,{folder}/feats.scp") as add:
        add("long", np.concatenate([features[key] for key in keys]))
    (folder / "text").write_text(" ".join(["long", *(w for key in keys for w in transcripts[key])]))


def main() -> None:
    for minutes in (15, 60):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_recording(folder, minutes)
            for label, command in COMMANDS.items():
                usage = measure(*NNETBUILD, *command, "--device=cpu", cwd=folder)
                print(
                    f"| {label} | {minutes} | {usage.cpu:.0f} s | {usage.megabytes:.0f} MB |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
