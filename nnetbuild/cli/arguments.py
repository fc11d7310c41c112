"""Command-line options, made from the same dataclasses as YAML keys."""

import argparse
import re
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from nnetbuild.data.shards.side_files import with_local_paths
from nnetbuild.errors import InputError, quoted, suggestion
from nnetbuild.io.locations import Url, parse_location
from nnetbuild.settings import Rule, Setting, settings_of

_METAVARS = {int: "N", float: "X", bool: "true|false", Path: "PATH"}
# Outputs, and YAML files, which may name commands and so never come from a shard set.
_LOCAL_ONLY = ("dir", "out", "work", "recipe", "config")


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.switches: set[str] = set()
        self.register("type", Path, parse_location)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see '{self.prog} --help')", self.prog)

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        known = [flag for action in self._actions for flag in action.option_strings]
        spelled = []
        for position, argument in enumerate(arguments):
            name = argument.partition("=")[0]
            if re.fullmatch(r"--\S+", name) and name not in known:
                hint = suggestion(name, known, list_all=False)
                raise InputError(f"unknown option {quoted(name)}{hint}", self.prog)
            # As in Kaldi, a boolean on its own means true.
            following = "".join(arguments[position + 1 : position + 2]).lower()
            is_bare = argument in self.switches and following not in ("true", "false", "0", "1")
            spelled.append(f"{argument}=true" if is_bare else argument)
        parsed = self.parse_intermixed_args(spelled)
        for name, value in vars(parsed).items():
            if name not in _LOCAL_ONLY:
                setattr(parsed, name, with_local_paths(value))
            elif isinstance(value, Url):
                raise InputError(f"{name.upper()} must be a local path, not a URL", value)
        return parsed

    def option(
        self, name: str, kind: Any, doc: str, default: Any = None, metavar: str = "", **limits: Any
    ) -> None:
        setting = Setting(name.replace("-", "_"), kind, default, Rule(doc, **limits))
        self._add(self, setting, default, metavar)

    def path(self, name: str, doc: str, *, required: bool = True) -> None:
        self.add_argument(f"--{name}", type=Path, required=required, help=doc, metavar=name.upper())

    def settings(self, title: str, cls: type) -> None:
        """One option for each field. Those not given stay None, so that files can supply them."""
        group = self.add_argument_group(title)
        for setting in settings_of(cls).values():
            self._add(group, setting, None)

    def runtime(self, *, seed: bool = False) -> None:
        self.option("device", str, "auto (the default), cpu, cuda or cuda:N", metavar="DEVICE")
        self.threads()
        if seed:
            self.seed()

    def workers(self) -> None:
        doc = "Processes to start on this machine. torchrun and submit start their own"
        setting = Setting("workers", int, None, Rule(doc, at_least=1, at_most=4096, aliases=["nj"]))
        self._add(self, setting, None, dest="team_size")

    def threads(self) -> None:
        self.option("threads", int, "Default: one for each core", at_least=1, at_most=4096)

    def seed(self) -> None:
        self.option("seed", int, "Default: 0", at_least=0, below=2**32, aliases=("srand",))

    def assignments(self, doc: str, metavar: str) -> None:
        self.add_argument("--set", action="append", default=[], metavar=metavar, help=doc)

    def variables(self) -> None:
        self.assignments("Fill in $NAME in configs", "NAME=VALUE")

    def _add(
        self, group: Any, setting: Setting, default: Any, metavar: str = "", dest: str = ""
    ) -> None:
        flags = [f"--{name}" for name in (setting.dashed, *setting.rule.aliases)]
        if setting.kind is bool:
            self.switches.update(flags)

        def parse(text: str) -> Any:
            if setting.kind is Path:
                return parse_location(text)
            try:
                return setting.parse(text, "the value")
            except InputError as error:
                raise argparse.ArgumentTypeError(error.problem) from None

        is_list = typing.get_origin(setting.kind) is tuple
        group.add_argument(
            *flags,
            dest=dest or setting.name,
            type=parse,
            default=default,
            metavar=metavar or ("A,B" if is_list else _METAVARS.get(setting.kind, "TEXT")),
            help=setting.description.replace("%", "%%"),
        )


def given(arguments: argparse.Namespace, cls: type) -> dict[str, Any]:
    values = {name: getattr(arguments, name) for name in settings_of(cls)}
    return {name: value for name, value in values.items() if value is not None}


def variables_of(arguments: argparse.Namespace) -> dict[str, str]:
    for assignment in arguments.set:
        if not re.fullmatch(r"\w+=.+", assignment):
            raise InputError(f"--set takes NAME=VALUE, not {quoted(assignment)}")
    return dict(assignment.split("=", 1) for assignment in arguments.set)
