"""Knowing a run again by its checkpoints, and going on from the last one."""

import hashlib
import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nnetbuild.errors import InputError
from nnetbuild.io.streams import read_bytes
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.nnet.files.sources import load
from nnetbuild.nnet.network import Network
from nnetbuild.parallel.team import Team
from nnetbuild.train.checkpoints import Checkpoint, CheckpointFolder, Progress, read_checkpoint
from nnetbuild.train.examples import Examples
from nnetbuild.train.objectives.table import DEFAULT_OBJECTIVE
from nnetbuild.train.settings import TrainSettings
from nnetbuild.train.start import Start

log = logging.getLogger(__name__)

# A position in the data means something only while these stay the same.
_FIXED_SETTINGS = ("minibatch_size", "chunk_width", "label_stride", "held_out_fraction")


def identity_of(
    seed: int, settings: TrainSettings, start: Start, examples: Examples
) -> dict[str, Any]:
    """Return what a resumed run must not change. Checkpoints store it under these keys."""
    identity = {"seed": seed, "data": examples.digest, "network": _structure_digest(start.network)}
    identity |= {name: getattr(settings, name) for name in _FIXED_SETTINGS}
    if settings.objective != DEFAULT_OBJECTIVE:
        identity["objective"] = settings.objective
        identity["frame_subsampling_factor"] = examples.objective.subsampling
    if start.model_file:
        identity["starting model"] = hashlib.sha256(read_bytes(start.model_file)).hexdigest()
    return identity


def _structure_digest(network: Network) -> str:
    """Digest the structure alone, so that options such as max-change may change on resuming."""
    parts = sorted(map(str, network.graph.nodes.values()))
    for name, component in sorted(network.components.items()):
        shapes = [list(tensor.shape) for tensor in component.state_dict().values()]
        parts.append(f"{name} {component.type_name} {component.shapes()} {shapes}")
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


class Run:
    """The training of one model in one directory, however often it is stopped and resumed."""

    def __init__(
        self, directory: ModelDirectory, settings: TrainSettings, identity: dict[str, Any]
    ) -> None:
        self.directory = directory
        self.settings = settings
        self.seed: int = identity["seed"]
        self.checkpoints = CheckpointFolder(directory.files.checkpoints, settings.keep_checkpoints)
        self.resumed_from: Checkpoint | None = None
        self._identity = identity

    def resume(self, network: Network, team: Team) -> None:
        """If there is a checkpoint to go on from, set `resumed_from` and load its weights."""
        path = team.from_leader(self.checkpoints.latest_whole() if team.leads else None)
        self.resumed_from = self._read_resumable(path) if path else None
        if path and self.resumed_from:
            # Not the stored network itself: its options are rounded, and may have been lowered.
            stored = load(path)
            network.load_state_dict(stored.state_dict())
            network.priors = stored.priors
            network.provenance = stored.provenance
        elif self.directory.model_file.exists():
            raise InputError(
                f"there is a {self.directory.model_file.name} here but no checkpoint to go on "
                "from; delete it, or choose another --dir",
                self.directory.root,
            )

    def save(self, network: Network, progress: Progress, state: dict[str, Any]) -> None:
        """Write a checkpoint. `state` is what the trainer needs to go on, beside the network."""
        checkpoint = Checkpoint(progress, self._identity, asdict(self.settings), state)
        self.checkpoints.save(network, checkpoint)

    def _read_resumable(self, path: Path) -> Checkpoint | None:
        """Return a checkpoint, having checked that it is this run's, unless it is of step 0."""
        checkpoint = read_checkpoint(path)
        progress = checkpoint.progress
        if not progress.step:  # Nothing is lost by starting again.
            return None
        self._check_identity(checkpoint.identity, path)
        if (progress.epoch, progress.position) > (self.settings.epochs, 0):
            raise InputError(f"this run is already past --epochs {self.settings.epochs}", path)
        self._warn_of_changes(checkpoint.settings)
        log.info(
            "resuming from epoch %d, step %d, with the weights stored there",
            progress.epoch,
            progress.step,
        )
        return checkpoint

    def _check_identity(self, stored: dict[str, Any], path: Path) -> None:
        names = self._identity | stored
        if changed := [name for name in names if stored.get(name) != self._identity.get(name)]:
            raise InputError(
                f"this run cannot resume with a different {' and '.join(changed)}; "
                "restore that, or choose another --dir",
                path,
            )

    def _warn_of_changes(self, stored: dict[str, Any]) -> None:
        as_stored = json.loads(json.dumps(asdict(self.settings)))  # Tuples become lists.
        for name, value in as_stored.items():
            if stored.get(name, value) != value:
                log.warning("%s changes from %s to %s", name, stored[name], value)
