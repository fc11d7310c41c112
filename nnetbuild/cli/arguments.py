"""Command-line options, made from the same dataclasses as YAML keys."""

import argparse
import logging
import os
import re
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from nnetbuild.errors import InputError, quoted, suggestion
from nnetbuild.features.feature_types import FEATURE_TYPES
from nnetbuild.features.options import FeatureOptions
from nnetbuild.io.locations import parse_location
from nnetbuild.io.streams import ExtendedPath, is_extended
from nnetbuild.io.text import read_lines
from nnetbuild.settings import Rule, Setting, settings_of

log = logging.getLogger(__name__)

Settings = TypeVar("Settings")

_METAVARS = {int: "N", float: "X", bool: "true|false", Path: "PATH"}
_BOOLEAN_WORDS = ("true", "false", "0", "1")
_MOST_PROCESSES = 4096


def _parse_model(text: str) -> Path:
    is_kaldis = is_extended(text) and not os.path.exists(text)
    return ExtendedPath(text) if is_kaldis else parse_location(text)


class Parser(argparse.ArgumentParser):
    """A command's parser. It takes Kaldi's forms of option, and its mistakes are InputErrors."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.switches: set[str] = set()  # The flags of boolean options.
        self.register("type", Path, parse_location)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see '{self.prog} --help')", self.prog)

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        """Return the arguments that the words of a command line give, in any order."""
        known = [flag for action in self._actions for flag in action.option_strings]
        spelled_out = []
        for word, following in zip(words, [*words[1:], ""], strict=False):
            flag = word.partition("=")[0]
            if re.fullmatch(r"--\S+", flag) and flag not in known:
                hint = suggestion(flag, known, list_all=False)
                raise InputError(f"unknown option {quoted(flag)}{hint}", self.prog)
            # As in Kaldi, a boolean without a value means true.
            is_bare = word in self.switches and following.lower() not in _BOOLEAN_WORDS
            spelled_out.append(f"{word}=true" if is_bare else word)
        return self.parse_intermixed_args(spelled_out)

    def option(
        self, name: str, kind: Any, doc: str, default: Any = None, metavar: str = "", **limits: Any
    ) -> None:
        """Add `--name`, whose value has the type `kind`. `limits` are those of a setting."""
        setting = Setting(name.replace("-", "_"), kind, default, Rule(doc, **limits))
        self._add(self, setting, default, metavar)

    def path(self, name: str, doc: str, *, required: bool = True) -> None:
        """Add `--name`, whose value is a path or a shard set's URL."""
        self.add_argument(f"--{name}", type=Path, required=required, help=doc, metavar=name.upper())

    def model(self, flag: str, doc: str, **options: Any) -> None:
        """Add an option that names a network, which as in Kaldi may be a command's output."""
        self.add_argument(flag, type=_parse_model, help=doc, required=True, **options)

    def settings(self, title: str, cls: type) -> None:
        """Add an option for each field of `cls`. One not given is None, so a file can supply it."""
        group = self.add_argument_group(title)
        for setting in settings_of(cls).values():
            self._add(group, setting, None)

    def feature_configs(self) -> None:
        """Add `--fbank-config` and its like, one for each type of feature."""
        for name, feature_type in FEATURE_TYPES.items():
            doc = f"Compute {feature_type.plural} with Kaldi's options in this file"
            self.path(f"{name}-config", doc, required=False)

    def channel(self) -> None:
        """Add `--channel`, for a command that reads audio."""
        self.option("channel", int, "The channel of the audio to use, counted from 0", at_least=0)

    def runtime(self, *, seed: bool = False) -> None:
        """Add `--device` and `--threads`, and perhaps `--seed`."""
        self.option("device", str, "auto (the default), cpu, cuda or cuda:N", metavar="DEVICE")
        self.threads()
        if seed:
            self.seed()

    def workers(self) -> None:
        """Add `--workers`. The command's function is then given the team too."""
        doc = "Processes to start on this machine. torchrun and submit start their own"
        rule = Rule(doc, at_least=1, at_most=_MOST_PROCESSES, aliases=["nj"])
        self._add(self, Setting("workers", int, None, rule), None, dest="team_size")

    def threads(self) -> None:
        """Add `--threads`."""
        doc = "Default: one for each core"
        self.option("threads", int, doc, at_least=1, at_most=_MOST_PROCESSES)

    def seed(self) -> None:
        """Add `--seed`, which Kaldi calls `--srand`."""
        self.option("seed", int, "Default: 0", at_least=0, below=2**32, aliases=("srand",))

    def assignments(self, doc: str, metavar: str) -> None:
        """Add `--set`, which may be repeated."""
        self.add_argument("--set", action="append", default=[], metavar=metavar, help=doc)

    def variables(self) -> None:
        """Add `--set`, for the variables of a network's config."""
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
    """Return the fields of the settings class `cls` that the command line sets."""
    values = {name: getattr(arguments, name) for name in settings_of(cls)}
    return {name: value for name, value in values.items() if value is not None}


def settings_from(arguments: argparse.Namespace, cls: type[Settings]) -> Settings:
    """Return the settings of class `cls`, with their defaults where the command line is silent."""
    return cls(**given(arguments, cls))


def variables_of(arguments: argparse.Namespace) -> dict[str, str]:
    """Return the values that `--set` gives to a config's variables."""
    for assignment in arguments.set:
        if not re.fullmatch(r"\w+=.+", assignment):
            raise InputError(f"--set takes NAME=VALUE, not {quoted(assignment)}")
    return dict(assignment.split("=", 1) for assignment in arguments.set)


def feature_options_of(arguments: argparse.Namespace) -> FeatureOptions | None:
    """Return the options in the file that `--fbank-config` or one of its like names, if any."""
    chosen = [name for name in FEATURE_TYPES if getattr(arguments, f"{name}_config")]
    if len(chosen) > 1:
        raise InputError(f"give --{chosen[0]}-config or --{chosen[1]}-config, not both")
    if not chosen:
        return None
    path = getattr(arguments, f"{chosen[0]}_config")
    if path.is_file() and not any(line.partition("#")[0].strip() for _, line in read_lines(path)):
        log.warning("%s sets no option, so all have Kaldi's defaults", path)
    return FeatureOptions.read(path, chosen[0])
