#!/usr/bin/env python3
"""Compare a device's results with the CPU's, and time four families of networks on it.

It needs no data and no network connection, and runs from a checkout that is not installed. The
reference is the CPU in double precision. A check that fails is recorded, and the next one runs.
"""

import argparse
import copy
import json
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))

import nnetbuild
from nnetbuild.nnet.network import Network
from nnetbuild.parallel.devices import cuda_products
from nnetbuild.train.precision import Precision
from tests.support.components import EXAMPLES, config_of, turn_off
from tests.support.networks import TOY_CONFIG, inputs_for, network

CPU = torch.device("cpu")
TOLERANCE = 2e-3  # Of an error's norm, relative to that of the reference.
UPDATE_STEPS = 15  # Beyond the first ten, which all update the Fisher estimates.
WARM_UP_STEPS = 12
MOST_SECONDS = 420  # No check starts after this.

OUTPUT = "output-layer name=output dim=2000"
FAMILIES = {
    "cnn": [
        "conv3d-relu-layer name=a input=Append(-2,-1,0,1,2) num-filters=32 "
        "filt-x-dim=3 filt-y-dim=8",
        "conv3d-relu-batchnorm-layer name=b num-filters=64 filt-y-dim=4 filt-y-step=3",
        "relu-batchnorm-layer name=c dim=512",
    ],
    "tdnn": [f"relu-batchnorm-layer name=a{n} input=Append(-3,0,3) dim=768" for n in range(6)],
    "tdnnf": [
        "relu-batchnorm-layer name=a input=Append(-1,0,1) dim=1024",
        *(f"tdnnf-layer name=b{n} dim=1024 bottleneck-dim=128 time-stride=3" for n in range(12)),
    ],
    "lstm": [
        f"fast-lstmp-layer name=a{n} cell-dim=512 recurrent-projection-dim=128 "
        "non-recurrent-projection-dim=128 delay=-3"
        for n in range(2)
    ],
}

Figures = dict[str, float]
Check = Callable[[], Figures]


def compared(
    compute: Callable[[torch.device, torch.dtype], list[Tensor]], device: torch.device
) -> Figures:
    """Return the largest relative error of some tensors, which must be within the tolerance."""
    with cuda_products(device):
        actual = compute(device, torch.float32)
    expected = compute(CPU, torch.float64)
    errors = [
        (ours.detach().cpu() - theirs.detach()).norm() / theirs.detach().norm().clamp_min(1e-3)
        for ours, theirs in zip(actual, expected, strict=True)
    ]
    error = torch.stack(errors).max().item()
    if not error < TOLERANCE:
        raise ValueError(f"the relative error is {error:.2g}")
    return {"error": error}


def check_component(name: str, options: str, device: torch.device) -> Figures:
    """Compare a component's output and gradients. One that is random is taken as in decoding."""
    original = network(config_of(name, options))
    original.train(not any(component.is_random for component in original.components.values()))
    inputs = inputs_for(original, 20, 8)

    def compute(place: torch.device, dtype: torch.dtype) -> list[Tensor]:
        net = copy.deepcopy(original).to(place, dtype)
        leaves = [inputs.to(place, dtype, copy=True).requires_grad_(), *net.parameters()]
        output = net(leaves[0])
        if output.requires_grad:
            weights = torch.arange(output.numel(), dtype=torch.float64).cos().view(output.shape)
            output.backward(weights.to(place, dtype))
        return [output, *(leaf.grad for leaf in leaves if leaf.grad is not None)]

    return compared(compute, device)


def check_update(device: torch.device) -> Figures:
    """Compare the changes that natural gradient and max-change make to a small network."""
    original = network(TOY_CONFIG.replace("$feat_dim", "8").replace("$num_targets", "8"))
    turn_off(original, "dropout_proportion")
    minibatches = [inputs_for(original, 20, 8) for _ in range(UPDATE_STEPS)]

    def compute(place: torch.device, dtype: torch.dtype) -> list[Tensor]:
        net = copy.deepcopy(original).to(place, dtype)
        optimizer = nnetbuild.NaturalGradientSGD(net, lr=1e-4)
        for inputs in minibatches:
            optimizer.zero_grad()
            (-net(inputs.to(place, dtype))[..., 0].sum()).backward()
            optimizer.step()
        return [torch.cat([parameter.flatten() for parameter in net.parameters()])]

    return compared(compute, device)


