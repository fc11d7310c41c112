"""Jobs on a real API server and controller manager. `test_kubernetes_offline.py` needs none."""

import json
import os
import re
import signal
import socket
from pathlib import Path

import pytest
import yaml

from nnetbuild.jobs.names import find_job
from nnetbuild.recipe.settings import read_recipe
from tests.support.commands import run, run_ok
from tests.support.jobs import is_gone, parent_of, status_json
from tests.support.kubernetes import KUBERNETES_GROUP
from tests.support.paths import DEMO
from tests.support.slurm import until

pytestmark = [KUBERNETES_GROUP, pytest.mark.slow]


def wait_for_detail(name, words):
    return until(lambda: words in (status := status_json(name))["detail"] and status)


def use_a_volume_that_is_not_here(project, tmp_path):
    project.work = tmp_path / "volume/exp"
    project.backend_flags.append(f"--volume=work:{project.work.parent}")


def kill_pods_of(*workers):
    """Kill the workers' pods at one stroke, with all their processes."""
    supervisors = [parent_of(worker["pid"]) for worker in workers]
    pods = list(map(parent_of, supervisors))
    for pod in pods:
        os.kill(pod, signal.SIGSTOP)
    for pid in pods + supervisors:
        os.kill(pid, signal.SIGKILL)


def test_the_demo_survives_the_deletion_of_a_pod(kubernetes, project):
    smaller = ["perturb.speeds=1", "gmm.iterations=6", "train.minibatch_size=4", "train.epochs=1"]
    smaller.append("train.log_steps=5")
    flags = [*project.backend_flags, "--nodes=2", *(f"--set={value}" for value in smaller)]
    name = run_ok("submit", DEMO / "recipe.yaml", "--dir=exp", "--threads=1", *flags).out.strip()
    project.job_names.append(name)
    steps = project.work / "train/log.jsonl"
    job = find_job(name)
    until(lambda: (steps.exists() and steps.read_text()) or job.read_status().has_ended, 600)
    assert not job.read_status().has_ended, run("logs", name).out
    kubernetes.delete("pods", kubernetes.running_pod(1))

    result = run_ok("logs", name, "--follow")
    assert "completed, attempt 2" in result.err
    assert "queued (pod 1 was told to stop)" in result.out
    (step,) = re.findall(r"resuming from epoch 0, step ([1-9][0-9]*)", result.out)
    assert f"stopped at epoch 0, step {step}, with a checkpoint" in result.out
    assert result.out.count("worker 1 of 2") == 2  # The deleted pod's log is still there.
    assert json.loads((project.work / "results.json").read_text())["wer"] < 25
    until(lambda: kubernetes.list("jobs")[0]["status"].get("succeeded") == 2)


def test_workers_get_their_places_a_secret_and_any_name(kubernetes, project):
    text = "a b'c\"$(MASTER_PORT)$$`touch pwned`: {é}"
    project.work = project.folder / f"{text}\n#"
    kubernetes.create("secrets", "store", stringData={"SECRET_SIZE": "12"})
    result = project.submit("0 0 0 0", "--nodes=2", "--secret=store", "--name", text, "--wait")
    assert (result.status, result.out) == (0, f"{text}\n"), result.err
    expected = {
        "RANK": "3",
        "LOCAL_RANK": "1",
        "WORLD_SIZE": "4",
        "MASTER_PORT": project.worker(0)["MASTER_PORT"],
        "SECRET_SIZE": "12",
        "cwd": str(project.folder),
    }
    assert project.worker(3).items() >= expected.items()
    assert project.worker(3)["arguments"][2:] == ["--dir", str(project.work)]
    assert run_ok("logs", text).out.endswith("==> worker 3 <==\nout 3\nerr 3\n")


@pytest.mark.parametrize("is_remote", [False, True])
def test_cancel_waits_for_checkpoints_and_leaves_nothing(is_remote, kubernetes, project, tmp_path):
    if is_remote:
        use_a_volume_that_is_not_here(project, tmp_path)
    name = project.start("wait wait", "--nodes=2")
    until(lambda: "err 1" in run_ok("logs", name).out)
    assert status_json(name).items() >= {"state": "running", "dir": str(project.work)}.items()
    assert "cancelled" in run_ok("cancel", name).err
    assert project.checkpoints() == ["SIGTERM"] * 2
    assert kubernetes.leftovers() == []
    assert is_gone(project.worker(1)["pid"])
    assert run_ok("logs", name).out.endswith("out 1\nerr 1\n")


def test_a_remote_job_resumes_after_its_first_pod_is_evicted(kubernetes, project, tmp_path):
    use_a_volume_that_is_not_here(project, tmp_path)
    name = project.start("once once", "--nodes=2", "--force", "--set=data.train=/not/here")
    kubernetes.evict(kubernetes.running_pod(0))
    until(lambda: len(project.checkpoints()) == 2)
    result = run_ok("logs", name, "--follow")
    assert "completed, attempt 2" in result.err
    assert result.out.count("out 0") == result.out.count("out 1") == 2
    _, recipe, *others = project.worker(1)["arguments"]
    assert "--force" not in others
    assert read_recipe(Path(recipe), project.work).net.read_text() == Path("net.config").read_text()
    assert Path(recipe).is_relative_to(project.work)


