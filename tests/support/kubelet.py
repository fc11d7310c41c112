"""Stands in for a node's kubelet, the scheduler and DNS. A pod's command runs as a process.

The only image is `nnetbuild`, which is the tests' own Python. Nothing is really mounted: a claim
is whatever this machine has at its path, and a path that is missing is made.
"""

import base64
import http.server
import json
import os
import re
import signal
import ssl
import subprocess
import sys
import threading
from collections import defaultdict
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path

from urllib3.exceptions import HTTPError

from nnetbuild.parallel.launch import free_port
from tests.support.slurm import until

_LOOPBACK = "127.0.0.1"


class CannotStartError(Exception):
    """Its arguments are the reason and the message that a real kubelet would give."""


def expand(text, variables):
    """Expand $(NAME) and $$, as Kubernetes does in a container's command."""

    def value(match):
        return "$" if match[0] == "$$" else variables.get(match[1], match[0])

    return re.sub(r"\$\$|\$\(([^)]*)\)", value, text)


class Kubelet:
    """Within its block, runs the pods of one namespace, on a node of the same name."""

    def __init__(self, namespace, folder):
        folder.mkdir()
        self._namespace = namespace
        self._server = namespace.server
        self._folder = folder
        self._seen = set()
        self._processes = {}
        self._threads = []
        self._ports = defaultdict(free_port)  # Pods share an address, so each Job needs its own.

    def __enter__(self):
        self._log_server = self._serve_logs()
        status = {
            "addresses": [{"type": "InternalIP", "address": _LOOPBACK}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self._log_server.server_port}},
        }
        node = {"metadata": {"name": self._namespace.name}, "status": status}
        self._server("POST", "/api/v1/nodes", node)
        path = f"{self._namespace.path('pods')}?watch=true"
        self._events = self._server.request("GET", path, preload_content=False)
        self._follower = self._in_thread(self._follow_events)
        return self

    def __exit__(self, *_):
        self._events.shutdown()
        self._follower.join()  # Or it might start another process.
        self._log_server.shutdown()
        for process in list(self._processes.values()):
            process.kill()
        for thread in self._threads:
            thread.join()
        self._log_server.server_close()

    def _in_thread(self, function, *arguments):
        thread = threading.Thread(target=function, args=arguments, daemon=True)
        thread.start()
        self._threads.append(thread)
        return thread

    def _serve_logs(self):
        """Answer the API server, which asks for /containerLogs/NAMESPACE/POD/CONTAINER."""
        folder = self._folder

        class Handler(http.server.SimpleHTTPRequestHandler):
            def translate_path(self, path):
                return str(folder / path.split("/")[3] / "output")

            def log_message(self, *_):
                pass

        server = http.server.HTTPServer((_LOOPBACK, 0), Handler)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._server.certificate, self._server.key)
        server.socket = context.wrap_socket(server.socket, server_side=True)
        self._in_thread(server.serve_forever, 0.1)
        return server

    def _follow_events(self):
        for pod in self._changed_pods():
            name = pod["metadata"]["name"]
            if name not in self._seen:
                self._seen.add(name)
                self._schedule(pod)
            elif "deletionTimestamp" in pod["metadata"]:
                self._remove(pod)

    def _changed_pods(self):
        with suppress(HTTPError, ValueError):  # The stream is cut anywhere when the block ends.
            for line in self._events:
                yield json.loads(line)["object"]

    def _schedule(self, pod):
        name = pod["metadata"]["name"]
        for volume in pod["spec"]["volumes"]:
            claim = volume.get("persistentVolumeClaim", {}).get("claimName")
            if claim and not self._get("persistentvolumeclaims", claim):
                condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
                condition["message"] = f'persistentvolumeclaim "{claim}" not found'
                self._set_status(pod, conditions=[condition])
                return
        binding = {"metadata": {"name": name}, "target": {"name": self._namespace.name}}
        path = f"{self._namespace.path('pods')}/{name}/binding"
        if self._server.request("POST", path, binding).status != HTTPStatus.CREATED:
            return  # It has been deleted already.
        try:
            self._start(pod)
        except CannotStartError as error:
            reason, message = error.args
            self._set_state(pod, "Pending", waiting={"reason": reason, "message": message})

    def _start(self, pod):
        (container,) = pod["spec"]["containers"]
        if container["image"] != "nnetbuild":
            message = f'Back-off pulling image "{container["image"]}"'
            raise CannotStartError("ImagePullBackOff", message)
        variables = self._variables(pod, container)
        self._resolve_leader(pod, variables)
        folder = self._folder / pod["metadata"]["name"]
        folder.mkdir()
        command = [expand(word, variables) for word in container["command"] + container["args"]]
        for path, stand_in in self._mount(pod, container, folder).items():
            command = [word.replace(path, str(stand_in)) for word in command]
        image_variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
        self._set_state(pod, "Running", running={})
        with (folder / "output").open("wb") as output:
            process = subprocess.Popen(
                command,
                env=image_variables | variables,
                cwd=container["workingDir"],
                stdout=output,
                stderr=output,
            )
        self._processes[pod["metadata"]["name"]] = process
        self._in_thread(self._report_end, pod, process, folder / "output")

    def _variables(self, pod, container):
        variables = {}
        for source in container.get("envFrom", ()):
            name = source["secretRef"]["name"]
            if not (secret := self._get("secrets", name)):
                raise CannotStartError("CreateContainerConfigError", f'secret "{name}" not found')
            for key, value in secret["data"].items():
                variables[key] = base64.b64decode(value).decode()
        fields = {"status.podIP": _LOOPBACK}
        for part in ("labels", "annotations"):
            for key, value in pod["metadata"][part].items():
                fields[f"metadata.{part}['{key}']"] = value
        for entry in container["env"]:
            if "value" in entry:
                variables[entry["name"]] = expand(entry["value"], variables)
            else:
                variables[entry["name"]] = fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]
        return variables

    def _resolve_leader(self, pod, variables):
        """Replace MASTER_ADDR by the loopback address, if DNS would give it pod 0's."""
        subdomain = pod["spec"]["subdomain"]
        service = until(lambda: self._get("services", subdomain))["spec"]
        first_hostname = re.sub("[0-9]+$", "0", pod["spec"]["hostname"])
        assert variables["MASTER_ADDR"] == f"{first_hostname}.{subdomain}"
        assert service["clusterIP"] == "None"
        assert service["selector"].items() <= pod["metadata"]["labels"].items()
        variables.update(MASTER_ADDR=_LOOPBACK, MASTER_PORT=str(self._ports[subdomain]))

    def _mount(self, pod, container, folder):
        """Provide a pod's volumes, and return the folders that stand in for other paths."""
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        stand_ins = {}
        for mount in container["volumeMounts"]:
            volume = volumes[mount["name"]]
            if "persistentVolumeClaim" in volume:
                Path(mount["mountPath"]).mkdir(exist_ok=True)
            elif "configMap" in volume:
                files = until(partial(self._get, "configmaps", volume["configMap"]["name"]))
                for name, contents in files["binaryData"].items():
                    (folder / name).write_bytes(base64.b64decode(contents))
                stand_ins[mount["mountPath"]] = folder
        return stand_ins

    def _report_end(self, pod, process, output):
        returncode = process.wait()
        ended = {"exitCode": returncode if returncode >= 0 else 128 - returncode}
        if returncode == -signal.SIGKILL:  # A test's way to run a pod out of memory.
            ended["reason"] = "OOMKilled"
        if returncode:
            ended["message"] = output.read_text(errors="replace")[-2048:]
        self._set_state(pod, "Failed" if returncode else "Succeeded", terminated=ended)

    def _remove(self, pod):
        """Take the next step in deleting a pod. Its result is another event."""
        name = pod["metadata"]["name"]
        if pod["status"]["phase"] == "Running":
            self._processes[name].terminate()
        elif pod["status"]["phase"] == "Pending":
            self._set_status(pod, phase="Failed")
        elif pod["metadata"].get("deletionGracePeriodSeconds"):
            self._server("DELETE", f"{self._namespace.path('pods')}/{name}?gracePeriodSeconds=0")

    def _get(self, resource, name):
        return self._server("GET", f"{self._namespace.path(resource)}/{name}")

    def _set_state(self, pod, phase, **state):
        (container,) = pod["spec"]["containers"]
        status = {"name": container["name"], "image": container["image"], "state": state}
        self._set_status(pod, phase=phase, containerStatuses=[status])

    def _set_status(self, pod, **status):
        path = f"{self._namespace.path('pods')}/{pod['metadata']['name']}/status"
        self._server("PATCH", path, {"status": status})
