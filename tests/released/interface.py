"""Describes the interface of whichever nnetbuild is imported, in terms that JSON can hold.

Run as a script with a release on PYTHONPATH, this prints that release's fixture.
"""

import argparse
import contextlib
import dataclasses
import inspect
import io
import json
import re
import shutil
import tempfile
import typing
from pathlib import Path

import nnetbuild
from nnetbuild.cli.arguments import Parser
from nnetbuild.cli.commands import COMMANDS
from nnetbuild.recipe.settings import Recipe
from nnetbuild.settings import settings_of

REQUIRED = "<required>"  # Stands for the default of what has none.
_SPECIAL_METHODS = ("__init__", "__call__")
_FINISHED_RECIPE = Path(__file__).parents[1] / "fixtures/lfmmi_work_v1"


def describe_interface():
    """Return a table for each part of the interface: Python, commands, recipe keys and stages."""
    interface = _python_names() | _commands()
    interface |= {"recipe_keys": _recipe_keys(Recipe), "stages": _stage_numbers()}
    return json.loads(json.dumps(interface, default=list))


def _python_names():
    signatures = {}
    classes = {}
    for name in nnetbuild.__all__:
        value = getattr(nnetbuild, name)
        if not inspect.isclass(value):
            signatures[name] = _parameters(value)
            continue
        members = _public_members(value)
        bases = [
            base.__name__
            for base in value.__mro__[1:]
            if not _is_in_package(base) or base.__name__ in nnetbuild.__all__
        ]
        classes[name] = {"bases": bases, "members": members}
        for member in members:
            if callable(getattr(value, member)):
                signatures[f"{name}.{member}"] = _parameters(getattr(value, member))
        if issubclass(value, tuple):
            signatures[name] = _parameters(value)
    return {"classes": classes, "signatures": signatures}


def _is_in_package(cls):
    return cls.__module__.startswith("nnetbuild")


def _public_members(cls):
    """Return the names of a class's methods and attributes, but for those from other packages."""
    names = {name for base in cls.__mro__ if _is_in_package(base) for name in vars(base)}
    return sorted(name for name in names if name in _SPECIAL_METHODS or not name.startswith("_"))


def _parameters(function):
    return [
        {
            "name": parameter.name,
            "kind": parameter.kind.name,
            "default": REQUIRED if parameter.default is parameter.empty else parameter.default,
        }
        for parameter in inspect.signature(function).parameters.values()
    ]


class _RecordingParser(Parser):
    """Remembers the setting behind each flag, which has its limits and its true default."""

    def __init__(self):
        super().__init__(add_help=False)
        self.setting_of_flag = {}

    def _add(self, group, setting, *arguments, **options):
        self.setting_of_flag[f"--{setting.dashed}"] = setting
        super()._add(group, setting, *arguments, **options)


def _commands():
    """Return each command's positional arguments, and its flags by 'COMMAND --flag'."""
    positionals = {}
    flags = {}
    for name, command in COMMANDS.items():
        parser = _RecordingParser()
        command.declare(parser)
        positionals[name] = [
            {"name": action.metavar, "count": action.nargs or 1}
            for action in parser._get_positional_actions()
        ]
        for action in parser._get_optional_actions():
            flag = action.option_strings[0]
            flags[f"{name} {flag}"] = _describe_flag(action, parser.setting_of_flag.get(flag))
    return {"positionals": positionals, "flags": flags}


def _describe_flag(action, setting):
    if setting:
        description = _describe_setting(setting)
    else:
        description = {
            "type": "no value" if action.nargs == 0 else (action.type or str).__name__,
            "default": REQUIRED if action.required else action.default,
        }
    if aliases := action.option_strings[1:]:
        description["aliases"] = aliases
    if isinstance(action, argparse._AppendAction):
        description["repeats"] = True
    return description


def _describe_setting(setting):
    """Return a setting's type and default, and those of its limits and aliases that it has."""
    is_list = typing.get_origin(setting.kind) is tuple
    rule = {name: value for name, value in vars(setting.rule).items() if value not in (None, ())}
    del rule["doc"]
    return {
        "type": str(setting.kind) if is_list else setting.kind.__name__,
        "default": REQUIRED if setting.required else setting.default,
        **rule,
    }


def _recipe_keys(cls, prefix=""):
    keys = {}
    for name, setting in settings_of(cls).items():
        if dataclasses.is_dataclass(setting.kind):
            keys |= _recipe_keys(setting.kind, f"{prefix}{name}.")
        else:
            keys[prefix + name] = _describe_setting(setting)
    return keys


def _stage_numbers():
    """Return the number of each stage, as the log of a recipe gives it."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()) as log:
        folder = shutil.copytree(_FINISHED_RECIPE, Path(scratch) / "copy", symlinks=True)
        with contextlib.redirect_stdout(io.StringIO()):
            nnetbuild.main(["run", f"{folder}/recipe.yaml", f"--dir={folder}/exp"])
    titles = re.findall(r"^stage (\d+) \((\w+)\)", log.getvalue(), re.MULTILINE)
    return {name: int(number) for number, name in titles}


def _json_with_a_line_for_each_entry(interface):
    tables = []
    for title, table in interface.items():
        lines = [f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in table.items()]
        tables.append(f'"{title}": {{\n' + ",\n".join(lines) + "\n}")
    return "{\n" + ",\n".join(tables) + "\n}"


if __name__ == "__main__":
    print(_json_with_a_line_for_each_entry(describe_interface()))
