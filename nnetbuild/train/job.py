"""`nnetbuild train`: from a network and data to a directory with final.mdl."""

import hashlib
import json
import logging
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnetbuild.data.batches import Batches
from nnetbuild.data.corpus import Corpus, read_corpus
from nnetbuild.data.stored_features import StoredFeatures
from nnetbuild.errors import InputError, located
from nnetbuild.features.extraction import extract_features
from nnetbuild.features.ivector.tables import IvectorOptions, Ivectors
from nnetbuild.features.options import CmvnOptions, FeatureOptions
from nnetbuild.features.pipeline import FeaturePipeline
from nnetbuild.features.recorded import recorded_options
from nnetbuild.features.sources import CorpusFeatures
from nnetbuild.io.atomic import owned_directory, remove_partial_files, write_lines
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.nnet.files.sources import load, save
from nnetbuild.nnet.further_inputs import ivector_dim, warn_of_unused_context
from nnetbuild.nnet.missing_files import MissingFile
from nnetbuild.nnet.network import Network
from nnetbuild.parallel.devices import worker_device
from nnetbuild.parallel.team import Team
from nnetbuild.train.checkpoints import Checkpoint, CheckpointFolder, read_checkpoint
from nnetbuild.train.controls import Controls
from nnetbuild.train.estimation import estimate_missing
from nnetbuild.train.examples import SKIPPED_FILE, Examples, batches_of, hold_out
from nnetbuild.train.loop import Trainer
from nnetbuild.train.objectives.base import Objective
from nnetbuild.train.objectives.choice import Sources, make_objective, resolved
from nnetbuild.train.scratch import Scratch, scratch_in
from nnetbuild.train.settings import TrainSettings
from nnetbuild.train.start import Outline, outline_of, starting_network

log = logging.getLogger(__name__)

HELD_OUT_FILE = "valid_uttlist"
_DEFAULT_FEATURE_DIM = 40
# A position in the data means something only while these stay the same.
_FIXED_SETTINGS = ("minibatch_size", "chunk_width", "label_stride", "held_out_fraction")


@dataclass(frozen=True, kw_only=True)
class TrainJob:
    net: Path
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
    variables: dict[str, str] = field(default_factory=dict)
    allow_pipes: bool = False

    @property
    def sources(self) -> list[Path]:
        return [self.net, *self.configs]


def train(job: TrainJob, team: Team) -> None:
    output = ModelDirectory.at(job.directory)
    for source in (job.net, *([ModelDirectory.at(job.ali).model_file] if job.ali else [])):
        if source.resolve() == output.model_file.resolve():
            raise InputError("training would overwrite this input; choose another --dir", source)
    if job.settings.precision == "tf32" and job.device.type != "cuda":
        raise InputError("precision=tf32 needs a CUDA device")
    corpus = read_corpus(
        job.data, prefer_audio=job.features is not None, allow_pipes=job.allow_pipes
    )
    variables = {"feat_dim": _feature_dim(job, corpus), **job.variables}
    outline = outline_of(job.sources, variables, replace_output=job.settings.replace_output)
    trained, fixed_outputs = (outline.trained, outline.fixed_outputs) if outline else (None, 0)
    sources = Sources(job.ali, job.lang, trained, fixed_outputs)
    job = replace(job, settings=resolved(job.settings, sources))
    with owned_directory(job.directory):
        if not corpus.has_features:
            corpus = extract_features(
                corpus, job.directory / "data", _feature_options(job, outline), team
            )
        team.together(_work, job, sources, corpus, _cmvn_options(job, outline))


def _work(team: Team, job: TrainJob, sources: Sources, corpus: Corpus, cmvn: CmvnOptions) -> None:
    """What every worker does. Only the leader writes."""
    with scratch_in(job.directory) as scratch:
        objective = make_objective(job.settings, sources, corpus, scratch)
        _run(
            replace(job, device=worker_device(job.device, team)),
            corpus,
            objective,
            scratch,
            cmvn,
            team,
        )


def _run(
    job: TrainJob,
    corpus: Corpus,
    objective: Objective,
    scratch: Scratch,
    cmvn: CmvnOptions,
    team: Team,
) -> None:
    settings, ivectors = job.settings, Ivectors(job.ivectors, allow_pipes=job.allow_pipes)
    output = ModelDirectory.at(job.directory)
    sizes = {"feat_dim": _feature_dim(job, corpus), "num_targets": objective.transitions.num_pdfs}
    torch.manual_seed(job.seed)
    (network, model, missing), outputs = starting_network(
        job.sources, sizes | job.variables, objective, replace_output=settings.replace_output
    )
    with located(job.net):
        ivectors.fit(ivector_dim(network, given=bool(ivectors)))
        controls = Controls(network, settings)
    warn_of_unused_context(network, (settings.chunk_left_context, settings.chunk_right_context))
    if model:
        ModelDirectory.find(job.net).check_extractor(ivectors)
    input_dim = network.inputs[network.graph.main_input]
    features = CorpusFeatures(corpus, FeaturePipeline(cmvn=cmvn, ivectors=ivectors, dim=input_dim))
    examples = Examples(corpus, features, objective, scratch, team)

    identity = _identity(job, network, examples, is_model=bool(model))
    folder = CheckpointFolder(output.files.checkpoints, settings.keep_checkpoints)
    if team.leads:
        remove_partial_files(folder.path)
    resume = None
    if (latest := folder.latest()) and (resume := _resumable(latest, identity, settings)):
        # Not the stored network itself: its options are rounded, and may have been lowered.
        stored = load(latest)
        network.load_state_dict(stored.state_dict())
        network.priors, network.provenance = stored.priors, stored.provenance
    elif output.model_file.exists():
        raise InputError(
            "there is a final.mdl here but no checkpoint to go on from; "
            "delete it, or choose another --dir",
            job.directory,
        )
    elif missing and team.leads:
        _estimate(job, network, missing, examples)
    if team.size > 1:
        network.load_state_dict(team.from_leader(network.state_dict()))
    trainer = Trainer(
        network, outputs, controls, examples, folder, settings, identity, job.device, resume, team
    )
    if not team.leads:
        trainer.train()
        return

    # Written first, so that a checkpoint can be decoded while training goes on.
    _write_options(job, corpus, cmvn, examples)
    write_lines(job.directory / HELD_OUT_FILE, (e.utterance.id for e in trainer.held_out))
    log.info(
        "%d parameters, %d utterances and %d held out, %d steps on %s%s",
        *(network.num_parameters, len(trainer.training), len(trainer.held_out)),
        *(trainer.total_steps, job.device, f", with {team.size} workers" * (team.size > 1)),
    )
    trainer.train()
    trainer.finish()
    with controls.thawed():
        save(network, output.model_file)


