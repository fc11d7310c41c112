"""Lattice-free MMI, with numerators from alignments or from transcripts."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nnetbuild.arrays import Array
from nnetbuild.data.batches import Batch
from nnetbuild.data.corpus import Utterance
from nnetbuild.errors import InputError
from nnetbuild.graph.numerator import Numerator
from nnetbuild.lfmmi.graphs import ChainGraphs
from nnetbuild.lfmmi.loss import LFMMILoss
from nnetbuild.model_dir.directory import ModelDirectory, copy_if_present
from nnetbuild.nnet.network import Network
from nnetbuild.train.alignments import Alignments
from nnetbuild.train.objectives.base import Evaluated, Loss, Objective, Quality
from nnetbuild.train.settings import TrainSettings

XENT_OUTPUT = "output-xent"
_XENT_REGULARIZE = 0.1
_EVALUATED_TOGETHER = 16


class Lfmmi(Objective):
    normalized = False

    def __init__(
        self,
        graphs: ChainGraphs,
        alignments: Alignments | None,
        subsampling: int,
        settings: TrainSettings,
        phones_file: Path,
    ) -> None:
        self._graphs, self._settings, self._phones_file = graphs, settings, phones_file
        self.transitions, self.subsampling = graphs.hmms.transitions, subsampling
        self.alignments = alignments
        self.origin = f"the tree has {graphs.num_pdfs} pdfs"
        self._timed = alignments if settings.numerators == "alignments" else None
        leak = settings.leaky_hmm_coefficient
        self._plain_loss = LFMMILoss(graphs, leaky_hmm_coefficient=leak)
        self._loss = LFMMILoss(
            graphs, leaky_hmm_coefficient=leak, l2_regularize=settings.output_l2_regularize
        )

    def prepare(self, network: Network) -> tuple[str, ...]:
        outputs, weight = super().prepare(network), self._settings.xent_regularize
        if weight == 0 or (weight is None and XENT_OUTPUT not in network.outputs):
            return outputs
        if XENT_OUTPUT not in network.outputs:
            raise InputError(f"xent_regularize needs an output named {XENT_OUTPUT}")
        self.check_output(network, XENT_OUTPUT, normalized=True)
        self._loss.xent_regularize = weight or _XENT_REGULARIZE
        return *outputs, XENT_OUTPUT

    def unknown_words(self, utterance: Utterance) -> list[str]:
        if self._timed or not (lang := self._graphs.lang):
            return []
        return [word for word in utterance.transcript if word not in lang.words]

    def target(self, utterance: Utterance, frames: int) -> Array:
        graphs, settings, outputs = self._graphs, self._settings, -(-frames // self.subsampling)
        if self._timed:
            tolerance = settings.left_tolerance, settings.right_tolerance
            segments = self._timed.segments(utterance, frames)
            numerator = graphs.aligned_numerator(segments, self.subsampling, tolerance)
        else:
            numerator = graphs.numerator(utterance.transcript)
        numerator = numerator.fitted(outputs)
        graphs.denominator.weigh(numerator, outputs, settings.leaky_hmm_coefficient)
        return numerator.packed()

    def loss(self, outputs: Sequence[Tensor], batch: Batch) -> Loss:
        numerators = [Numerator.unpacked(target).chunk(*frames) for target, *frames in batch.spans]
        main, *branch = (output.transpose(0, 1) for output in outputs)
        total = self._loss(main, numerators, [span.length for span in batch.spans], *branch)
        return Loss(total, self._loss.objective, self._loss.frames)

    def evaluate(self, utterances: Iterable[Evaluated]) -> Quality:
        total, frames, remaining = 0.0, 0, iter(utterances)
        while group := list(islice(remaining, _EVALUATED_TOGETHER)):
            self._plain_loss(
                pad_sequence([own.output for own in group], batch_first=True),
                [Numerator.unpacked(own.target) for own in group],
                [len(own.output) for own in group],
            )
            total += self._plain_loss.objective.item()
            frames += self._plain_loss.frames
        return Quality(total / frames)

    def save(self, directory: ModelDirectory) -> None:
        self._graphs.save(directory.root)
        copy_if_present(self._phones_file, directory.files.phones)
