"""Estimating the files that a config names and that do not exist: LDA and the prior scale."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from nnetbuild.arrays import Array
from nnetbuild.config.descriptors import Descriptor
from nnetbuild.data.batches import NO_LABEL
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
from nnetbuild.train.training_data import TrainingData

log = logging.getLogger(__name__)

_LDA_FRAMES = 1_000_000
_LDA_CHUNKS = 128  # In one minibatch.
_SUFFIXES = {"matrix": ".mat", "scales": ".vec"}
_LONGEST_NAME = 200  # That a message quotes in full.


def estimate_missing(
    network: Network, missing: Mapping[str, MissingFile], data: TrainingData, directory: Path
) -> None:
    """Fill the components in, earlier layers first, and write each one's file in `directory`."""
    nodes = network.graph.nodes
    users = filter(None, (node_of(component, nodes) for component in missing))
    written = set()
    for node in sorted(users, key=lambda node: len(upstream(nodes, [node.name]))):
        file = missing[node.component]
        estimate = _fill_in_scales if file.option == "scales" else _fill_in_lda
        with located(file.line.place, f"component {quoted(node.component)}"):
            value = estimate(network, node, file, data)

        name = Path(file.file).name
        suffix = _SUFFIXES[file.option]
        if name in written or not name.endswith(suffix):
            name = node.component + suffix
        written.add(name)
        _write_array(value, directory / name)
        log.info("%s does not exist; estimated it as %s", file.file, directory / name)


def _write_array(value: Array, path: Path) -> None:
    with writing_object(path) as writer:
        if value.ndim == 2:
            writer.matrix(value)
        else:
            writer.vector(value)


def _pdf_counts(data: TrainingData) -> Array:
    """Return the aligned frames of each pdf. Without alignments, there are no pdfs to count."""
    alignments = data.objective.alignments
    return alignments.pdf_counts if alignments else np.zeros(0)


def _fill_in_scales(
    network: Network, node: ComponentNode, file: MissingFile, data: TrainingData
) -> Array:
    """Give a node's component the scale before the softmax, (pdfs,), and return it."""
    component = network.components[node.component]
    counts = _pdf_counts(data)
    if component.input_dim != len(counts):
        raise InputError(
            f"the scales file {quoted(file.file, _LONGEST_NAME)} does not exist. Training "
            f"estimates only the scales of the {len(counts)} pdfs, and this input has dimension "
            f"{component.input_dim}"
        )
    scales = presoftmax_scale(counts)
    component.load_state_dict({"factors": torch.from_numpy(scales)})
    return scales


def _fill_in_lda(
    network: Network, node: ComponentNode, file: MissingFile, data: TrainingData
) -> Array:
    """Give a node's component an LDA matrix, (output dim, input dim + 1), and return it."""
    if "lda" not in Path(file.file).name.lower():
        log.warning(
            "%s: there is no file %s, so an LDA matrix takes its place; if that is not meant, "
            "correct the name",
            file.line.place,
            quoted(file.file, _LONGEST_NAME),
        )
    component = network.components[node.component]
    if component.output_dim > component.input_dim:
        raise InputError("LDA cannot have an output-dim above its input's dimension")
    delay = file.transform.delay if file.transform else 0
    delayed = Descriptor(tuple(part.shifted(delay) for part in node.input.parts))
    front = _front_of(network, replace(node, input=delayed))
    matrix = _lda_statistics(front, component.input_dim, data).transform(component.output_dim)
    component.load_state_dict(split_bias(torch.from_numpy(matrix)))  # type: ignore[arg-type]
    return matrix


def _lda_statistics(front: Network, dim: int, data: TrainingData) -> LdaStatistics:
    """Gather the outputs of `front` by pdf. Without alignments, all frames are one class."""
    num_pdfs = len(_pdf_counts(data))
    statistics = LdaStatistics(max(num_pdfs, 1), dim)
    batches = replace(data.batches_for(front), masking=Masking(), batch_size=_LDA_CHUNKS)
    with measuring_batch_norm(front):
        for batch in batches.epoch(seed=0, epoch=0):
            labels = batch.labels.T
            if not num_pdfs:
                for column, span in enumerate(batch.spans):
                    labels[: span.length, column] = 0
            outputs = feed(front, batch, batches.shape, torch.device("cpu"))[0].numpy()
            is_labelled = labels != NO_LABEL
            statistics.add(outputs[is_labelled], labels[is_labelled])
            if statistics.counts.sum() >= _LDA_FRAMES:
                break
    if not np.any(statistics.counts):
        raise InputError("there are no labelled frames to estimate its matrix from")
    return statistics


def _front_of(network: Network, node: ComponentNode) -> Network:
    """Return a copy of the layers before a node, with the node's input as its output."""
    draft = Draft(network)
    draft.remove_nodes(draft.outputs)
    name = network.graph.main_output
    draft.nodes[name] = OutputNode(name, node.place, node.input, "linear")
    draft.remove_orphan_nodes()
    draft.remove_orphan_components()
    draft.components = copy.deepcopy(draft.components)
    return draft.build(node.place.path)
