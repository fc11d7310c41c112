"""Submitting a recipe: find its mistakes now, and not after hours in a queue."""

import logging
import re
from dataclasses import replace
from pathlib import Path

from nnetbuild.errors import InputError, quoted
from nnetbuild.jobs.backends import load_backend
from nnetbuild.jobs.control import Request
from nnetbuild.jobs.names import check_name
from nnetbuild.jobs.settings import ClusterSettings
from nnetbuild.parallel import launch
from nnetbuild.recipe.running import check_before_queueing
from nnetbuild.recipe.settings import Recipe
from nnetbuild.submit.snapshot import write_snapshot

log = logging.getLogger(__name__)

_DEVICE = re.compile(r"auto|cpu|cuda(:[0-9]{1,3})?")


def checked_request(
    recipe: Recipe,
    work: Path,
    cluster: ClusterSettings,
    first: str | None = None,
    last: str | None = None,
    *,
    force: bool = False,
    name: str | None = None,
    allow_pipes: bool = False,
) -> Request:
    """Check a recipe, and return the request for a job that runs a copy of it in `work`.

    The job runs the stages from `first` to `last`, each a name or a number. `force` and
    `allow_pipes` mean what they do for `nnetbuild run`.
    """
    work = work.absolute()
    if name is not None:
        check_name(name)
    backend = load_backend(cluster.backend)
    cluster = backend.fit_resources(cluster, recipe.threads)
    if backend.has_devices_here:
        recipe_to_check = recipe
    else:
        _check_remote_device(recipe.device, cluster.gpus, backend.title)
        recipe_to_check = replace(recipe, device="cpu")
    is_remote = not backend.shares_files(cluster, work)
    if is_remote:
        log.info("this machine does not have %s, so the job itself will check the data", work)
    else:
        check_before_queueing(recipe_to_check, work, first, last, allow_pipes=allow_pipes)

    def prepare(folder: Path) -> list[str]:
        command = [*launch.PROGRAM, "run", str(write_snapshot(recipe, folder)), "--dir", str(work)]
        if first:
            command.append(f"--stage={first}")
        if last:
            command.append(f"--stop-stage={last}")
        if not allow_pipes:
            command.append("--no-pipes")
        return command

    return Request(
        work=work,
        cluster=cluster,
        prepare=prepare,
        name=name,
        first_attempt=["--force"] if force else [],
        is_remote=is_remote,
    )


def _check_remote_device(device: str, gpus: int | None, backend_title: str) -> None:
    """Check what can be checked of a device that this machine need not have."""
    if not _DEVICE.fullmatch(device):
        raise InputError(f"--device must be auto, cpu, cuda or cuda:N, not {quoted(device)}")
    if device.startswith("cuda") and not gpus:
        log.warning(
            "the device is %s, but the job asks %s for no GPU (--gpus)", device, backend_title
        )
    if device == "cpu" and gpus:
        log.warning("the job asks %s for GPUs, but the device is cpu", backend_title)
