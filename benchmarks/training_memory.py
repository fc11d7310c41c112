#!/usr/bin/env python3
"""Measure the peak memory of training from shards, on AN4 and on ten times as much."""

import tempfile
from pathlib import Path

from timing import NNETBUILD, ROOT, SHARED, Usage, an4_features, measure


def train(folder: Path, data: Path) -> Usage:
    """Train AN4's chain network on `data`, and return what that used."""
    net = ROOT / "conf/an4/tdnnf_chain.xconfig"
    paths = "--net", net, "--data", data, "--lang", SHARED / "kaldi-an4/lang"
    flags = (
        "--objective=lfmmi --phone-lm-order=1 --leaves=80 --held-out-fraction=0 "
        "--threads=1 --device=cpu --epochs=1"
    )
    with tempfile.TemporaryDirectory(dir=folder) as out:
        return measure(*NNETBUILD, "train", *paths, *flags.split(), f"--dir={out}")


def repeated(data: Path, times: int) -> Path:
    folder = data.with_name(f"times{times}")
    folder.mkdir()
    for name in ("feats.scp", "text", "utt2spk"):
        lines = (data / name).read_text().splitlines(keepends=True)
        (folder / name).write_text("".join(f"{n}-{line}" for n in range(times) for line in lines))
    measure(*NNETBUILD, "shard", folder, folder / "shards", f"--num-shards={4 * times}")
    return folder / "shards"


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = an4_features(folder)
        for times in (1, 10):
            peak = train(folder, repeated(data, times)).megabytes
            print(f"{times} times AN4, from shards: a peak of {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
