"""YAML files into dataclasses of settings, with the line of any mistake."""

import dataclasses
import logging
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any, TypeVar

import yaml

from nnetbuild.errors import InputError, located, quoted, suggestion
from nnetbuild.io.locations import Url, parse_location
from nnetbuild.io.text import Place, read_text
from nnetbuild.settings import Setting, settings_of

log = logging.getLogger(__name__)

T = TypeVar("T")

_YAML_BOOLEANS = {"yes": "true", "on": "true", "no": "false", "off": "false"}


def read_yaml(path: Path) -> yaml.Node | None:
    """Return a document's tree, or None if it is empty.

    Scalars stay text, so that each setting decides how to read them.
    """
    # YAML forbids indenting with tabs, and text pasted from a web page has no-break spaces.
    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ").expandtabs(2)
    try:
        node: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(
            f"this is not valid YAML: {error.problem}", Place(str(path), line)
        ) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"this is not valid YAML ({type(error).__name__})", path) from None
    if node is None:
        log.warning("%s is empty, so it changes no setting", path)
    return node


def section_of(node: yaml.Node | None, name: str) -> yaml.Node | None:
    """Return what a mapping holds under the key `name`, or None if there is no such thing."""
    pairs = node.value if isinstance(node, yaml.MappingNode) else []
    return next((value for key, value in pairs if key.value == name), None)


def read_values(
    cls: type, node: yaml.Node | None, path: Path, variables: Mapping[str, str]
) -> dict[str, Any]:
    """Return the checked values that a node gives for the dataclass `cls`, nested as it is.

    `path` is the node's file. A setting that is a path starts from that file's folder, and has
    its `$name`s filled in from `variables`.
    """
    if node is None or _is_null(node):
        return {}
    if not isinstance(node, yaml.MappingNode):
        raise InputError("expected 'key: value' lines", _place(path, node))
    values: dict[str, Any] = {}
    seen = set()
    for key, value in node.value:
        with located(_place(path, key)):
            setting = _setting_named(cls, str(key.value))
            if setting.name in seen:
                raise InputError(f"{setting.name} is given twice")
            seen.add(setting.name)
            if dataclasses.is_dataclass(setting.kind):
                section_class = _section_class(setting)
                values[setting.name] = read_values(section_class, value, path, variables)
            elif _is_null(value) and not value.value:
                raise InputError(f"{setting.name} has no value; give one, or null for the default")
            elif not _is_null(value):
                values[setting.name] = _read_value(setting, value, path.parent, variables)
    return values


def apply_overrides(cls: type, values: dict[str, Any], overrides: Sequence[str]) -> None:
    """Change what `read_values` gave by `section.key=value` strings. `null` restores a default."""
    for override in overrides:
        with located(f"--set {override}"):
            _apply_override(cls, values, override)


def _apply_override(cls: type, values: dict[str, Any], override: str) -> None:
    dotted_key, _, text = override.partition("=")
    if not text:
        raise InputError("expected section.key=value, or key=null for the default")
    *section_names, key = dotted_key.split(".")
    for name in section_names:
        section = _setting_named(cls, name)
        cls = _section_class(section)
        values = values.setdefault(section.name, {})
    setting = _setting_named(cls, key)
    if dataclasses.is_dataclass(setting.kind):
        raise InputError(f"{key} is a section; name one of its keys")
    values.pop(setting.name, None)
    if text == "null":
        return
    if setting.kind is Path:
        values[setting.name] = parse_location(text).absolute()
    else:
        values[setting.name] = setting.parse(text, dotted_key)


def build_settings(cls: type[T], values: Mapping[str, Any]) -> T:
    """Make the dataclass `cls`, and its sections, from the values that `read_values` gave."""
    arguments = dict(values)
    for name, setting in settings_of(cls).items():
        if dataclasses.is_dataclass(setting.kind):
            arguments[name] = build_settings(_section_class(setting), values.get(name, {}))
        elif setting.required and name not in values:
            raise InputError(f"add the missing key '{name}'")
    return cls(**arguments)


def _place(path: Path, node: yaml.Node) -> Place:
    return Place(str(path), node.start_mark.line + 1)


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _section_class(setting: Setting) -> type:
    if not (isinstance(setting.kind, type) and dataclasses.is_dataclass(setting.kind)):
        raise InputError(f"{setting.name} is not a section")
    return setting.kind


def _setting_named(cls: type, key: str) -> Setting:
    """Return the setting that has `key` as its name or an alias, with dashes or underscores."""
    by_name = {}
    for setting in settings_of(cls).values():
        for name in (setting.name, *setting.rule.aliases):
            by_name[name.replace("-", "_")] = setting
    name = key.replace("-", "_")
    if name not in by_name:
        raise InputError(f"unknown key {quoted(key)}{suggestion(key, by_name)}")
    return by_name[name]


def _read_value(
    setting: Setting, node: yaml.Node, directory: Path, variables: Mapping[str, str]
) -> Any:
    """Return the checked value of a setting that is not a section."""
    takes_list = typing.get_origin(setting.kind) is tuple
    items = node.value if takes_list and isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        expected = "a flat list" if takes_list else "one value"
        raise InputError(f"{setting.name} takes {expected}")
    if not items:
        return ()
    text = ",".join(item.value for item in items)
    if setting.kind is bool:
        text = _YAML_BOOLEANS.get(text.lower(), text)
    if setting.kind is Path:
        path = parse_location(Template(text).safe_substitute(variables))
        return path if isinstance(path, Url) else directory.absolute() / path.expanduser()
    return setting.parse(text, setting.name)
