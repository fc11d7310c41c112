"""The back ends that can run a job. To add one, implement `protocol.Backend` and list it here."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nnetbuild.jobs.backends.protocol import Backend

# The classes are imported on first use, because they need the settings, which need these names.
BACKENDS = {
    "local": "nnetbuild.jobs.backends.local:LocalBackend",
    "slurm": "nnetbuild.jobs.backends.slurm:SlurmBackend",
    "kubernetes": "nnetbuild.jobs.backends.kubernetes.backend:KubernetesBackend",
}
DEFAULT_BACKEND = "local"


def load_backend(name: str | None) -> "Backend":
    """Return the back end that `BACKENDS` lists under `name`, or the default one for None."""
    backend_class: type[Backend] = resolve_name(BACKENDS[name or DEFAULT_BACKEND])
    return backend_class()


def load_all_backends() -> dict[str, "Backend"]:
    """Return every back end, by its name."""
    return {name: load_backend(name) for name in BACKENDS}
