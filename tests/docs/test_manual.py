"""The manual's commands and Python, run as they are written, on a small corpus."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap

import pytest
import torch

import nnetbuild
from nnetbuild.cli.arguments import Parser
from nnetbuild.cli.commands import COMMANDS
from nnetbuild.nnet.components.base import COMPONENT_TYPES
from tests.support.commands import run_ok
from tests.support.files import copy_part
from tests.support.paths import DEMO, ROOT

pytestmark = pytest.mark.xdist_group("store")

CORPUS = DEMO / "corpus"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NETWORK = """input name=input dim=$feat_dim
relu-batchnorm-layer name=hidden input=Append(-3,0,3) dim=256
output-layer name=output dim=$num_targets
"""
XENT_BRANCH = "output-layer name=output-xent input=hidden dim=$num_targets\n"


def text_of(page):
    return (ROOT / "docs" / page).read_text().replace("\\\n", "")


def commands_of(page):
    return re.findall(r"^    ((?:\w+=\$\()?(?:nnetbuild|recipes/).*)", text_of(page), re.MULTILINE)


def blocks_of(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.MULTILINE | re.DOTALL)


def indented_block(page, start):
    return textwrap.dedent(
        re.search(rf"^    {start}.*\n(    .*\n)*", text_of(page), re.MULTILINE)[0]
    )


def run_page(page, replacements=()):
    """Run a page's commands in this process, which saves the start-up of each."""
    lines = commands_of(page)
    assert lines
    for line in lines:
        for written, used in replacements:
            line = line.replace(written, used)
        program, *arguments = shlex.split(line, comments=True)
        assert program == "nnetbuild"
        run_ok(*arguments)