def _feature_dim(job: TrainJob, corpus: Corpus) -> int:
    if not corpus.has_features:
        return job.features.dim if job.features else _DEFAULT_FEATURE_DIM
    return next((f.shape[1] for f in map(StoredFeatures().read, corpus.utterances) if len(f)), 1)


def _feature_options(job: TrainJob, outline: Outline | None) -> FeatureOptions:
    if job.features:
        return job.features
    if outline and outline.is_acoustic_model:
        return ModelDirectory.find(job.net).read_feature_options(outline.input_dim)
    bins = outline.input_dim if outline else _DEFAULT_FEATURE_DIM
    log.info("computing %d log mel filters; --mfcc-config or --fbank-config chooses others", bins)
    return FeatureOptions(num_mel_bins=bins)


def _cmvn_options(job: TrainJob, outline: Outline | None) -> CmvnOptions:
    """A trained model keeps the normalization that it knows, unless told otherwise."""
    inherited = CmvnOptions()
    if outline and outline.is_acoustic_model:
        trained = ModelDirectory.find(job.net)
        inherited = trained.read_speaker_cmvn()
        if trained.files.online_cmvn.exists():
            log.warning(
                "%s was trained with online CMVN, which is not supported yet; "
                "the new model normalizes by speaker",
                job.net,
            )
    values = asdict(inherited)
    given = {name: getattr(job.settings, name) for name in values}
    return CmvnOptions(**values | {name: on for name, on in given.items() if on is not None})


def _estimate(
    job: TrainJob, network: Network, missing: dict[str, MissingFile], examples: Examples
) -> None:
    training, _ = hold_out(examples.all, job.settings.held_out_fraction)

    def batches_for(front: Network) -> Batches[Any]:
        context = front.left_context, front.right_context
        return batches_of(examples, training, job.settings, context)

    alignments = examples.objective.alignments
    counts = alignments.pdf_counts if alignments else np.zeros(0)
    estimate_missing(network, missing, batches_for, counts, job.directory)


def _write_options(job: TrainJob, corpus: Corpus, cmvn: CmvnOptions, examples: Examples) -> None:
    """All that decoding and fine-tuning look for beside a model."""
    output = ModelDirectory.at(job.directory)
    output.write_cmvn(cmvn)
    output.copy_feature_options(recorded_options(corpus.path))
    examples.objective.save(output)
    output.write_subsampling(examples.objective.subsampling)
    write_lines(job.directory / SKIPPED_FILE, examples.skipped)
    output.copy_extractor_id(examples.ivectors)


def _identity(
    job: TrainJob, network: Network, examples: Examples, *, is_model: bool
) -> dict[str, Any]:
    identity = {"seed": job.seed, "data": examples.digest, "network": _digest(network)}
    identity |= {name: getattr(job.settings, name) for name in _FIXED_SETTINGS}
    if examples.objective.is_sequential:
        identity["objective"] = job.settings.objective
        identity["frame_subsampling_factor"] = examples.objective.subsampling
    if is_model:
        identity["starting model"] = hashlib.sha256(job.net.read_bytes()).hexdigest()
    return identity


def _digest(network: Network) -> str:
    """Of the structure alone, so that options such as max-change may change on resuming."""
    parts = sorted(map(str, network.graph.nodes.values()))
    for name, component in sorted(network.components.items()):
        shapes = [list(tensor.shape) for tensor in component.state_dict().values()]
        parts.append(f"{name} {component.type_name} {component.shapes()} {shapes}")
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _resumable(path: Path, identity: dict[str, Any], settings: TrainSettings) -> Checkpoint | None:
    try:
        checkpoint = read_checkpoint(path)
    except InputError as error:
        raise InputError(f"{error.problem}; delete it to go on from the one before", path) from None
    progress = checkpoint.progress
    if not progress.step:  # Nothing is lost by starting again.
        return None
    names = identity | checkpoint.identity
    if changed := [name for name in names if checkpoint.identity.get(name) != identity.get(name)]:
        raise InputError(
            f"this run cannot resume with a different {' and '.join(changed)}; "
            "restore that, or choose another --dir",
            path,
        )
    if (progress.epoch, progress.position) > (settings.epochs, 0):
        raise InputError(f"this run is already past --epochs {settings.epochs}", path)
    for name, value in json.loads(json.dumps(asdict(settings))).items():  # As they are stored.
        if checkpoint.settings.get(name, value) != value:
            log.warning("%s changes from %s to %s", name, checkpoint.settings[name], value)
    log.info(
        "resuming from epoch %d, step %d, with the weights stored there",
        progress.epoch,
        progress.step,
    )
    return checkpoint
