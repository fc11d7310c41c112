"""What a job asks for: flags first, then the recipe, then Kaldi's `cmd.sh`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nnetbuild.errors import InputError
from nnetbuild.jobs.backends import DEFAULT_BACKEND, load_all_backends, load_backend
from nnetbuild.jobs.kaldi_cmd import Launcher, parse_cmd, read_cmd_file
from nnetbuild.jobs.settings import ClusterSettings
from nnetbuild.settings import changed_values

log = logging.getLogger(__name__)

_LAUNCHER_KEYS = ("cmd", "cmd_file")
_KEYS_OF_EVERY_BACKEND = ("backend", "workers", "grace")
# These values ask for nothing, so they do no harm where the key does not apply.
_NEUTRAL_VALUES = {"nodes": 1, "gpus": 0}


@dataclass(frozen=True)
class _Sources:
    """The three places that give values of ClusterSettings."""

    flags: Mapping[str, Any]
    recipe_values: Mapping[str, Any]
    recipe_path: Path
    launcher: Launcher

    def merged(self) -> ClusterSettings:
        """Return the winning values. The launcher has been read, so its keys are left unset."""
        values = {
            "backend": DEFAULT_BACKEND,
            **self.launcher.values,
            **self.recipe_values,
            **self.flags,
        }
        cluster = ClusterSettings(**_without(values, _LAUNCHER_KEYS))
        if self.launcher.has_gpu and cluster.gpus is None:
            return replace(cluster, gpus=max(1, cluster.workers_per_node))
        return cluster

    def place_of(self, key: str) -> object:
        """Return where the winning value of `key` was given, for a message."""
        if key in self.flags:
            return f"--{key.replace('_', '-')}"
        if key in self.recipe_values:
            return self.recipe_path
        return self.launcher.place


def choose_resources(
    section: ClusterSettings, flags: Mapping[str, Any], recipe: Path
) -> ClusterSettings:
    """Return a job's checked settings, which name its back end.

    `section` is the `cluster` section of the recipe at the path `recipe`, and `flags` holds the
    values that the command line gave, by field.
    """
    recipe_values = changed_values(section)
    if flags.keys() & _LAUNCHER_KEYS:  # A launcher names a back end too.
        recipe_values = _without(recipe_values, (*_LAUNCHER_KEYS, "backend"))
    launcher = _find_launcher(ClusterSettings(**{**recipe_values, **flags}), recipe)
    sources = _Sources(flags, recipe_values, recipe, launcher)
    cluster = _keep_honoured_keys(sources.merged(), sources)
    _check_worker_count(cluster, sources)
    return cluster


def _without(values: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _find_launcher(given: ClusterSettings, recipe: Path) -> Launcher:
    """Return the launcher that was given, or that of a `cmd.sh` nearby, or else an empty one."""
    if given.cmd is not None:
        return parse_cmd(given.cmd, "cmd")
    if given.cmd_file:
        return read_cmd_file(given.cmd_file)
    if given.backend is None or load_backend(given.backend).looks_for_cmd_sh:
        for path in (recipe.with_name("cmd.sh"), Path("cmd.sh")):
            if path.is_file():
                log.info("using train_cmd from %s", path)
                return read_cmd_file(path)
    return Launcher(place=None, values={})


def _keep_honoured_keys(cluster: ClusterSettings, sources: _Sources) -> ClusterSettings:
    """Return `cluster` with only the keys that its back end honours.

    Any other is a mistake, unless `--backend` has moved a recipe that was written for elsewhere.
    """
    honoured_keys = {*_KEYS_OF_EVERY_BACKEND, *load_backend(cluster.backend).honoured_keys}
    kept = {}
    for key, value in changed_values(cluster).items():
        if key in honoured_keys:
            kept[key] = value
        elif value == _NEUTRAL_VALUES.get(key):
            continue
        elif "backend" in sources.flags and key not in sources.flags:
            place = sources.place_of(key)
            log.warning("%s: %s does not apply with --backend %s", place, key, cluster.backend)
        else:
            problem = f"the {cluster.backend} back end cannot honour {key}; {_remedies(key)}"
            raise InputError(problem, sources.place_of(key))
    return ClusterSettings(**kept)


def _remedies(key: str) -> str:
    """Return the advice for a key that was refused, with each back end that would take it."""
    remedies = ["remove it"]
    for name, backend in load_all_backends().items():
        if key in backend.honoured_keys:
            remedies.append(f"use {backend.title} (--backend {name})")
    return ", or ".join(remedies)


def _check_worker_count(cluster: ClusterSettings, sources: _Sources) -> None:
    workers = cluster.worker_count
    nodes = cluster.node_count
    if workers % nodes:
        problem = f"workers ({workers}) must divide by nodes ({nodes})"
        raise InputError(problem, sources.place_of("workers"))
    if cluster.gpus and cluster.gpus * nodes != workers:
        raise InputError(
            f"a worker uses one GPU, but workers is {workers} and gpus is {cluster.gpus} on each "
            f"of {nodes} node(s)",
            sources.place_of("gpus"),
        )
    launcher = sources.launcher
    if launcher.max_workers is not None and workers > launcher.max_workers:
        raise InputError(f"--max-jobs-run is below workers ({workers})", launcher.place)