def in_a_shell(lines):
    path = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    command = ["bash", "-ec", "\n".join(lines)]
    result = subprocess.run(command, env=os.environ | path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """All that the pages take for granted."""
    root = tmp_path_factory.mktemp("manual")
    for name, count in (("data/train", 16), ("data/new", 16), ("data/test", 3)):
        copy_part(CORPUS / "test", root / name, slice(count))
    for name in ("lexicon.txt", "lm.arpa"):
        shutil.copyfile(CORPUS / name, root / name)
    (root / "conf").symlink_to(ROOT / "conf")
    (root / "chain.xconfig").write_text(NETWORK + XENT_BRANCH)
    (root / "net.xconfig").write_text(NETWORK)
    (root / "net.config").write_text(NETWORK)
    (recipe,) = blocks_of("recipes.md", "yaml")
    quick = "threads: 1\ngmm: {iterations: 3}\ntrain: {epochs: 1}\n"
    (root / "recipe.yaml").write_text(recipe.replace("[0.9, 1, 1.1]", "[1]") + quick)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        run_ok("run", "recipe.yaml", "--dir=work")
        options = "--objective=lfmmi", "--lang=work/lang", "--ali=work/ali", "--epochs=1"
        run_ok("train", "--net=chain.xconfig", "--data=data/train", "--dir=exp/chain", *options)
    links = {
        "features": ("exp/features",),
        "lang": ("lang", "data/lang"),
        "ali": ("exp/ali", "exp/tri_ali", "exp/mono_ali"),
        "model": ("exp/big", "exp/tri"),
    }
    for source, names in links.items():
        for name in names:
            shutil.copytree(root / "work" / source, root / name)
    shutil.copyfile(root / "exp/chain/final.mdl", root / "final.mdl")
    return root


@pytest.fixture
def here(prepared, tmp_path, monkeypatch):
    folder = shutil.copytree(prepared, tmp_path / "here", symlinks=True)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return folder


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_has_real_options(page):
    for name, rest in re.findall(
        r"(?:^    .*?|`)nnetbuild ([\w-]+)([^`\n]*)", text_of(page), re.MULTILINE
    ):
        parser = Parser()
        COMMANDS[name].declare(parser)
        flags = set(re.findall(r" (--[\w-]+)", rest))
        assert flags - {"--no-pipes"} <= parser._option_string_actions.keys()


@pytest.mark.parametrize(
    ("page", "made"),
    [
        ("training.md", "exp/dropout/final.mdl"),
        ("recipes.md", "exp/first/report.html"),
        pytest.param("export.md", "model.onnx", marks=pytest.mark.slow),
    ],
)
def test_commands(page, made, here):
    run_page(page)
    assert (here / made).exists()


def test_the_readme(here):
    for line in commands_of("../README.md"):
        if "exp/nnet" in line or "info" in line:
            run_ok(*shlex.split(line, comments=True)[1:])
    names = {}
    exec(*blocks_of("../README.md", "python"), names)
    assert names["net"].transitions
    assert (here / "exp/nnet/decode/text").exists()


def test_networks(here):
    (here / "net.config").write_text(indented_block("networks.md", "input-node"))
    assert "filters=16" in run_ok("info", "net.config").out
    for block in blocks_of("networks.md", "python"):
        exec(block, {})
    assert COMPONENT_TYPES.pop("SwishComponent")
    assert nnetbuild.load("final.raw").outputs == {"output": 62}


def test_xconfig(here):
    (here / "net.xconfig").write_text(indented_block("xconfig.md", "input"))
    run_ok("expand", "net.xconfig", "out", "--set=feat_dim=40", "--set=num_targets=9")
    assert nnetbuild.load("out/final.config").outputs == {"output": 9}


def test_sequence_training(here):
    run_page("sequence-training.md")
    model = torch.nn.Linear(4, nnetbuild.load("final.mdl").outputs["output"])
    (block,) = blocks_of("sequence-training.md", "python")
    exec(block, {"nnetbuild": nnetbuild, "model": model, "features": torch.randn(2, 41, 4)})
    assert model.weight.grad.any()


def test_editing(here):
    (here / "top.config").write_text(indented_block("editing.md", "# top.config"))
    run_page("editing.md")
    assert list(nnetbuild.load("out.mdl").outputs) == ["output"]
    assert (here / "exp/top/final.mdl").exists()


@pytest.mark.slow
def test_workers(here):
    in_a_shell(f"{line} --epochs 1 --threads 1" for line in commands_of("workers.md"))
    assert '"workers": 4' in (here / "exp/nnet/log.jsonl").read_text()


@pytest.mark.slow
def test_shards(here, store):
    run_page("shards.md", [("s3://bucket", store.url), ("--num-shards 64", "--num-shards 4")])
    assert (here / "exp/first/results.json").exists()
    assert (here / "exp/nnet/final.mdl").exists()


@pytest.mark.slow
def test_clusters(here):
    assert "%WER" in in_a_shell(commands_of("clusters.md"))


@pytest.mark.slow
def test_your_own_corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_part(CORPUS / "train", tmp_path / "train", slice(None, None, 2))
    copy_part(CORPUS / "test", tmp_path / "test", slice(None, None, 4))
    shutil.copyfile(CORPUS / "lexicon.txt", tmp_path / "lexicon.txt")
    (tmp_path / "recipes").symlink_to(ROOT / "recipes")
    shutil.copyfile(CORPUS / "test/synth_john.opus", tmp_path / "talk.opus")
    recipe, *others = commands_of("own-corpus.md")
    quick = "--threads 1 --set train.epochs=2 --set gmm.iterations=8 --set perturb.speeds=1"
    assert float(in_a_shell([f"{recipe} {quick}"]).split()[1]) < 25
    for line in others:
        command, _, file = line.partition(" > ")
        (tmp_path / (file or "printed")).write_text(run_ok(*shlex.split(command)[1:]).out)
    exec(*blocks_of("own-corpus.md", "python"), {})
    assert " --> " in (tmp_path / "talk.srt").read_text()
    assert (tmp_path / "exp/mine/report.html").exists()
