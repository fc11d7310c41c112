"""Compiles each kernel for an H100, with the arguments that it is launched with, and names it."""

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from nnetbuild.gpu import denominator, launching, numerator, probe, rectified_norm
from nnetbuild.graph.numerator import TIMED_ARC
from nnetbuild.io.fst import ARC

H100 = GPUTarget("cuda", 90, 32)


def compile_instead(kernel, grid, arguments, options):
    warps = options.pop("num_warps", 4)
    values = dict(zip(kernel.arg_names, arguments, strict=False))
    # As at a launch, None and a whole number of 1 become constants.
    constants = options | {
        name: value
        for name, value in values.items()
        if value is None
        or (type(value) is int and value == 1 and name not in kernel.do_not_specialize)
    }
    signature = {
        name: "constexpr" if name in constants else mangle_type(values[name], specialize=False)
        for name in kernel.arg_names
    }
    source = ASTSource(kernel, signature, constants)
    assert triton.compile(source, target=H100, options={"num_warps": warps}).asm["cubin"]
    print(f"{kernel.__module__}.{kernel.__name__}")


def main():
    launching._start = compile_instead
    launching.launch(probe.write_one, (1,), torch.zeros(1))

    scores = torch.zeros(4, 2, 7)
    arcs = np.array([(1, 1, 0, 0), (2, 2, 0, 1)], ARC)
    graph = denominator.DenominatorRows.of(arcs, np.arange(2), np.ones(2), 7, scores.device)
    denominator.scales_and_posteriors(graph, scores, torch.tensor([4, 4]), 0.1)
    timed = np.array([(0, 0, 0, 0, 4)], TIMED_ARC), np.zeros(1), np.ones(1, bool)
    numerator.log_probs_and_posteriors([timed, timed], scores)

    z = torch.zeros(4, 2, 768)
    vector, count = z[0, 0], torch.zeros((), dtype=torch.float64)
    repair = rectified_norm.Repair(vector, vector, count, 1e5, 0.05, 0.95, 1e-5)
    for block_dim, mask, bypass in ((768, z[0], z), (64, None, None)):
        norm = rectified_norm.Norm(vector[:block_dim], vector[:block_dim], count, 0.8, 1e-3, 1.0)
        finish = rectified_norm.Finish(mask, bypass, 0, 1, 0.66)
        _, terms = rectified_norm.forward(z, norm, repair, finish)
        rectified_norm.backward(z, z, terms, block_dim, finish)


if __name__ == "__main__":
    main()
