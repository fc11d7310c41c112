"""`nnetbuild train`: from a network, data and alignments to a directory with final.mdl."""

import hashlib
import json
import logging
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, cast

import torch

from nnetbuild.data.chunks import Chunker
from nnetbuild.data.corpus import Corpus, read_corpus
from nnetbuild.data.extraction import extract_features
from nnetbuild.data.feature_options import CmvnOptions, FeatureOptions, recorded_options
from nnetbuild.data.ivectors import EXTRACTOR_ID_FILE, IvectorOptions, Ivectors
from nnetbuild.data.normalization import FeatureReader
from nnetbuild.data.subsampling import SUBSAMPLING_FILE
from nnetbuild.errors import InputError, located
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.atomic import copy_present, owned_directory, write_lines
from nnetbuild.nnet.files import Assembly, assemble, folder_of, load, save
from nnetbuild.nnet.further_inputs import ivector_dim, warn_of_unused_context
from nnetbuild.nnet.missing_files import MissingFile
from nnetbuild.nnet.network import Network
from nnetbuild.train.checkpoints import Checkpoint, CheckpointFolder, read_checkpoint
from nnetbuild.train.controls import Controls
from nnetbuild.train.estimation import estimate_missing
from nnetbuild.train.examples import Examples, chunker_of, hold_out
from nnetbuild.train.loop import Trainer
from nnetbuild.train.priors import estimate_priors
from nnetbuild.train.settings import TrainSettings
from nnetbuild.train.start import starting_network

log = logging.getLogger(__name__)

_DEFAULT_FEATURE_DIM = 40
# A position in the data means something only while these stay the same.
_FIXED_SETTINGS = ("minibatch_size", "chunk_width", "label_stride", "held_out_fraction")


@dataclass(frozen=True, kw_only=True)
class TrainJob:
    net: Path
    configs: tuple[Path, ...] = ()  # Applied on top of `net`, in order.
    data: Path
    ali: Path
    directory: Path
    settings: TrainSettings
    device: torch.device
    seed: int = 0
    features: FeatureOptions | None = None  # For data that is only audio.
    ivectors: IvectorOptions = field(default_factory=IvectorOptions)
    variables: dict[str, str] = field(default_factory=dict)


def train(job: TrainJob) -> None:
    for source in (job.ali / "final.mdl", job.net):
        if source.resolve() == (job.directory / "final.mdl").resolve():
            raise InputError("training would overwrite this input; choose another --dir", source)
    transitions = TransitionModel.load(job.ali / "final.mdl")
    corpus = read_corpus(job.data, prefer_audio=job.features is not None)
    ivectors = Ivectors(job.ivectors)
    with owned_directory(job.directory), tempfile.TemporaryFile(dir=job.directory) as scratch:
        if not corpus.has_features:
            options = _feature_options(job, transitions)
            corpus = extract_features(corpus, job.directory / "data", options)
        network, model, missing = _start(job, corpus, transitions)
        with located(job.net):
            ivectors.fit(ivector_dim(network, given=bool(ivectors)))
            controls = Controls(network, job.settings)
        extra_context = job.settings.chunk_left_context, job.settings.chunk_right_context
        warn_of_unused_context(network, extra_context)
        if model:
            ivectors.check_extractor(folder_of(job.net))
        cmvn = _cmvn_options(job, model)
        features = FeatureReader(corpus, cmvn, network.inputs[network.graph.main_input])
        examples = Examples(corpus, features, job.ali, transitions, cast(Any, scratch), ivectors)
        network.transitions = transitions.reestimated(examples.transition_counts)
        network.priors = estimate_priors(examples.pdf_counts)

        identity = {
            "seed": job.seed,
            "data": examples.digest,
            "network": _digest(network),
            **{name: getattr(job.settings, name) for name in _FIXED_SETTINGS},
        }
        if model:
            identity["starting model"] = hashlib.sha256(job.net.read_bytes()).hexdigest()
        folder = CheckpointFolder(job.directory / "checkpoints", job.settings.keep_checkpoints)
        resume = None
        if (latest := folder.latest()) and (resume := _resumable(latest, identity, job.settings)):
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
        elif missing:
            _estimate(job, network, missing, examples)
        trainer = Trainer(
            network, controls, examples, folder, job.settings, identity, job.device, resume
        )

        # Written first, so that a checkpoint can be decoded while training goes on.
        _write_options(job, corpus, cmvn, examples)
        write_lines(job.directory / "valid_uttlist", (e.utterance.id for e in trainer.held_out))
        log.info(
            "%d parameters, %d utterances and %d held out, %d steps on %s",
            *(network.num_parameters, len(trainer.training), len(trainer.held_out)),
            *(trainer.total_steps, job.device),
        )
        trainer.train()
        trainer.finish()
        with controls.thawed():
            save(network, job.directory / "final.mdl")


