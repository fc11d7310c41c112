"""Checkpoints: safetensors files that hold all that a run needs to go on.

Format 2. The tensor `model` holds the bytes of a Kaldi model file. The metadata key `nnetbuild`
holds JSON: `version`, `progress`, `identity`, `settings` and `state`. In `state`, each tensor is
replaced by {"tensor": its name in the file}. The tensor `sha256`, which format 1 lacks, is a
checksum of all the rest.
"""

import json
import logging
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError
from nnetbuild.io.atomic import atomic_link, remove_partial_files, write_bytes
from nnetbuild.io.confinement import require_inside
from nnetbuild.io.safetensors import (
    CHECKPOINT_MODEL,
    CHECKSUM,
    DamagedFileError,
    open_safetensors,
    safetensors_bytes,
)
from nnetbuild.nnet.files.sources import model_bytes
from nnetbuild.nnet.network import Network

log = logging.getLogger(__name__)

VERSION = 2
_FIRST_VERSION_WITH_CHECKSUM = 2
_DAMAGED_SUFFIX = ".damaged"
_METADATA_KEY = "nnetbuild"
_FILE_NAME = re.compile(r"epoch[0-9]+-step(?P<step>[0-9]+)\.safetensors")


@dataclass
class Progress:
    """How far a run has come, and which of its checkpoints is the best."""

    epoch: int = 0  # Completed passes over the data.
    step: int = 0
    frames: int = 0  # Input frames, over all workers.
    position: int = 0  # Chunks already taken from the current epoch.
    epoch_batch: int = 0  # The effective batch that it began with, on which its order depends.
    epoch_lanes: int = 1  # Likewise its `Mixing`.
    epoch_shards: float | None = None
    workers: int = 1
    accumulation: int = 1
    effective_batch: int = 0  # Chunks in one update.
    held_out_objective: float | None = None
    best_step: int = 0
    best_objective: float | None = None


@dataclass
class Checkpoint:
    """All that a checkpoint holds beside the model."""

    progress: Progress
    identity: dict[str, Any]  # What a resumed run must not change.
    settings: dict[str, Any]
    state: dict[str, Any]  # Of the optimizer, and of the average of the last models.


def read_checkpoint(path: Path, *, with_tensors: bool = True) -> Checkpoint:
    """Read a checkpoint. Without tensors, its `state` has their names in their place."""
    with open_safetensors(path) as file:

        def restore(value: dict[str, Any]) -> Any:
            if with_tensors and isinstance(value.get("tensor"), str):
                return torch.from_numpy(file.get_tensor(value["tensor"]))
            return value

        try:
            header = json.loads(file.metadata()[_METADATA_KEY], object_hook=restore)
            if header["version"] <= VERSION:
                if header["version"] >= _FIRST_VERSION_WITH_CHECKSUM:
                    file.get_tensor(CHECKSUM)  # Damage to its name must not pass for its absence.
                progress = Progress(**header["progress"])
                return Checkpoint(progress, header["identity"], header["settings"], header["state"])
        except (KeyError, TypeError, ValueError):
            problem = "this is not a checkpoint of nnetbuild, or is damaged"
            raise DamagedFileError(problem, path) from None
    raise InputError("a newer nnetbuild wrote this checkpoint; upgrade to read it", path)


class CheckpointFolder:
    """A run's checkpoints: the latest `keep` and the best, with the links `last` and `best`."""

    def __init__(self, path: Path, keep: int) -> None:
        self._path = path
        self._keep = keep

    def latest(self) -> Path | None:
        """Return the checkpoint with the highest step, if there is any."""
        return next(reversed(self._by_step().values()), None)

    def latest_whole(self) -> Path | None:
        """Return the latest checkpoint that is not damaged, and set any later ones aside.

        If there are checkpoints but all are damaged, none is touched, and that is an InputError.
        """
        damaged: dict[Path, str] = {}
        for file in reversed(self._by_step().values()):
            if problem := _damage_of(file):
                damaged[file] = problem
                continue
            self._set_aside(damaged)
            return file
        for file, problem in damaged.items():
            advice = "there is no whole one to go on from; delete the folder to start again"
            raise InputError(f"{problem}; {advice}", file)
        return None

    def _set_aside(self, damaged: dict[Path, str]) -> None:
        require_inside(self._path)
        for file, problem in damaged.items():
            kept = file.rename(file.with_name(file.name + _DAMAGED_SUFFIX))
            log.warning("%s: %s; going back to the checkpoint before it", kept, problem)

    def remove_partial_files(self) -> None:
        """Delete what a run that was killed left half written."""
        remove_partial_files(self._path)

    def save(self, network: Network, checkpoint: Checkpoint) -> None:
        """Write a checkpoint, which appears whole or not at all, and tidy the folder."""
        progress = checkpoint.progress
        tensors = {CHECKPOINT_MODEL: np.frombuffer(model_bytes(network), np.uint8)}
        header = {
            "version": VERSION,
            "progress": asdict(progress),
            "identity": checkpoint.identity,
            "settings": checkpoint.settings,
            "state": _extract_tensors(checkpoint.state, "state", tensors),
        }
        name = f"epoch{progress.epoch:03d}-step{progress.step:07d}.safetensors"
        data = safetensors_bytes(tensors, {_METADATA_KEY: json.dumps(header)})
        write_bytes(self._path / name, data)
        self.tidy(progress)

    def tidy(self, progress: Progress) -> None:
        """Point the links at the latest and the best, and only then drop old files."""
        files = self._by_step()
        for link, step in (("last", progress.step), ("best", progress.best_step)):
            if step in files:
                atomic_link(self._path / link, files[step].name)
            elif (self._path / link).is_symlink():  # Its checkpoint was set aside or deleted.
                (self._path / link).unlink()
        for step in list(files)[: -self._keep]:
            if step != progress.best_step:
                files[step].unlink()

    def _by_step(self) -> dict[int, Path]:
        """Return the checkpoints by their steps, in order."""
        files = {}
        for file in sorted(self._path.glob("epoch*")):
            if match := _FILE_NAME.fullmatch(file.name):
                files[int(match["step"])] = file
        return dict(sorted(files.items()))


def _damage_of(path: Path) -> str | None:
    """Return what is wrong with a checkpoint's contents, or None if nothing is."""
    try:
        read_checkpoint(path, with_tensors=False)
    except DamagedFileError as error:
        return error.problem
    return None


def _extract_tensors(value: Any, name: str, tensors: dict[str, Array]) -> Any:
    """Return `value` with names in place of its tensors, which are added to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors[name] = value.detach().cpu().contiguous().numpy()
        return {"tensor": name}
    if isinstance(value, dict):
        return {
            key: _extract_tensors(item, f"{name}/{key}", tensors) for key, item in value.items()
        }
    return value
