#!/usr/bin/env python3
"""Time a pass of LF-MMI training against `nnet3-chain-train`: of Kaldi's AN4 model, or a recipe's.

Both take the same speech in chunks of up to 150 frames, 32 to a minibatch, with numerators from
the same alignments. Our time includes cutting the chunks, and Kaldi's does not.
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from statistics import median

from timing import NNETBUILD, SHARED, Comparison, an4_features, measure

import nnetbuild

AN4 = SHARED / "kaldi-an4"


def link_an4(folder: Path) -> None:
    """Put `data`, `ali` and `chain` in a folder."""
    an4_features(folder)
    (folder / "ali").symlink_to(AN4 / "tri")
    (folder / "chain").symlink_to(AN4 / "chain")


def link_recipe(folder: Path, work: Path, every: int) -> None:
    """Likewise from a work directory, with its last checkpoint and a part of its features."""
    (folder / "ali").symlink_to(work / "ali")
    shutil.copytree(work / "train", folder / "chain", ignore=shutil.ignore_patterns(".*", "check*"))
    measure(*NNETBUILD, "copy", work / "train/checkpoints/last", folder / "chain/final.mdl")
    (folder / "data").mkdir()
    for name, step in {"feats.scp": every, "utt2spk": every, "cmvn.scp": 1}.items():
        lines = (work / "features" / name).read_text().splitlines(keepends=True)
        (folder / "data" / name).write_text("".join(lines[::step]))


def write_egs(folder: Path) -> None:
    net = nnetbuild.load(folder / "chain/final.mdl")
    context = f"--left-context={net.left_context + 1} --right-context={net.right_context + 1}"
    measure(
        "gunzip -c ali/ali.1.gz | ali-to-phones --write-lengths ali/final.mdl ark:- ark:- |"
        "chain-get-supervision --frame-subsampling-factor=3 --left-tolerance=5 "
        "--right-tolerance=5 chain/tree chain/final.mdl ark:- ark:supervision\n"
        "apply-cmvn --utt2spk=ark:data/utt2spk scp:data/cmvn.scp scp:data/feats.scp ark:- |"
        f"nnet3-chain-get-egs --frame-subsampling-factor=3 {context} "
        "--num-frames=140,100,60 chain/normalization.fst ark:- ark:supervision ark:- |"
        "nnet3-chain-shuffle-egs ark:- ark:- |"
        "nnet3-chain-merge-egs --minibatch-size=1:32 ark:- ark:egs\n"
        "nnet3-am-copy --raw chain/final.mdl net.raw",
        cwd=folder,
    )


def train(folder: Path, epochs: int) -> float:
    """Return the CPU seconds that training for this many epochs takes."""
    flags = (
        "--net=chain/final.mdl --data=data --ali=ali --chunk-width=150 "
        f"--minibatch-size=32 --held-out-fraction=0 --device=cpu --epochs={epochs}"
    )
    out = tempfile.mkdtemp(dir=folder)
    return measure(*NNETBUILD, "train", *flags.split(), "--dir", out, cwd=folder).cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--work", type=Path, help="That of a recipe that has begun LF-MMI training")
    parser.add_argument(
        "--every", type=int, default=20, help="Use only every Nth of its utterances"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.work:
            link_recipe(folder, options.work.resolve(), options.every)
        else:
            link_an4(folder)
        write_egs(folder)
        start_ups = []

        def theirs() -> float:
            return measure(
                "nnet3-chain-train --use-gpu=no --xent-regularize=0.1 --leaky-hmm-coefficient=0.1 "
                "net.raw chain/den.fst ark:egs /dev/null",
                cwd=folder,
            ).cpu

        def ours() -> float:
            one, three = (train(folder, epochs) for epochs in (1, 3))
            start_ups.append(one - (three - one) / 2)
            return (three - one) / 2

        print(f"| A pass | {Comparison.of(ours, theirs, options.repeats)} |")
    print(f"start-up, checking the data and finishing the model: {median(start_ups):.1f}")


if __name__ == "__main__":
    main()
