"""Jobs on both back ends. Most run a stand-in for the worker, which starts without torch."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from nnetbuild.jobs import control
from nnetbuild.jobs.names import find_job
from nnetbuild.jobs.resources import choose_resources
from nnetbuild.jobs.settings import ClusterSettings, seconds
from nnetbuild.jobs.slurm import sbatch_options
from nnetbuild.parallel import launch
from nnetbuild.recipe.settings import read_recipe
from nnetbuild.submit.snapshot import write_snapshot
from tests.support.commands import refused, run, run_ok
from tests.support.paths import DEMO, FIXTURES, ROOT
from tests.support.slurm import SLURM_GROUP, until

pytestmark = SLURM_GROUP
STAND_IN = (sys.executable, "-S", str(ROOT / "tests/support/stand_in_worker.py"))
HOSTILE = "a b'c\"$(touch pwned)`touch pwned`;%j$work|"


class Project:
    """The toy recipe of the stored fixtures, in the current directory."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.work, self._patch = folder, folder / "exp", monkeypatch
        self.flags, self.names = [], []

    def submit(self, plans, *flags):
        self._patch.setattr(launch, "PROGRAM", STAND_IN)
        self._patch.setenv("STAND_IN", plans)
        self.count = len(plans.split())
        flags = ("--dir", self.work, "--workers", self.count, *self.flags, *flags)
        result = run("submit", "recipe.yaml", *flags)
        self.names += result.out.splitlines()[-1:]
        return result

    def start(self, plans, *flags):
        result = self.submit(plans, *flags)
        assert result.status == 0, result.err
        until(lambda: len(list(self.work.glob("started*"))) == self.count)
        return self.names[-1]

    def worker(self, rank):
        return json.loads((self.work / f"started{rank}").read_text())

    def checkpoints(self):
        return [path.read_text() for path in sorted(self.work.glob("checkpoint*"))]


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    shutil.copytree(FIXTURES / "v1", folder, ignore=shutil.ignore_patterns("work"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(folder)
    project = Project(folder, monkeypatch)
    yield project
    for name in project.names:
        run("cancel", name)


@pytest.fixture
def server(slurm, project):
    project.flags = ["--backend", "slurm"]
    return slurm


@pytest.fixture(params=["local", "slurm"])
def anywhere(request):
    if request.param == "slurm":
        request.getfixturevalue("server")
    return request.getfixturevalue("project")


def status(name):
    return json.loads(run_ok("status", name, "--json").out)


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def supervisor_of(project):
    stat = Path(f"/proc/{project.worker(0)['pid']}/stat").read_text()
    return int(stat.rpartition(")")[2].split()[1])


@pytest.mark.parametrize("ending", ["\n#SBATCH --hold\r\n", "\\"])
def test_workers_run_under_any_name(anywhere, ending, tmp_path, monkeypatch):
    anywhere.work = anywhere.folder / f"{HOSTILE}{ending}"
    result = anywhere.submit("0 0", "--name", HOSTILE, "--wait", "--stop-stage", "train")
    assert (result.status, result.out) == (0, f"{HOSTILE}\n"), result.err
    first, second = anywhere.worker(0), anywhere.worker(1)
    expected = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    expected |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": first["MASTER_PORT"]}
    assert second.items() >= (expected | {"cwd": str(anywhere.folder)}).items()
    assert second["arguments"][2:] == ["--dir", str(anywhere.work), "--stop-stage=train"]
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
    os.kill(supervisor_of(anywhere), signal.SIGKILL)
    result = run("logs", name, "--follow")
    assert result.status in (1, 137)
    assert "supervisor was killed" in result.err
    until(lambda: is_gone(anywhere.worker(0)["pid"]))


def test_cancel_waits_for_checkpoints(anywhere):
    name = anywhere.start("wait wait")
    assert status(name)["state"] == "running"
    assert "is running in this directory" in anywhere.submit("0").err
    assert "cancelled" in run_ok("cancel", name).err
    assert anywhere.checkpoints() == ["SIGTERM"] * 2
    assert run("logs", name, "--follow").status == 1


def test_a_local_job_has_left_the_terminal_and_a_deaf_worker_is_killed(project):
    name = project.start("deaf", "--grace", 1)
    assert os.getsid(status(name)["id"]) != os.getsid(0)
    run_ok("cancel", name)
    assert is_gone(project.worker(0)["pid"])


def test_scancel_checkpoints_and_does_not_requeue(project, server):
    """Not even while pre-emption is under way."""
    name = project.start("wait wait", "--partition", "gentle")
    number = status(name)["id"]
    server("sbatch", "--partition=urgent", "--output=/dev/null", "--wrap=true")
    until(lambda: "T" in server("squeue", "--noheader", f"--jobs={number}", "--Format=PreemptTime"))
    server("scancel", number)
    assert "cancelled" in run("logs", name, "--follow").err
    assert project.checkpoints() == ["SIGTERM"] * 2
    until(lambda: server.state(number) == "CANCELLED")


@pytest.mark.parametrize("cause", ["time limit", "requeue", "pre-emption"])
def test_an_interrupted_job_checkpoints_and_goes_on(cause, project, server):
    name = project.start("once once", "--force")
    number = status(name)["id"]
    assert "--force" in project.worker(0)["arguments"]
    if cause == "time limit":  # The warning that Slurm sends, without the wait for it.
        server("scancel", "--batch", "--signal=USR1", number)
    elif cause == "requeue":
        server("scontrol", "requeue", number)
    else:
        server("sbatch", "--partition=urgent", "--output=/dev/null", "--wrap=true")
    server.hurry(number)
    assert project.checkpoints() == ["SIGUSR1" if cause == "time limit" else "SIGTERM"] * 2
    assert "completed, attempt 2" in run_ok("logs", name, "--follow").err
    assert "--force" not in project.worker(0)["arguments"]


def test_requeues_are_limited(project, server):
    result = project.submit("75", "--max-requeues", 0, "--wait")
    assert result.status == 75
    assert "max_requeues" in result.err


def test_a_job_that_ends_in_the_queue(project, server):
    server("scontrol", "update", "PartitionName=urgent", "State=DOWN")
    try:
        project.submit("0 0", "--partition", "urgent", "--time", 5, "--memory", "100M")
        facts = status("exp-1")
        assert facts["state"] == "queued"
        assert server("squeue", "--noheader", "--format=%P %l %m %c") == "urgent 5:00 200M 2"
        forgotten = replace(find_job("exp-1"), id=facts["id"] + 1000)
        server("scancel", facts["id"])
    finally:
        server("scontrol", "update", "PartitionName=urgent", "State=UP")
    assert status("exp-1")["state"] == "cancelled"
    forgotten.write_status(control.Status("running"))
    assert "no longer knows" in control.status_of(forgotten).detail


def test_what_slurm_refuses_leaves_nothing(project, server):
    result = project.submit("0", "--partition", "nowhere")
    assert result.status == 2
    assert "invalid partition" in result.err
    assert not project.work.exists()
    assert run_ok("status", "--json").out == "[]\n"


def test_a_real_recipe_runs_from_its_snapshot(project):
    flags = ("--dir", "exp", "--stop-stage", "train", "--set", "train.epochs=1")
    project.names.append(run_ok("submit", "recipe.yaml", *flags).out.strip())
    config = Path("net.config").read_text()
    Path("net.config").write_text("nonsense")
    assert "stage 5 (train)" in run_ok("logs", "exp-1", "--follow").out
    Path("net.config").write_text(config)
    assert "(train): unchanged" in run_ok("run", "recipe.yaml", *flags).err


def test_a_snapshot_says_the_same_and_holds_no_data(project):
    source = project.folder / "$work \t é" / "conf"
    source.mkdir(parents=True)
    shutil.copy(DEMO / "recipe.yaml", source)
    (source / "net.config").write_text("component name=a type=FixedScaleComponent scales=../s.vec")
    (source.parent / "s.vec").write_text("[ 1 ]")
    sets = ["note=null!", "train_ivectors.ivectors=ark:a", "test_ivectors.ivectors=ark:/$b"]
    recipe = read_recipe(source / "recipe.yaml", project.work, sets)
    copy = read_recipe(write_snapshot(recipe, project.work), project.work)
    assert copy.train_ivectors.table == f"ark:{project.folder}/a"
    assert replace(copy, net=recipe.net, train_ivectors=recipe.train_ivectors) == recipe
    assert (copy.net.parent / "../s.vec").is_file()
    files = {path.name for path in project.work.rglob("*") if path.is_file()}
    assert files == {"recipe.yaml", "net.config", "s.vec"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--set data.train=nowhere", "no such data directory"),
        ("--set net=recipe.yaml", "recipe.yaml:1"),
        ("--stage trian", "did you mean 'train'"),
        ("--stage decode", "has not been run"),
        ("--stage 4 --stop-stage 3", "comes before"),
        ("--name a/b", "cannot name a job"),
        ("--partition gpu", "--partition: the local back end cannot honour"),
        ("--time soon", "time must be like"),
        ("--memory lots", "memory must be like"),
        ("--backend slurm --nodes 2 --workers 3", "must divide"),
        ("--backend slurm --gpus 2 --workers 3", "one GPU"),
        ("--backend slurm --device gpu", "auto, cpu, cuda"),
        ("--cmd queue.pl", "only run.pl and slurm.pl"),
        ("--dir recipe.yaml", "cannot be used as a directory"),
    ],
)
def test_mistakes_are_found_before_queueing(flags, message, project, monkeypatch):
    monkeypatch.setenv("PATH", "")  # Should a check fail, no real cluster gets the job.
    assert message in refused("submit", "recipe.yaml", "--dir", "exp", *flags.split())
    assert not project.work.exists()


def test_missing_features_are_found_before_queueing(project):
    Path("data/feats.ark").unlink()
    assert "feats.scp:1: utterance 'u000'" in refused("submit", "recipe.yaml", "--dir", "exp")


def test_names_are_unique_until_a_job_is_deleted(project):
    assert [project.submit("0", "--wait").out for _ in "ab"] == ["exp-1\n", "exp-2\n"]
    assert "already a job" in project.submit("0", "--name", "exp-1").err
    assert "did you mean 'exp-1'" in refused("logs", "ex-1")
    shutil.rmtree(project.work)
    assert "there is no job" in refused("status", "exp-1")
    assert project.submit("0", "--wait").out == "exp-1\n"


def resources(text, section=None, **flags):
    Path("cmd.sh").write_text(text)
    return choose_resources(section or ClusterSettings(), flags, Path("recipe.yaml"))


def test_flags_override_the_recipe_which_overrides_cmd_sh(project):
    text = """# it's a comment
        base='utils/slurm.pl --mem 4G'; touch pwned
        export train_cmd="$base --gpu 1 \\
            --num-threads=3 -p slow --time 1:00:00"  # and another
        if [ "$(hostname -d)" == x ]; then export decode_cmd=queue.pl; fi
    """
    cluster = resources(text, ClusterSettings(partition="fast", nodes=4), nodes=2, workers=4)
    job = replace(find_job(str(FIXTURES / "job_v1")), cluster=cluster)
    expected = "--nodes=2 --cpus-per-task=6 --gres=gpu:2 --mem=8192M --partition=fast"
    assert {*expected.split(), "--time=1:00:00", "--signal=B:USR1@60"} < {*sbatch_options(job)}
    assert not Path("pwned").exists()


def test_a_cluster_recipe_can_be_tried_here(project, caplog):
    section = ClusterSettings(backend="slurm", partition="gpu", workers=2)
    cluster = resources("train_cmd=queue.pl", section, backend="local")
    assert cluster == ClusterSettings(backend="local", workers=2)
    assert "partition does not apply" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("decode_cmd=run.pl", "expected a line"),
        ("\ntrain_cmd='slurm.pl --config x'", ":2: '--config' cannot be honoured"),
        ("train_cmd='slurm.pl --mem'", "needs a value"),
        ("train_cmd='slurm.pl --mem much'", ":1: memory must be"),
        ("train_cmd='slurm.pl --gpu 2'", "must be 0 or 1"),
        ("train_cmd='run.pl --mem 2G'", ":1: the local back end cannot honour memory"),
        ("train_cmd='run.pl --max-jobs-run 0'", "below workers"),
        ('train_cmd="slurm.pl -p $(cat p)"', "not run"),
        ("if x; then\n  train_cmd=run.pl\nfi", ":2: train_cmd depends"),
        ("train_cmd='run.pl", "never closed"),
    ],
)
def test_mistakes_in_cmd_sh(text, message, project, monkeypatch):
    monkeypatch.setenv("PATH", "")
    Path("cmd.sh").write_text(text)
    assert message in refused("submit", "recipe.yaml", "--dir", "exp")


