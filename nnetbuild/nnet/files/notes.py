"""What a model file says that Kaldi has no field for.

It goes in comment lines among the node lines, which Kaldi skips:

    #nnetbuild model version=1 epoch=3 step=1200
    #nnetbuild component name=conv1 use-natural-gradient=true
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nnetbuild.config.lines import ConfigLine, parse_lines
from nnetbuild.errors import InputError, located
from nnetbuild.io.text import Place
from nnetbuild.nnet.components.base import Component
from nnetbuild.nnet.network import Network
from nnetbuild.settings import parse_scalar, settings_of

NOTES_VERSION = 1
_PREFIX = "#nnetbuild "


class Notes:
    """The notes among a model's node lines. `provenance` is the epoch and step, where given."""

    def __init__(self, lines: Iterable[tuple[Place, str]]) -> None:
        texts = [
            (place, text.removeprefix(_PREFIX)) for place, text in lines if text.startswith(_PREFIX)
        ]
        notes = parse_lines(texts, {})
        self.provenance = _provenance(notes)
        self._by_component = {
            note.values.get("name"): note for note in notes if note.keyword == "component"
        }

    def options_of(self, component: str, options_type: type) -> dict[str, Any]:
        """Return the values noted for a component, by the name of their field in its options."""
        note = self._by_component.get(component)
        if note is None:
            return {}
        return {
            option.name: option.parse(note.values[option.dashed], option.dashed)
            for option in settings_of(options_type).values()
            if option.dashed in note.values and option.kind in (bool, int, float)
        }


def _provenance(notes: Sequence[ConfigLine]) -> dict[str, int]:
    """Return the numbers of the `model` note, having checked and removed its version."""
    note = next((note for note in notes if note.keyword == "model"), None)
    if note is None:
        return {}
    with located(note.place):
        numbers = {key: parse_scalar(text, int, key) for key, text in note.values.items()}
        if numbers.pop("version", NOTES_VERSION) > NOTES_VERSION:
            raise InputError("a newer nnetbuild wrote this model; upgrade to read it")
    return numbers


def note_lines(network: Network) -> list[str]:
    """Return the comment lines for a network. One with nothing beyond Kaldi's fields has none."""
    component_lines = []
    for name, component in network.components.items():
        for path, module in component.named_modules():  # Itself, and any parts of a composite.
            options = module.extension_options() if isinstance(module, Component) else {}
            if options:
                full_name = f"{name}/{path}" if path else name
                component_lines.append(_line("component", {"name": full_name, **options}))
    if not component_lines and not network.provenance:
        return []
    return [_line("model", {"version": NOTES_VERSION, **network.provenance}), *component_lines]


def _line(keyword: str, values: Mapping[str, object]) -> str:
    pairs = (f"{key.replace('_', '-')}={value}" for key, value in values.items())
    return f"{_PREFIX}{keyword} {' '.join(pairs)}"
