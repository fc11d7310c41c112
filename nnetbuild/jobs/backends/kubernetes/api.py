"""Requests to the API server, through the official client. Objects are plain dicts, as in YAML."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import yaml

from nnetbuild.errors import InputError
from nnetbuild.jobs.backends.protocol import BackendError

try:
    from kubernetes import client, config
    from urllib3.exceptions import HTTPError
except ImportError:
    raise InputError(
        "the kubernetes back end needs its client: pip install 'nnetbuild[kubernetes]'", "nnetbuild"
    ) from None

Object = dict[str, Any]

_TIMEOUT_SECONDS = (10, 60)  # To connect, and for an answer.
_UNAUTHORIZED = 401
_NOT_FOUND = 404
_REFUSALS = (400, 403, _NOT_FOUND, 409, 413, 422)  # Asking again would get the same answer.
_KUBECONFIG_ERRORS = (
    config.ConfigException,
    yaml.YAMLError,
    AttributeError,
    KeyError,
    OSError,
    TypeError,
    ValueError,
)


class RefusalError(BackendError):
    """The server understood a request, and declined it. `status` is its HTTP status."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Namespace:
    """The objects in one namespace of a cluster. A request that fails raises BackendError."""

    def __init__(self, connection: client.ApiClient, name: str) -> None:
        self._name = name
        self._server = connection.configuration.host
        self._core = client.CoreV1Api(connection)
        self._batch = client.BatchV1Api(connection)

    def create(self, manifest: Object) -> Object:
        """Create a Job, a Service or a ConfigMap, and return it as the server stored it."""
        creators: dict[str, Callable[..., Any]] = {
            "Job": self._batch.create_namespaced_job,
            "Service": self._core.create_namespaced_service,
            "ConfigMap": self._core.create_namespaced_config_map,
        }
        return self._ask(creators[manifest["kind"]], body=manifest)

    def find_job(self, name: str) -> Object | None:
        """Return the Job of this name, if there is one."""
        jobs = self._list(self._batch.list_namespaced_job, field_selector=f"metadata.name={name}")
        return jobs[0] if jobs else None

    def delete_job(self, name: str) -> None:
        """Begin to delete a Job, if there is one. It stays until all that it owns has gone."""
        try:
            self._ask(self._batch.delete_namespaced_job, name=name, propagation_policy="Foreground")
        except RefusalError as error:
            if error.status != _NOT_FOUND:
                raise

    def pods(self, label_selector: str) -> list[Object]:
        """Return the pods with these labels, oldest first."""
        pods = self._list(self._core.list_namespaced_pod, label_selector=label_selector)
        return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def last_warning(self, subject: Object) -> str:
        """Return the message of the latest warning about a Job or a pod, or else ""."""
        selector = f"type=Warning,involvedObject.uid={subject['metadata']['uid']}"
        events = self._list(self._core.list_namespaced_event, field_selector=selector)
        events.sort(key=lambda event: event.get("lastTimestamp") or event.get("eventTime") or "")
        return str(events[-1].get("message", "")) if events else ""

    def output(self, pod: Object) -> bytes:
        """Return what a pod has printed. That is nothing if it has not started, or has gone."""
        try:
            return self._request(self._core.read_namespaced_pod_log, name=pod["metadata"]["name"])
        except RefusalError as error:
            if error.status in (400, _NOT_FOUND):
                return b""
            raise

    def _list(self, method: Callable[..., Any], **selector: str) -> list[Object]:
        return list(self._ask(method, **selector)["items"])

    def _ask(self, method: Callable[..., Any], **arguments: object) -> Object:
        return dict(json.loads(self._request(method, **arguments)))

    def _request(self, method: Callable[..., Any], **arguments: object) -> bytes:
        try:
            response = method(
                namespace=self._name,
                _preload_content=False,
                _request_timeout=_TIMEOUT_SECONDS,
                **arguments,
            )
            return bytes(response.data)
        except client.ApiException as error:
            raise self._failure(error) from None
        except HTTPError as error:
            cause = error.__cause__ or error
            raise BackendError(
                f"Kubernetes at {self._server} cannot be reached: {cause}; check your network, "
                "and the kubeconfig's context"
            ) from None

    def _failure(self, error: client.ApiException) -> BackendError:
        try:
            message = json.loads(error.body or "")["message"]
        except (KeyError, TypeError, ValueError):  # A proxy may answer in the server's place.
            message = error.reason
        if error.status in _REFUSALS:
            return RefusalError(message, error.status)
        if error.status == _UNAUTHORIZED:
            message = "the kubeconfig's credentials were refused; log in again"
        return BackendError(f"Kubernetes at {self._server}: {message}")


def context_and_namespace(context: str | None) -> tuple[str, str]:
    """Return the name of a context, by default the current one, and the namespace that it has."""
    with _reading_kubeconfig() as path:
        # Unlike list_kube_config_contexts, this does without a current context if one is named.
        merged = config.kube_config.KubeConfigMerger(path).config
        if merged is None:
            raise config.ConfigException("there is no such file")
        entry = config.kube_config.KubeConfigLoader(merged, context).current_context
        return entry["name"], entry["context"].get("namespace") or "default"


@contextmanager
def connect(context: str | None, namespace: str | None) -> Iterator[Namespace]:
    """Yield a namespace of the cluster that a context of the user's kubeconfig leads to."""
    configuration = client.Configuration()
    configuration.retries = False  # A repeated request could create a Job twice.
    with _reading_kubeconfig() as path:
        default_host = configuration.host
        config.load_kube_config(path, context, configuration)
        if configuration.host == default_host:
            raise config.ConfigException("the context's cluster has no server")
    with client.ApiClient(configuration) as connection:
        yield Namespace(connection, namespace or "default")


@contextmanager
def _reading_kubeconfig() -> Iterator[str]:
    """Yield the kubeconfig's path, and word whatever the client raises for a mistake in it."""
    path = os.environ.get("KUBECONFIG") or "~/.kube/config"
    try:
        yield path
    except _KUBECONFIG_ERRORS as error:
        cause = " ".join(str(error).split()).rstrip(".")
        cause = re.sub(r"/\{.*", "", cause)  # The client quotes a whole entry, with its token.
        problem = f"this kubeconfig cannot be used: {cause}; KUBECONFIG names another"
        raise InputError(problem, path) from None