def _variables(job: TrainJob, feature_dim: int, transitions: TransitionModel) -> dict[str, object]:
    return {"feat_dim": feature_dim, "num_targets": transitions.num_pdfs, **job.variables}


def _feature_options(job: TrainJob, transitions: TransitionModel) -> FeatureOptions:
    if job.features:
        return job.features
    variables = _variables(job, _DEFAULT_FEATURE_DIM, transitions)
    sources = [job.net, *job.configs]
    network, model, _ = assemble(sources, variables, allocate=False, allow_missing=True)
    if model and model.transitions:
        if recorded := FeatureOptions.find(folder_of(job.net)):
            return recorded
        raise InputError(
            "the data is audio, and nothing beside the model says which features it was trained "
            "on; give --mfcc-config or --fbank-config",
            job.net,
        )
    bins = network.inputs[network.graph.main_input]
    log.info("computing %d log mel filters; --mfcc-config or --fbank-config chooses others", bins)
    return FeatureOptions(num_mel_bins=bins)


def _start(job: TrainJob, corpus: Corpus, transitions: TransitionModel) -> Assembly:
    reader = FeatureReader(corpus, CmvnOptions(norm_means=False))
    dim = next((f.shape[1] for f in map(reader.raw, corpus.utterances) if len(f)), 1)
    torch.manual_seed(job.seed)
    return starting_network(
        [job.net, *job.configs],
        _variables(job, dim, transitions),
        transitions,
        job.ali,
        replace_output=job.settings.replace_output,
    )


def _cmvn_options(job: TrainJob, model: Network | None) -> CmvnOptions:
    """A trained model keeps the normalization that it knows, unless told otherwise."""
    inherited = CmvnOptions.find(folder_of(job.net)) if model and model.transitions else None
    values = asdict(inherited or CmvnOptions())
    given = {name: getattr(job.settings, name) for name in values}
    return CmvnOptions(**values | {name: on for name, on in given.items() if on is not None})


def _estimate(
    job: TrainJob, network: Network, missing: dict[str, MissingFile], examples: Examples
) -> None:
    training, _ = hold_out(examples.all, job.settings.held_out_fraction)

    def chunker_for(front: Network) -> Chunker:
        context = front.left_context, front.right_context
        return chunker_of(examples, training, job.settings, context)

    estimate_missing(network, missing, chunker_for, examples.pdf_counts, job.directory)


def _write_options(job: TrainJob, corpus: Corpus, cmvn: CmvnOptions, examples: Examples) -> None:
    """All that decoding and fine-tuning look for beside a model."""
    cmvn.write(job.directory)
    if recorded := recorded_options(corpus.path):
        copy_present([recorded.name], recorded.parent, job.directory)
    copy_present(("tree", "phones.txt"), job.ali, job.directory)
    if examples.subsampling > 1:
        write_lines(job.directory / SUBSAMPLING_FILE, [str(examples.subsampling)])
    else:
        (job.directory / SUBSAMPLING_FILE).unlink(missing_ok=True)
    if examples.ivectors.folder:
        copy_present([EXTRACTOR_ID_FILE], examples.ivectors.folder, job.directory)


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
