"""What the Kubernetes back end does without a server: manifests, kubeconfigs and relayed logs."""

import base64
import contextlib
import io
import json
import os
import re
import shutil
import sys
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild.errors import InputError
from nnetbuild.jobs.backends.kubernetes import api
from nnetbuild.jobs.backends.kubernetes.manifests import manifests
from nnetbuild.jobs.backends.kubernetes.relay import Relay, store_output
from nnetbuild.jobs.record import Job, Status
from tests.support.commands import refused, run_ok
from tests.support.jobs import status_json
from tests.support.kubelet import expand
from tests.support.paths import FIXTURES

SUBMIT = ("submit", "recipe.yaml", "--backend=kubernetes", "--image=nnetbuild")
STORED_JOB = FIXTURES / "job_v2"


def dry_run(*flags):
    printed = run_ok(*SUBMIT, "--dry-run", *flags).out
    return {manifest["kind"]: manifest for manifest in yaml.safe_load_all(printed)}


def pod_of(job_manifest):
    pod = job_manifest["spec"]["template"]["spec"]
    return pod, pod["containers"][0]


def test_a_dry_run_prints_the_resources_and_keeps_nothing(project):
    resources = ("--nodes=2", "--gpus=4", "--cpus=3", "--memory=1.5G", "--grace=100")
    printed = dry_run("--dir=exp", "--volume=work", "--namespace=speech", *resources)
    assert list(printed) == ["Job", "Service"]
    assert {manifest["metadata"]["namespace"] for manifest in printed.values()} == {"speech"}
    indexed = {"completionMode": "Indexed", "completions": 2, "parallelism": 2}
    assert printed["Job"]["spec"].items() >= indexed.items()
    assert printed["Service"]["spec"]["clusterIP"] == "None"
    pod, container = pod_of(printed["Job"])
    wanted = {"cpu": "12", "memory": "6144Mi", "nvidia.com/gpu": "4"}
    assert container["resources"] == {"requests": wanted, "limits": wanted}
    assert pod["terminationGracePeriodSeconds"] > 100
    assert pod["volumes"][0]["persistentVolumeClaim"] == {"claimName": "work"}
    assert not project.work.exists()
    assert json.loads(run_ok("status", "--json").out) == []


def test_credentials_travel_only_as_a_secrets_name(project, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    volume = tmp_path / "volume"
    printed = dry_run(f"--dir={volume}/exp", f"--volume=work:{volume}", "--secret=store")
    _, container = pod_of(printed["Job"])
    assert container["envFrom"] == [{"secretRef": {"name": "store"}}]
    (encoded,) = printed["ConfigMap"]["binaryData"].values()
    with zipfile.ZipFile(io.BytesIO(base64.b64decode(encoded))) as archive:
        assert "recipe.yaml" in archive.namelist()
        sent = [archive.read(name) for name in archive.namelist()]
    assert "hunter2" not in repr([printed, sent])
    assert "hunter2" not in refused(*SUBMIT, "--dir=exp", "--secret=AWS_SECRET_ACCESS_KEY=hunter2")


@given(
    name=st.text(st.characters(codec="utf-8", exclude_characters="/\0") | st.sampled_from("$()"))
)
def test_any_name_gives_valid_objects_and_reaches_the_pod_as_it_is(name):
    stored = Job.read(STORED_JOB)
    job = replace(stored, name=name, folder=Path(f"/work/jobs/x{name}"), remote_work=None)
    job_manifest, _ = yaml.safe_load_all(job.backend.describe(job))
    assert job_manifest == manifests(job)[0]
    assert re.fullmatch("[a-z][a-z0-9-]{0,50}[a-z0-9]", job_manifest["metadata"]["name"])
    _, container = pod_of(job_manifest)
    assert [expand(word, {"": "expanded"}) for word in container["args"]] == [str(job.folder)]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--volume=work:mnt", "volume must be like work or work:/mnt/work"),
        ("--volume=work:/mnt/work", "is not on the volume, which the pods mount at /mnt/work"),
        ("--namespace=My Team", "namespace must be the name of an object"),
        ("--node-selector=fast", "node_selector must be like KEY=VALUE"),
        ("--time=90", "--time: the kubernetes back end cannot honour time"),
        ("--wait", "give --dry-run or --wait, not both"),
    ],
)
def test_mistakes_in_flags(flag, message, project):
    assert message in refused(*SUBMIT, "--dir=exp", "--dry-run", flag)


