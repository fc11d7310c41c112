import contextlib
import io
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import nnetbuild
from nnetbuild.cli.main import main
from nnetbuild.data.corpus import read_transcripts
from nnetbuild.hmm.topology import Topology
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.tables import write_archive
from nnetbuild.io.text import read_symbols
from nnetbuild.io.writer import Writer

ROOT = Path(__file__).parents[1]
DEMO = ROOT / "nnetbuild/demo"
FIXTURES = ROOT / "tests/fixtures"


class Result(NamedTuple):
    status: int
    out: str
    err: str


def run(*arguments):
    """Runs a command in this process."""
    out, err = io.TextIOWrapper(io.BytesIO(), write_through=True), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return Result(status, out.buffer.getvalue().decode(), err.getvalue())


def run_ok(*arguments):
    result = run(*arguments)
    assert result.status == 0, result.err
    return result


def refused(*arguments):
    """The message of a command that must exit with 2."""
    result = run(*arguments)
    assert result.status == 2, result
    return result.err


def network(config):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "net.config")
        path.write_text(config)
        return nnetbuild.load(path)


def layer(name, kind, options, source):
    return (
        f"component name={name} type={kind}Component {options}\n"
        f"component-node name={name} component={name} input={source}\n"
    )


def wrapped(dim, body, last):
    return f"input-node name=input dim={dim}\n{body}output-node name=output input={last}\n"


def splice(node, offsets):
    return f"Append({', '.join(f'Offset({node}, {offset})' for offset in offsets)})"


def inputs_for(net, frames=4, batch=3, **options):
    length = net.left_context + frames + net.right_context
    return torch.randn(batch, length, net.inputs["input"], **options)


def write_matrices(path, table, write=Writer.matrix):
    with write_archive(str(path), str(path.with_suffix(".scp")), write) as add:
        for key, value in table.items():
            add(key, np.asarray(value))


def write_matrix(path, value):
    with path.open("wb") as file:
        writer = Writer(file, binary=np.size(value) > 1000)
        writer.start_object()
        (writer.matrix if np.ndim(value) == 2 else writer.vector)(np.asarray(value))


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def kaldi_decodes(kaldi, folder, model, graph, data, scale, subsampling=1):
    tables = f"'--utt2spk=ark:{data}/utt2spk' 'ark:{data}/cmvn.ark' 'ark:{data}/feats.ark'"
    kaldi(
        *("nnet3-latgen-faster", f"--acoustic-scale={scale}", "--beam=15", "--allow-partial=true"),
        *(f"--frame-subsampling-factor={subsampling}", "--lattice-beam=1"),
        *(model, graph / "HCLG.fst", f"ark:apply-cmvn {tables} ark:- |"),
        *("ark:/dev/null", f"ark,t:{folder}/words"),
    )
    names = {str(number): word for word, number in read_symbols(graph / "words.txt").items()}
    return {k: tuple(names[n] for n in v) for k, v in read_transcripts(folder / "words").items()}


def merged(path):
    return {
        k: ["O" if w == "OH" else w for w in words] for k, words in read_transcripts(path).items()
    }


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


TOY_CONFIG = wrapped(
    "$feat_dim",
    layer(
        "conv",
        "CuDNN3DConvolution",
        "input-x-dim=3 input-y-dim=4 input-z-dim=2 filt-x-dim=2 filt-y-dim=3 filt-z-dim=1 "
        "filt-x-step=1 filt-y-step=1 filt-z-step=1 num-filters=3 use-natural-gradient=true "
        "max-change=0.75",
        splice("input", [-1, 0, 1]),
    )
    + layer("relu", "RectifiedLinear", "dim=24 self-repair-scale=1e-05", "conv")
    + layer("norm", "BatchNorm", "dim=24 block-dim=3", "relu")
    + layer("hidden", "NaturalGradientAffine", "input-dim=24 output-dim=16 max-change=0.75", "norm")
    + layer("relu2", "RectifiedLinear", "dim=16", "hidden")
    + layer("dropout", "Dropout", "dim=16 dropout-proportion=0.1", "relu2")
    + layer(
        "final",
        "NaturalGradientAffine",
        "input-dim=16 output-dim=$num_targets max-change=1.5 l2-regularize=0.001",
        "dropout",
    )
    + layer("logprob", "LogSoftmax", "dim=$num_targets", "final"),
    "logprob",
)


class ToyTask:
    """Features that are a noisy function of their labels, in Kaldi's directories."""

    def __init__(self, root, utterances=40):
        random = np.random.default_rng(0)
        self.data, self.ali, self.net = root / "data", root / "ali", root / "net.config"
        self.dir = root / "exp"
        topology = Topology.standard(speech=[2], silence=[1])
        self.transitions = TransitionModel.monophone(topology, {1: 0, 2: 5})
        centres = random.normal(size=(self.transitions.num_pdfs, 8))
        self.labels, self.features = {}, {}
        for index in range(utterances):
            labels = random.integers(1, self.transitions.num_ids + 1, random.integers(2, 20))
            self.labels[f"u{index:03d}"] = labels = labels.repeat(5)
            noise = random.normal(size=(len(labels), 8))
            self.features[f"u{index:03d}"] = centres[self.transitions.pdf_of[labels]] + noise / 2
        self.write()
        self.net.write_text(TOY_CONFIG)

    def write(self):
        write_matrices(self.data / "feats.ark", self.features)
        (self.data / "utt2spk").write_text("".join(f"{key} all\n" for key in self.features))
        write_matrices(self.ali / "ali.1.gz", self.labels, Writer.integers)
        with (self.ali / "final.mdl").open("wb") as file:
            self.transitions.write(Writer(file, binary=False))

    def command(self, *options, directory=None):
        paths = f"--net={self.net}", f"--data={self.data}", f"--ali={self.ali}"
        fixed = "--threads=1", "--device=cpu", "--minibatch-size=8", "--chunk-width=16"
        return "train", *paths, f"--dir={directory or self.dir}", *fixed, *options
