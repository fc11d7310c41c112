"""The script for a first run on a GPU, in its form for a CPU."""

import json
import subprocess
import sys

import pytest

from tests.support.paths import ROOT


@pytest.mark.slow
def test_every_check_passes_on_a_cpu(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--device=cpu", "--out=report.json"]
    subprocess.run(command, cwd=tmp_path, capture_output=True)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["failures"] == {}
    assert next(iter(report["results"])).startswith("CuDNN3DConvolutionComponent")
    assert {"update", "lfmmi", "lstm in float32"} <= report["results"].keys()
