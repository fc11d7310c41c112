#!/usr/bin/env python3
"""Time inference and training against Kaldi's `nnet3-compute` and `nnet3-train`.

Both sides are whole programs with the same model and data, timed in CPU seconds on one thread.
Start-up is the time for a single frame or minibatch, and is reported apart. Kaldi gets the best
of several chunk sizes. Our inference is timed on more frames and scaled, since it would otherwise
be lost in the noise of start-up. The share of the peak counts the plan's products.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from timing import NNETBUILD, SHARED, Comparison, measure
from torch.utils.flop_counter import FlopCounterMode

import nnetbuild
from nnetbuild.io.tables import read_table, write_table
from nnetbuild.native.product import product

MINIBATCHES = {"cnn": (128, 8), "tdnn": (128, 8), "tdnnf": (16, 100), "lstm": (32, 50)}
CHUNK_SIZES = (50, 100, 150, 300)
COPIES = 4  # Of the utterances, for our inference.


def sgemm_peak() -> float:
    """Return the operations a second at the best moment of torch's BLAS and of our kernel."""
    a = torch.randn(384, 384)
    times = []
    for multiply in (torch.mm, product) * 1000:
        started = time.perf_counter()
        multiply(a, a)
        times.append(time.perf_counter() - started)
    return 2 * 384**3 / min(times)


def operations(net: nnetbuild.Network, sequences: int, frames: int) -> float:
    """Return the operations of one forward pass, for each output frame."""
    x = torch.zeros(sequences, net.left_context + frames + net.right_context, net.inputs["input"])
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        net.eval()(x)
    return counter.get_total_flops() / (sequences * frames)


def make_model(config: Path, folder: Path) -> nnetbuild.Network:
    torch.manual_seed(0)
    net = nnetbuild.load(config)
    with torch.no_grad():
        for parameter in net.parameters():  # An output layer of zeros would agree trivially.
            parameter += 0.01 * torch.randn_like(parameter)
        net(torch.randn(4, 200, net.inputs["input"]))
    nnetbuild.save(net, folder / "net.raw")
    return net


def write_features(path: Path, lengths: list[int], dim: int) -> None:
    random = np.random.default_rng(0)
    with write_table(f"ark:{path}") as add:
        for number, length in enumerate(lengths):
            add(f"u{number:05d}", random.normal(size=(length, dim)))


class Program:
    """A command that reads TABLE. The table `one` gives its start-up."""

    def __init__(
        self, words: list[object], folder: Path, table: str = "all", copies: int = 1
    ) -> None:
        self.words = words
        self.folder = folder
        self.table = table
        self.copies = copies
        self.start_ups: list[float] = []

    def run(self, table: str, threads: int = 1) -> float:
        """Return the time for a table: CPU time on one thread, or else wall time."""
        words = (str(word).replace("TABLE", table) for word in self.words)
        return measure(*words, cwd=self.folder, threads=threads)[threads > 1]

    def seconds(self, threads: int = 1) -> float:
        """Return the time without start-up."""
        one, whole = (self.run(table, threads) for table in ("one", self.table))
        if threads == 1:
            self.start_ups.append(one)
        return (whole - one) / self.copies


def compare(
    label: str, ours: Program, theirs: Program, work: float, options: argparse.Namespace
) -> None:
    ours.run("one")  # The first run after installing also compiles.
    result = Comparison.of(ours.seconds, theirs.seconds, options.repeats)
    share = work / options.peak / median(result.ours)
    start_ups = f"{median(ours.start_ups):.1f}, {median(theirs.start_ups):.1f}"
    two = "" if "--as-int8" in ours.words or options.one_thread else f"{ours.seconds(2):.2f}"
    print(f"| {label} | {result} | {share:.0%} | {start_ups} | {two} |", flush=True)


