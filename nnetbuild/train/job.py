"""`nnetbuild train`: from a network, data and alignments to a directory with final.mdl."""

import hashlib
import logging
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, cast

import torch

from nnetbuild.data.corpus import Corpus, read_corpus
from nnetbuild.data.extraction import extract_features
from nnetbuild.data.feature_options import CmvnOptions, FeatureOptions, recorded_options
from nnetbuild.data.normalization import FeatureReader
from nnetbuild.errors import InputError, located
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.atomic import copy_present, owned_directory, write_lines
from nnetbuild.nnet.files import load, read_network, save
from nnetbuild.nnet.inference import require_single_input
from nnetbuild.nnet.network import Network
from nnetbuild.train.checkpoints import Checkpoint, CheckpointFolder, read_checkpoint
from nnetbuild.train.examples import Examples
from nnetbuild.train.loop import Trainer
from nnetbuild.train.objective import CrossEntropy
from nnetbuild.train.priors import estimate_priors
from nnetbuild.train.settings import TrainSettings

log = logging.getLogger(__name__)

_DEFAULT_FEATURE_DIM = 40
# A position in the data means something only while these stay the same.
_FIXED_SETTINGS = ("minibatch_size", "chunk_width", "label_stride", "held_out_fraction")


@dataclass(frozen=True, kw_only=True)
class TrainJob:
    net: Path
    data: Path
    ali: Path
    directory: Path
    settings: TrainSettings
    device: torch.device
    seed: int = 0
    features: FeatureOptions | None = None  # For data that is only audio.
    variables: dict[str, str] = field(default_factory=dict)


def train(job: TrainJob) -> None:
    for source in (job.ali / "final.mdl", job.net):
        if source.resolve() == (job.directory / "final.mdl").resolve():
            raise InputError("training would overwrite this input; choose another --dir", source)
    transitions = TransitionModel.load(job.ali / "final.mdl")
    corpus = read_corpus(job.data, prefer_audio=job.features is not None)
    with owned_directory(job.directory), tempfile.TemporaryFile(dir=job.directory) as scratch:
        if not corpus.has_features:
            options = _feature_options(job, transitions)
            corpus = extract_features(corpus, job.directory / "data", options)
        network = _initial_network(job, corpus, transitions)
        cmvn = _cmvn_options(job, network)
        features = FeatureReader(corpus, cmvn, network.inputs[network.graph.main_input])
        examples = Examples(corpus, features, job.ali, transitions, cast(Any, scratch))
        network.transitions = transitions.reestimated(examples.transition_counts)
        network.priors = estimate_priors(examples.pdf_counts)

        identity = {
            "seed": job.seed,
            "data": examples.digest,
            "network": _digest(network),
            **{name: getattr(job.settings, name) for name in _FIXED_SETTINGS},
        }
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
        trainer = Trainer(network, examples, folder, job.settings, identity, job.device, resume)

        # Written first, so that a checkpoint can be decoded while training goes on.
        cmvn.write(job.directory)
        if recorded := recorded_options(corpus.path):
            copy_present([recorded.name], recorded.parent, job.directory)
        copy_present(("tree", "phones.txt"), job.ali, job.directory)
        write_lines(job.directory / "valid_uttlist", (e.utterance.id for e in trainer.held_out))
        log.info(
            "%d parameters, %d utterances and %d held out, %d steps on %s",
            *(network.num_parameters, len(trainer.training), len(trainer.held_out)),
            *(trainer.total_steps, job.device),
        )
        trainer.train()
        trainer.finish()
        save(network, job.directory / "final.mdl")


def _variables(job: TrainJob, feature_dim: int, transitions: TransitionModel) -> dict[str, object]:
    return {"feat_dim": feature_dim, "num_targets": transitions.num_pdfs, **job.variables}


def _feature_options(job: TrainJob, transitions: TransitionModel) -> FeatureOptions:
    if job.features:
        return job.features
    variables = _variables(job, _DEFAULT_FEATURE_DIM, transitions)
    network = read_network([job.net], variables, allocate=False)
    if network.transitions:
        if recorded := FeatureOptions.find(job.net.parent):
            return recorded
        raise InputError(
            "the data is audio, and nothing beside the model says which features it was trained "
            "on; give --mfcc-config or --fbank-config",
            job.net,
        )
    bins = network.inputs[network.graph.main_input]
    log.info("computing %d log mel filters; --mfcc-config or --fbank-config chooses others", bins)
    return FeatureOptions(num_mel_bins=bins)


def _initial_network(job: TrainJob, corpus: Corpus, transitions: TransitionModel) -> Network:
    reader = FeatureReader(corpus, CmvnOptions(norm_means=False))
    dim = next((f.shape[1] for f in map(reader.raw, corpus.utterances) if len(f)), 1)
    torch.manual_seed(job.seed)
    network = load(job.net, variables=_variables(job, dim, transitions))
    with located(job.net):
        require_single_input(network)
        if not network.num_parameters:
            raise InputError("the network has no parameters to train")
    CrossEntropy.check(network, transitions.num_pdfs)
    if network.transitions and network.transitions.states != transitions.states:
        raise InputError(f"this model and {job.ali / 'final.mdl'} have different trees", job.net)
    return network


def _cmvn_options(job: TrainJob, network: Network) -> CmvnOptions:
    """A trained model keeps the normalization that it knows, unless told otherwise."""
    inherited = CmvnOptions.find(job.net.parent) if network.transitions else None
    values = asdict(inherited or CmvnOptions())
    given = {name: getattr(job.settings, name) for name in values}
    return CmvnOptions(**values | {name: on for name, on in given.items() if on is not None})


def _digest(network: Network) -> str:
    """Of the structure alone, so that options such as max-change may change on resuming."""
    parts = sorted(map(str, network.graph.nodes.values()))
    for name, component in sorted(network.components.items()):
        shapes = [list(tensor.shape) for tensor in component.state_dict().values()]
        parts.append(f"{name} {component.type_name} {component.shapes()} {shapes}")
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _resumable(path: Path, identity: dict[str, Any], settings: TrainSettings) -> Checkpoint | None:
    checkpoint = read_checkpoint(path)
    progress = checkpoint.progress
    if not progress.step:  # Nothing is lost by starting again.
        return None
    if changed := [name for name in identity if checkpoint.identity.get(name) != identity[name]]:
        raise InputError(
            f"this run cannot resume with a different {' and '.join(changed)}; "
            "restore that, or choose another --dir",
            path,
        )
    if (progress.epoch, progress.position) > (settings.epochs, 0):
        raise InputError(f"this run is already past --epochs {settings.epochs}", path)
    for name, value in asdict(settings).items():
        if checkpoint.settings.get(name, value) != value:
            log.warning("%s changes from %s to %s", name, checkpoint.settings[name], value)
    log.info("resuming from epoch %d, step %d", progress.epoch, progress.step)
    return checkpoint
