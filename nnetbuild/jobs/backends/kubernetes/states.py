"""What the API server's objects say about a job: why it waits, and why it has failed."""

from typing import TYPE_CHECKING

from nnetbuild.jobs.backends.kubernetes.manifests import INDEX_ANNOTATION
from nnetbuild.jobs.record import Status

if TYPE_CHECKING:
    from nnetbuild.jobs.backends.kubernetes.api import Namespace, Object

_ORDINARY_WAITS = (None, "ContainerCreating", "PodInitializing")


def status_of(
    namespace: "Namespace", job_object: "Object", pods: list["Object"], recorded: Status
) -> Status:
    """Return the status of a job whose first pod has `recorded` no end. `pods` are oldest first."""
    if "deletionTimestamp" in job_object["metadata"]:
        return recorded
    if _condition(job_object, "Complete", "True"):
        return recorded.completed()
    failed_pods = [pod for pod in pods if pod["status"]["phase"] == "Failed"]
    if failure := _condition(job_object, "Failed", "True"):
        if culprits := [pod for pod in failed_pods if "deletionTimestamp" not in pod["metadata"]]:
            return recorded.failed(*_cause_and_code(culprits[-1]))
        return recorded.failed(f"Kubernetes says: {failure.get('message')}")
    if job_object["spec"].get("suspend"):
        return recorded.queued("its Job is suspended")
    for pod in pods:
        if pod["status"]["phase"] == "Pending" and (obstacle := _obstacle(namespace, pod)):
            return recorded.queued(f"pod {index_of(pod)} cannot start: {obstacle}")
    started_count = sum(pod["status"]["phase"] in ("Running", "Succeeded") for pod in pods)
    if started_count >= job_object["spec"]["completions"]:
        return recorded
    if len(pods) - len(failed_pods) < job_object["spec"]["completions"]:
        if warning := namespace.last_warning(job_object):  # Such as a full quota.
            return recorded.queued(f"Kubernetes says: {warning}")
        if failed_pods:
            cause, _ = _cause_and_code(failed_pods[-1])
            return recorded.queued(f"{cause}; waiting for its replacement")
    return recorded.queued("waiting for its pods")


def index_of(pod: "Object") -> int:
    """Return a pod's place among its job's nodes, which its replacement inherits."""
    return int(pod["metadata"]["annotations"][INDEX_ANNOTATION])


def _obstacle(namespace: "Namespace", pod: "Object") -> str:
    """Return what keeps a pending pod from starting, or "" if it may only need time."""
    if unscheduled := _condition(pod, "PodScheduled", "False"):
        return _explanation(unscheduled)
    waiting = _container_state(pod, "waiting")
    if waiting.get("reason") not in _ORDINARY_WAITS:
        return _explanation(waiting)
    return namespace.last_warning(pod)  # Only an event tells of a volume that does not mount.


def _cause_and_code(pod: "Object") -> tuple[str, int]:
    """Return a phrase about a failed pod, and its exit code."""
    ended = _container_state(pod, "terminated")
    exit_code = ended.get("exitCode") or 1
    if disruption := _condition(pod, "DisruptionTarget", "True"):
        cause = f"was evicted: {_explanation(disruption)}"
    elif ended.get("reason") == "OOMKilled":
        cause = "ran out of memory; raise --memory"
    elif ended:
        last_lines = ended.get("message", "").strip().splitlines()[-1:]
        cause = ": ".join([f"exited with {exit_code}", *last_lines])
    else:
        cause = f"failed: {_explanation(pod['status'])}"
    return f"pod {index_of(pod)} {cause}", exit_code


def _condition(subject: "Object", kind: str, value: str) -> "Object | None":
    for condition in subject.get("status", {}).get("conditions", ()):
        if (condition["type"], condition["status"]) == (kind, value):
            return dict(condition)
    return None


def _container_state(pod: "Object", state: str) -> "Object":
    """Return the details of the first of a pod's containers that is in this state, or else {}."""
    for container in pod["status"].get("containerStatuses", ()):
        if state in container["state"]:
            return dict(container["state"][state])
    return {}


def _explanation(details: "Object") -> str:
    return ": ".join(details[key] for key in ("reason", "message") if details.get(key))
