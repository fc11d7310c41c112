"""The `compute` command."""

import logging
from argparse import Namespace
from collections.abc import Iterator

import numpy as np
import torch

from nnetbuild.arrays import Array
from nnetbuild.cli.arguments import given, variables_of
from nnetbuild.errors import InputError, located, quoted
from nnetbuild.features.ivector.tables import IvectorOptions, Ivectors
from nnetbuild.io.long_matrix import LongMatrix, blocks_of
from nnetbuild.io.tables import read_table, require_finite, write_table
from nnetbuild.nnet.files.sources import load
from nnetbuild.nnet.further_inputs import ivector_dim, warn_of_unused_context
from nnetbuild.nnet.inference import Evaluator
from nnetbuild.parallel.devices import choose_device, use_threads

log = logging.getLogger(__name__)


def run_compute(arguments: Namespace) -> None:
    device = choose_device(arguments.device or "auto")
    use_threads(arguments.threads)
    torch.manual_seed(arguments.seed or 0)
    network = load(arguments.model, variables=variables_of(arguments))
    ivectors = Ivectors(IvectorOptions(**given(arguments, IvectorOptions)), arguments.utt2spk)
    with located(arguments.model):
        if arguments.use_priors and network.transitions is None:
            raise InputError("--use-priors needs a .mdl; a raw model has no priors")
        if arguments.use_priors and network.priors is None:
            log.warning("%s has no priors, so --use-priors changes nothing", arguments.model)
        ivectors.fit(ivector_dim(network, given=bool(ivectors)))
        stride = arguments.frame_subsampling_factor
        extra = arguments.extra_left_context, arguments.extra_right_context
        warn_of_unused_context(network, extra)
        evaluate = Evaluator(
            network, device, stride=stride, use_priors=arguments.use_priors, extra_context=extra
        )

    def checked() -> Iterator[tuple[str, Array, dict[str, Array]]]:
        for key, features in read_table(arguments.features):
            if not len(features):
                log.warning(
                    "%s: utterance %s is empty, and is left out", arguments.features, quoted(key)
                )
                continue
            with located(arguments.features, f"utterance {quoted(key)}"):
                require_finite(features)
                evaluate.check(features)
                vectors = ivectors.inputs(key, len(features))
            yield key, features, vectors

    with write_table(arguments.output) as write:
        for key, output in evaluate.streamed(checked()):
            blocks = map(np.exp, blocks_of(output)) if arguments.apply_exp else blocks_of(output)
            write(key, LongMatrix(output.shape, blocks))
