#!/usr/bin/env python3
"""Time `nnetbuild compute` against Kaldi's `nnet3-compute`, on one thread.

Both are whole programs on the same model and features, timed in CPU seconds. Start-up is the time
for a single frame, and is reported apart. Kaldi gets the best of several chunk sizes.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import nnetbuild
from nnetbuild.io.tables import read_table, write_table

ROOT = Path(__file__).parents[1]
CHUNK_SIZES = (20, 50, 150)
ENVIRONMENT = os.environ | {
    "PATH": f"{os.environ['PATH']}:{os.environ.get('KALDI_BIN', ROOT / '.kaldi/bin')}",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


def cpu_seconds(*command: object) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(list(map(str, command)), env=ENVIRONMENT, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def prepare(config: Path, folder: Path, frames: int) -> int:
    """Write a model and utterances of 2 to 4 seconds, and return the number of frames."""
    torch.manual_seed(0)
    net, random = nnetbuild.load(config), np.random.default_rng(0)
    dim = net.inputs["input"]
    with torch.no_grad():
        for parameter in net.parameters():  # An output layer of zeros would agree trivially.
            parameter += 0.01 * torch.randn_like(parameter)
        net(torch.randn(4, 200, dim))
    nnetbuild.save(net, folder / "net.raw")
    lengths = random.integers(200, 401, frames // 300)
    for name, sizes in (("all", lengths), ("check", lengths[:3]), ("one", [1])):
        with write_table(f"ark:{folder / name}") as add:
            for number, size in enumerate(sizes):
                add(f"u{number}", random.normal(size=(size, dim)))
    return int(lengths.sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--frames", type=int, default=60_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    ours = [sys.executable, "-m", "nnetbuild", "compute", "--threads=1", "--device=cpu"]
    programs = {"nnetbuild compute": ours}
    for size in CHUNK_SIZES:
        kaldi = ["nnet3-compute", "--use-gpu=no", f"--frames-per-chunk={size}"]
        programs[f"nnet3-compute, chunks of {size}"] = kaldi
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        frames = prepare(arguments.config, folder, arguments.frames)

        def run(program: list[str], table: str, output: object = "/dev/null") -> float:
            return cpu_seconds(
                *program, folder / "net.raw", f"ark:{folder / table}", f"ark:{output}"
            )

        outputs = []
        for program in list(programs.values())[:2]:
            run(program, "check", folder / "out")
            outputs.append(np.concatenate([m for _, m in read_table(f"ark:{folder / 'out'}")]))
        # Interleaved, so that a busy spell of the machine does not favour one program.
        rounds = [
            [(run(program, "one"), run(program, "all")) for program in programs.values()]
            for _ in range(arguments.repeats)
        ]
    start_up, total = np.min(rounds, axis=0).T
    work = total - start_up
    print(f"{arguments.config.name}: {frames} frames, best of {arguments.repeats}, CPU seconds")
    print(f"{'':30} start-up  compute")
    for label, start, seconds in zip(programs, start_up, work, strict=True):
        print(f"{label:30} {start:8.2f} {seconds:8.2f}")
    print(f"largest difference in output: {np.abs(outputs[0] - outputs[1]).max():.1e}")
    ratio, ratio_in_all = (seconds[1:].min() / seconds[0] for seconds in (work, total))
    print(f"times as fast: {ratio:.2f}, or {ratio_in_all:.2f} with start-up")


if __name__ == "__main__":
    main()
