"""The objects that make up a job: an Indexed Job with a pod for each node, and what it owns."""

import base64
import hashlib
import io
import os
import re
import signal
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from nnetbuild.errors import InputError
from nnetbuild.jobs.backends.kubernetes.volume import mount_path
from nnetbuild.jobs.record import JOBS_FOLDER, RECORD_FILE, Job
from nnetbuild.jobs.settings import ClusterSettings, parse_labels, parse_megabytes, parse_volume
from nnetbuild.parallel.launch import SIGNAL_EXIT_BASE
from nnetbuild.signals import STOPPED

JOB_LABEL = "nnetbuild/job"
INDEX_ANNOTATION = "batch.kubernetes.io/job-completion-index"

_POD_PROGRAM = ("python3", "-P", "-m", "nnetbuild.jobs.backends.kubernetes.pod")
_CONTAINER = "nnetbuild"
_GPU = "nvidia.com/gpu"
_MEETING_PORT = 29400
_ARCHIVE = Path("/etc/nnetbuild/job.zip")
_MAX_ARCHIVE_BYTES = 2**20  # All that a ConfigMap holds.
_MAX_SLUG_LENGTH = 30  # A pod's name is longer than its Job's, and has at most 63 characters.
_SECONDS_TO_REPORT = 15  # For a pod, once its workers have had their grace.
_SECONDS_KEPT_AFTER_END = 7 * 24 * 3600
_CODES_OF_KILLING = (SIGNAL_EXIT_BASE + signal.SIGKILL, SIGNAL_EXIT_BASE + signal.SIGTERM)
# Kubernetes' rules cannot tell a pod that was deleted by force from one that ran out of memory.
_KILLINGS_FORGIVEN = 3


def object_name(job: Job) -> str:
    """Return the name of the job's objects: a DNS label that no other job has."""
    slug = "-".join(re.findall("[a-z0-9]+", job.name.lower()))[:_MAX_SLUG_LENGTH]
    identity = os.fsencode(f"{job.host} {job.folder} {job.submitted}")
    return f"nnetbuild-{slug.rstrip('-') or 'job'}-{hashlib.sha256(identity).hexdigest()[:8]}"


def manifests(job: Job) -> list[dict[str, Any]]:
    """Return the Job, and after it the objects that it is to own."""
    objects = [
        _object(job, "batch/v1", "Job", spec=_job_spec(job)),
        _object(job, "v1", "Service", spec=_service_spec(job)),
    ]
    if job.remote_work:
        objects.append(_object(job, "v1", "ConfigMap", binaryData={_ARCHIVE.name: _archive(job)}))
    return objects


def _object(job: Job, version: str, kind: str, **contents: object) -> dict[str, Any]:
    metadata = {
        "name": object_name(job),
        "labels": _labels(job),
        "annotations": {"nnetbuild/name": job.name},
    }
    if job.cluster.namespace:
        metadata["namespace"] = job.cluster.namespace
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **contents}


def _labels(job: Job) -> dict[str, str]:
    return {"app.kubernetes.io/name": "nnetbuild", JOB_LABEL: object_name(job)}


def _service_spec(job: Job) -> dict[str, Any]:
    """Return a headless Service, which gives each pod a name in DNS as soon as it has started."""
    return {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {JOB_LABEL: object_name(job)},
        "ports": [{"name": "meeting", "port": _MEETING_PORT}],
    }


def _job_spec(job: Job) -> dict[str, Any]:
    pod_count = job.cluster.node_count
    return {
        "completionMode": "Indexed",
        "completions": pod_count,
        "parallelism": pod_count,
        "backoffLimit": _KILLINGS_FORGIVEN,
        "podReplacementPolicy": "Failed",  # Not while the old pod is writing a checkpoint.
        "podFailurePolicy": {"rules": _failure_rules()},
        "ttlSecondsAfterFinished": _SECONDS_KEPT_AFTER_END,
        "template": {"metadata": {"labels": _labels(job)}, "spec": _pod_spec(job)},
    }


def _failure_rules() -> list[dict[str, Any]]:
    """Return rules that replace an interrupted pod, and fail the Job on what would happen again.

    Interruptions are counted by pod 0, against `max_requeues`.
    """

    def exit_code(operator: str, *values: int) -> dict[str, Any]:
        return {"containerName": _CONTAINER, "operator": operator, "values": list(values)}

    return [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", "onExitCodes": exit_code("In", STOPPED)},
        {"action": "FailJob", "onExitCodes": exit_code("NotIn", *_CODES_OF_KILLING)},
    ]


