"""Small networks, written in a few lines."""

import tempfile
from pathlib import Path

import torch

import nnetbuild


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
