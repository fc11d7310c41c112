"""Every command's arguments. Declaring them needs no torch, so `--help` is quick."""

from importlib import import_module

from nnetbuild.cli.commands.registry import COMMANDS

# In the order of `nnetbuild --help`.
for _group in (
    "recipes",
    "transcribing",
    "adapting",
    "segmenting",
    "networks",
    "stages",
    "ivectors",
    "shards",
    "jobs",
):
    import_module(f"{__name__}.{_group}")

__all__ = ["COMMANDS"]
