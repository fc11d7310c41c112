"""The back end itself. It imports the client only to make a request, so a pod needs none."""

import json
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from nnetbuild.errors import InputError
from nnetbuild.jobs.backends.kubernetes.manifests import JOB_LABEL, manifests, object_name
from nnetbuild.jobs.backends.kubernetes.relay import store_output
from nnetbuild.jobs.backends.kubernetes.states import index_of, status_of
from nnetbuild.jobs.backends.kubernetes.volume import is_mounted_here
from nnetbuild.jobs.backends.protocol import Backend, BackendError, run_workers_here
from nnetbuild.jobs.record import Job, Status
from nnetbuild.jobs.settings import KUBERNETES_KEYS, ClusterSettings
from nnetbuild.parallel.launch import Placement

if TYPE_CHECKING:
    from nnetbuild.jobs.backends.kubernetes.api import Namespace, Object

log = logging.getLogger(__name__)


class KubernetesBackend(Backend):
    """Runs a job as an Indexed Job, with a pod for each node. Its id is that Job's name."""

    title = "Kubernetes"
    honoured_keys = ("nodes", "gpus", "cpus", "memory", "max_requeues", *KUBERNETES_KEYS)

    def fit_resources(self, cluster: ClusterSettings, threads: int | None) -> ClusterSettings:
        if cluster.image is None:
            problem = "Kubernetes needs an image that has nnetbuild; give --image"
            raise InputError(problem, "nnetbuild submit")
        if cluster.volume is None:
            log.warning("with no --volume, every node must have the work directory itself")
        return replace(cluster, cpus=cluster.cpus or threads or 1)

    def shares_files(self, cluster: ClusterSettings, work: Path) -> bool:
        return is_mounted_here(cluster, work)

    def pin_destination(self, cluster: ClusterSettings) -> ClusterSettings:
        from nnetbuild.jobs.backends.kubernetes.api import context_and_namespace

        context, namespace = context_and_namespace(cluster.context)
        return replace(cluster, context=context, namespace=cluster.namespace or namespace)

    def describe(self, job: Job) -> str:
        return yaml.safe_dump_all(manifests(job), sort_keys=False)

    def start(self, job: Job, lock: int) -> str:
        from nnetbuild.jobs.backends.kubernetes.api import RefusalError

        job_manifest, *owned_manifests = manifests(job)
        with _connect(job) as namespace:
            try:
                owner = _as_owner(namespace.create(job_manifest))
                for manifest in owned_manifests:
                    manifest["metadata"]["ownerReferences"] = [owner]
                    namespace.create(manifest)
            except BaseException as error:
                with suppress(BackendError):  # Even a request that timed out may have made it.
                    namespace.delete_job(object_name(job))
                if isinstance(error, RefusalError):
                    problem = f"Kubernetes did not take the job: {error}"
                    raise InputError(problem, "nnetbuild submit") from None
                raise
        return object_name(job)

    def observe(self, job: Job, job_id: str, recorded: Status) -> Status:
        with _connect(job) as namespace:
            job_object = namespace.find_job(job_id)
            if job_object is None and job.remote_work:
                return recorded.failed("its Job was deleted, so only the volume says how it ended")
            if job_object is None:  # Had it ended by itself, it would have recorded that.
                return recorded.cancelled()
            if job.cancel_mark.exists() and "deletionTimestamp" not in job_object["metadata"]:
                namespace.delete_job(job_id)  # It was cancelled while it was being submitted.
            pods = namespace.pods(f"{JOB_LABEL}={job_id}")
            if job.remote_work:
                _fetch_from_first_pod(job, namespace, pods)
                recorded = job.read_status()
            if recorded.has_ended:
                return recorded
            return status_of(namespace, job_object, pods, recorded)

    def cancel(self, job: Job, job_id: str) -> None:
        with _connect(job) as namespace:
            namespace.delete_job(job_id)

    def run_node(self, job: Job, arguments: Sequence[str]) -> int:
        attempt, index, leader_port = map(int, arguments)
        placement = Placement(
            workers_per_node=job.cluster.workers_per_node,
            node_count=job.cluster.node_count,
            node_index=index,
            leader_address=os.environ["MASTER_ADDR"],
            leader_port=leader_port,
        )
        _, *python_arguments = job.command  # The submitter's Python is not in the image.
        job = replace(job, command=[sys.executable, *python_arguments])
        print(json.dumps(run_workers_here(job, attempt, placement)), flush=True)
        return 0


def _connect(job: Job) -> AbstractContextManager["Namespace"]:
    from nnetbuild.jobs.backends.kubernetes.api import connect

    return connect(job.cluster.context, job.cluster.namespace)


def _as_owner(job_object: "Object") -> "Object":
    """Return the reference that makes an object go with this Job, and the Job wait for that."""
    return {
        "apiVersion": job_object["apiVersion"],
        "kind": job_object["kind"],
        "name": job_object["metadata"]["name"],
        "uid": job_object["metadata"]["uid"],
        "blockOwnerDeletion": True,
    }


def _fetch_from_first_pod(job: Job, namespace: "Namespace", pods: list["Object"]) -> None:
    """Update a remote job's folder from the newest pod 0, which relays all the workers' logs."""
    first_pods = [pod for pod in pods if index_of(pod) == 0]
    if not first_pods:
        return
    try:
        store_output(job, namespace.output(first_pods[-1]))
    except BackendError as error:  # Its node may be gone. The API server still knows the rest.
        log.warning("the logs could not be fetched: %s", error)
