"""A model directory's model, loaded: the one way from its files to scores."""

import logging
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError, located
from nnetbuild.features.ivector.online import OnlineExtractor
from nnetbuild.features.ivector.tables import Ivectors
from nnetbuild.features.online_cmvn import OnlineNormalization
from nnetbuild.features.pipeline import FeaturePipeline, NetworkInputs
from nnetbuild.hmm.cepstra import with_deltas
from nnetbuild.hmm.gmm import Gmm
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.model_dir.extractor import extractor_of
from nnetbuild.nnet.files.sources import load
from nnetbuild.nnet.further_inputs import ivector_dim, warn_of_unused_context
from nnetbuild.nnet.inference import Evaluator
from nnetbuild.nnet.network import Network

log = logging.getLogger(__name__)

_CHAIN_SUBSAMPLING = 3

_GMM_RIVALS = 128


class AcousticModel(ABC):
    """A GMM or a network, with the pipeline that makes its inputs from stored features."""

    def __init__(
        self,
        directory: ModelDirectory,
        transitions: TransitionModel,
        input_dim: int,
        ivectors: Ivectors,
    ) -> None:
        self.directory = directory
        self.transitions = transitions
        self.input_dim = input_dim
        self.subsampling = directory.read_subsampling()
        cmvn = directory.read_cmvn()
        if isinstance(cmvn, OnlineNormalization):
            _check_statistics(cmvn, input_dim, directory)
        else:
            with located(directory.files.cmvn_options):
                cmvn.skipped(input_dim)
        self.pipeline = FeaturePipeline(cmvn=cmvn, ivectors=ivectors, dim=input_dim)

    def use_table(self, ivectors: Ivectors) -> None:
        """Take i-vectors from a table that the model's own extractor made."""
        self.pipeline = replace(self.pipeline, ivectors=ivectors, extractor=None)

    @cached_property
    def rival_pdfs(self) -> Array:
        """The pdfs that an alignment is compared with, to see how well it fits."""
        return np.arange(self.transitions.num_pdfs)

    @abstractmethod
    def log_likelihoods(self, inputs: NetworkInputs, pdfs: Array) -> Array:
        """Return an utterance's scores, (output frames, all pdfs).

        Only the columns that `pdfs` lists need be filled in.
        """


class NetworkModel(AcousticModel):
    """A network. If it needs i-vectors and is given none, its directory's extractor makes them.

    `extra_context` is the frames, left and right, for a recurrence to warm up on.
    """

    def __init__(
        self,
        directory: ModelDirectory,
        device: torch.device,
        ivectors: Ivectors,
        extra_context: tuple[int, int] = (0, 0),
    ) -> None:
        self.network = network = load(directory.model_file)
        if network.transitions is None:
            raise InputError(
                "decoding needs a .mdl, with its transition model", directory.model_file
            )
        input_dim = network.inputs[network.graph.main_input]
        if network.transitions.topology.is_for_chain and not directory.recorded_subsampling():
            directory = directory.with_subsampling(_likely_subsampling(directory, network))
        super().__init__(directory, network.transitions, input_dim, ivectors)
        with located(directory.model_file):
            needed_dim = ivector_dim(network, given=bool(ivectors))
        if needed_dim and not ivectors:
            extractor = _extractor_for(directory, input_dim, needed_dim)
            self.pipeline = replace(self.pipeline, extractor=extractor)
        with located(directory.model_file):
            if not self.pipeline.extractor:
                ivectors.fit(needed_dim)
            self.evaluator = evaluator_for(
                network,
                device,
                subsampling=self.subsampling,
                use_priors=True,
                extra_context=extra_context,
            )
        directory.check_extractor(ivectors)

    def log_likelihoods(self, inputs: NetworkInputs, pdfs: Array) -> Array:
        return self.evaluator(inputs.frames, inputs.vectors)


class GmmModel(AcousticModel):
    """A GMM over cepstra with their deltas and delta-deltas."""

    def __init__(self, directory: ModelDirectory, gmm: Gmm, ivectors: Ivectors) -> None:
        if ivectors:
            raise InputError("i-vectors are given, but a GMM takes none", directory.model_file)
        self._gmm = gmm
        self._transform = directory.read_cepstral_transform(gmm)
        num_cepstra, input_dim = self._transform.shape
        transitions = directory.read_transitions()
        if gmm.dim != 3 * num_cepstra or len(gmm.mixtures) != transitions.num_pdfs:
            raise InputError(
                "this is not a GMM over cepstra with deltas and delta-deltas", directory.model_file
            )
        super().__init__(directory, transitions, input_dim, ivectors)

    @cached_property
    def rival_pdfs(self) -> Array:
        """A sample with every phone in it, since all would take four times as long as aligning."""
        transitions = self.transitions
        sample = np.arange(0, transitions.num_pdfs, max(1, transitions.num_pdfs // _GMM_RIVALS))
        one_of_each_state = {
            (state.phone, state.hmm_state): state.forward_pdf for state in transitions.states
        }
        return np.union1d(sample, list(one_of_each_state.values()))

    def log_likelihoods(self, inputs: NetworkInputs, pdfs: Array) -> Array:
        frames = with_deltas(inputs.frames @ self._transform.T)
        return self._gmm.log_likelihoods(frames[:: self.subsampling], pdfs)


def _likely_subsampling(directory: ModelDirectory, network: Network) -> int:
    """Return the factor of a chain model whose directory does not say it, with a warning."""
    # Our first release left the file out where the factor is 1. Kaldi's chain scripts use 3.
    is_as_we_wrote_it = bool(network.provenance) and directory.files.denominator.exists()
    factor = 1 if is_as_we_wrote_it else _CHAIN_SUBSAMPLING
    log.warning(
        "%s: this chain model has no %s, so that is taken to be %d; "
        "--frame-subsampling-factor gives another",
        directory.root,
        directory.files.subsampling.name,
        factor,
    )
    return factor


def _check_statistics(cmvn: OnlineNormalization, dim: int, directory: ModelDirectory) -> None:
    own_dim = cmvn.global_statistics.shape[1] - 1
    if own_dim != dim:
        files = directory.files.online_cmvn_files()
        raise InputError(
            f"these statistics have dimension {own_dim}, but the model takes {dim}",
            files.global_statistics if files else directory.root,
        )


def _extractor_for(
    directory: ModelDirectory, input_dim: int, ivector_dim: int
) -> OnlineExtractor | None:
    """Return the extractor of a network that needs one. A deployed directory must have it."""
    stored = extractor_of(directory)
    if stored:
        extractor = stored.read_for_network(input_dim, ivector_dim)
        return OnlineExtractor(extractor, stored.read_options())
    if directory.files.is_deployed:
        problem = "there is no such directory, but the network needs its i-vector extractor"
        raise InputError(problem, directory.files.extractor)
    return None


def load_acoustic_model(
    directory: ModelDirectory, device: torch.device, ivectors: Ivectors
) -> AcousticModel:
    """Load whichever kind of model the directory holds."""
    gmm = directory.read_gmm()
    if gmm is None:
        return NetworkModel(directory, device, ivectors)
    return GmmModel(directory, gmm, ivectors)


def evaluator_for(
    network: Network,
    device: torch.device,
    *,
    subsampling: int,
    use_priors: bool,
    extra_context: tuple[int, int],
) -> Evaluator:
    """Make a network ready for whole utterances, and warn of context that it would not read."""
    warn_of_unused_context(network, extra_context)
    return Evaluator(
        network, device, stride=subsampling, use_priors=use_priors, extra_context=extra_context
    )