def inference(name: str, net: nnetbuild.Network, folder: Path, options: argparse.Namespace) -> None:
    lengths = np.random.default_rng(0).integers(200, 401, options.frames // 300).tolist()
    others = np.random.default_rng(1).permutation(lengths * COPIES).tolist()
    for table, table_lengths in {
        "one": [],
        "few": lengths[:8],
        "all": lengths,
        "many": others,
    }.items():
        write_features(folder / table, [300, *table_lengths], net.inputs["input"])
    files = ["net.raw", "ark:TABLE", "ark:/dev/null"]
    ours = [*NNETBUILD, "compute", f"--device={options.device}"]
    kaldi = ["nnet3-compute", f"--use-gpu={'no' if options.device == 'cpu' else 'yes'}"]
    outputs = []
    for program in (ours, [*kaldi, "--frames-per-chunk=1000"]):
        measure(*program, "net.raw", "ark:one", "ark:out", cwd=folder)
        outputs += [rows for _, rows in read_table(f"ark:{folder / 'out'}")]
    np.testing.assert_allclose(*outputs, atol=1e-3)
    programs = ([*kaldi, f"--frames-per-chunk={size}", *files] for size in CHUNK_SIZES)
    best = min(programs, key=lambda words: Program(words, folder, "few").seconds())
    theirs = Program(best, folder)
    work = operations(net, 1, 300) * sum(lengths)
    compare(
        f"{name}, inference",
        Program([*ours, *files], folder, "many", COPIES),
        theirs,
        work,
        options,
    )
    if name == "tdnnf":
        int8 = Program([sys.executable, __file__, "--as-int8", "TABLE"], folder, "many", COPIES)
        compare(f"{name}, int8", int8, theirs, work, options)


def training(name: str, net: nnetbuild.Network, folder: Path, options: argparse.Namespace) -> None:
    sequences, frames = MINIBATCHES.get(name, (128, 8))
    steps = options.frames // (sequences * frames)
    random = np.random.default_rng(0)
    for table, count in (("all", (steps + 1) * sequences), ("one", sequences)):
        write_features(folder / table, [frames] * count, net.inputs["input"])
        labels = random.integers(net.outputs["output"], size=(count, frames))
        np.save(folder / f"{table}.npy", labels)
        lines = (f"u{n:05d} {' '.join(map(str, row))}\n" for n, row in enumerate(labels))
        (folder / "labels").write_text("".join(lines))
        measure(
            f"ali-to-post ark:labels ark:- | nnet3-get-egs --num-pdfs={net.outputs['output']} "
            f"--left-context={net.left_context} --right-context={net.right_context} "
            f"--num-frames={frames} --compress=false ark:{table} ark,s,cs:- ark:- | "
            f"nnet3-merge-egs --minibatch-size={sequences} ark:- ark:{table}.egs",
            cwd=folder,
        )
    gpu = "no" if options.device == "cpu" else "yes"
    kaldi = ["nnet3-train", f"--use-gpu={gpu}", "net.raw", "ark:TABLE.egs", "/dev/null"]
    ours = [sys.executable, __file__, "--as-trainer=TABLE", f"--device={options.device}", name]
    work = 3 * operations(net, sequences, frames) * steps * sequences * frames
    compare(f"{name}, training", Program(ours, folder), Program(kaldi, folder), work, options)


def train(table: str, name: str, device: str) -> None:
    from nnetbuild.cli.start_up import keep_freed_memory

    keep_freed_memory()
    net = nnetbuild.load("net.raw").to(device)
    optimizer = nnetbuild.NaturalGradientSGD(net)
    sequences = MINIBATCHES.get(name, (128, 8))[0]
    chunks = torch.tensor(np.stack([rows for _, rows in read_table(f"ark:{table}")]))
    labels = torch.tensor(np.load(f"{table}.npy"))
    edges = (0, 0, net.left_context, net.right_context)
    for x, y in zip(chunks.split(sequences), labels.split(sequences), strict=True):
        optimizer.zero_grad()
        (output,) = net.run(
            {"input": torch.nn.functional.pad(x.to(device), edges, "replicate")}
        ).values()
        targets = y.T.flatten().to(device)
        torch.nn.functional.nll_loss(output.flatten(0, 1), targets, reduction="sum").backward()
        optimizer.step()
    nnetbuild.save(net, "/dev/null")


def run_int8(table: str) -> None:
    """Do as `compute` does, with the network that `decode --int8` has."""
    from nnetbuild.export.int8_network import Int8Network
    from nnetbuild.nnet.inference import Evaluator

    evaluator = Evaluator(nnetbuild.load("net.raw"), torch.device("cpu"))
    evaluator.compute_with(Int8Network(evaluator.network, stride=1))
    with write_table("ark:/dev/null") as write:
        for key, rows in read_table(f"ark:{table}"):
            write(key, evaluator(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=MINIBATCHES, help="Names, or configs")
    parser.add_argument("--frames", type=int, default=30_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--one-thread", action="store_true", help="Leave out the last column")
    parser.add_argument("--device", default="cpu", help="With cuda, Kaldi must be built for it")
    parser.add_argument("--only", choices=("inference", "training"))
    for role in ("--as-trainer", "--as-int8"):
        parser.add_argument(role, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_trainer:
        return train(options.as_trainer, options.nets[0], options.device)
    if options.as_int8:
        return run_int8(options.as_int8)
    torch.set_num_threads(1)
    options.peak = sgemm_peak()
    print(f"{options.frames} frames. The sgemm peak is {options.peak / 1e9:.0f} GFLOP/s.\n")
    print("| | Ours | Kaldi | Times as fast | Of the peak | Start-up of each | Two threads, wall |")
    print("|---|---|---|---|---|---|---|")
    for name in options.nets:
        config = SHARED / f"benchmark-nets/{name}.config" if name in MINIBATCHES else Path(name)
        with tempfile.TemporaryDirectory() as folder:
            net = make_model(config, Path(folder))
            for part in (inference, training):
                if options.only in (None, part.__name__):
                    part(name, net, Path(folder), options)
    return None


if __name__ == "__main__":
    main()
