"""Loading and saving networks."""

import codecs
import io
import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from nnetbuild.config.lines import ConfigLine, parse_lines
from nnetbuild.errors import InputError
from nnetbuild.io.reader import Reader
from nnetbuild.io.safetensors import CHECKPOINT_MODEL, is_safetensors, read_tensor_bytes
from nnetbuild.io.streams import open_input, open_output
from nnetbuild.io.text import decode_lines
from nnetbuild.io.writer import Writer
from nnetbuild.nnet.builder import Builder
from nnetbuild.nnet.edit.draft import keep_acoustic_model
from nnetbuild.nnet.files.model_format import read_model, write_model
from nnetbuild.nnet.missing_files import MissingFile
from nnetbuild.nnet.network import Network
from nnetbuild.xconfig.expansion import expand, is_xconfig
from nnetbuild.xconfig.files import with_matrices_in

log = logging.getLogger(__name__)

Source = str | os.PathLike[str]  # A string may be one of Kaldi's names for a stream or a command.


_BYTES_TO_PEEK = 64
_BINARY_MARK = b"\0B"  # What Kaldi's binary files start with.


def load(source: Source, *more: Source, variables: Mapping[str, object] | None = None) -> Network:
    """Read a config, an xconfig, a Kaldi model (binary or text) or a checkpoint.

    `more` are configs to apply on top, in order. `variables` fills in `$name` in configs. New
    weights come from torch's global generator. Like any new module, the network is in training
    mode: call `eval()` before inference.
    """
    return read_network([source, *more], variables or {})


def save(network: Network, path: Source, *, binary: bool = True, raw: bool = False) -> None:
    """Write Kaldi's format, with any transition model and priors unless `raw` is set."""
    for node in network.graph.nodes.values():
        objections = {part.kaldi_objection() for part in node.input.parts} - {None}
        for objection in objections:
            log.warning("%s: Kaldi cannot run this model: node '%s' %s", path, node.name, objection)
    with open_output(_extended_name(path)) as stream:
        write_model(network, Writer(stream, binary), raw=raw)


def model_bytes(network: Network) -> bytes:
    """Return the contents of the binary model file that `save` would write."""
    stream = io.BytesIO()
    write_model(network, Writer(stream, binary=True))
    return stream.getvalue()


def read_network(
    sources: Sequence[Source],
    variables: Mapping[str, object],
    *,
    allocate: bool = True,
    allow_missing: bool = False,
) -> Network:
    """Return the network of `assemble`, with its model's transitions and priors if they fit."""
    network, model, _ = assemble(sources, variables, allocate=allocate, allow_missing=allow_missing)
    if model and model is not network:
        keep_acoustic_model(model, network, sources[-1])
    return network


class Assembly(NamedTuple):
    """A network that was put together from files, and what it came from."""

    network: Network
    model: Network | None  # What the first file held, if it was a model.
    missing: dict[str, MissingFile]  # By component.


def assemble(
    sources: Sequence[Source],
    variables: Mapping[str, object],
    *,
    allocate: bool = True,
    allow_missing: bool = False,
) -> Assembly:
    """Apply configs and xconfigs in order, on top of the first source if that is a model.

    Without `allocate`, new components get no memory, so the network can only be described. With
    `allow_missing`, a fixed affine or scale whose file does not exist is an identity.
    """
    builder = Builder(allow_missing=allow_missing)
    model = None
    for position, source in enumerate(sources):
        name = os.fspath(source)
        with open_input(_extended_name(source)) as stream:
            if reader := _model_reader(stream, name):
                if position > 0:
                    raise InputError("only the first file can be a model; give configs after", name)
                model = read_model(reader)
                builder.nodes.update(model.graph.nodes)
                builder.components.update(model.components)
                continue
            lines = parse_lines(decode_lines(stream, name), variables)
        if not lines:
            raise InputError("the file is empty; a network needs input and output nodes", name)
        if is_xconfig(lines):
            _apply_xconfig(builder, lines, name, describes_only=not allocate)
        else:
            builder.apply(lines, Path(name).parent)
    if model and len(sources) == 1:
        return Assembly(network=model, model=model, missing={})
    network = builder.build(os.fspath(sources[-1]), allocate=allocate)
    return Assembly(network, model, builder.missing)


def _extended_name(source: Source) -> str | Path:
    """Return any other kind of path as a `Path`, because its text could be taken for a command."""
    return source if isinstance(source, str | Path) else Path(source)


def _apply_xconfig(
    builder: Builder, lines: Sequence[ConfigLine], name: str, *, describes_only: bool
) -> None:
    """Add an xconfig's layers, which may read the nodes that the builder already has."""
    existing_dims = None
    if builder.nodes:
        graph = builder.build(name, allocate=False).graph
        existing_dims = {node: graph.dims[node] for node in graph.nodes}
    expansion = expand(lines, existing_dims)
    builder.transforms |= expansion.transforms
    # An xconfig gives its LDA matrix's size, so describing the network needs no such file.
    builder.allow_missing |= describes_only
    with tempfile.TemporaryDirectory() as scratch:
        expansion = with_matrices_in(expansion, Path(scratch), absolute=True)
        builder.apply(expansion.lines, Path(name).parent)


def _model_reader(stream: BinaryIO, name: str) -> Reader | None:
    """Return a reader of the model or checkpoint in a stream, or None if it holds a config."""
    head = cast(io.BufferedReader, stream).peek(_BYTES_TO_PEEK)
    starts_with_token = head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"<")
    if head.startswith(_BINARY_MARK) or starts_with_token:
        return Reader(stream, name)
    if is_safetensors(head):
        return Reader(io.BytesIO(read_tensor_bytes(Path(name), CHECKPOINT_MODEL)), name)
    return None


def is_config(path: Path) -> bool:
    """Whether a file is a config or an xconfig, and not a model or a checkpoint."""
    with open_input(path) as stream:
        return _model_reader(stream, str(path)) is None