def check_lfmmi(options: argparse.Namespace) -> Figures:
    """Compare and time the loss and its gradient, with graphs of a made-up language."""
    random = np.random.default_rng(0)
    num_phones, num_words, sequences, frames = (
        (5, 10, 3, 30) if options.quick else (40, 2000, 64, 50)
    )
    with tempfile.TemporaryDirectory() as folder:
        lines = (
            f"w{word} {' '.join(f'p{phone}' for phone in random.integers(num_phones, size=4))}\n"
            for word in range(num_words)
        )
        Path(folder, "lexicon").write_text("".join(lines))
        if nnetbuild.main(["lang", f"--lexicon={folder}/lexicon", f"--dir={folder}"]):
            raise ValueError("the lang directory could not be made")
        sentences = [
            [f"w{word}" for word in random.integers(num_words, size=4)]
            for _ in range(2 * num_words)
        ]
        graphs = nnetbuild.ChainGraphs.flat_start(folder, sentences, leaves=25 * num_phones)
        numerators = [graphs.numerator(words) for words in sentences[:sequences]]
    loss = nnetbuild.LFMMILoss(graphs)
    output = torch.randn(sequences, frames, graphs.num_pdfs)

    def compute(place: torch.device, dtype: torch.dtype) -> list[Tensor]:
        scores = output.to(place, dtype, copy=True).requires_grad_()
        value = loss(scores, numerators)
        return [value, *torch.autograd.grad(value, scores)]

    seconds = seconds_for(partial(compute, options.device, torch.float32), options)
    return compared(compute, options.device) | {
        "denominator_arcs": len(graphs.denominator.graph.arcs),
        "frames_per_second": sequences * frames / seconds,
    }


def seconds_for(step: Callable[[], object], options: argparse.Namespace) -> float:
    """Return the mean wall time of a step, after some that are not timed."""
    untimed, timed = (0, 1) if options.quick else (WARM_UP_STEPS, 20)
    started = 0.0
    for number in range(untimed + timed):
        if number == untimed:
            synchronize(options.device)
            started = time.perf_counter()
        step()
    synchronize(options.device)
    return (time.perf_counter() - started) / timed


def synchronize(device: torch.device) -> None:
    """Wait until the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def family_network(family: str) -> Network:
    """Return a new network of one of the families."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "net.xconfig")
        path.write_text("\n".join(["input name=input dim=40", *FAMILIES[family], OUTPUT]))
        return nnetbuild.load(path)


def time_family(family: str, precision_name: str, options: argparse.Namespace) -> Figures:
    """Return the frames in a second of training with cross-entropy, and of inference."""
    sequences, frames = (2, 4) if options.quick else (64, 150)
    net = family_network(family).to(options.device)
    optimizer = nnetbuild.NaturalGradientSGD(net, lr=1e-4)
    precision = Precision(precision_name, options.device, has_one_shape=True)
    inputs = inputs_for(net, frames, sequences, device=options.device)
    labels = torch.randint(net.outputs["output"], (sequences * frames,), device=options.device)

    def train() -> None:
        optimizer.zero_grad()
        with precision.forward():
            output = net(inputs).float().flatten(0, 1)
        with precision.backward():
            torch.nn.functional.nll_loss(output, labels, reduction="sum").backward()
        optimizer.step()

    def infer() -> None:
        with torch.no_grad(), precision.forward():
            net(inputs)

    training = seconds_for(train, options)
    net.eval()
    return {
        "training_frames_per_second": sequences * frames / training,
        "inference_frames_per_second": sequences * frames / seconds_for(infer, options),
    }


def all_checks(options: argparse.Namespace) -> Iterator[tuple[str, Check]]:
    """Yield each check with its name, the cuDNN 3D convolution first."""
    for name, text in sorted(EXAMPLES, key=lambda example: not example[0].startswith("CuDNN")):
        yield f"{name} {text}", partial(check_component, name, text, options.device)
    yield "update", partial(check_update, options.device)
    yield "lfmmi", partial(check_lfmmi, options)
    precisions = ("float32", "tf32", "bf16") if options.device.type == "cuda" else ("float32",)
    for precision in precisions:
        for family in FAMILIES:
            yield f"{family} in {precision}", partial(time_family, family, precision, options)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the JSON file to write")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--quick", action="store_true", help="tiny sizes; the default on a CPU")
    options = parser.parse_args()
    is_gpu = options.device.type == "cuda"
    if is_gpu and not torch.cuda.is_available():
        parser.error("no CUDA GPU is available; --device cpu checks the script itself")
    options.quick |= not is_gpu

    results: dict[str, object] = {}
    failures: dict[str, str] = {}
    report = {
        "device": torch.cuda.get_device_name(options.device) if is_gpu else str(options.device),
        "torch": torch.__version__,
        "quick": options.quick,
        "results": results,
        "failures": failures,
    }
    deadline = time.monotonic() + MOST_SECONDS
    for name, check in all_checks(options):
        torch.manual_seed(0)
        try:
            if time.monotonic() > deadline:
                raise TimeoutError("there was no time left for this")
            results[name] = check()
        except Exception:  # Time on a GPU is scarce, so one run should find every fault.
            failures[name] = traceback.format_exc()
        print(name, results.get(name) or failures[name], flush=True)
        options.out.write_text(json.dumps(report, indent=2))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
