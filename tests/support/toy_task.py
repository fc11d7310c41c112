"""A training task that is learned in a second."""

import numpy as np

from nnetbuild.hmm.topology import Topology
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.writer import Writer
from tests.support.files import write_matrices
from tests.support.networks import TOY_CONFIG


class ToyTask:
    """Features that are a noisy function of their labels, in Kaldi's directories."""

    def __init__(self, root, utterances=40):
        random = np.random.default_rng(0)
        self.data = root / "data"
        self.ali = root / "ali"
        self.net = root / "net.config"
        self.dir = root / "exp"
        topology = Topology.standard(speech=[2], silence=[1])
        self.transitions = TransitionModel.monophone(topology, {1: 0, 2: 5})
        centres = random.normal(size=(self.transitions.num_pdfs, 8))
        self.labels = {}
        self.features = {}
        for index in range(utterances):
            labels = random.integers(1, self.transitions.num_ids + 1, random.integers(2, 20))
            labels = labels.repeat(5)
            key = f"u{index:03d}"
            self.labels[key] = labels
            noise = random.normal(size=(len(labels), 8))
            self.features[key] = centres[self.transitions.pdf_of[labels]] + noise / 2
        self.write()
        self.net.write_text(TOY_CONFIG)

    def write(self):
        """Write the features and labels, which a test may have changed."""
        write_matrices(self.data / "feats.ark", self.features)
        (self.data / "utt2spk").write_text("".join(f"{key} all\n" for key in self.features))
        write_matrices(self.ali / "ali.1.gz", self.labels, Writer.integers)
        with (self.ali / "final.mdl").open("wb") as file:
            self.transitions.write(Writer(file, binary=False))

    def command(self, *options, directory=None):
        """Return the arguments of a `train` command for the task."""
        paths = f"--net={self.net}", f"--data={self.data}", f"--ali={self.ali}"
        fixed = "--threads=1", "--device=cpu", "--minibatch-size=8", "--chunk-width=16"
        return "train", *paths, f"--dir={directory or self.dir}", *fixed, *options
