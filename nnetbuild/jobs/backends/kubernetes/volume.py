"""Where the pods find the work directory, and whether this machine has it too."""

import os
from pathlib import Path

from nnetbuild.errors import InputError
from nnetbuild.jobs.settings import ClusterSettings, parse_volume


def mount_path(cluster: ClusterSettings, work: Path) -> Path:
    """Return the folder, at or above `work`, at which the pods mount the volume.

    Unless the user has said, that is where this machine mounts the file system that holds `work`,
    or else the first folder of its path. With no claim, the pods mount their node's own `work`.
    """
    if cluster.volume is None:
        return work
    _, mount = parse_volume(cluster.volume)
    if mount is None:
        below_root = [work, *work.parents][:-1] or [work]
        mount = next(filter(os.path.ismount, below_root), below_root[-1])
    if not (work.is_relative_to(mount) and work.resolve().is_relative_to(mount.resolve())):
        raise InputError(
            f"is not on the volume, which the pods mount at {mount}; give a --dir below that, "
            "and through no link that leads elsewhere",
            work,
        )
    return mount


def is_mounted_here(cluster: ClusterSettings, work: Path) -> bool:
    """Return whether this machine has the folder that the pods mount, and so the same files."""
    return cluster.volume is None or mount_path(cluster, work).is_dir()