def test_slurms_forms_of_time():
    times = ("90", "1:30", "1:00:30", "1-2", "1-0:30")
    assert [seconds(time) for time in times] == [5400, 90, 3630, 93600, 88200]


def test_foreground_workers_return_the_first_failure_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "PROGRAM", STAND_IN)
    monkeypatch.setenv("STAND_IN", "deaf 0 5")
    monkeypatch.setattr(launch, "_GRACE_AFTER_FAILURE", 0.1)
    started = time.monotonic()
    assert launch.run_workers(["--dir", str(tmp_path)], 3).exit_code == 5
    assert time.monotonic() - started < 30
    assert is_gone(json.loads((tmp_path / "started0").read_text())["pid"])


def test_foreground_workers_get_the_signal(project):
    code = "import sys, nnetbuild.parallel.launch as w; w.PROGRAM = sys.argv[1:]\n"
    code += "sys.exit(w.run_workers(['--dir', 'exp'], 2).exit_code)"
    project.work.mkdir()
    environment = os.environ | {"STAND_IN": "wait wait"}
    with subprocess.Popen([sys.executable, "-c", code, *STAND_IN], env=environment) as launcher:
        until(lambda: len(list(project.work.glob("started*"))) == 2)
        launcher.send_signal(signal.SIGUSR1)
    assert launcher.returncode == 75
    assert project.checkpoints() == ["SIGUSR1"] * 2


def test_the_last_lines_of_a_long_log(tmp_path):
    folder = shutil.copytree(FIXTURES / "job_v1", tmp_path / "job")
    lines = [f"line {number}" for number in range(20000)]
    (folder / "worker1.log").write_text("\n".join(lines))
    for count in (0, 1, 15000, 30000):
        shown = run_ok("logs", folder, "-n", count).out.partition("==> worker 1 <==\n")[2]
        assert shown.splitlines() == lines[max(0, len(lines) - count) :]


def test_a_stored_job_opens_without_torch():
    code = (
        "import sys; from nnetbuild.cli.main import main\n"
        "for name in ('status', 'logs', 'cancel'): assert not main([name, sys.argv[1]])\n"
        "assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-c", code, FIXTURES / "job_v1"]
    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "failed with exit code 7, attempt 2" in out


@pytest.mark.parametrize(("text", "message"), [('{"version": 9}', "upgrade"), ("{", "damaged")])
def test_a_record_that_cannot_be_read(text, message, tmp_path):
    (tmp_path / "job.json").write_text(text)
    assert message in refused("status", tmp_path)
