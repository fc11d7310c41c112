"""Checkpoints: safetensors files that hold all that a run needs to go on.

Format 1. The tensor `model` holds the bytes of a Kaldi model file. The metadata key `nnetbuild`
holds JSON: `version`, `progress`, `identity`, `settings` and `state`. In `state`, each tensor is
replaced by {"tensor": its name in the file}.
"""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError
from nnetbuild.io.atomic import atomic_link, write_bytes
from nnetbuild.io.safetensors import open_safetensors
from nnetbuild.nnet.files.sources import CHECKPOINT_MODEL, model_bytes
from nnetbuild.nnet.network import Network

VERSION = 1
_METADATA_KEY = "nnetbuild"
_NAME = re.compile(r"epoch[0-9]+-step([0-9]+)\.safetensors")


@dataclass
class Progress:
    epoch: int = 0  # Completed passes over the data.
    step: int = 0
    frames: int = 0
    position: int = 0  # Chunks already taken from the current epoch.
    epoch_batch: int = 0  # The effective batch that it began with, on which its order depends.
    workers: int = 1
    accumulation: int = 1
    effective_batch: int = 0  # Chunks in one update.
    held_out_objective: float | None = None
    best_step: int = 0
    best_objective: float | None = None


@dataclass
class Checkpoint:
    progress: Progress
    identity: dict[str, Any]  # What a resumed run must not change.
    settings: dict[str, Any]
    state: dict[str, Any]


def read_checkpoint(path: Path, *, with_tensors: bool = True) -> Checkpoint:
    with open_safetensors(path) as file:

        def restore(value: dict[str, Any]) -> Any:
            if with_tensors and isinstance(value.get("tensor"), str):
                return torch.from_numpy(file.get_tensor(value["tensor"]))
            return value

        try:
            header = json.loads(file.metadata()[_METADATA_KEY], object_hook=restore)
            if header["version"] <= VERSION:
                progress = Progress(**header["progress"])
                return Checkpoint(progress, header["identity"], header["settings"], header["state"])
        except (KeyError, TypeError, ValueError):
            raise InputError("this is not a checkpoint of nnetbuild, or is damaged", path) from None
    raise InputError("a newer nnetbuild wrote this checkpoint; upgrade to read it", path)


class CheckpointFolder:
    def __init__(self, path: Path, keep: int) -> None:
        self.path, self._keep = path, keep

    def by_step(self) -> dict[int, Path]:
        matches = ((_NAME.fullmatch(file.name), file) for file in self.path.glob("epoch*"))
        return dict(sorted((int(match[1]), file) for match, file in matches if match))

    def latest(self) -> Path | None:
        return next(reversed(self.by_step().values()), None)

    def save(self, network: Network, checkpoint: Checkpoint) -> None:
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
        data = safetensors.numpy.save(tensors, {_METADATA_KEY: json.dumps(header)})
        write_bytes(self.path / name, data)
        self.tidy(progress)

    def tidy(self, progress: Progress) -> None:
        """Point the links at the latest and the best, and only then drop old files."""
        files = self.by_step()
        for link, step in (("last", progress.step), ("best", progress.best_step)):
            if step in files:
                atomic_link(self.path / link, files[step].name)
        for step in list(files)[: -self._keep]:
            if step != progress.best_step:
                files[step].unlink()


def _extract_tensors(value: Any, name: str, tensors: dict[str, Array]) -> Any:
    if isinstance(value, torch.Tensor):
        tensors[name] = value.detach().cpu().contiguous().numpy()
        return {"tensor": name}
    if isinstance(value, dict):
        return {k: _extract_tensors(item, f"{name}/{k}", tensors) for k, item in value.items()}
    return value
