"""A recipe's stage that rescores."""

import json
import re
import shutil

import pytest

from tests.support.commands import refused, run_ok
from tests.support.paths import DEMO, FIXTURES

pytestmark = pytest.mark.xdist_group("demo")


def test_a_recipe_rescores_without_redoing_anything_else(demo_work, tmp_path):
    work = shutil.copytree(demo_work, tmp_path / "work", symlinks=True)
    lm = tmp_path / "large.arpa"
    command = ("demo", "--dir", work, "--threads=1", "--device=cpu", f"--set=data.rescore_lm={lm}")
    assert "large.arpa: there is no such file" in refused(*command)

    def stages_run():
        return re.findall(r"(?m)^stage ([^:\n]*)$", run_ok(*command).err)

    shutil.copy(DEMO / "corpus/lm.arpa", lm)
    assert stages_run() == ["rescore"]
    assert (work / "decode_rescored/text").read_text() == (work / "decode/text").read_text()
    assert run_ok(*command).out.splitlines()[-1].endswith("] rescored")

    lm.write_text(re.sub(r"(?m)^\S+(\s+ONE\b)", r"-99\1", lm.read_text()))
    assert stages_run() == ["rescore"]
    results = json.loads((work / "results.json").read_text())
    assert results["rescored"]["wer"] > results["wer"] == results["rescored"]["first_pass"]["wer"]


def test_a_users_graph_without_its_grammar_is_refused_before_training(tmp_path):
    lm = f"--set=data.rescore_lm={DEMO}/corpus/lm.arpa"
    message = refused("run", FIXTURES / "v1/recipe.yaml", "--dir", tmp_path / "work", lm)
    assert "rescoring needs the G.fst" in message
    assert not (tmp_path / "work").exists()
