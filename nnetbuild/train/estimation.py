"""Estimating the files that a config names and that do not exist: LDA and the prior scale."""

import copy
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnetbuild.arrays import Array
from nnetbuild.config.descriptors import Descriptor
from nnetbuild.data.batches import NO_LABEL, Batches
from nnetbuild.data.masking import Masking
from nnetbuild.errors import InputError, located, quoted
from nnetbuild.io.objects import writing_object
from nnetbuild.nnet.components.base import split_bias
from nnetbuild.nnet.edit.draft import Draft, upstream
from nnetbuild.nnet.graph.nodes import ComponentNode, OutputNode
from nnetbuild.nnet.missing_files import MissingFile, node_of
from nnetbuild.nnet.network import Network
from nnetbuild.train.averaging import measuring_batch_norm
from nnetbuild.train.feeding import feed
from nnetbuild.train.lda import LdaStatistics
from nnetbuild.train.priors import presoftmax_scale

log = logging.getLogger(__name__)

_LDA_FRAMES = 1_000_000
_LDA_CHUNKS = 128  # In one minibatch.
_SUFFIXES = {"matrix": ".mat", "scales": ".vec"}


def estimate_missing(
    network: Network,
    missing: Mapping[str, MissingFile],
    batches_for: Callable[[Network], Batches[Any]],
    pdf_counts: Array,
    directory: Path,
) -> None:
    """Fill the components in, earlier layers first, and write each one's file in `directory`."""
    nodes = network.graph.nodes
    users = [node for name in missing if (node := node_of(name, nodes))]
    written = set()
    for node in sorted(users, key=lambda node: len(upstream(nodes, [node.name]))):
        file, component = missing[node.component], network.components[node.component]
        name, suffix = Path(file.file).name, _SUFFIXES[file.option]
        if name in written or not name.endswith(suffix):
            name = node.component + suffix
        written.add(name)
        with located(file.line.place, f"component {quoted(node.component)}"):
            if file.option == "scales":
                value = _prior_scale(file, component.input_dim, pdf_counts)
                component.load_state_dict({"factors": torch.from_numpy(value)})
            else:
                _announce_lda(file)
                if component.output_dim > component.input_dim:
                    raise InputError("LDA cannot have an output-dim above its input's dimension")
                delay = file.transform.delay if file.transform else 0
                delayed = Descriptor(tuple(part.shifted(delay) for part in node.input.parts))
                statistics = _lda_statistics(
                    network, replace(node, input=delayed), batches_for, len(pdf_counts)
                )
                value = statistics.transform(component.output_dim)
                component.load_state_dict(split_bias(torch.from_numpy(value)))  # type: ignore[arg-type]
        with writing_object(directory / name) as writer:
            (writer.matrix if value.ndim == 2 else writer.vector)(value)
        log.info("%s does not exist; estimated it as %s", file.file, directory / name)


def _announce_lda(file: MissingFile) -> None:
    if "lda" not in Path(file.file).name.lower():
        log.warning(
            "%s: there is no file %s, so an LDA matrix takes its place; if that is not meant, "
            "correct the name",
            *(file.line.place, quoted(file.file, 200)),
        )


def _prior_scale(file: MissingFile, dim: int, pdf_counts: Array) -> Array:
    if dim != len(pdf_counts):
        raise InputError(
            f"the scales file {quoted(file.file, 200)} does not exist. Training estimates only "
            f"the scales of the {len(pdf_counts)} pdfs, and this input has dimension {dim}"
        )
    return presoftmax_scale(pdf_counts)


def _lda_statistics(
    network: Network,
    node: ComponentNode,
    batches_for: Callable[[Network], Batches[Any]],
    classes: int,
) -> LdaStatistics:
    front = _front_of(network, node)
    batches = replace(batches_for(front), masking=Masking(), batch_size=_LDA_CHUNKS)
    statistics = LdaStatistics(max(classes, 1), network.components[node.component].input_dim)
    with measuring_batch_norm(front):
        for batch in batches.epoch(0, 0):
            labels = batch.labels.T
            for column, span in enumerate(() if classes else batch.spans):
                labels[: span.length, column] = 0  # Without alignments, all frames are one class.
            rows = feed(front, batch, batches, torch.device("cpu"))[0].numpy()
            statistics.add(rows[labels != NO_LABEL], labels[labels != NO_LABEL])
            if statistics.counts.sum() >= _LDA_FRAMES:
                break
    if not np.any(statistics.counts):
        raise InputError("there are no labelled frames to estimate its matrix from")
    return statistics


def _front_of(network: Network, node: ComponentNode) -> Network:
    """A copy of the layers before a node, with the node's input as its output."""
    draft = Draft(network)
    draft.remove_nodes(draft.outputs)
    name = network.graph.main_output
    draft.nodes[name] = OutputNode(name, node.place, node.input, "linear")
    draft.remove_orphan_nodes()
    draft.remove_orphan_components()
    draft.components = copy.deepcopy(draft.components)
    return draft.build(node.place.path)
