"""Rules of the project's layout that import-linter cannot state."""

import ast
import contextlib
import re
import subprocess
import sys

import pytest

import nnetbuild
from nnetbuild.cli.main import parse_command
from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.model_dir.layouts import Layout
from tests.support.paths import DEMO, ROOT

SOURCE = ROOT / "nnetbuild"
TESTS = ROOT / "tests"


def nodes_of(path, kinds):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kinds)]


def test_only_model_dir_names_a_model_directorys_files(tmp_path):
    paths = [*vars(Layout(tmp_path)).values(), *vars(GraphDirectory(tmp_path)).values()]
    names = {path.name for path in paths if path != tmp_path} | {"ali.1.gz", "ali.*.gz"}
    names -= {"phones.txt", "words.txt", "G.fst"}  # A lang directory has these too.
    names -= {"final.ie.id"}  # So does a directory of i-vectors.
    names -= {"graph", "tree", "ivector", "last", "frame_subsampling_factor"}  # Plain words, too.
    named_elsewhere = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in SOURCE.rglob("*.py")
        if path.parent.name != "model_dir"
        for node in nodes_of(path, ast.Constant)
        if isinstance(node.value, str) and " " not in node.value
        if names.intersection(node.value.split("/"))
    ]
    assert not named_elsewhere


def test_no_test_imports_another():
    imports = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in TESTS.rglob("*.py")
        for node in nodes_of(path, (ast.Import, ast.ImportFrom))
        for name in [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
        if name.rpartition(".")[2].startswith(("test_", "conftest"))
    ]
    assert not imports


def test_the_tests_mirror_the_packages():
    packages = {path.parent.name for path in SOURCE.glob("*/__init__.py")}
    tested = {path.relative_to(TESTS).parts[0] for path in TESTS.glob("*/**/test_*.py")}
    assert tested == packages | {"docs", "released"}


def test_parsing_fetches_nothing():
    arguments = parse_command("lang", ["--lexicon=memory://absent/lexicon.txt", "--dir=lang"])
    assert str(arguments.lexicon) == "memory://absent/lexicon.txt"


@pytest.mark.parametrize("command", ["lang", "features", "graph", "score"])
def test_a_command_without_a_network_does_not_import_torch(command, tmp_path):
    corpus = DEMO / "corpus"
    (tmp_path / "wav.scp").write_text(f"zac {corpus}/test/synth_zac.opus\n")
    (tmp_path / "lexicon.txt").write_text("A AH\n")
    (tmp_path / "text").write_text("u A\n")
    lang = ["lang", "--lexicon=lexicon.txt", "--lm=lm.arpa", "--dir=lang"]
    lines = {
        "lang": [["lm", "text", "lm.arpa"], lang],
        "features": [["features", "--data=.", "--dir=features"]],
        "score": [["score", "text", "text"]],
        "graph": [["graph", "--model=chain/0.trans_mdl", "--lang=lang", "--dir=graph"]],
    }
    if command == "graph":
        with contextlib.chdir(tmp_path):
            assert [nnetbuild.main(line) for line in lines["lang"]] == [0, 0]
            nnetbuild.ChainGraphs.flat_start("lang", ["A"]).save("chain")
    code = (
        "import sys, nnetbuild\n"
        f"assert not any(map(nnetbuild.main, {lines[command]}))\n"
        "assert 'torch' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


def test_the_architecture_page_names_what_exists():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 40
    assert [
        name for name in named if not ((SOURCE / name).exists() or (ROOT / name).exists())
    ] == []
