"""What every back end must do, and what a new one gets from the rest of the package."""

import os
import signal

import pytest

from nnetbuild.jobs.names import find_job
from tests.support.commands import refused, run, run_ok
from tests.support.jobs import is_gone, parent_of, status_json
from tests.support.slurm import until

HOSTILE = "a b'c\"$(touch pwned)`touch pwned`;%j$work|"


@pytest.mark.parametrize("ending", ["\n#SBATCH --hold\r\n", "\\"])
def test_workers_run_under_any_name(anywhere, ending, tmp_path, monkeypatch):
    anywhere.work = anywhere.folder / f"{HOSTILE}{ending}"
    result = anywhere.submit("0 0", "--name", HOSTILE, "--wait", "--stop-stage", "train")
    assert (result.status, result.out) == (0, f"{HOSTILE}\n"), result.err
    worker = anywhere.worker(1)
    expected = {
        "RANK": "1",
        "LOCAL_RANK": "1",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": anywhere.worker(0)["MASTER_PORT"],
        "cwd": str(anywhere.folder),
    }
    assert worker.items() >= expected.items()
    assert worker["arguments"][2:] == ["--dir", str(anywhere.work), "--stop-stage=train"]
    monkeypatch.chdir(tmp_path)
    logs = run_ok("logs", HOSTILE).out
    assert "attempt 1 started" in logs
    assert logs.endswith("==> worker 0 <==\nout 0\nerr 0\n\n==> worker 1 <==\nout 1\nerr 1\n")
    assert run_ok("logs", HOSTILE, "-n", 1).out.endswith("err 0\n\n==> worker 1 <==\nerr 1\n")
    assert "completed" in run_ok("status").out.splitlines()[1]
    assert not list(tmp_path.rglob("pwned"))


def test_a_failure_reaches_the_user_and_stops_the_others(anywhere):
    result = anywhere.submit("wait 7", "--wait")
    assert (result.status, result.out) == (7, "exp-1\n")
    assert "exit code 7 (worker 1 exited with 7)" in run_ok("status", "exp-1").out
    assert run("logs", "exp-1", "--follow").status == 7
    assert is_gone(anywhere.worker(0)["pid"])


def test_a_killed_worker_fails_the_job(anywhere):
    name = anywhere.start("wait wait")
    os.kill(anywhere.worker(1)["pid"], signal.SIGKILL)
    result = run("logs", name, "-f")
    assert result.status == 137
    assert "worker 1 was killed by signal 9" in result.err


def test_a_killed_supervisor_is_noticed_and_leaves_no_worker(anywhere):
    name = anywhere.start("deaf")
    os.kill(parent_of(anywhere.worker(0)["pid"]), signal.SIGKILL)
    result = run("logs", name, "--follow")
    assert result.status in (1, 137)
    assert "supervisor was killed" in result.err
    until(lambda: is_gone(anywhere.worker(0)["pid"]))


def test_cancel_waits_for_checkpoints(anywhere):
    name = anywhere.start("wait wait")
    assert status_json(name)["state"] == "running"
    assert "is running in this directory" in anywhere.submit("0").err
    assert "cancelled" in run_ok("cancel", name).err
    assert anywhere.checkpoints() == ["SIGTERM"] * 2
    assert run("logs", name, "--follow").status == 1


def test_a_local_job_has_left_the_terminal_and_a_deaf_worker_is_killed(project):
    name = project.start("deaf", "--grace", 1)
    assert os.getsid(status_json(name)["id"]) != os.getsid(0)
    run_ok("cancel", name)
    assert is_gone(project.worker(0)["pid"])


def test_a_new_back_end_gives_its_ids_logs_and_resources(on_spool):
    result = on_spool.submit("0", "--wait")
    assert "submitted (spool spooled-exp-1)" in result.err
    assert "the spool starts the workers with 1G" in run_ok("logs", "exp-1").out
    assert not find_job("exp-1").log.exists()
    assert status_json("exp-1")["id"] == "spooled-exp-1"
    assert "spool spooled-exp-1" in run_ok("status").out


def test_a_new_back_end_requeues(on_spool):
    name = on_spool.start("once", "--force")
    os.kill(parent_of(on_spool.worker(0)["pid"]), signal.SIGUSR1)
    assert "completed, attempt 2" in run_ok("logs", name, "--follow").err
    assert on_spool.checkpoints() == ["SIGUSR1"]
    assert "--force" not in on_spool.worker(0)["arguments"]


def test_a_new_back_end_has_its_devices_elsewhere(on_spool):
    result = on_spool.submit("0", "--device", "cuda:77", "--wait")
    assert result.status == 0, result.err
    assert "the job asks the spool for no GPU" in result.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--backend spool --qos low", "spool back end cannot honour qos; remove it, or use Slurm"),
        ("--memory 1G", "Kubernetes (--backend kubernetes), or use the spool (--backend spool)"),
        ("--cmd spool.pl --time 5", "the spool back end cannot honour time"),
    ],
)
def test_a_new_back_end_says_which_keys_apply(flags, message, on_spool):
    assert message in refused("submit", "recipe.yaml", "--dir", "exp", *flags.split())