def _pod_spec(job: Job) -> dict[str, Any]:
    cluster = job.cluster
    volumes = _volumes(job)
    mounts = [{"name": volume["name"], "mountPath": _text(at)} for at, volume in volumes.items()]
    container = _container(job) | {"volumeMounts": mounts}
    spec: dict[str, Any] = {
        "restartPolicy": "Never",
        "subdomain": object_name(job),
        "terminationGracePeriodSeconds": cluster.grace + _SECONDS_TO_REPORT,
        "containers": [container],
        "volumes": list(volumes.values()),
    }
    if not job.remote_work and os.getuid() != 0:  # The pods and the user write in one folder.
        spec["securityContext"] = {"supplementalGroups": os.getgroups()}
        container["securityContext"] = _as_this_user()
    if cluster.gpus:
        spec["tolerations"] = [{"key": _GPU, "operator": "Exists", "effect": "NoSchedule"}]
    if cluster.node_selector:
        spec["nodeSelector"] = parse_labels(cluster.node_selector)
    if cluster.service_account:
        spec["serviceAccountName"] = cluster.service_account
    return spec


def _as_this_user() -> dict[str, Any]:
    """Return a container's security context, which even a restricted namespace admits."""
    return {
        "runAsUser": os.getuid(),
        "runAsGroup": os.getgid(),
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }


def _volumes(job: Job) -> dict[Path, dict[str, Any]]:
    """Return a pod's volumes, by where it mounts them."""
    if job.cluster.volume:
        claim, _ = parse_volume(job.cluster.volume)
        work = {"persistentVolumeClaim": {"claimName": claim}}
    else:
        work = {"hostPath": {"path": _text(job.work), "type": "Directory"}}
    volumes: dict[Path, dict[str, Any]] = {
        mount_path(job.cluster, job.work): {"name": "work", **work},
        # NCCL needs more shared memory than a container's 64 MB.
        Path("/dev/shm"): {"name": "shared-memory", "emptyDir": {"medium": "Memory"}},
    }
    if job.remote_work:
        volumes[_ARCHIVE.parent] = {"name": "job", "configMap": {"name": object_name(job)}}
    return volumes


def _container(job: Job) -> dict[str, Any]:
    cluster = job.cluster
    name = object_name(job)
    paths = [_folder_on_volume(job), _ARCHIVE] if job.remote_work else [job.folder]
    working_directory = mount_path(cluster, job.work) if job.remote_work else Path.cwd()
    container: dict[str, Any] = {
        "name": _CONTAINER,
        "image": cluster.image,
        "command": list(_POD_PROGRAM),
        "args": [_text(path).replace("$", "$$") for path in paths],  # Or $(NAME) is expanded.
        "workingDir": _text(working_directory),
        "env": [  # Kubernetes adds JOB_COMPLETION_INDEX.
            {"name": "MASTER_ADDR", "value": f"{name}-0.{name}"},
            {"name": "MASTER_PORT", "value": str(_MEETING_PORT)},
            {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        ],
        "resources": {"requests": _resources(cluster), "limits": _resources(cluster)},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    if cluster.secret:
        container["envFrom"] = [{"secretRef": {"name": cluster.secret}}]
    return container


def _resources(cluster: ClusterSettings) -> dict[str, str]:
    resources = {"cpu": str(cluster.workers_per_node * (cluster.cpus or 1))}
    if cluster.memory:
        resources["memory"] = f"{cluster.workers_per_node * parse_megabytes(cluster.memory)}Mi"
    if cluster.gpus:
        resources[_GPU] = str(cluster.gpus)
    return resources


def _text(path: Path) -> str:
    try:
        return os.fsencode(path).decode()
    except UnicodeDecodeError:
        raise InputError("Kubernetes takes only paths in UTF-8", ascii(str(path))) from None


def _folder_on_volume(job: Job) -> Path:
    """Return where the pods put a remote job's folder. Its plain name may be taken there."""
    return job.work / JOBS_FOLDER / object_name(job)


def _archive(job: Job) -> str:
    """Return a remote job's folder as it is to be on the volume, in a zip file in base64."""
    folder = _folder_on_volume(job)
    command = [word.replace(str(job.folder), str(folder)) for word in job.command]
    moved = replace(job, command=command, remote_work=None, id=object_name(job))
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(RECORD_FILE, moved.to_json())
        for path in sorted(job.folder.rglob("*")):
            if path != job.folder / RECORD_FILE:
                archive.write(path, path.relative_to(job.folder))
    if buffer.tell() > _MAX_ARCHIVE_BYTES:
        raise InputError(
            "the network's config and its matrices exceed the 1 MiB that can be sent with a job; "
            "put the matrices on the volume, and name them by their absolute paths there",
            "nnetbuild submit",
        )
    return base64.b64encode(buffer.getvalue()).decode()
