"""Workers in the foreground, as `--workers` starts them."""

import json
import os
import signal
import subprocess
import sys
import time

from nnetbuild.parallel import launch
from tests.support.jobs import STAND_IN, is_gone


def test_foreground_workers_return_the_first_failure_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "PROGRAM", STAND_IN)
    monkeypatch.setenv("STAND_IN", "deaf 0 5")
    monkeypatch.setattr(launch, "_GRACE_AFTER_FAILURE", 0.1)
    started = time.monotonic()
    assert launch.run_workers(["--dir", str(tmp_path)], 3).exit_code == 5
    assert time.monotonic() - started < 30
    assert is_gone(json.loads((tmp_path / "started0").read_text())["pid"])


def test_foreground_workers_get_the_signal(project):
    code = (
        "import sys; from nnetbuild.parallel import launch\n"
        "launch.PROGRAM = sys.argv[1:]\n"
        "sys.exit(launch.run_workers(['--dir', 'exp'], 2).exit_code)"
    )
    project.work.mkdir()
    environment = os.environ | {"STAND_IN": "wait wait"}
    with subprocess.Popen([sys.executable, "-c", code, *STAND_IN], env=environment) as launcher:
        project.wait_for_workers(2)
        launcher.send_signal(signal.SIGUSR1)
    assert launcher.returncode == 75
    assert project.checkpoints() == ["SIGUSR1"] * 2
