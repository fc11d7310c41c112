"""Cross-entropy against each frame's aligned pdf."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from torch import Tensor
from torch.nn import functional

from nnetbuild.arrays import Array
from nnetbuild.data.batches import NO_LABEL, Batch
from nnetbuild.data.corpus import Utterance
from nnetbuild.errors import InputError
from nnetbuild.model_dir.directory import ModelDirectory, copy_if_present
from nnetbuild.parallel.devices import uploaded
from nnetbuild.train.alignments import Alignments
from nnetbuild.train.objectives.base import Evaluated, Loss, Objective, Quality
from nnetbuild.train.objectives.sources import Material, Sources, inherited_subsampling
from nnetbuild.train.priors import estimate_priors
from nnetbuild.train.settings import TrainSettings

_CHUNK_WIDTH = 32


class CrossEntropy(Objective):
    """The log probability of each frame's aligned pdf. The accuracy is that of single frames."""

    is_sequential = False
    continues_any_model = True  # The alignments say what the outputs mean.
    alignments: Alignments

    def __init__(self, alignments: Alignments) -> None:
        self.alignments = alignments
        self.subsampling = alignments.subsampling
        self.transitions = alignments.transitions.reestimated(alignments.transition_counts)
        self.origin = f"the alignments have {self.transitions.num_pdfs} pdfs"

    @classmethod
    def check_sources(cls, name: str, settings: TrainSettings, sources: Sources) -> None:
        if not sources.ali:
            raise InputError(
                "give --ali for cross-entropy, or --objective lfmmi --lang LANG, or --objective ctc"
            )
        super().check_sources(name, settings, sources)

    @classmethod
    def with_defaults(cls, settings: TrainSettings, sources: Sources) -> TrainSettings:
        return replace(settings, chunk_width=settings.chunk_width or _CHUNK_WIDTH)

    @classmethod
    def make(cls, settings: TrainSettings, sources: Sources, material: Material) -> Self:
        alignments = material.alignments
        assert alignments
        # This refuses a setting that contradicts the alignments.
        inherited_subsampling(alignments.directory, settings.frame_subsampling_factor)
        return cls(alignments)

    def target(self, utterance: Utterance, frames: int) -> Array:
        return np.zeros(0, int)  # The labels are all that it needs.

    def save(self, directory: ModelDirectory) -> None:
        source = self.alignments.directory.files
        copy_if_present(source.tree, directory.files.tree)
        copy_if_present(source.phones, directory.files.phones)

    def loss(self, outputs: Sequence[Tensor], batch: Batch) -> Loss:
        rows = outputs[0].flatten(0, 1)
        labels = uploaded(batch.labels.T.ravel(), rows.device)
        loss = functional.nll_loss(rows, labels, ignore_index=NO_LABEL, reduction="sum")
        return Loss(loss, -loss.detach(), frames=int((batch.labels != NO_LABEL).sum()))

    def evaluate(self, utterances: Iterable[Evaluated]) -> Quality:
        total = 0.0
        correct = 0
        frames = 0
        posteriors = np.zeros(self.transitions.num_pdfs)
        for utterance in utterances:
            output = utterance.output.numpy()
            labels = utterance.labels
            total += float(output[np.arange(len(labels)), labels].sum(dtype=np.float64))
            correct += int((output.argmax(1) == labels).sum())
            frames += len(labels)
            posteriors += np.exp(output).sum(0)
        return Quality(total / frames, correct / frames, posteriors / frames)

    def priors(self, quality: Quality | None) -> Array:
        posteriors = quality.mean_posteriors if quality else None
        return estimate_priors(self.alignments.pdf_counts, posteriors)
