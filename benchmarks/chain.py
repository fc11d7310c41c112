#!/usr/bin/env python3
"""Time a pass of LF-MMI training of Kaldi's AN4 model against `nnet3-chain-train`.

Both take AN4's training set in chunks of up to 150 frames, 32 to a minibatch, with numerators
from the same alignments. Our time includes cutting the chunks, and Kaldi's does not.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from timing import NNETBUILD, SHARED, Comparison, an4_features, measure

AN4 = SHARED / "kaldi-an4"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    rounds = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        an4_features(folder)
        (folder / "an4").symlink_to(AN4)
        measure(
            "gunzip -c an4/tri/ali.1.gz |"
            "ali-to-phones --write-lengths an4/tri/final.mdl ark:- ark:- |"
            "chain-get-supervision --frame-subsampling-factor=3 --left-tolerance=5 "
            "--right-tolerance=5 an4/chain/tree an4/chain/final.mdl ark:- ark:supervision\n"
            "apply-cmvn --utt2spk=ark:data/utt2spk scp:data/cmvn.scp scp:data/feats.scp ark:- |"
            "nnet3-chain-get-egs --frame-subsampling-factor=3 --left-context=15 --right-context=15 "
            "--num-frames=140,100,60 an4/chain/normalization.fst ark:- ark:supervision ark:- |"
            "nnet3-chain-shuffle-egs ark:- ark:- |"
            "nnet3-chain-merge-egs --minibatch-size=1:32 ark:- ark:egs\n"
            "nnet3-am-copy --raw an4/chain/final.mdl net.raw",
            cwd=folder,
        )
        start_ups = []

        def theirs() -> float:
            return measure(
                "nnet3-chain-train --use-gpu=no --xent-regularize=0.1 --leaky-hmm-coefficient=0.1 "
                "net.raw an4/chain/den.fst ark:egs /dev/null",
                cwd=folder,
            ).cpu

        def ours() -> float:
            one, three = (train(folder, epochs) for epochs in (1, 3))
            start_ups.append(one - (three - one) / 2)
            return (three - one) / 2

        print(f"| A pass | {Comparison.of(ours, theirs, rounds)} |")
    print(f"start-up, checking the data and finishing the model: {median(start_ups):.1f}")


def train(folder: Path, epochs: int) -> float:
    """Return the CPU seconds that training for this many epochs takes."""
    flags = (
        "--net=an4/chain/final.mdl --data=data --ali=an4/tri --chunk-width=150 "
        f"--minibatch-size=32 --held-out-fraction=0 --device=cpu --epochs={epochs}"
    )
    out = tempfile.mkdtemp(dir=folder)
    return measure(*NNETBUILD, "train", *flags.split(), "--dir", out, cwd=folder).cpu


if __name__ == "__main__":
    main()
