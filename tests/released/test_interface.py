"""Whatever a user of the first release could write must keep working. Additions are allowed.

fixtures/interface_v1.json is what `interface.py` printed for commit 2c35441. Never regenerate it.
"""

import json

import pytest

from nnetbuild.cli.main import parse_command
from tests.released.interface import REQUIRED, describe_interface
from tests.support.paths import FIXTURES

RELEASED = json.loads((FIXTURES / "interface_v1.json").read_text())
POSITIONAL_KINDS = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")
VARIADIC_KINDS = ("VAR_POSITIONAL", "VAR_KEYWORD")
LOWER_LIMITS = ("at_least", "above")
UPPER_LIMITS = ("at_most", "below")
WIDER_TYPES = {"Path": "_parse_model"}  # Each takes all that the released type took.
# Left out, these still mean what they did. Only a newer flag gives them another default.
OPEN_DEFAULTS = ["export --frame-subsampling-factor: its default is None"]


@pytest.fixture(scope="module")
def current():
    return describe_interface()


def signature_breaks(released, current):
    """Yield each way in which a call that suited the released parameters would go wrong."""
    current_by_name = {parameter["name"]: parameter for parameter in current}
    for position, old in enumerate(released):
        name = old["name"]
        new = current_by_name.pop(name, None)
        if new is None:
            yield f"{name} is gone"
            continue
        kind_change = old["kind"], new["kind"]
        if old["kind"] != new["kind"] and kind_change != ("KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD"):
            yield f"{name} has become {new['kind']}"
        if old["kind"] in POSITIONAL_KINDS and current.index(new) != position:
            yield f"{name} has moved"
        if old["default"] not in (REQUIRED, new["default"]):
            yield f"{name} has the default {new['default']}"
    for name, added in current_by_name.items():
        if added["default"] == REQUIRED and added["kind"] not in VARIADIC_KINDS:
            yield f"{name} is new, and required"


def setting_breaks(released, current):
    """Yield each way in which a flag or a key accepts less than it did, or means something else."""
    if current["type"] not in (released["type"], WIDER_TYPES.get(released["type"])):
        yield f"its type is {current['type']}"
    if released["default"] not in (REQUIRED, current["default"]):
        yield f"its default is {current['default']}"
    if released.get("repeats") and not current.get("repeats"):
        yield "it cannot be repeated"
    if lost := set(released.get("aliases", ())) - set(current.get("aliases", ())):
        yield f"it has lost the aliases {lost}"
    if "choices" in current and not set(released.get("choices", [None])) <= set(current["choices"]):
        yield f"its choices are {current['choices']}"
    for limit in current.keys() & LOWER_LIMITS:
        if current[limit] > released.get(limit, -float("inf")):
            yield f"it must be {limit} {current[limit]}"
    for limit in current.keys() & UPPER_LIMITS:
        if current[limit] < released.get(limit, float("inf")):
            yield f"it must be {limit} {current[limit]}"


def breaks_in(table, current, find_breaks):
    """Return a line for each entry of a released table that is gone or broken."""
    lines = []
    for name, released in RELEASED[table].items():
        if name in current[table]:
            lines += [f"{name}: {text}" for text in find_breaks(released, current[table][name])]
        else:
            lines.append(f"{name} is gone")
    return lines


def test_classes_keep_their_bases_and_members(current):
    def class_breaks(old, new):
        for part in ("bases", "members"):
            yield from (f"{name} is gone" for name in old[part] if name not in new[part])

    assert breaks_in("classes", current, class_breaks) == []


def test_functions_and_methods_accept_the_same_calls(current):
    assert breaks_in("signatures", current, signature_breaks) == []


def test_commands_keep_their_positional_arguments(current):
    def positional_breaks(old, new):
        is_rest_optional = all(added["count"] in ("?", "*") for added in new[len(old) :])
        old_counts, new_counts = ([each["count"] for each in given] for given in (old, new))
        if new_counts[: len(old)] != old_counts or not is_rest_optional:
            yield f"it takes {new}"

    assert breaks_in("positionals", current, positional_breaks) == []


@pytest.mark.parametrize("table", ["flags", "recipe_keys"])
def test_settings_keep_their_names_defaults_and_ranges(table, current):
    breaks = breaks_in(table, current, setting_breaks)
    assert [line for line in breaks if line not in OPEN_DEFAULTS] == []


def test_no_new_recipe_key_is_required(current):
    added = current["recipe_keys"].keys() - RELEASED["recipe_keys"].keys()
    assert [key for key in added if current["recipe_keys"][key]["default"] == REQUIRED] == []


def test_stages_keep_their_numbers(current):
    assert RELEASED["stages"]["train"] == 5
    assert current["stages"].items() >= RELEASED["stages"].items()


def allowed_value(flag):
    """Return a value that the release took for a flag with this description."""
    if "choices" in flag:
        return flag["choices"][0]
    if "float" in flag["type"] and flag.get("at_least", 0) < 0.5:
        return 0.5
    return flag.get("at_least", 1)


@pytest.mark.parametrize("command", RELEASED["positionals"])
def test_a_command_parses_with_the_fewest_arguments_and_with_every_flag(command):
    fewest = ["word" for argument in RELEASED["positionals"][command] if argument["count"] != "?"]
    others = ["--no-pipes"]
    for key, flag in RELEASED["flags"].items():
        flags_command, name = key.split()
        if flags_command != command:
            continue
        words = fewest if flag["default"] == REQUIRED else others
        for spelling in (name, *flag.get("aliases", ())):
            words += (
                [spelling] if flag["type"] == "no value" else [spelling, str(allowed_value(flag))]
            )
    parse_command(command, fewest)
    assert not parse_command(command, fewest + others).allow_pipes


@pytest.mark.parametrize(
    "change",
    [{"name": "rate"}, {"kind": "KEYWORD_ONLY"}, {"default": 1}, {"default": REQUIRED}],
    ids=str,
)
def test_a_changed_parameter_is_noticed(change):
    released = {"name": "lr", "kind": "POSITIONAL_OR_KEYWORD", "default": 0.001}
    assert list(signature_breaks([released], [released | change]))


@pytest.mark.parametrize(
    "change",
    [{"default": 5}, {"aliases": []}, {"at_least": 2}, {"at_most": 9}, {"choices": [4]}],
    ids=str,
)
def test_a_narrowed_setting_is_noticed(change):
    released = RELEASED["flags"]["train --epochs"]
    assert list(setting_breaks(released, released | change))
