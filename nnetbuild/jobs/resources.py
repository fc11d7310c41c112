"""What a job asks for: flags first, then the recipe, then Kaldi's `cmd.sh`."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nnetbuild.errors import InputError
from nnetbuild.jobs.kaldi_cmd import Launcher, parse_cmd, read_cmd_file
from nnetbuild.jobs.settings import SLURM_ONLY, ClusterSettings
from nnetbuild.settings import changed_values

log = logging.getLogger(__name__)

_LAUNCHER_KEYS = ("cmd", "cmd_file")


def choose_resources(
    section: ClusterSettings, flags: Mapping[str, Any], recipe: Path
) -> ClusterSettings:
    written = changed_values(section)
    if flags.keys() & _LAUNCHER_KEYS:  # It names a back end too.
        written = {k: v for k, v in written.items() if k not in (*_LAUNCHER_KEYS, "backend")}
    launcher = _launcher(ClusterSettings(**written | dict(flags)), recipe)
    values: dict[str, Any] = launcher.values | written | dict(flags) | dict.fromkeys(_LAUNCHER_KEYS)
    values.setdefault("backend", "local")
    cluster = ClusterSettings(**values)
    if launcher.gpu and cluster.gpus is None:
        cluster = replace(cluster, gpus=max(1, cluster.workers_per_node))

    def source(key: str) -> object:
        return f"--{key}" if key in flags else recipe if key in written else launcher.where

    if cluster.backend == "local":
        for key, value in changed_values(cluster).items():
            if key not in SLURM_ONLY or (key, value) in (("nodes", 1), ("gpus", 0)):
                continue
            if key in flags or "backend" not in flags:
                problem = f"the local back end cannot honour {key}; remove it, or use Slurm"
                raise InputError(f"{problem} (--backend slurm)", source(key))
            log.warning("%s: %s does not apply with --backend local", source(key), key)
        cluster = ClusterSettings(backend="local", workers=cluster.workers, grace=cluster.grace)
    workers, nodes = cluster.worker_count, cluster.node_count
    if workers % nodes:
        raise InputError(f"workers ({workers}) must divide by nodes ({nodes})", source("workers"))
    if cluster.gpus and cluster.gpus * nodes != workers:
        raise InputError(
            f"a worker uses one GPU, but workers is {workers} and gpus is {cluster.gpus} on each "
            f"of {nodes} node(s)",
            source("gpus"),
        )
    if launcher.max_workers is not None and workers > launcher.max_workers:
        raise InputError(f"--max-jobs-run is below workers ({workers})", launcher.where)
    return cluster


def _launcher(given: ClusterSettings, recipe: Path) -> Launcher:
    if given.cmd is not None:
        return parse_cmd(given.cmd, "cmd")
    if given.cmd_file:
        return read_cmd_file(given.cmd_file)
    for path in (recipe.with_name("cmd.sh"), Path("cmd.sh")):
        if given.backend != "local" and path.is_file():
            log.info("using train_cmd from %s", path)
            return read_cmd_file(path)
    return Launcher(None, {})
