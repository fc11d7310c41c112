"""Kaldi's `.raw` and `.mdl` formats.

What Kaldi has no field for goes in comment lines among the node lines, which Kaldi skips:

    #nnetbuild model version=1 epoch=3 step=1200
    #nnetbuild component name=conv1 use-natural-gradient=true
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nnetbuild.config.lines import NAME, ConfigLine, parse_lines
from nnetbuild.errors import InputError, located, quoted
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.reader import Reader
from nnetbuild.io.text import Place
from nnetbuild.io.writer import Writer
from nnetbuild.nnet.builder import Builder
from nnetbuild.nnet.components.base import Component, component_type
from nnetbuild.nnet.components.composite import CompositeComponent, part_type
from nnetbuild.nnet.components.layout import read_record, write_record
from nnetbuild.nnet.graph.nodes import NODE_LINES
from nnetbuild.nnet.network import Network
from nnetbuild.settings import parse_scalar, settings_of

NOTES_VERSION = 1
_NOTE = "#nnetbuild "


def read_model(reader: Reader) -> Network:
    reader.start_object()
    transitions = None
    if reader.peek_token() == "<TransitionModel>":
        reader.subject = "the transition model"
        transitions = TransitionModel.read(reader)
        reader.subject = ""
    if reader.peek_token() == "<DIMENSION>":
        raise InputError("this is a GMM, not a neural network", reader.name)
    network = _read_network(reader)
    if transitions:
        for token in ("<LeftContext>", "<RightContext>"):  # The graph gives both.
            reader.expect(token)
            reader.integer()
        reader.expect("<Priors>")
        priors = reader.vector()
        if not ((priors >= 0) & np.isfinite(priors)).all():
            raise reader.error("the priors are not probabilities")
        network.transitions, network.priors = transitions, priors if priors.size else None
    return network


def _read_network(reader: Reader) -> Network:
    reader.expect("<Nnet3>")
    reader.line()
    header = [(Place(reader.name, n), text) for n, text in enumerate(iter(reader.line, ""), 2)]
    lines = parse_lines(header, {})
    notes = parse_lines([(p, t.removeprefix(_NOTE)) for p, t in header if t.startswith(_NOTE)], {})
    provenance = _provenance(notes)
    extensions = {note.values.get("name"): note for note in notes if note.keyword == "component"}
    for line in lines:
        if line.keyword not in NODE_LINES:
            raise InputError(f"expected a node, found {quoted(line.keyword)}", line.place)

    builder = Builder()
    builder.apply(lines, Path())
    reader.expect("<NumComponents>")
    for _ in range(reader.size()):
        reader.expect("<ComponentName>")
        name = reader.token()
        reader.subject = f"component {quoted(name)}"
        if name in builder.components or not NAME.fullmatch(name):
            raise reader.error("this name is repeated or is not valid")
        try:
            builder.components[name] = _read_component(reader, name, extensions)
        except InputError as error:
            raise (error if error.where else reader.error(error.problem)) from None
        reader.subject = f"after component {quoted(name)}"
    reader.expect("</Nnet3>")
    reader.subject = ""
    network = builder.build(reader.name)
    network.provenance = provenance
    return network


def _provenance(notes: list[ConfigLine]) -> dict[str, int]:
    for note in notes:
        if note.keyword == "model":
            with located(note.place):
                numbers = {key: parse_scalar(text, int, key) for key, text in note.values.items()}
                if numbers.pop("version", NOTES_VERSION) > NOTES_VERSION:
                    raise InputError("a newer nnetbuild wrote this model; upgrade to read it")
            return numbers
    return {}


def _read_component(
    reader: Reader,
    name: str,
    extensions: Mapping[str | None, ConfigLine],
    type_of: Callable[[str], type[Component[Any]]] = component_type,
) -> Component[Any]:
    cls, extension = type_of(reader.token().strip("<>")), extensions.get(name)
    record = read_record(reader, cls.layout)
    if cls is CompositeComponent:
        record["parts"] = [
            _read_component(reader, f"{name}/component{index + 1}", extensions, part_type)
            for index in range(record["num_components"])
        ]
    # Kaldi once closed NaturalGradientAffineComponent with its opening tag.
    if not reader.accept(f"<{cls.__name__}>"):
        reader.expect(f"</{cls.__name__}>")
    for option in settings_of(cls.options_type).values():
        if extension and option.dashed in extension.values and option.kind in (bool, int, float):
            record[option.name] = option.parse(extension.values[option.dashed], option.dashed)
    return cls.from_record(record)


def write_model(network: Network, writer: Writer, *, raw: bool = False) -> None:
    transitions = None if raw else network.transitions
    writer.start_object()
    if transitions:
        transitions.write(writer)
    lines = ["<Nnet3> ", *map(str, network.graph.nodes.values()), *_notes(network), "", ""]
    writer.raw("\n".join(lines).encode())
    writer.token("<NumComponents>")
    writer.integer(len(network.components))
    writer.newline()
    for name, component in network.components.items():
        writer.token(f"<ComponentName> {name}")
        _write_component(writer, component)
        writer.newline()
    writer.token("</Nnet3>")
    if transitions:
        writer.token("<LeftContext>")
        writer.integer(network.left_context)
        writer.token("<RightContext>")
        writer.integer(network.right_context)
        writer.token("<Priors>")
        writer.vector(np.zeros(0) if network.priors is None else network.priors)


def _write_component(writer: Writer, component: Component[Any]) -> None:
    writer.token(f"<{component.type_name}>")
    write_record(writer, component.layout, component.to_record())
    if isinstance(component, CompositeComponent):
        for part in component.parts.values():
            _write_component(writer, part)
    writer.token(f"</{component.type_name}>")


def _notes(network: Network) -> Iterator[str]:
    def note(keyword: str, values: Mapping[str, object]) -> str:
        pairs = (f"{key.replace('_', '-')}={value}" for key, value in values.items())
        return f"{_NOTE}{keyword} {' '.join(pairs)}"

    extended = {
        f"{name}/{path}" if path else name: options
        for name, component in network.components.items()
        for path, part in component.named_modules()
        if isinstance(part, Component) and (options := part.extension_options())
    }
    if extended or network.provenance:
        yield note("model", {"version": NOTES_VERSION, **network.provenance})
    for name, options in extended.items():
        yield note("component", {"name": name, **options})
