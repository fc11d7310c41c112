"""The commands `info`, `init`, `expand` and `copy`."""

import json
import os
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from nnetbuild.cli.arguments import variables_of
from nnetbuild.cli.models import network_named
from nnetbuild.config.lines import parse_lines
from nnetbuild.errors import InputError
from nnetbuild.io.atomic import write_bytes
from nnetbuild.io.safetensors import is_safetensors
from nnetbuild.io.text import read_lines
from nnetbuild.nnet.edit.directives import apply_edits, parse_edits, read_edits
from nnetbuild.nnet.edit.for_kaldi import for_kaldi
from nnetbuild.nnet.files.sources import is_config, load, read_network, save
from nnetbuild.nnet.summary import summarize
from nnetbuild.report.drawing import NodeFacts, dot_lines, parameters_text, shape_text
from nnetbuild.train.checkpoints import read_checkpoint
from nnetbuild.xconfig.expansion import expand, is_xconfig
from nnetbuild.xconfig.files import with_matrices_in

_CHECKPOINT_FACTS = (
    "epoch",
    "step",
    "frames",
    "workers",
    "accumulation",
    "effective_batch",
    "held_out_objective",
)
_HEAD_BYTES = 16  # Enough to tell a checkpoint from a model.
# The headings of the table of nodes, and how each column is aligned.
_COLUMNS = {
    "node": "<",
    "type": "<",
    "dim": ">",
    "shape": "<",
    "context": ">",
    "parameters": ">",
    "": "<",
}
_HOW_COMPUTED = {True: "once along time", False: "on each window", None: ""}


def run_info(arguments: Namespace) -> None:
    """Describe a network and each of its nodes, as a table, as JSON or for Graphviz."""
    arguments.net = network_named(arguments.net)
    facts = summarize(read_network([arguments.net], variables_of(arguments), allocate=False))
    nodes = facts.pop("nodes")
    if arguments.dot and arguments.json:
        raise InputError("give --dot or --json, not both")
    if arguments.dot:
        print("\n".join(dot_lines(nodes)))
        return
    facts |= _checkpoint_facts(arguments.net)
    if arguments.json:
        print(json.dumps(facts | {"nodes": nodes}, indent=2))
        return
    _print_table(nodes)
    print()
    _print_facts(facts)


def _checkpoint_facts(net: str) -> dict[str, Any]:
    """Return how far training had come, or nothing if `net` is not a checkpoint."""
    if not os.path.isfile(net):
        return {}
    with open(net, "rb") as file:
        if not is_safetensors(file.read(_HEAD_BYTES)):
            return {}
    progress = asdict(read_checkpoint(Path(net), with_tensors=False).progress)
    return {name: progress[name] for name in _CHECKPOINT_FACTS}


def _print_facts(facts: Mapping[str, Any]) -> None:
    for name, value in facts.items():
        if isinstance(value, dict):
            value = ", ".join(f"{node} ({dim})" for node, dim in value.items())
        if value is not None:
            print(f"{name.replace('_', '-')}: {value}")


def _print_table(nodes: Sequence[NodeFacts]) -> None:
    rows = [list(_COLUMNS), *map(_cells_of, nodes)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, _COLUMNS.values(), widths, strict=True)
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip())


def _cells_of(node: NodeFacts) -> list[str]:
    return [
        node["name"],
        node["type"].removesuffix("Component"),
        str(node["dim"]),
        shape_text(node),
        f"{-node['left_context']}..{node['right_context']}",
        parameters_text(node),
        _HOW_COMPUTED[node.get("along_time")],
    ]


def _refuse_to_replace_config(out: str) -> None:
    """Protect a config that is taken for the output, because the output was left out."""
    if os.path.isfile(out) and is_config(Path(out)) and b" name=" in Path(out).read_bytes():
        raise InputError("this config would be overwritten; name the model to write last", out)


def run_init(arguments: Namespace) -> None:
    """Write a model with new random weights, from configs."""
    _refuse_to_replace_config(arguments.out)
    torch.manual_seed(arguments.seed or 0)
    network = load(*map(network_named, arguments.nets), variables=variables_of(arguments))
    save(network, arguments.out, binary=arguments.binary)


def run_expand(arguments: Namespace) -> None:
    """Write the config that an xconfig stands for, and the matrices that it names."""
    variables = variables_of(arguments)
    read_network([arguments.xconfig], variables, allocate=False)  # Finds mistakes before writing.
    lines = parse_lines(read_lines(arguments.xconfig), variables)
    if not is_xconfig(lines):
        raise InputError("this is a config already, and no xconfig", arguments.xconfig)
    expansion = with_matrices_in(expand(lines), arguments.dir, absolute=False)
    write_bytes(arguments.dir / "final.config", expansion.text().encode())


def run_copy(arguments: Namespace) -> None:
    """Copy a model, adding a config and applying edits on the way."""
    _refuse_to_replace_config(arguments.out)
    edits = []
    if arguments.learning_rate is not None:
        directive = f"set-learning-rate learning-rate={arguments.learning_rate}"
        edits += parse_edits(directive, "--learning-rate")
    if arguments.edits_config:
        edits += read_edits(arguments.edits_config)
    edits += parse_edits(arguments.edits or "", "--edits")
    torch.manual_seed(arguments.seed or 0)  # A config has no weights yet.
    configs = [arguments.nnet_config] if arguments.nnet_config else []
    network = load(network_named(arguments.model), *configs, variables=variables_of(arguments))
    network = apply_edits(network, edits)
    if arguments.for_kaldi:
        network = for_kaldi(network, arguments.model)
    save(network, arguments.out, binary=arguments.binary, raw=arguments.raw)
