"""Training a finished network further on the user's speech."""

import math
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import torch

from nnetbuild.adapt.objective import DecodersLfmmi
from nnetbuild.adapt.settings import FineTuningSettings
from nnetbuild.adapt.trainable import made_trainable
from nnetbuild.data.corpus import Corpus, read_corpus
from nnetbuild.features.extraction import extract_features
from nnetbuild.features.ivector.tables import IvectorOptions
from nnetbuild.features.options import Perturbation
from nnetbuild.features.sources import CorpusFeatures
from nnetbuild.lfmmi.graphs import ChainGraphs
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.nnet.files.sources import load
from nnetbuild.nnet.network import Network
from nnetbuild.parallel.team import ALONE
from nnetbuild.piecework.kept import keeping_work
from nnetbuild.recognize.acoustic_model import NetworkModel
from nnetbuild.recognize.corpora import with_ivectors
from nnetbuild.search.settings import USUAL_ACOUSTIC_SCALE
from nnetbuild.train.controls import Controls
from nnetbuild.train.examples import Examples
from nnetbuild.train.loop import Trainer
from nnetbuild.train.objectives.lfmmi_setup import ChainSetup
from nnetbuild.train.resuming import Run, identity_of
from nnetbuild.train.settings import TrainSettings
from nnetbuild.train.start import Start
from nnetbuild.train.trainee import Trainee
from nnetbuild.train.training_data import TrainingData

_SECONDS_IN_A_STEP = 24.0
_FEWEST_IN_A_STEP, _MOST_IN_A_STEP = 4, 16  # Utterances.
_WANTED_STEPS = 150
_MOST_EPOCHS = 5
_CHECKPOINT_STEPS = 100


@dataclass(frozen=True, kw_only=True)
class FineTuning:
    """One run of training. It goes on from a checkpoint, if its `directory` has one."""

    model: NetworkModel  # Its network is not changed.
    graphs: ChainGraphs
    corpus: Corpus  # Of audio, and all to be trained on.
    seconds: float  # The corpus's length.
    directory: Path
    settings: FineTuningSettings
    device: torch.device
    seed: int

    def run(self) -> tuple[Network, list[str]]:
        """Return a network for `moved_toward`, and why any utterance was left out."""
        model = self.model
        options = model.directory.read_feature_options(model.input_dim)
        perturbation = Perturbation(speeds=self.settings.speeds)
        folder = self.directory / "data"
        extract_features(self.corpus, folder, options, ALONE, perturbation, self.seed)
        corpus = read_corpus(folder)
        settings = self._train_settings()
        # The graphs are in no fingerprint, so that nothing of an earlier run can be trusted.
        with keeping_work(self.directory, uuid4()) as kept:
            with_ivectors(corpus, model, ALONE, kept, IvectorOptions())
            features = CorpusFeatures(corpus, model.pipeline)
            examples = Examples(corpus, features, self._objective(settings), ALONE, kept)
            return self._train(examples, settings), examples.skipped

    def _train_settings(self) -> TrainSettings:
        settings = self.settings
        count = len(self.corpus.utterances)
        size = round(_SECONDS_IN_A_STEP * count / self.seconds)
        size = min(max(size, _FEWEST_IN_A_STEP), _MOST_IN_A_STEP)
        steps_in_epoch = math.ceil(count * len(settings.speeds) / size)
        return TrainSettings(
            objective="lfmmi",
            numerators="transcripts",
            epochs=settings.epochs or min(math.ceil(_WANTED_STEPS / steps_in_epoch), _MOST_EPOCHS),
            minibatch_size=size,
            learning_rate=settings.learning_rate,
            freeze=settings.freeze,
            held_out_fraction=0,
            checkpoint_steps=_CHECKPOINT_STEPS,
            keep_checkpoints=1,
        )

    def _objective(self, settings: TrainSettings) -> DecodersLfmmi:
        model = self.model
        is_chain = model.transitions.topology.has_self_loop_classes
        scale = 1.0 if is_chain or model.network.priors is None else USUAL_ACOUSTIC_SCALE
        setup = ChainSetup(self.graphs, model.subsampling, model.directory.files.phones)
        return DecodersLfmmi(setup, settings, model.network.priors, scale)

    def _train(self, examples: Examples, settings: TrainSettings) -> Network:
        model_file = self.model.directory.model_file
        network = made_trainable(load(model_file))
        start = Start(network, examples.objective.prepare(network), {}, model_file)
        trainee = Trainee(network, start.outputs, Controls(network, settings), self.device)
        identity = identity_of(self.seed, settings, start, examples)
        run = Run(ModelDirectory.at(self.directory), settings, identity)
        run.checkpoints.remove_partial_files()
        run.resume(network, ALONE)
        trainer = Trainer(trainee, TrainingData(examples, settings, network), run, ALONE)
        trainer.announce()
        trainer.train()
        trainer.finish()
        return network


def moved_toward(original_file: Path, trained: Network, share: float) -> Network:
    """Return the original, with its weights moved this share of the way to the trained ones.

    Its options and statistics are not touched.
    """
    network = load(original_file)
    network.provenance = {}
    goals = trained.state_dict()
    for name, parameter in network.named_parameters():
        parameter.detach().lerp_(goals[name].cpu(), share)
    return network
