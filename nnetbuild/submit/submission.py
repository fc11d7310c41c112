"""Submitting a recipe: find its mistakes now, and not after hours in a queue."""

import logging
import re
from dataclasses import replace
from pathlib import Path

from nnetbuild.errors import InputError, quoted
from nnetbuild.jobs import control, names
from nnetbuild.jobs.record import Job
from nnetbuild.jobs.settings import ClusterSettings
from nnetbuild.parallel import launch
from nnetbuild.recipe.queueing import check_before_queueing
from nnetbuild.recipe.settings import Recipe
from nnetbuild.submit.snapshot import write_snapshot

log = logging.getLogger(__name__)


def submit(
    recipe: Recipe,
    work: Path,
    cluster: ClusterSettings,
    first: str | None = None,
    last: str | None = None,
    *,
    force: bool = False,
    name: str | None = None,
    allow_pipes: bool = False,
) -> Job:
    work = work.absolute()
    if name is not None:
        names.check_name(name)
    checked = recipe
    if cluster.backend == "slurm":
        cluster = _fitted(cluster, recipe)
        checked = replace(recipe, device="cpu")  # A login node has no GPU.
    check_before_queueing(checked, work, first, last, allow_pipes=allow_pipes)
    stages = [f"--{k}={value}" for k, value in (("stage", first), ("stop-stage", last)) if value]
    if not allow_pipes:
        stages.append("--no-pipes")

    def prepare(folder: Path) -> list[str]:
        snapshot = write_snapshot(recipe, folder)
        return [*launch.PROGRAM, "run", str(snapshot), "--dir", str(work), *stages]

    return control.start(work, cluster, prepare, name, ["--force"] if force else [])


def _fitted(cluster: ClusterSettings, recipe: Recipe) -> ClusterSettings:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", recipe.device):
        raise InputError(f"--device must be auto, cpu, cuda or cuda:N, not {quoted(recipe.device)}")
    if recipe.device.startswith("cuda") and not cluster.gpus:
        log.warning("the device is %s, but the job asks Slurm for no GPU (--gpus)", recipe.device)
    if recipe.device == "cpu" and cluster.gpus:
        log.warning("the job asks Slurm for GPUs, but the device is cpu")
    return replace(cluster, cpus=cluster.cpus or recipe.threads or 1)
