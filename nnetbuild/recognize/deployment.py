"""Exporting a model directory as one that Vosk and Kaldi's online decoder load."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from nnetbuild.errors import InputError, located, quoted
from nnetbuild.features.ivector.tables import IVECTOR_NODE, Ivectors
from nnetbuild.features.online_cmvn import OnlineCmvnOptions, OnlineNormalization
from nnetbuild.io.atomic import new_directory
from nnetbuild.model_dir.directory import ModelDirectory, copy_if_present
from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.model_dir.vosk_writing import VoskWriter
from nnetbuild.model_dir.word_boundaries import positions_of
from nnetbuild.nnet.edit.for_kaldi import for_kaldi
from nnetbuild.nnet.files.sources import load, save
from nnetbuild.nnet.network import Network
from nnetbuild.recognize.acoustic_model import NetworkModel
from nnetbuild.recognize.recognizer import Recognizer
from nnetbuild.recognize.rescoring import Rescorer, Rescoring, own_rescoring
from nnetbuild.recognize.streaming_model import why_it_cannot_stream

log = logging.getLogger(__name__)

_VOSK_SUBSAMPLING = 3  # Vosk takes both for granted, in words' times and in silence weighting.
_VOSK_FRAME_SECONDS = 0.03
_VOSK_CMVN = OnlineCmvnOptions()


@dataclass(frozen=True, kw_only=True)
class ExportJob:
    """Which model to export, with what, and where to."""

    model: ModelDirectory
    directory: Path
    graph: Path | None = None  # In place of the model's own.
    rescoring: Rescoring | None = None  # Likewise.


def export_for_vosk(job: ExportJob) -> None:
    """Write the directory, whole or not at all. A model that Vosk would misread is refused."""
    source = job.model
    graph = GraphDirectory(job.graph or source.files.graph)
    if not graph.root.is_dir():
        raise InputError("there is no such directory; give --graph, or make one", graph.root)
    recognizer = Recognizer(source, graph, torch.device("cpu"), {}, Ivectors())
    model = recognizer.model
    features = source.read_feature_options(model.input_dim)
    if obstacle := why_it_cannot_stream(model):
        raise InputError(f"this model cannot stream: {obstacle}", source.root)
    _check_front_end(model)
    network = _network_for_kaldi(source)
    if features.frame_shift * model.subsampling != _VOSK_FRAME_SECONDS * 1000:
        log.warning("Vosk takes an output frame for 30 ms, so its words' times will be wrong")
    rescoring = job.rescoring if job.graph else own_rescoring(source, job.rescoring)
    rescorer = Rescorer(rescoring, graph) if rescoring else None
    online = source.read_online_options()
    silence = online.endpoints.silence_phones or recognizer.silence_phones
    online = replace(online, endpoints=replace(online.endpoints, silence_phones=silence))
    positions = positions_of(recognizer.phone_names, model.transitions.topology.phones)

    with new_directory(job.directory) as folder:
        writer = VoskWriter(folder, job.directory)
        save(network, writer.files.model)
        copy_if_present(source.files.tree, writer.files.tree)
        writer.write_features(features)
        if isinstance(cmvn := model.pipeline.cmvn, OnlineNormalization) and cmvn.norm_means:
            writer.write_online_cmvn(cmvn)
        if ivectors := model.pipeline.extractor:
            writer.write_extractor(ivectors.extractor, ivectors.options, silence)
        writer.write_graph(graph, positions, recognizer.settings.word_ins_penalty)
        copy_if_present(source.files.phones, writer.files.phones)
        copy_if_present(source.files.text_rules, writer.files.text_rules)
        if rescorer:
            rescorer.write(writer.files.rescoring_lm, writer.files.rescoring_grammar)
        writer.write_decoder_options(recognizer.settings, online, model.subsampling)


def _check_front_end(model: NetworkModel) -> None:
    """Refuse what Vosk has no option for, and would silently compute in its own way."""
    directory = model.directory
    cmvn, ivectors = model.pipeline.cmvn, model.pipeline.extractor
    problem = None
    if directory.is_ctc:
        problem = "Vosk needs a model of phones; train one with train.objective=lfmmi"
    elif isinstance(cmvn, OnlineNormalization) and cmvn.norm_means and cmvn.options != _VOSK_CMVN:
        problem = "Vosk's online CMVN always has Kaldi's default options, and this model's differ"
    elif ivectors and ivectors.extractor.front_end.normalizes_both:
        problem = "Vosk cannot apply an extractor that was trained with online-cmvn-iextractor"
    elif ivectors and model.subsampling != _VOSK_SUBSAMPLING:
        problem = (
            "Vosk's i-vectors need a model with an output for every third frame; train one with "
            "train.objective=lfmmi, or without i-vectors"
        )
    if problem:
        raise InputError(problem, directory.root)


def _network_for_kaldi(source: ModelDirectory) -> Network:
    """Return the network with only what released Kaldi can run."""
    network = for_kaldi(load(source.model_file), str(source.model_file))
    graph = network.graph
    with located(source.model_file):
        if graph.main_output != "output" or graph.inputs.keys() - {IVECTOR_NODE} != {"input"}:
            raise InputError("Kaldi's decoders need the nodes 'input' and 'output'; rename them")
        for node in graph.nodes.values():
            for part in node.input.parts:
                if objection := part.kaldi_objection():
                    raise InputError(f"Kaldi cannot run it: node {quoted(node.name)} {objection}")
    return network
