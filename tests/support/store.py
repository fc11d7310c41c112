"""A real S3-compatible server on loopback, as the fixture `store`."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import fsspec
import pytest

from tests.support.paths import ROOT
from tests.support.requirements import missing

_KEY, _SECRET = "test-key", "test-secret"
_SERVICES = ("master", "volume", "filer", "s3")
_SERVER_FLAGS = (
    "-dir=.",
    "-ip=127.0.0.1",
    "-ip.bind=127.0.0.1",
    "-s3",
    "-s3.config=s3.json",
    "-s3.port.iceberg=0",
    "-filer.localSocket=filer.sock",
    "-s3.localSocket=s3.sock",
    "-master.telemetry=false",
    "-master.volumeSizeLimitMB=256",
    "-master.peers=none",
    "-volume.max=16",
    "-volume.minFreeSpace=0",
    "-volume.preStopSeconds=0",
)


def _free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


class StoreServer:
    """`url` is an unused place in its bucket, and `files` is an s3fs client for looking in."""

    def __init__(self, program, folder, address="127.0.0.1"):
        import s3fs

        self._folder = folder
        self._ports = _free_ports(2 * len(_SERVICES))  # For HTTP, and then for gRPC.
        self._s3_socket = address, self._ports[_SERVICES.index("s3")]
        endpoint = f"http://{address}:{self._s3_socket[1]}"
        self.url = "s3://corpora"
        self.environment = {
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "FSSPEC_CONFIG_DIR": str(folder / "none"),
            "NO_PROXY": address,
            "no_proxy": address,
        }
        client = {"key": _KEY, "secret": _SECRET, "endpoint_url": endpoint}
        self.files = s3fs.S3FileSystem(**client, use_listings_cache=False)
        credentials = [{"accessKey": _KEY, "secretKey": _SECRET}]
        user = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        command = [program, "server", *_SERVER_FLAGS, f"-s3.ip.bind={address}"]
        flags = [f"-{name}.{port}" for port in ("port", "port.grpc") for name in _SERVICES]
        command += [f"{flag}={port}" for flag, port in zip(flags, self._ports, strict=True)]
        settings = {"HOME": str(folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        with (folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                command, cwd=folder, env=settings, stdout=log, stderr=log
            )

    def use(self, patch):
        """Point this process and its children at the server, and at nothing else."""
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in self.environment.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "s3", {})

    def wait(self):
        """Return once the server takes writes, or fail the test."""
        deadline = time.monotonic() + 120
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(Exception):  # botocore's errors are no OSError.
                socket.create_connection(self._s3_socket).close()
                self.files.makedirs("corpora", exist_ok=True)
                for _ in range(2):  # Writes stall for its first 15 s, though one may get through.
                    self.files.pipe_file("corpora/ready", b"ready" * 1000)
                return
            time.sleep(0.1)
        pytest.fail(f"SeaweedFS did not start:\n{(self._folder / 'log').read_text()[-2000:]}")

    @contextmanager
    def frozen(self):
        """Within this, connections open but nothing answers."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    @contextmanager
    def gone(self):
        """Within this, connections are refused."""
        with socket.socket() as deaf, pytest.MonkeyPatch.context() as patch:
            deaf.bind(("127.0.0.1", 0))
            patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
            yield

    def stop(self):
        """Kill the server, and delete the sockets that it leaves."""
        self._process.kill()
        self._process.wait()
        for port in self._ports:  # No option moves these.
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink()


@pytest.fixture(scope="session")
def store_server(tmp_path_factory):
    """The running server. It takes 15 s to start, so a test that needs it is slow."""
    program = shutil.which("weed", path=f"{ROOT / '.store/bin'}:{os.environ['PATH']}")
    if not program:
        missing("needs SeaweedFS; run .ci/install_store.sh")
    try:
        server = StoreServer(program, tmp_path_factory.mktemp("store"))
    except ImportError:
        missing("needs s3fs; install nnetbuild[s3]")
    try:
        with pytest.MonkeyPatch.context() as patch:
            server.use(patch)
            server.wait()
        yield server
    finally:
        server.stop()


@pytest.fixture
def store(store_server, tmp_path, monkeypatch):
    """The server, with a new `url` and an empty cache."""
    store_server.use(monkeypatch)
    monkeypatch.setenv("NNETBUILD_CACHE", str(tmp_path / "cache"))
    store_server.url = f"s3://corpora/{uuid.uuid4().hex}"
    return store_server
