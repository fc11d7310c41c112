"""Cross-entropy against each frame's aligned pdf."""

from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor
from torch.nn import functional

from nnetbuild.arrays import Array
from nnetbuild.data.batches import NO_LABEL, Batch
from nnetbuild.data.corpus import Utterance
from nnetbuild.model_dir.directory import ModelDirectory, copy_if_present
from nnetbuild.train.alignments import Alignments
from nnetbuild.train.feeding import uploaded
from nnetbuild.train.objectives.base import Evaluated, Loss, Objective, Quality
from nnetbuild.train.priors import estimate_priors


class CrossEntropy(Objective):
    alignments: Alignments
    is_sequential = False

    def __init__(self, alignments: Alignments) -> None:
        self.alignments, self.subsampling = alignments, alignments.subsampling
        self.transitions = alignments.transitions.reestimated(alignments.transition_counts)
        self.origin = f"the alignments have {self.transitions.num_pdfs} pdfs"

    def priors(self, quality: Quality | None) -> Array:
        posteriors = quality.mean_posteriors if quality else None
        return estimate_priors(self.alignments.pdf_counts, posteriors)

    def target(self, utterance: Utterance, frames: int) -> Array:
        return np.zeros(0, int)  # The labels are all that it needs.

    def loss(self, outputs: Sequence[Tensor], batch: Batch) -> Loss:
        rows = outputs[0].flatten(0, 1)
        labels = uploaded(batch.labels.T.ravel(), rows.device)
        loss = functional.nll_loss(rows, labels, ignore_index=NO_LABEL, reduction="sum")
        return Loss(loss, -loss.detach(), int((batch.labels != NO_LABEL).sum()))

    def evaluate(self, utterances: Iterable[Evaluated]) -> Quality:
        total, correct, frames = 0.0, 0, 0
        posteriors = np.zeros(self.transitions.num_pdfs)
        for rows, labels, _ in utterances:
            output = rows.numpy()
            total += float(output[np.arange(len(labels)), labels].sum(dtype=np.float64))
            correct += int((output.argmax(1) == labels).sum())
            frames += len(labels)
            posteriors += np.exp(output).sum(0)
        return Quality(total / frames, correct / frames, posteriors / frames)

    def save(self, directory: ModelDirectory) -> None:
        source = self.alignments.directory.files
        copy_if_present(source.tree, directory.files.tree)
        copy_if_present(source.phones, directory.files.phones)
