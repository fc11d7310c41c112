#!/usr/bin/env python3
"""Time two workers against one, and measure peak memory on a corpus ten times as large.

Each worker has one thread. The time of an epoch is that of two less that of one, which
leaves start-up out.
"""

import argparse
import tempfile
from pathlib import Path

from timing import NNETBUILD, ROOT, SHARED, Usage, an4_features, measure


def train(folder: Path, data: Path, epochs: int, *options: str) -> Usage:
    """Train AN4's chain network on `data`, and return what that used."""
    net = ROOT / "conf/an4/tdnnf_chain.xconfig"
    paths = "--net", net, "--data", data, "--lang", SHARED / "kaldi-an4/lang"
    flags = (
        "--objective=lfmmi --phone-lm-order=1 --leaves=80 --held-out-fraction=0 "
        f"--threads=1 --device=cpu --epochs={epochs}"
    )
    with tempfile.TemporaryDirectory(dir=folder) as out:
        return measure(*NNETBUILD, "train", *paths, *flags.split(), f"--dir={out}", *options)


def repeated(data: Path, times: int) -> Path:
    folder = data.with_name(f"times{times}")
    folder.mkdir()
    for name in ("feats.scp", "text", "utt2spk"):
        lines = (data / name).read_text().splitlines(keepends=True)
        (folder / name).write_text("".join(f"{n}-{line}" for n in range(times) for line in lines))
    measure(*NNETBUILD, "shard", folder, folder / "shards", f"--num-shards={4 * times}")
    return folder / "shards"


def speed(folder: Path, data: Path) -> None:
    seconds = []
    for workers in (1, 2):
        one, two = (train(folder, data, n, f"--workers={workers}").wall for n in (1, 2))
        seconds.append(two - one)
        print(f"{workers} workers: {seconds[-1]:.1f} s an epoch, {two:.1f} s for a run of two")
    print(f"two are {seconds[0] / seconds[1]:.2f} times as fast", flush=True)


def memory(folder: Path, data: Path) -> None:
    for times in (1, 10):
        peak = train(folder, repeated(data, times), 1).megabytes
        print(f"{times} times AN4, from shards: a peak of {peak:.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("speed", "memory"))
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = an4_features(folder)
        for part in (speed, memory):
            if only in (None, part.__name__):
                part(folder, data)


if __name__ == "__main__":
    main()
