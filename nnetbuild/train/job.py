"""`nnetbuild train`: from a network and data to a model directory."""

import hashlib
import pickle
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from nnetbuild.data.corpus import Corpus, read_corpus
from nnetbuild.errors import InputError, located
from nnetbuild.features.extraction import extract_features
from nnetbuild.features.ivector.tables import IvectorOptions, Ivectors
from nnetbuild.features.options import FeatureOptions
from nnetbuild.features.pipeline import FeaturePipeline, Normalization
from nnetbuild.features.recorded import recorded_options
from nnetbuild.features.sources import CorpusFeatures
from nnetbuild.io.atomic import owned_directory, write_lines
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.model_dir.extractor import ExtractorDirectory, extractor_of
from nnetbuild.nnet.further_inputs import ivector_dim, warn_of_unused_context
from nnetbuild.parallel.devices import cuda_products, worker_device
from nnetbuild.parallel.team import Team
from nnetbuild.piecework.kept import KeptWork, digest_of, keeping_work
from nnetbuild.settings import changed_values
from nnetbuild.train.controls import Controls
from nnetbuild.train.estimation import estimate_missing
from nnetbuild.train.examples import SKIPPED_FILE, Examples
from nnetbuild.train.feature_choice import choose_cmvn, choose_features, feature_dim
from nnetbuild.train.ivector.for_network import extract_for_training
from nnetbuild.train.loop import Trainer
from nnetbuild.train.objectives.base import Objective
from nnetbuild.train.objectives.choice import completed_settings, make_objective
from nnetbuild.train.objectives.sources import Sources
from nnetbuild.train.resuming import Run, identity_of
from nnetbuild.train.settings import TrainSettings
from nnetbuild.train.start import Outline, Start, outline_of, starting_network
from nnetbuild.train.trainee import Trainee
from nnetbuild.train.training_data import TrainingData

HELD_OUT_FILE = "valid_uttlist"
_FEATURES_FOLDER = "data"
_IVECTORS_FOLDER = "data_ivectors"
# What people change when they resume. A setting that is missing here only costs time.
_OF_STEPS_ALONE = (
    *("epochs", "accumulation", "averaging_period", "average_fraction", "precision"),
    *("learning_rate", "final_learning_rate", "warmup_steps", "momentum", "max_param_change"),
    *("checkpoint_steps", "keep_checkpoints", "log_steps"),
)


@dataclass(frozen=True, kw_only=True)
class TrainJob:
    """What to train, on what, and where to write it."""

    net: Path  # A config, an xconfig, a model or a checkpoint.
    configs: tuple[Path, ...] = ()  # Applied on top of `net`, in order.
    data: Path
    ali: Path | None = None
    lang: Path | None = None
    directory: Path
    settings: TrainSettings
    device: torch.device
    seed: int = 0
    features: FeatureOptions | None = None  # For data that is only audio.
    ivectors: IvectorOptions = field(default_factory=IvectorOptions)
    extractor: Path | None = None  # The one that made the i-vectors, to keep with the model.
    variables: dict[str, str] = field(default_factory=dict)  # For `$name` in the configs.
    allow_pipes: bool = False
    channel: int | None = None  # Of the audio.

    @property
    def network_files(self) -> list[Path]:
        """The files that the network is put together from, in order."""
        return [self.net, *self.configs]

    @property
    def output(self) -> ModelDirectory:
        """The model directory that training writes."""
        return ModelDirectory.at(self.directory)


def train(job: TrainJob, team: Team) -> None:
    """Train a network, or go on from its last checkpoint. Only the team's leader calls this."""
    _check_job(job)
    corpus = read_corpus(
        job.data,
        prefer_audio=job.features is not None,
        allow_pipes=job.allow_pipes,
        channel=job.channel,
    )
    outline = outline_of(
        job.network_files,
        {"feat_dim": feature_dim(corpus, job.features), **job.variables},
        replace_output=job.settings.replace_output,
    )
    sources = Sources(
        ali=job.ali, lang=job.lang, trained=outline.trained, fixed_outputs=outline.fixed_outputs
    )
    job = replace(job, settings=completed_settings(job.settings, sources))
    cmvn = choose_cmvn(job.settings, outline)
    with (
        owned_directory(job.directory),
        keeping_work(job.directory, _what_examples_rest_on(job, corpus, sources, cmvn)) as kept,
    ):
        if not corpus.has_features:
            folder = job.directory / _FEATURES_FOLDER
            options = job.features or choose_features(outline)
            extract = partial(extract_features, corpus, options=options, team=team)
            kept.folder(folder, options, None, extract)
            corpus = read_corpus(folder)
        job = _with_models_extractor(job, outline, corpus, team, kept)
        objective = make_objective(job.settings, sources, corpus, team, kept)
        ivectors = Ivectors(job.ivectors, allow_pipes=job.allow_pipes)
        # A change to the network's options, such as a lower max-change, changes no example.
        with kept.regardless():
            start = _build_network(job, corpus, objective)
            trainee = _make_trainee(job, start, ivectors, team)

        network = start.network
        input_dim = network.inputs[network.graph.main_input]
        pipeline = FeaturePipeline(cmvn=cmvn, ivectors=ivectors, dim=input_dim)
        features = CorpusFeatures(corpus, pipeline)
        examples = Examples(corpus, features, objective, team, kept)
        team.call_others(_follow, job, corpus, examples)
        with cuda_products(job.device):
            data = TrainingData(examples, job.settings, network)
            trainer = Trainer(trainee, data, _begin_or_resume(job, start, data, team), team)
            # Written first, so that a checkpoint can be used while training goes on.
            _write_side_files(job, corpus, cmvn, data)
            trainer.announce()
            trainer.train()
            trainer.finish()
            trainee.save(job.output.model_file)


