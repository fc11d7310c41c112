"""Kaldi's `.raw` and `.mdl` formats.

A `.raw` file is the network: its node lines as text, a blank line, and then its components.
A `.mdl` file has a transition model before that, and the context and the priors after it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.config.lines import NAME, parse_lines
from nnetbuild.errors import InputError, quoted
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.reader import Reader
from nnetbuild.io.text import Place
from nnetbuild.io.writer import Writer
from nnetbuild.nnet.builder import Builder
from nnetbuild.nnet.components.base import Component, component_type
from nnetbuild.nnet.components.composite import CompositeComponent, part_type
from nnetbuild.nnet.components.layout import read_record, write_record
from nnetbuild.nnet.files.notes import Notes, note_lines
from nnetbuild.nnet.graph.nodes import NODE_LINES
from nnetbuild.nnet.network import Network


def read_model(reader: Reader) -> Network:
    """Read a network in either format, binary or text, with any transition model and priors."""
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
        network.transitions = transitions
        network.priors = _read_priors(reader)
    return network


def _read_priors(reader: Reader) -> Array | None:
    reader.expect("<Priors>")
    priors = reader.vector()
    if not ((priors >= 0) & np.isfinite(priors)).all():
        raise reader.error("the priors are not probabilities")
    return priors if priors.size else None


def _read_network(reader: Reader) -> Network:
    reader.expect("<Nnet3>")
    reader.line()  # The rest of line 1.
    texts = iter(reader.line, "")  # Up to the blank line.
    header = [(Place(reader.name, number), text) for number, text in enumerate(texts, start=2)]
    node_lines = parse_lines(header, {})
    notes = Notes(header)
    for line in node_lines:
        if line.keyword not in NODE_LINES:
            raise InputError(f"expected a node, found {quoted(line.keyword)}", line.place)

    builder = Builder()
    builder.apply(node_lines, Path())
    builder.components.update(_read_components(reader, notes))
    reader.expect("</Nnet3>")
    reader.subject = ""
    network = builder.build(reader.name)
    network.provenance = notes.provenance
    return network


def _read_components(reader: Reader, notes: Notes) -> dict[str, Component[Any]]:
    components: dict[str, Component[Any]] = {}
    reader.expect("<NumComponents>")
    for _ in range(reader.size()):
        reader.expect("<ComponentName>")
        name = reader.token()
        reader.subject = f"component {quoted(name)}"
        if name in components or not NAME.fullmatch(name):
            raise reader.error("this name is repeated or is not valid")
        try:
            components[name] = _read_component(reader, name, notes)
        except InputError as error:
            raise (error if error.where else reader.error(error.problem)) from None
        reader.subject = f"after component {quoted(name)}"
    return components


def _read_component(
    reader: Reader,
    name: str,
    notes: Notes,
    class_named: Callable[[str], type[Component[Any]]] = component_type,
) -> Component[Any]:
    """Read a component from its opening tag to its closing tag."""
    component_class = class_named(reader.token().strip("<>"))
    record = read_record(reader, component_class.layout)
    if component_class is CompositeComponent:
        record["parts"] = [
            _read_component(reader, f"{name}/component{index + 1}", notes, part_type)
            for index in range(record["num_components"])
        ]
    # Old versions of Kaldi close NaturalGradientAffineComponent with its opening tag.
    if not reader.accept(f"<{component_class.__name__}>"):
        reader.expect(f"</{component_class.__name__}>")
    record.update(notes.options_of(name, component_class.options_type))
    return component_class.from_record(record)


def write_model(network: Network, writer: Writer, *, raw: bool = False) -> None:
    """Write a `.mdl` file, or a `.raw` one if `raw` is set or there is no transition model."""
    transitions = None if raw else network.transitions
    writer.start_object()
    if transitions:
        transitions.write(writer)
    _write_network(writer, network)
    if transitions:
        writer.token("<LeftContext>")
        writer.integer(network.left_context)
        writer.token("<RightContext>")
        writer.integer(network.right_context)
        writer.token("<Priors>")
        writer.vector(np.zeros(0) if network.priors is None else network.priors)


def _write_network(writer: Writer, network: Network) -> None:
    node_lines = [str(node) for node in network.graph.nodes.values()]
    header = "\n".join(["<Nnet3> ", *node_lines, *note_lines(network)])
    writer.raw(f"{header}\n\n".encode())
    writer.token("<NumComponents>")
    writer.integer(len(network.components))
    writer.newline()
    for name, component in network.components.items():
        writer.token(f"<ComponentName> {name}")
        _write_component(writer, component)
        writer.newline()
    writer.token("</Nnet3>")


def _write_component(writer: Writer, component: Component[Any]) -> None:
    writer.token(f"<{component.type_name}>")
    write_record(writer, component.layout, component.to_record())
    if isinstance(component, CompositeComponent):
        for part in component.parts.values():
            _write_component(writer, part)
    writer.token(f"</{component.type_name}>")
