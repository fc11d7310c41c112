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
from nnetbuild.errors import InputError, located
from nnetbuild.features.cmvn import FeatureReader
from nnetbuild.features.extraction import extract_features
from nnetbuild.features.ivector.tables import EXTRACTOR_ID_FILE, IvectorOptions, Ivectors
from nnetbuild.features.options import CmvnOptions, FeatureOptions, recorded_options
from nnetbuild.io.atomic import copy_present, owned_directory, write_lines
from nnetbuild.model_dir.subsampling import write_subsampling
from nnetbuild.nnet.files.sources import folder_of, load, save
from nnetbuild.nnet.further_inputs import ivector_dim, warn_of_unused_context
from nnetbuild.nnet.missing_files import MissingFile
from nnetbuild.nnet.network import Network
from nnetbuild.parallel.devices import own_device
from nnetbuild.parallel.team import team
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

    @property
    def sources(self) -> list[Path]:
        return [self.net, *self.configs]


def train(job: TrainJob) -> None:
    for source in (job.net, *([job.ali / "final.mdl"] if job.ali else [])):
        if source.resolve() == (job.directory / "final.mdl").resolve():
            raise InputError("training would overwrite this input; choose another --dir", source)
    if job.settings.precision == "tf32" and job.device.type != "cuda":
        raise InputError("precision=tf32 needs a CUDA device")
    corpus = read_corpus(job.data, prefer_audio=job.features is not None)
    variables = {"feat_dim": _feature_dim(job, corpus), **job.variables}
    outline = outline_of(job.sources, variables, replace_output=job.settings.replace_output)
    trained, fixed_outputs = (outline.trained, outline.fixed_outputs) if outline else (None, 0)
    sources = Sources(job.ali, job.lang, trained, fixed_outputs)
    job = replace(job, settings=resolved(job.settings, sources))
    with owned_directory(job.directory):
        if not corpus.has_features:
            corpus = extract_features(
                corpus, job.directory / "data", _feature_options(job, outline)
            )
        team().together(_work, job, sources, corpus, _cmvn_options(job, outline))


def _work(job: TrainJob, sources: Sources, corpus: Corpus, cmvn: CmvnOptions) -> None:
    """What every worker does. Only the leader writes."""
    with scratch_in(job.directory) as scratch:
        objective = make_objective(job.settings, sources, corpus, scratch)
        _run(replace(job, device=own_device(job.device)), corpus, objective, scratch, cmvn)


def _run(
    job: TrainJob, corpus: Corpus, objective: Objective, scratch: Scratch, cmvn: CmvnOptions
) -> None:
    settings, ivectors = job.settings, Ivectors(job.ivectors)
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
        ivectors.check_extractor(folder_of(job.net))
    features = FeatureReader(corpus, cmvn, network.inputs[network.graph.main_input])
    examples = Examples(corpus, features, objective, scratch, ivectors)

    identity = _identity(job, network, examples, is_model=bool(model))
    folder = CheckpointFolder(job.directory / "checkpoints", settings.keep_checkpoints)
    resume = None
    if (latest := folder.latest()) and (resume := _resumable(latest, identity, settings)):
        # Not the stored network itself: its options are rounded, and may have been lowered.
        stored = load(latest)
        network.load_state_dict(stored.state_dict())
        network.priors, network.provenance = stored.priors, stored.provenance
    elif (job.directory / "final.mdl").exists():
        raise InputError(
            "there is a final.mdl here but no checkpoint to go on from; "
            "delete it, or choose another --dir",
            job.directory,
        )
    elif missing and team().leads:
        _estimate(job, network, missing, examples)
    if team().size > 1:
        network.load_state_dict(team().from_leader(network.state_dict()))
    trainer = Trainer(
        network, outputs, controls, examples, folder, settings, identity, job.device, resume
    )
    if not team().leads:
        trainer.train()
        return

    # Written first, so that a checkpoint can be decoded while training goes on.
    _write_options(job, corpus, cmvn, examples)
    write_lines(job.directory / "valid_uttlist", (e.utterance.id for e in trainer.held_out))
    log.info(
        "%d parameters, %d utterances and %d held out, %d steps on %s%s",
        *(network.num_parameters, len(trainer.training), len(trainer.held_out)),
        *(trainer.total_steps, job.device, f", with {team().size} workers" * (team().size > 1)),
    )
    trainer.train()
    trainer.finish()
    with controls.thawed():
        save(network, job.directory / "final.mdl")


def _feature_dim(job: TrainJob, corpus: Corpus) -> int:
    if not corpus.has_features:
        return job.features.dim if job.features else _DEFAULT_FEATURE_DIM
    reader = FeatureReader(corpus, CmvnOptions(norm_means=False))
    return next((f.shape[1] for f in map(reader.raw, corpus.utterances) if len(f)), 1)


def _feature_options(job: TrainJob, outline: Outline | None) -> FeatureOptions:
    if job.features:
        return job.features
    if outline and outline.is_acoustic_model:
        return FeatureOptions.of_model(folder_of(job.net), outline.input_dim)
    bins = outline.input_dim if outline else _DEFAULT_FEATURE_DIM
    log.info("computing %d log mel filters; --mfcc-config or --fbank-config chooses others", bins)
    return FeatureOptions(num_mel_bins=bins)


def _cmvn_options(job: TrainJob, outline: Outline | None) -> CmvnOptions:
    """A trained model keeps the normalization that it knows, unless told otherwise."""
    is_trained = outline and outline.is_acoustic_model
    inherited = CmvnOptions.find(folder_of(job.net)) if is_trained else None
    values = asdict(inherited or CmvnOptions())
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
    cmvn.write(job.directory)
    if recorded := recorded_options(corpus.path):
        copy_present([recorded.name], recorded.parent, job.directory)
    examples.objective.save(job.directory)
    write_subsampling(job.directory, examples.objective.subsampling)
    write_lines(job.directory / SKIPPED_FILE, examples.skipped)
    if examples.ivectors.folder:
        copy_present([EXTRACTOR_ID_FILE], examples.ivectors.folder, job.directory)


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