def test_the_server_knows_every_field_of_a_dry_run(kubernetes, project, tmp_path):
    use_a_volume_that_is_not_here(project, tmp_path)
    flags = ["--dir", project.work, "--gpus=1", "--secret=store", *project.backend_flags]
    manifests = list(yaml.safe_load_all(run_ok("submit", "recipe.yaml", "--dry-run", *flags).out))
    assert [manifest["kind"] for manifest in manifests] == ["Job", "Service", "ConfigMap"]
    for manifest in manifests:
        path = kubernetes.path(f"{manifest['kind'].lower()}s")
        assert kubernetes.server("POST", f"{path}?dryRun=All&fieldValidation=Strict", manifest)
    assert kubernetes.leftovers() == []


def test_a_users_mistake_is_not_retried(kubernetes, project):
    result = project.submit("wait 2", "--nodes=2", "--wait")
    assert result.status == 2
    assert "failed with exit code 2 (worker 1 exited with 2)" in result.err
    conditions = until(lambda: kubernetes.list("jobs")[0]["status"].get("conditions"))
    assert conditions[0]["reason"] == "PodFailurePolicy"


def test_a_pod_that_is_lost_is_an_interruption_up_to_max_requeues(kubernetes, project):
    name = project.start("wait wait", "--nodes=2", "--max-requeues=0")
    kill_pods_of(project.worker(1))
    result = run("logs", name, "--follow")
    assert result.status == 75
    assert "it reached --max-requeues" in result.err
    assert project.checkpoints() == ["SIGTERM"]


def test_pods_that_keep_running_out_of_memory_fail_the_job(kubernetes, project):
    name = project.start("wait wait wait wait", "--nodes=4")
    kill_pods_of(*map(project.worker, range(4)))
    result = run("logs", name, "--follow")
    assert result.status == 137
    assert "ran out of memory; raise --memory" in result.err


def test_a_restricted_namespace_admits_a_users_pods(kubernetes, project, monkeypatch):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    path = f"/api/v1/namespaces/{kubernetes.name}"
    kubernetes.server("PATCH", path, {"metadata": {"labels": labels}})
    monkeypatch.setattr(os, "getuid", lambda: 1234)
    project.submit("0", "--image=nowhere", "--gpus=1", "--memory=1G", "--node-selector=disk=fast")
    (pod,) = until(lambda: kubernetes.list("pods"))
    (container,) = pod["spec"]["containers"]
    assert container["securityContext"]["runAsUser"] == 1234
    assert container["resources"]["limits"] == {"cpu": "1", "memory": "1Gi", "nvidia.com/gpu": "1"}
    assert pod["spec"]["nodeSelector"] == {"disk": "fast"}


def test_a_job_that_was_cancelled_as_it_was_submitted_is_deleted(kubernetes, project):
    name = project.submit("0", "--image=nowhere").out.strip()
    find_job(name).cancel_mark.touch()
    until(lambda: status_json(name)["state"] == "cancelled")
    assert kubernetes.leftovers() == []


def test_a_pod_that_does_not_find_its_job_says_so(kubernetes, project):
    kubernetes.set_quota({"pods": "0"})
    name = project.submit("0").out.strip()
    moved = project.work.rename(project.folder / "elsewhere") / "jobs" / name
    kubernetes.delete("resourcequotas", "quota")
    result = run("logs", moved, "--follow")
    assert result.status == 2
    assert "is not on the pod's volume" in result.err


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("--image=nowhere", 'ImagePullBackOff: Back-off pulling image "nowhere"'),
        ("--secret=nothing", 'secret "nothing" not found'),
        ("--volume=nothing", 'Unschedulable: persistentvolumeclaim "nothing" not found'),
        ("--service-account=nobody", 'serviceaccount "nobody" not found'),
        ("--cpus=3", "exceeded quota: quota, requested: cpu=3, used: cpu=0, limited: cpu=2"),
    ],
)
def test_a_pod_that_cannot_start_says_why(flag, reason, kubernetes, project):
    kubernetes.set_quota({"cpu": "2"})
    name = project.submit("0", flag).out.strip()
    assert wait_for_detail(name, reason)["state"] == "queued"
    assert "cancelled" in run_ok("cancel", name).err
    assert kubernetes.leftovers() == []


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("--node-selector=a b=c", 'spec.template.spec.nodeSelector: Invalid value: "a b"'),
        ("--namespace=nowhere", 'namespaces "nowhere" not found'),
        ("--gpus=1", "exceeded quota: quota, requested: services=1"),  # Its Job was taken.
    ],
)
def test_a_rejected_job_leaves_nothing(flag, reason, kubernetes, project):
    kubernetes.set_quota({"services": "0"})
    result = project.submit("0", "--image=nowhere", flag)
    assert result.status == 2
    assert "Kubernetes did not take the job" in result.err
    assert reason in result.err
    assert not project.work.exists()
    until(lambda: not kubernetes.leftovers())


def test_a_server_that_is_unreachable_or_refuses_the_user(kubernetes, project):
    name = project.submit("0", "--image=nowhere").out.strip()
    project.work = project.folder / "other"
    server = kubernetes.server
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        url = f"https://127.0.0.1:{closed_port.getsockname()[1]}"
        server.write_kubeconfig(kubernetes.kubeconfig, url=url)
        for result in (project.submit("0"), run("status", name), run("cancel", name)):
            assert result.status == 1
            assert f"Kubernetes at {url} cannot be reached: " in result.err
            assert "Connection refused" in result.err
    assert not project.work.exists()
    server.write_kubeconfig(kubernetes.kubeconfig, token="expired")
    assert "log in again" in run("status", name).err
    server.write_kubeconfig(kubernetes.kubeconfig, namespace="another")
    assert status_json(name)["state"] == "queued"
    kubernetes.delete("jobs", status_json(name)["id"])
    until(lambda: status_json(name)["state"] == "cancelled")
