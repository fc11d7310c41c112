"""Lattice-free MMI, with numerators from alignments or from transcripts."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Self

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nnetbuild.arrays import Array
from nnetbuild.data.batches import Batch
from nnetbuild.data.corpus import Utterance
from nnetbuild.errors import InputError
from nnetbuild.graph.numerator import Numerator
from nnetbuild.lfmmi.loss import LFMMILoss
from nnetbuild.model_dir.directory import ModelDirectory, copy_if_present
from nnetbuild.nnet.network import Network
from nnetbuild.train.alignments import Alignments
from nnetbuild.train.objectives.base import Evaluated, Loss, Objective, Quality
from nnetbuild.train.objectives.lfmmi_setup import ChainSetup, set_up_chain
from nnetbuild.train.objectives.sources import Material, Sources, TrainedModel, require_transcripts
from nnetbuild.train.settings import TrainSettings

_XENT_OUTPUT = "output-xent"
_XENT_REGULARIZE = 0.1
_CHUNK_WIDTH = 300  # Only alignments can be cut. Transcripts are taken whole.
_EVALUATED_TOGETHER = 16


class Lfmmi(Objective):
    """The log of the score of an utterance's numerator graph over that of the denominator."""

    normalized = False

    def __init__(
        self, setup: ChainSetup, alignments: Alignments | None, settings: TrainSettings
    ) -> None:
        graphs = setup.graphs
        self.transitions = graphs.hmms.transitions
        self.subsampling = setup.subsampling
        self.origin = f"the tree has {graphs.num_pdfs} pdfs"
        self.alignments = alignments
        self._graphs = graphs
        self._phones_file = setup.phones_file
        self._settings = settings
        self._numerator_alignments = alignments if settings.numerators == "alignments" else None
        leak = settings.leaky_hmm_coefficient
        self._plain_loss = LFMMILoss(graphs, leaky_hmm_coefficient=leak, check_frame_rate=False)
        self._regularized_loss = LFMMILoss(
            graphs,
            leaky_hmm_coefficient=leak,
            l2_regularize=settings.output_l2_regularize,
            check_frame_rate=False,
        )

    @classmethod
    def recognises(cls, model: TrainedModel) -> bool:
        return model.transitions.topology.has_self_loop_classes

    @classmethod
    def check_sources(cls, name: str, settings: TrainSettings, sources: Sources) -> None:
        from_transcripts = not sources.ali or settings.numerators == "transcripts"
        if from_transcripts and not sources.lang:
            raise InputError(
                "LF-MMI from transcripts needs --lang, a lang directory with the model's phones"
            )

    @classmethod
    def with_defaults(cls, settings: TrainSettings, sources: Sources) -> TrainSettings:
        if not sources.ali or settings.numerators == "transcripts":
            return replace(settings, numerators="transcripts")
        width = settings.chunk_width or _CHUNK_WIDTH
        return replace(settings, numerators="alignments", chunk_width=width)

    @classmethod
    def make(cls, settings: TrainSettings, sources: Sources, material: Material) -> Self:
        if settings.numerators == "transcripts":
            require_transcripts(material.corpus)
        return cls(set_up_chain(settings, sources, material), material.alignments, settings)

    def prepare(self, network: Network) -> tuple[str, ...]:
        outputs = super().prepare(network)
        weight = self._settings.xent_regularize
        has_xent_output = _XENT_OUTPUT in network.outputs
        if weight is None:
            weight = _XENT_REGULARIZE if has_xent_output else 0
        if not weight:
            return outputs
        if not has_xent_output:
            raise InputError(f"xent_regularize needs an output named {_XENT_OUTPUT}")
        self.check_output(network, _XENT_OUTPUT, normalized=True)
        self._regularized_loss.xent_regularize = weight
        return (*outputs, _XENT_OUTPUT)

    def target(self, utterance: Utterance, frames: int) -> Array:
        graphs = self._graphs
        settings = self._settings
        if self._numerator_alignments:
            segments = self._numerator_alignments.segments(utterance, frames)
            tolerance = (settings.left_tolerance, settings.right_tolerance)
            numerator = graphs.aligned_numerator(segments, self.subsampling, tolerance)
        else:
            numerator = graphs.numerator(utterance.transcript)
        output_frames = -(-frames // self.subsampling)
        numerator = numerator.fitted(output_frames)
        graphs.denominator.weigh(numerator, output_frames, settings.leaky_hmm_coefficient)
        return numerator.packed()

    def unknown_words(self, utterance: Utterance) -> list[str]:
        lang = self._graphs.lang
        if self._numerator_alignments or not lang:
            return []
        return [word for word in utterance.transcript if word not in lang.words]

    def save(self, directory: ModelDirectory) -> None:
        self._graphs.save(directory.root)
        copy_if_present(self._phones_file, directory.files.phones)

    def loss(self, outputs: Sequence[Tensor], batch: Batch) -> Loss:
        numerators = [
            Numerator.unpacked(span.target).chunk(span.start, span.length) for span in batch.spans
        ]
        lengths = [span.length for span in batch.spans]
        scores = outputs[0].transpose(0, 1)
        xent_scores = outputs[1].transpose(0, 1) if len(outputs) > 1 else None
        loss = self._regularized_loss
        total = loss(scores, numerators, lengths, xent_scores)
        return Loss(total, loss.objective, loss.frames)

    def evaluate(self, utterances: Iterable[Evaluated]) -> Quality:
        total = 0.0
        frames = 0
        remaining = iter(utterances)
        while group := list(islice(remaining, _EVALUATED_TOGETHER)):
            self._plain_loss(
                pad_sequence([utterance.output for utterance in group], batch_first=True),
                [Numerator.unpacked(utterance.target) for utterance in group],
                [len(utterance.output) for utterance in group],
            )
            total += self._plain_loss.objective.item()
            frames += self._plain_loss.frames
        return Quality(total / frames)
