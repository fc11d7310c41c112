"""Whatever a released version stored must keep opening. Never regenerate these fixtures.

fixtures/v1 is a work directory in which every format has version 1. Its recipe trains the toy
network of `helpers` on features, alignments and a graph that lie beside it.
In fixtures/work_v2, the checkpoints and the stages' stamps have version 2.
"""

import json
import shutil

import numpy as np
import pytest
import torch

import nnetbuild
from nnetbuild.io.tables import read_table
from tests.support.commands import refused, run_ok
from tests.support.paths import FIXTURES


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES / "v1", tmp_path / "v1", symlinks=True)


def run_recipe(folder):
    return run_ok("run", folder / "recipe.yaml", "--dir", folder / "work")


def test_the_model_gives_its_old_output(stored):
    model = stored / "work/model/final.mdl"
    net = nnetbuild.load(model)
    assert net.provenance == {"epoch": 2, "step": 12}
    assert net.components["conv"].options.use_natural_gradient
    run_ok("compute", model, f"ark:{stored}/data/feats.ark", f"ark:{stored}/now.ark")
    then, now = (dict(read_table(f"ark:{stored}/{name}.ark")) for name in ("output", "now"))
    np.testing.assert_allclose(now["u000"], then["u000"], atol=1e-4)


def test_the_work_directory_is_up_to_date(stored):
    before = json.loads((stored / "work/results.json").read_text())
    log = run_recipe(stored).err
    assert "(train): unchanged" in log
    assert json.loads((stored / "work/results.json").read_text())["wer"] == before["wer"]


def test_the_checkpoint_resumes_to_the_old_model(stored):
    train = stored / "work/train"
    expected = nnetbuild.load(train / "final.mdl")
    (train / "final.mdl").unlink()
    (train / "checkpoints/last").resolve().unlink()
    assert "resuming from epoch 1, step 6" in run_recipe(stored).err
    for name, parameter in nnetbuild.load(train / "final.mdl").named_parameters():
        torch.testing.assert_close(parameter, expected.get_parameter(name), atol=1e-3, rtol=0)


def test_a_checkpoint_with_a_checksum_opens():
    train = FIXTURES / "work_v2/work/train"
    assert "step: 12" in run_ok("info", train / "checkpoints/last").out


def test_the_report_reads_the_stored_results(stored):
    run_ok("report", stored / "work")
    page = (stored / "work/report.html").read_text()
    assert "Speakers with most errors" in page
    assert "Objective for each output frame" in page


@pytest.mark.parametrize(
    ("name", "version"),
    [("model/final.mdl", b"version=1"), ("train/checkpoints/last", b'version\\": 1')],
)
def test_a_newer_version_asks_for_an_upgrade(name, version, stored):
    path = stored / "work" / name
    path.write_bytes(path.read_bytes().replace(version, version[:-1] + b"9"))
    assert "upgrade" in refused("info", path)
