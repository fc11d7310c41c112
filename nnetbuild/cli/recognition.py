"""The commands `compute`, `align` and `decode`."""

import logging
from argparse import Namespace
from collections.abc import Iterator

import numpy as np
import torch

from nnetbuild.arrays import Array
from nnetbuild.cli.arguments import feature_options_of, given, settings_from, variables_of
from nnetbuild.cli.models import network_named
from nnetbuild.errors import InputError, located, quoted
from nnetbuild.features.ivector.tables import IvectorOptions, Ivectors
from nnetbuild.features.pipeline import FeaturePipeline
from nnetbuild.features.sources import table_inputs
from nnetbuild.io.long_matrix import LongMatrix, blocks_of
from nnetbuild.io.tables import write_table
from nnetbuild.nnet.files.sources import load
from nnetbuild.nnet.further_inputs import ivector_dim
from nnetbuild.parallel.devices import choose_device, use_threads
from nnetbuild.parallel.team import ALONE, Team
from nnetbuild.recognize.acoustic_model import evaluator_for
from nnetbuild.recognize.alignment import AlignJob, align
from nnetbuild.recognize.decoding import DecodeJob, decode
from nnetbuild.recognize.rescoring import Rescoring
from nnetbuild.search.settings import (
    AlignSettings,
    OutputSettings,
    ScoreSettings,
    SearchSettings,
    TimeFormats,
)
from nnetbuild.text.settings import TextSettings

log = logging.getLogger(__name__)


def run_compute(arguments: Namespace) -> None:
    """Write a network's output for a table of features, which are not normalized, as in Kaldi."""
    device = _set_up_device(arguments, ALONE)
    torch.manual_seed(arguments.seed or 0)
    arguments.model = network_named(arguments.model)
    network = load(arguments.model, variables=variables_of(arguments))
    ivectors = Ivectors(
        settings_from(arguments, IvectorOptions),
        arguments.utt2spk,
        allow_pipes=arguments.allow_pipes,
    )
    with located(arguments.model):
        if arguments.use_priors and network.transitions is None:
            raise InputError("--use-priors needs a .mdl; a raw model has no priors")
        if arguments.use_priors and network.priors is None:
            log.warning("%s has no priors, so --use-priors changes nothing", arguments.model)
        ivectors.fit(ivector_dim(network, given=bool(ivectors)))
        evaluator = evaluator_for(
            network,
            device,
            subsampling=arguments.frame_subsampling_factor,
            use_priors=arguments.use_priors,
            extra_context=(arguments.extra_left_context, arguments.extra_right_context),
        )
    pipeline = FeaturePipeline(ivectors=ivectors, dim=evaluator.input_dim)
    entries = table_inputs(arguments.features, pipeline, allow_pipes=arguments.allow_pipes)
    requests = ((key, inputs.frames, inputs.vectors) for key, inputs in entries)
    with write_table(arguments.output) as write:
        for key, output in evaluator.streamed(requests):
            write(key, LongMatrix(output.shape, _finite_blocks(output, key, arguments)))


def _finite_blocks(output: Array | LongMatrix, key: str, arguments: Namespace) -> Iterator[Array]:
    """Yield the blocks that `compute` writes for an utterance, unless the network overflowed."""
    for block in blocks_of(output):
        if not np.isfinite(block).all():
            problem = f"the output of {arguments.model} holds NaN or infinity"
            raise InputError(f"utterance {quoted(key)}: {problem}", arguments.features)
        yield np.exp(block) if arguments.apply_exp else block


def run_align(arguments: Namespace, team: Team) -> None:
    """Write an alignment directory."""
    job = AlignJob(
        model=arguments.model,
        lang=arguments.lang,
        data=arguments.data,
        directory=arguments.dir,
        device=_set_up_device(arguments, team),
        ivectors=settings_from(arguments, IvectorOptions),
        subsampling=arguments.frame_subsampling_factor,
        formats=settings_from(arguments, TimeFormats),
        settings=settings_from(arguments, AlignSettings),
        text=settings_from(arguments, TextSettings),
        learns_pronunciations=arguments.g2p,
        channel=arguments.channel,
        allow_pipes=arguments.allow_pipes,
    )
    align(job, team)


def run_decode(arguments: Namespace, team: Team) -> None:
    """Decode a corpus, and print its score if it has transcripts."""
    if arguments.old_lm and not arguments.rescore:
        raise InputError("--old-lm applies only with --rescore")
    job = DecodeJob(
        model=arguments.model,
        graph=arguments.graph,
        data=arguments.data,
        directory=arguments.dir,
        device=_set_up_device(arguments, team),
        search=given(arguments, SearchSettings),
        outputs=settings_from(arguments, OutputSettings),
        scoring=settings_from(arguments, ScoreSettings),
        text=settings_from(arguments, TextSettings),
        features=feature_options_of(arguments),
        ivectors=settings_from(arguments, IvectorOptions),
        allow_pipes=arguments.allow_pipes,
        channel=arguments.channel,
        rescoring=Rescoring(arguments.rescore, arguments.old_lm) if arguments.rescore else None,
    )
    score = decode(job, team)
    if score:
        print(score)


def _set_up_device(arguments: Namespace, team: Team) -> torch.device:
    use_threads(arguments.threads)
    usual = "cpu" if getattr(arguments, "int8", False) else "auto"
    return choose_device(arguments.device or usual, team)
