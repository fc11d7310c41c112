"""The table of commands. The command NAME runs `run_NAME` in the `cli` module that it names."""

from collections.abc import Callable
from typing import NamedTuple

from nnetbuild.cli.arguments import Parser

Declare = Callable[[Parser], None]

NET = "A config, an xconfig, a Kaldi .raw or .mdl model, a checkpoint, or a model directory"
DATA = "A Kaldi data directory, a manifest, a table, a folder of audio, or a shard set"


class Command(NamedTuple):
    """A command: the module of `cli` that runs it, its line in the help, and its arguments."""

    module: str
    summary: str
    declare: Declare


COMMANDS: dict[str, Command] = {}


def command(name: str, module: str, summary: str) -> Callable[[Declare], Declare]:
    """Return a decorator that lists a command, given the function that adds its arguments."""

    def register(declare: Declare) -> Declare:
        COMMANDS[name] = Command(module, summary, declare)
        return declare

    return register
