"""One worker on several cores."""

import logging
import os
import signal

import pytest

from nnetbuild.errors import InputError, NnetbuildError
from nnetbuild.io.reads import noting_reads
from nnetbuild.io.text import read_text
from nnetbuild.parallel.team import ALONE
from tests.support.commands import run_ok
from tests.support.paths import DEMO

pytestmark = pytest.mark.xdist_group("demo")

TEAM = ALONE.on_cores(2)


@pytest.mark.parametrize("count", [0, 1, 3, 700])
def test_results_come_in_order(count):
    results = list(TEAM.map(lambda number: (number, os.getpid()), range(count)))
    assert [number for number, _ in results] == list(range(count))
    assert all((process == os.getpid()) == (count == 1) for _, process in results)


def test_a_forks_log_reads_and_error_are_the_parents(tmp_path, caplog):
    def read(name):
        logging.getLogger("nnetbuild.test").warning("reading %s", name)
        return read_text(tmp_path / name)

    (tmp_path / "a").write_text("first")
    results = TEAM.map(read, ["a", "missing", "a"])
    with noting_reads() as reads:
        assert next(results) == "first\n"
        with pytest.raises(InputError, match="missing"):
            next(results)
    assert str(tmp_path / "a") in reads
    assert caplog.messages == ["reading a", "reading missing"]


def test_a_killed_fork_is_reported():
    with pytest.raises(NnetbuildError, match="killed"):
        list(TEAM.map(lambda _: os.kill(os.getpid(), signal.SIGKILL), range(2)))


@pytest.mark.slow
def test_stages_give_the_same_files_on_two_cores(demo_work, tmp_path, monkeypatch):
    monkeypatch.setattr("nnetbuild.train.gmm._FEWEST_FRAMES_TO_SHARE", 0)
    data, lang = f"--data={DEMO}/corpus/test", f"--lang={demo_work}/lang"
    for threads in (1, 2):
        out = tmp_path / str(threads)
        features = f"--data={out}/features"
        for *command, name in (
            ("features", data, "features"),
            ("gmm", features, lang, "--iterations=2", "gmm"),
            ("align", features, lang, f"--model={out}/gmm", "ali"),
            ("decode", data, f"--model={demo_work}", "--ctm", "decode"),
        ):
            run_ok(*command, f"--dir={out / name}", f"--threads={threads}")
    for name in ("features/feats.ark", "ali/ali.1.gz", "decode/text", "decode/ctm"):
        assert (tmp_path / "1" / name).read_bytes() == (tmp_path / "2" / name).read_bytes(), name
