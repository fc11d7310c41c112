"""A real API server, controller manager and etcd on loopback, as the fixture `kubernetes`.

Mark its tests with KUBERNETES_GROUP. `kubelet.py` stands in for the nodes.
"""

import itertools
import json
import re
import secrets
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import pytest
import urllib3
import yaml

from nnetbuild.parallel.launch import free_port
from tests.support.kubelet import Kubelet
from tests.support.paths import ROOT
from tests.support.requirements import missing
from tests.support.slurm import until

KUBERNETES_GROUP = pytest.mark.xdist_group("kubernetes")
CLAIM = "work"

_PROGRAMS = ROOT / ".kubernetes/bin"
_CONTROLLERS = "job,garbagecollector,resourcequota,serviceaccount"
_namespace_numbers = itertools.count()


class Server:
    """Makes requests as the administrator, without the client that is under test."""

    def __init__(self, folder):
        self.folder = folder
        self.certificate = folder / "certificate.pem"
        self.key = folder / "key.pem"
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.token = secrets.token_hex()
        self.user_token = secrets.token_hex()
        self._pool = urllib3.PoolManager(ca_certs=str(self.certificate), retries=False, maxsize=8)

    def request(self, method, path, body=None, **options):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": f"application/{kind}"}
        text = None if body is None else json.dumps(body)
        return self._pool.request(method, self.url + path, body=text, headers=headers, **options)

    def __call__(self, method, path, body=None):
        """Return the answer to a request, or None if its object does not exist."""
        response = self.request(method, path, body)
        assert response.status < 300 or response.status == 404, response.data
        return None if response.status == 404 else json.loads(response.data)

    def is_ready(self):
        with suppress(urllib3.exceptions.HTTPError):
            return self.request("GET", "/readyz").status == 200

    def write_kubeconfig(self, path, namespace="default", url=None, token=None):
        cluster = {"server": url or self.url, "certificate-authority": str(self.certificate)}
        context = {"cluster": "tests", "user": "tests", "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "tests", "cluster": cluster}],
            "users": [{"name": "tests", "user": {"token": token or self.user_token}}],
            "contexts": [{"name": "tests", "context": context}],
            "current-context": "tests",
        }
        path.write_text(json.dumps(config))
        return path


