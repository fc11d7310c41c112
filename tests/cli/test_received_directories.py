"""A directory that came from somebody else, or lies on an odd file system, does no harm."""

import errno
import fcntl
import os
import shutil
import socket
import subprocess
import sys

import pytest

from nnetbuild.io.atomic import write_bytes
from tests.support.commands import refused, run, run_ok
from tests.support.paths import DEMO, FIXTURES

RUN = "run", "recipe.yaml", "--dir", "work"
DECODE = "decode", "--model=work/model", "--graph=graph", "--data=data"
TRAIN = "train", "--net=net.config", "--data=data", "--ali=ali", "--epochs=1", "--dir=new"


@pytest.fixture
def here(tmp_path, monkeypatch):
    folder = shutil.copytree(FIXTURES / "v1", tmp_path / "v1", symlinks=True)
    monkeypatch.chdir(folder)
    return folder


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def plant_link(link, target):
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(target)


@pytest.mark.parametrize("target", ["precious", "missing"])
@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("work/report.html", ("report", "work")),
        ("work/report.html", RUN),
        ("work/.lock", RUN),
        ("work/results.json", RUN),
        ("out/text", (*DECODE, "--dir=out")),
        ("new/log.jsonl", TRAIN),
    ],
)
def test_a_link_to_a_file_is_replaced(name, command, target, here, tmp_path):
    outside = tmp_path / "outside"
    write_bytes(outside / "precious", b"{}")
    plant_link(here / name, outside / target)
    run_ok(*command)
    assert contents(outside) == {outside / "precious": b"{}"}
    assert not (here / name).is_symlink()


@pytest.mark.parametrize(
    "name", [".stages", ".backup", ".backup/train", "train", "train/checkpoints", "jobs"]
)
def test_nothing_changes_behind_a_link_to_a_folder(name, here, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    folder, outside = here / "work" / name, tmp_path / "outside"
    (here / "work/train/final.mdl").unlink()  # So that training goes on in its folder.
    folder.mkdir(parents=True, exist_ok=True)
    folder.rename(outside)
    (outside / ".stray.partial").touch()
    folder.symlink_to(outside)
    before = contents(outside)
    command = ("submit", *RUN[1:]) if name == "jobs" else RUN
    assert f"{folder}: this is a link that leads out" in refused(*command)
    assert contents(outside) == before


def test_links_that_the_user_names_are_followed(here):
    plant_link(here / "linked", here / "work")
    plant_link(here / "page.html", here / "target.html")
    run_ok("run", "recipe.yaml", "--dir", "linked")
    run_ok("report", "linked", "--out", "page.html")
    assert "<h2>Network" in (here / "target.html").read_text()


@pytest.mark.parametrize("text", ['{\n"wer": 1', "", "[]", '{"wer": "x", "note": 1}'])
@pytest.mark.parametrize("command", [RUN, ("report", "work")])
def test_damaged_results_are_named(command, text, here):
    path = here / ("work/decode/results.json" if command == RUN else "work/results.json")
    path.write_text(text)
    assert str(path.relative_to(here)) in refused(*command)


def test_damaged_results_are_mended_as_the_message_says(here):
    path = here / "work/decode/held_out/results.json"
    path.write_text('{\n"wer": ')
    assert f"{path}:2: this file is damaged; delete it" in refused(*RUN)
    path.unlink()
    run_ok(*RUN)
    assert "wer" in path.read_text()


def test_a_file_system_without_flock(here, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    for _ in range(2):
        assert "has no locks" in run_ok(*RUN).err
    (here / "work/.lock").write_text(f"{os.getppid()} {socket.gethostname()}")
    assert f"another run (process {os.getppid()})" in refused(*RUN)


def test_no_module_of_the_current_directory_is_imported(tmp_path):
    for module in ("argparse", "kaldilm", "numpy", "subprocess"):
        (tmp_path / f"{module}.py").write_text("open('mark', 'w')")
    files = f"--lexicon={DEMO}/corpus/lexicon.txt", f"--lm={DEMO}/corpus/lm.arpa"
    command = sys.executable, "-m", "nnetbuild", "lang", *files, "--dir=lang"
    subprocess.run(command, cwd=tmp_path, check=True)
    assert not (tmp_path / "mark").exists()
    assert (tmp_path / "lang/G.fst").exists()


@pytest.mark.parametrize(
    ("text", "is_out_of_memory"),
    [
        ("CUDA out of memory. Tried to allocate 2.00 GiB", True),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes", True),
        ("CUDA error: an illegal memory access was encountered", False),
        ("more than one element of the written-to tensor refers to a single memory place", False),
    ],
)
def test_only_a_lack_of_memory_is_called_that(text, is_out_of_memory, monkeypatch):
    def fail(_):
        raise RuntimeError(text)

    monkeypatch.setattr("nnetbuild.cli.report.run_report", fail)
    if is_out_of_memory:
        assert "out of memory" in run("report", "work").err
    else:
        with pytest.raises(RuntimeError, match=text):
            run("report", "work")
