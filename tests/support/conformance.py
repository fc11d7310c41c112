"""Kaldi's published networks, and the facts that Kaldi reports of them."""

import json
import os

import numpy as np
import torch

from tests.support.files import write_matrix
from tests.support.paths import ROOT

EXPECTED = {
    path.parent: json.loads(path.read_text())
    for kind in ("xconfig", "legacy")
    for path in sorted(ROOT.parent.glob(f"shared/conformance/{kind}/*/expected.json"))
}


def for_kaldi():
    """Unless all are asked for, the smallest networks that between them have every type."""
    runnable = [folder for folder, facts in EXPECTED.items() if "stock_kaldi_error" not in facts]
    if os.environ.get("NNETBUILD_CONFORMANCE") == "all":
        return runnable
    chosen, covered = [], set()
    for folder in sorted(runnable, key=lambda folder: EXPECTED[folder]["num_parameters"]):
        if not covered.issuperset(EXPECTED[folder]["component_types"]):
            covered.update(EXPECTED[folder]["component_types"])
            chosen.append(folder)
    return chosen


def make_up_matrices(facts, folder):
    random = np.random.default_rng(0)
    for name, shape in facts["matrices"].items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        noise = random.standard_normal(shape, np.float32) / shape[-1] ** 0.5
        write_matrix(folder / name, noise + (len(shape) == 1))


def further_inputs(net, batch):
    return {name: torch.randn(batch, dim) for name, dim in net.inputs.items() if name != "input"}