def test_flags_that_are_missing_or_for_another_back_end(project):
    submit = ("submit", "recipe.yaml", "--dir=exp", "--dry-run")
    assert "give --image" in refused(*submit, "--backend=kubernetes")
    assert "use Kubernetes (--backend kubernetes)" in refused(*submit, "--image=nnetbuild")
    assert "there are no manifests to print" in refused(*submit)
    assert not project.work.exists()


def test_only_requests_need_the_client(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "kubernetes", None)
    monkeypatch.delitem(sys.modules, api.__name__)
    assert "Job" in dry_run("--dir=exp")
    assert "pip install 'nnetbuild[kubernetes]'" in refused(*SUBMIT, "--dir=exp")


def test_a_missing_kubeconfig_is_named(project):
    message = refused(*SUBMIT, "--dir=exp")
    assert (
        f"{os.environ['KUBECONFIG']}: this kubeconfig cannot be used: there is no such" in message
    )
    assert not project.work.exists()


KUBECONFIG = """
contexts: [{name: lab, context: {cluster: lab, user: me, namespace: speech}}]
clusters: [{name: lab, cluster: {}}]
"""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "file is empty"),
        ("a: [", "line 1"),
        ("just text", "cannot be used"),
        (KUBECONFIG.replace("name: lab, context", "name: other, context"), "with name lab"),
        (KUBECONFIG, "the context's cluster has no server"),
        (KUBECONFIG + "users: [{name: me, token: hunter2}]", "Expected key user"),
    ],
)
def test_a_faulty_kubeconfig_leads_to_no_server_and_shows_no_token(text, message, project):
    Path(os.environ["KUBECONFIG"]).write_text(text)
    with pytest.raises(InputError, match=message) as raised, api.connect("lab", None):
        pass
    assert "hunter2" not in str(raised.value)


def test_a_named_context_needs_no_current_one(project):
    Path(os.environ["KUBECONFIG"]).write_text(KUBECONFIG)
    assert api.context_and_namespace("lab") == ("lab", "speech")


def test_a_stored_record_opens_whole_and_is_written_the_same(project):
    job = Job.read(STORED_JOB)
    assert json.loads(job.to_json()) == json.loads((STORED_JOB / "job.json").read_text())
    expected = {"id": "nnetbuild-exp-1-0123abcd", "dir": "/work/exp", "exit_code": 7}
    assert status_json(STORED_JOB).items() >= expected.items()


def two_copies_of_a_job(folder):
    """Return a running job as the volume has it, and as a laptop does."""
    jobs = [Job.read(shutil.copytree(STORED_JOB, folder / name)) for name in ("volume", "laptop")]
    jobs[0].write_status(Status("running", attempts=1))
    jobs[1].write_status(Status())
    return jobs


def news_of(relay):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())) as stream:
        relay.print_news()
    return stream.buffer.getvalue()


PIECES = st.binary(max_size=5) | st.sampled_from([b"\n", b"\r", b"[job:1] a\n", b"[status] {}\n"])


@given(steps=st.lists(st.tuples(PIECES, st.booleans()), max_size=8))
def test_a_log_is_relayed_exactly_whenever_the_pod_is_replaced(steps):
    with tempfile.TemporaryDirectory() as folder:
        on_volume, on_laptop = two_copies_of_a_job(Path(folder))
        logs = on_volume.backend.log_files(on_volume)
        written = b""
        for piece, is_replaced in [(b"", True), *steps, (b"\n", False)]:
            if is_replaced:
                relay, output = Relay(on_volume, logs), b""
            written += piece
            on_volume.worker_log(1).write_bytes(written)
            output += news_of(relay)
            store_output(on_laptop, output[:-1])  # A request may come in mid-line.
        store_output(on_laptop, output)
        assert on_laptop.worker_log(1).read_bytes() == written
        assert on_laptop.log.read_bytes() == b""
        assert on_laptop.read_status() == on_volume.read_status()


def test_lines_that_the_node_has_dropped_are_marked(tmp_path):
    on_volume, on_laptop = two_copies_of_a_job(tmp_path)
    relay = Relay(on_volume, {"job": on_volume.log})
    news_of(relay)
    on_volume.log.write_text("".join(f"line {number}\n" for number in range(1, 2001)))
    _, kept = news_of(relay).split(b"line 1998\n")
    for _ in range(2):
        store_output(on_laptop, kept)
    assert on_laptop.log.read_text().splitlines() == [
        "(lines up to 1998 are only in the job's folder on the volume)",
        "line 1999",
        "line 2000",
    ]
    assert on_laptop.read_status().state == "running"