def _follow(team: Team, job: TrainJob, corpus: Corpus, examples: Examples) -> None:
    """Do the share of a worker that does not lead."""
    start = _build_network(job, corpus, examples.objective)
    trainee = _make_trainee(job, start, examples.ivectors, team)
    with cuda_products(job.device):
        data = TrainingData(examples, job.settings, start.network)
        Trainer(trainee, data, _begin_or_resume(job, start, data, team), team).train()


def _what_examples_rest_on(
    job: TrainJob, corpus: Corpus, sources: Sources, cmvn: Normalization
) -> object:
    """Return all but the files that decides the examples. A resumed run may change the rest."""
    settings = changed_values(job.settings)
    return [
        {name: value for name, value in settings.items() if name not in _OF_STEPS_ALONE},
        digest_of(corpus.utterances),
        hashlib.sha256(pickle.dumps([sources, cmvn, job.ivectors])).hexdigest(),
    ]


def _with_models_extractor(
    job: TrainJob, outline: Outline, corpus: Corpus, team: Team, kept: KeptWork
) -> TrainJob:
    """Return the job with the starting model's extractor, and its i-vectors if none are given."""
    if job.extractor or not outline.directory or not outline.takes_ivectors:
        return job
    extractor = extractor_of(outline.directory)
    if not extractor:
        return job
    if job.ivectors.table:
        folder = job.ivectors.online_ivector_dir
        is_source = folder is not None and extractor.has_made(folder)
        return replace(job, extractor=extractor.root) if is_source else job
    folder = job.directory / _IVECTORS_FOLDER
    extract = partial(extract_for_training, corpus, extractor, team=team)
    kept.folder(folder, extractor.root, None, extract)
    ivectors = IvectorOptions(online_ivector_dir=folder)
    return replace(job, ivectors=ivectors, extractor=extractor.root)


def _check_job(job: TrainJob) -> None:
    input_models = [job.net]
    if job.ali:
        input_models.append(ModelDirectory.at(job.ali).model_file)
    for path in input_models:
        if path.resolve() == job.output.model_file.resolve():
            raise InputError("training would overwrite this input; choose another --dir", path)
    if job.settings.precision == "tf32" and job.device.type != "cuda":
        raise InputError("precision=tf32 needs a CUDA device")


def _build_network(job: TrainJob, corpus: Corpus, objective: Objective) -> Start:
    variables = {
        "feat_dim": feature_dim(corpus, job.features),
        "num_targets": objective.transitions.num_pdfs,
        **job.variables,
    }
    torch.manual_seed(job.seed)
    return starting_network(
        job.network_files, variables, objective, replace_output=job.settings.replace_output
    )


def _make_trainee(job: TrainJob, start: Start, ivectors: Ivectors, team: Team) -> Trainee:
    """Check the network against the i-vectors and the settings, and put it under control."""
    network = start.network
    settings = job.settings
    with located(job.net):
        ivectors.fit(ivector_dim(network, given=bool(ivectors)))
        controls = Controls(network, settings)
    warn_of_unused_context(network, (settings.chunk_left_context, settings.chunk_right_context))
    if start.model_file:
        ModelDirectory.find(start.model_file).check_extractor(ivectors)
    return Trainee(network, start.outputs, controls, worker_device(job.device, team))


def _begin_or_resume(job: TrainJob, start: Start, data: TrainingData, team: Team) -> Run:
    """Give every worker's network the same weights: the last checkpoint's, or the first ones."""
    network = start.network
    identity = identity_of(job.seed, job.settings, start, data.examples)
    run = Run(job.output, job.settings, identity)
    if team.leads:
        run.checkpoints.remove_partial_files()
    run.resume(network, team)
    if not run.resumed_from and start.missing and team.leads:
        estimate_missing(network, start.missing, data, job.directory)
    if team.size > 1:
        network.load_state_dict(team.from_leader(network.state_dict()))
    return run


def _write_side_files(
    job: TrainJob, corpus: Corpus, cmvn: Normalization, data: TrainingData
) -> None:
    """Write all that decoding and fine-tuning need beside a model, and what was not trained on."""
    output = job.output
    output.write_cmvn(cmvn)
    output.copy_feature_options(recorded_options(corpus.path))
    data.objective.save(output)
    output.write_subsampling(data.objective.subsampling)
    output.copy_extractor_id(data.examples.ivectors)
    if job.extractor:
        ExtractorDirectory(output.files.extractor).copy_from(ExtractorDirectory(job.extractor))
    write_lines(job.directory / SKIPPED_FILE, data.examples.skipped)
    write_lines(job.directory / HELD_OUT_FILE, (example.utterance.id for example in data.held_out))
