#!/usr/bin/env python3
"""Time the Switchboard 3D CNN, which Kaldi cannot run, against plain `conv3d` calls.

The plain network has the same weights and computes the same frames. Each of its convolutions is
one `conv3d` call on the spliced windows, and each renorm is the formula in torch's operations.
"""

import copy
import time
from functools import partial

import torch
from timing import SHARED, Comparison
from torch.nn import functional

import nnetbuild
from nnetbuild.cli.start_up import keep_freed_memory
from nnetbuild.nnet.components.axes import along_axes
from nnetbuild.nnet.files.sources import read_network


def plain_convolution(component: torch.nn.Module, rows: torch.Tensor) -> torch.Tensor:
    size, extent, step = (
        along_axes(component.options, name)
        for name in ("input_{}_dim", "filt_{}_dim", "filt_{}_step")
    )
    filters = component.weight.view(-1, 1, *extent)
    output = functional.conv3d(rows.reshape(-1, 1, *size), filters, component.bias, step)
    return output.movedim(1, 4).reshape(*rows.shape[:-1], -1)


def plain_renorm(rows: torch.Tensor) -> torch.Tensor:
    return rows * rows.square().mean(-1, keepdim=True).clamp_min(2.0**-66).rsqrt()


def seconds(net: nnetbuild.Network, sequences: int, frames: int, *, trains: bool) -> float:
    """Return the CPU seconds of the quickest of four passes, or of four training steps."""
    x = torch.randn(sequences, net.left_context + frames + net.right_context, 40)
    optimizer = nnetbuild.NaturalGradientSGD(net.train(trains), lr=1e-06)
    times = []
    for _ in range(4):
        started = time.process_time()
        with torch.set_grad_enabled(trains):
            output = net(x, ivector=torch.ones(sequences, 100))
        if trains:
            optimizer.zero_grad()
            (-output[..., 0].sum()).backward()
            optimizer.step()
        times.append(time.process_time() - started)
    return min(times)


def main() -> None:
    keep_freed_memory()
    torch.set_num_threads(1)
    config = SHARED / "conformance/legacy/swbd-tdnn_3dcnn/final.config"
    net = read_network([config], {}, allow_missing=True)
    torch.nn.init.normal_(net.components["Final_affine"].weight, std=0.03)
    plain = copy.deepcopy(net)
    plain.optimize = False
    for component in plain.components.values():
        if component.type_name == "CuDNN3DConvolutionComponent":
            component.forward = partial(plain_convolution, component)
        elif component.type_name == "NormalizeComponent":
            component.forward = plain_renorm
    x = torch.randn(1, 60, 40)
    vector = torch.randn(1, 100)
    torch.testing.assert_close(net(x, ivector=vector), plain(x, ivector=vector), atol=1e-3, rtol=0)
    for label, shape in (("inference", (1, 300)), ("training", (16, 8))):
        ours, theirs = (
            partial(seconds, model, *shape, trains=label == "training") for model in (net, plain)
        )
        print(f"| {label} of {shape} | {Comparison.of(ours, theirs, 3)} |", flush=True)


if __name__ == "__main__":
    main()
