"""Where a submitted recipe runs."""

from dataclasses import dataclass

from nnetbuild.settings import setting


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    backend: str = setting("local", choices=("local", "slurm"))
