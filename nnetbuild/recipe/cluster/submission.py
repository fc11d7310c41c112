"""Submitting a recipe: find its mistakes now, and not after hours in a queue."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path

from nnetbuild.data.corpus import read_corpus
from nnetbuild.data.shards.side_files import with_local_paths
from nnetbuild.errors import InputError, quoted
from nnetbuild.io.tables import entry_file
from nnetbuild.recipe.cluster import control, names, workers
from nnetbuild.recipe.cluster.record import Job
from nnetbuild.recipe.cluster.settings import ClusterSettings
from nnetbuild.recipe.cluster.snapshot import write_snapshot
from nnetbuild.recipe.runner import Runner
from nnetbuild.recipe.settings import Recipe
from nnetbuild.recipe.stages import Stages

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
) -> Job:
    work = work.absolute()
    if name is not None:
        names.check_name(name)
    checked = recipe
    if cluster.backend == "slurm":
        cluster = _fitted(cluster, recipe)
        checked = replace(recipe, device="cpu")  # A login node has no GPU.
    _check(checked, work, first, last)
    stages = [f"--{k}={value}" for k, value in (("stage", first), ("stop-stage", last)) if value]

    def prepare(folder: Path) -> list[str]:
        snapshot = write_snapshot(recipe, folder)
        return [*workers.PROGRAM, "run", str(snapshot), "--dir", str(work), *stages]

    return control.start(work, cluster, prepare, name, ["--force"] if force else [])


def _fitted(cluster: ClusterSettings, recipe: Recipe) -> ClusterSettings:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", recipe.device):
        raise InputError(f"--device must be auto, cpu, cuda or cuda:N, not {quoted(recipe.device)}")
    if recipe.device.startswith("cuda") and not cluster.gpus:
        log.warning("the device is %s, but the job asks Slurm for no GPU (--gpus)", recipe.device)
    if recipe.device == "cpu" and cluster.gpus:
        log.warning("the job asks Slurm for GPUs, but the device is cpu")
    return replace(cluster, cpus=cluster.cpus or recipe.threads or 1)


def _check(recipe: Recipe, work: Path, first: str | None, last: str | None) -> None:
    stages = Stages(with_local_paths(recipe), work).all()
    runner = Runner(stages, work, summary=work / "results.json")
    start = runner.position(first or "0", "--stage")
    if last and runner.position(last, "--stop-stage") < start:
        raise InputError(f"--stop-stage {last} comes before --stage {first or 0}")
    if start > 0:
        runner.run(start, -1)  # Runs nothing, but refuses if an earlier stage was never run.
        return
    for data in dict.fromkeys((recipe.data.train, recipe.data.test)):
        if data.is_file() or any((data / name).exists() for name in ("wav.scp", "feats.scp")):
            _check_files(data)


def _check_files(data: Path) -> None:
    """The audio and archives that a manifest or a data directory points to."""
    found = set()
    for utterance in read_corpus(data).utterances:
        file = utterance.audio.source if utterance.audio else entry_file(utterance.features or "")
        if isinstance(file, Path) and file not in found and not os.path.exists(file):
            raise InputError(f"{utterance.subject}: there is no file {file}", utterance.place)
        found.add(file)