class Namespace:
    """A test's own part of the cluster. A resource is named in the plural, such as "pods"."""

    def __init__(self, server, kubeconfig):
        self.server = server
        self.name = f"test-{next(_namespace_numbers)}"
        self.kubeconfig = server.write_kubeconfig(kubeconfig, self.name)
        server("POST", "/api/v1/namespaces", {"metadata": {"name": self.name}})

    def path(self, resource):
        group = "/apis/batch/v1" if resource == "jobs" else "/api/v1"
        return f"{group}/namespaces/{self.name}/{resource}"

    def list(self, resource):
        return self.server("GET", self.path(resource))["items"]

    def create(self, resource, name, **contents):
        self.server("POST", self.path(resource), {"metadata": {"name": name}, **contents})

    def delete(self, resource, name):
        self.server("DELETE", f"{self.path(resource)}/{name}?propagationPolicy=Foreground")

    def set_quota(self, hard):
        self.create("resourcequotas", "quota", spec={"hard": hard})
        until(lambda: self.list("resourcequotas")[0]["status"].get("used"))

    def running_pod(self, index):
        """Return the name of the running pod with this index."""
        (name,) = (
            pod["metadata"]["name"]
            for pod in self.list("pods")
            if pod["spec"]["hostname"].endswith(f"-{index}") and pod["status"]["phase"] == "Running"
        )
        return name

    def evict(self, pod_name):
        """Evict a pod, as draining its node does."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod_name}}
        self.server("POST", f"{self.path('pods')}/{pod_name}/eviction", eviction)

    def leftovers(self):
        """Return every object of a kind that a job makes."""
        resources = ("jobs", "pods", "services", "configmaps")
        return [item for resource in resources for item in self.list(resource)]


@contextmanager
def _daemon(folder, name, options):
    command = [_PROGRAMS / name, *(f"--{key}={value}" for key, value in options.items())]
    with (folder / f"{name}.log").open("wb") as log:
        # With no other variable, nothing can lead it to another cluster. GOGC saves CPU time.
        process = subprocess.Popen(command, env={"GOGC": "400"}, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def _make_certificate(server):
    command = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=tests"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", server.key, "-out", server.certificate]
    subprocess.run([*command.split(), *names, *files], check=True, capture_output=True)


def _grant_the_manuals_role(server):
    """Let the user, as whom the back end acts, do only what the manual says that it needs."""
    (block,) = re.findall("```yaml(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
    role = yaml.safe_load(block) | {"kind": "ClusterRole"}
    binding = {
        "metadata": role["metadata"],
        "roleRef": {"kind": "ClusterRole", **role["metadata"]},
        "subjects": [{"kind": "User", "name": "user"}],
    }
    server("POST", f"/apis/{role['apiVersion']}/clusterroles", role)
    server("POST", f"/apis/{role['apiVersion']}/clusterrolebindings", binding)


@contextmanager
def _control_plane(folder):
    server = Server(folder)
    _make_certificate(server)
    tokens = f"{server.token},admin,admin,system:masters\n{server.user_token},user,user\n"
    (folder / "tokens.csv").write_text(tokens)
    etcd_url = f"http://127.0.0.1:{free_port()}"
    etcd = {
        "data-dir": folder / "etcd",
        "listen-client-urls": etcd_url,
        "advertise-client-urls": etcd_url,
        "listen-peer-urls": f"http://127.0.0.1:{free_port()}",
    }
    api_server = {
        "etcd-servers": etcd_url,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": server.port,
        "endpoint-reconciler-type": "none",
        "service-cluster-ip-range": "10.0.0.0/24",
        "tls-cert-file": server.certificate,
        "tls-private-key-file": server.key,
        "token-auth-file": folder / "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-issuer": server.url,
        "service-account-key-file": server.key,
        "service-account-signing-key-file": server.key,
        "kubelet-preferred-address-types": "InternalIP",
        "enable-priority-and-fairness": "false",
        "watch-cache": "false",  # The tests' etcd is too old to keep it up to date.
    }
    controller_manager = {
        "kubeconfig": server.write_kubeconfig(folder / "kubeconfig", token=server.token),
        "controllers": _CONTROLLERS,
        "leader-elect": "false",
        "secure-port": 0,
        "kube-api-qps": 500,
    }
    with ExitStack() as stack:
        stack.enter_context(_daemon(folder, "etcd", etcd))
        process = stack.enter_context(_daemon(folder, "kube-apiserver", api_server))
        until(lambda: server.is_ready() or process.poll(), seconds=180)
        assert process.poll() is None, (folder / "kube-apiserver.log").read_text()[-2000:]
        stack.enter_context(_daemon(folder, "kube-controller-manager", controller_manager))
        _grant_the_manuals_role(server)
        yield server


@pytest.fixture(scope="module")
def kubernetes_server(tmp_path_factory):
    """The running servers. They take CPU time even when idle, so one module has all their tests."""
    if not (_PROGRAMS / "kube-apiserver").exists():
        missing("needs Kubernetes' servers; run .ci/install_kubernetes.sh")
    with _control_plane(tmp_path_factory.mktemp("kubernetes")) as server:
        yield server


@pytest.fixture
def kubernetes(kubernetes_server, project, tmp_path, monkeypatch):
    """A new namespace with a volume claim and a node, to which the project's jobs go."""
    namespace = Namespace(kubernetes_server, tmp_path / "kubeconfig")
    until(lambda: namespace.list("serviceaccounts"), seconds=180)
    storage = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    namespace.create("persistentvolumeclaims", CLAIM, spec=storage)
    monkeypatch.setenv("KUBECONFIG", str(namespace.kubeconfig))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    project.backend_flags = ["--backend=kubernetes", "--image=nnetbuild", f"--volume={CLAIM}"]
    with Kubelet(namespace, tmp_path / "node"):
        yield namespace
        project.cancel_jobs()
