"""The commands `info`, `init`, `expand` and `copy`."""

import json
import os
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from nnetbuild.cli.arguments import variables_of
from nnetbuild.config.lines import parse_lines
from nnetbuild.errors import InputError
from nnetbuild.io.atomic import write_bytes
from nnetbuild.io.safetensors import is_safetensors
from nnetbuild.io.text import read_lines
from nnetbuild.nnet.edit.directives import apply_edits, parse_edits, read_edits
from nnetbuild.nnet.edit.for_kaldi import for_kaldi
from nnetbuild.nnet.files.sources import is_config, load, read_network, save
from nnetbuild.nnet.summary import summarize
from nnetbuild.report.drawing import dot_lines
from nnetbuild.train.checkpoints import read_checkpoint
from nnetbuild.xconfig.expansion import expand, is_xconfig
from nnetbuild.xconfig.files import with_matrices_in

_COUNTS = ("epoch", "step", "frames", "workers", "accumulation", "effective_batch")


def run_info(arguments: Namespace) -> None:
    facts = summarize(read_network([arguments.net], variables_of(arguments), allocate=False))
    nodes = facts.pop("nodes")
    if arguments.dot:
        if arguments.json:
            raise InputError("give --dot or --json, not both")
        print(*dot_lines(nodes), sep="\n")
        return
    if os.path.isfile(arguments.net):
        with open(arguments.net, "rb") as file:
            if is_safetensors(file.read(16)):
                progress = asdict(read_checkpoint(Path(arguments.net), with_tensors=False).progress)
                facts |= {name: progress[name] for name in (*_COUNTS, "held_out_objective")}
    if arguments.json:
        print(json.dumps(facts | {"nodes": nodes}, indent=2))
        return
    _print_table(nodes)
    print()
    for name, value in facts.items():
        if isinstance(value, dict):
            value = ", ".join(f"{node} ({dim})" for node, dim in value.items())
        if value is not None:
            print(f"{name.replace('_', '-')}: {value}")


def _print_table(nodes: list[Mapping[str, Any]]) -> None:
    rows = [("node", "type", "dim", "shape", "context", "parameters", "")]
    for node in nodes:
        rows.append(
            (
                node["name"],
                node["type"].removesuffix("Component"),
                str(node["dim"]),
                " ".join(f"{axis}={size}" for axis, size in (node["shape"] or {}).items()),
                f"{-node['left_context']}..{node['right_context']}",
                f"{node['num_parameters']:,}" if node["num_parameters"] else "",
                {True: "once along time", False: "on each window", None: ""}[
                    node.get("along_time")
                ],
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, "<<><>><", widths, strict=True)
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip())


def _refuse_to_replace_config(out: str) -> None:
    if os.path.isfile(out) and is_config(Path(out)) and b" name=" in Path(out).read_bytes():
        raise InputError("this config would be overwritten; name the model to write last", out)


def run_init(arguments: Namespace) -> None:
    _refuse_to_replace_config(arguments.out)
    torch.manual_seed(arguments.seed or 0)
    network = load(*arguments.nets, variables=variables_of(arguments))
    save(network, arguments.out, binary=arguments.binary)


def run_expand(arguments: Namespace) -> None:
    variables = variables_of(arguments)
    read_network([arguments.xconfig], variables, allocate=False)  # Finds mistakes before writing.
    lines = parse_lines(read_lines(arguments.xconfig), variables)
    if not is_xconfig(lines):
        raise InputError("this is a config already, and no xconfig", arguments.xconfig)
    expansion = with_matrices_in(expand(lines), arguments.dir, absolute=False)
    write_bytes(arguments.dir / "final.config", expansion.text().encode())


def run_copy(arguments: Namespace) -> None:
    _refuse_to_replace_config(arguments.out)
    edits = []
    if (rate := arguments.learning_rate) is not None:
        edits += parse_edits(f"set-learning-rate learning-rate={rate}", "--learning-rate")
    if arguments.edits_config:
        edits += read_edits(arguments.edits_config)
    edits += parse_edits(arguments.edits or "", "--edits")
    torch.manual_seed(arguments.seed or 0)  # A config has no weights yet.
    configs = [arguments.nnet_config] if arguments.nnet_config else []
    network = load(arguments.model, *configs, variables=variables_of(arguments))
    network = apply_edits(network, edits)
    if arguments.for_kaldi:
        network = for_kaldi(network, arguments.model)
    save(network, arguments.out, binary=arguments.binary, raw=arguments.raw)
