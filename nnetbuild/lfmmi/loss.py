"""The LF-MMI loss as a torch module."""

import logging
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from nnetbuild.errors import InputError
from nnetbuild.graph.denominator import WeightedNumerator
from nnetbuild.graph.numerator import Numerator
from nnetbuild.lfmmi.denominator import DenominatorTensors, denominator_posteriors, tensors_of
from nnetbuild.lfmmi.frame_rate import FrameRateCheck
from nnetbuild.lfmmi.graphs import ChainGraphs, Transcript
from nnetbuild.lfmmi.numerator import numerator_posteriors
from nnetbuild.parallel.devices import uploaded

log = logging.getLogger(__name__)

_OUTPUT_RANGE = 30.0  # Kaldi's training treats outputs beyond this as if they were at it.


class LFMMILoss(nn.Module):
    """Minus the log posterior of each transcript, summed over a minibatch, for any network.

    The options have the names and meanings of Kaldi's `nnet3-chain-train`. After a call,
    `objective` is the log posterior without the regularizers, `frames` is the number of frames
    that it covers, and `skipped` lists the sequences that were too short for their transcripts.
    Those add nothing to the loss or its gradient.

    With `check_frame_rate`, there is a warning if the first outputs seem not to be subsampled.
    """

    _frame_rate: FrameRateCheck | None = None  # An old pickle has none.

    def __init__(
        self,
        graphs: ChainGraphs,
        *,
        leaky_hmm_coefficient: float = 0.1,
        l2_regularize: float = 0.0,
        xent_regularize: float = 0.0,
        out_of_range_regularize: float = 0.01,
        check_frame_rate: bool = True,
    ) -> None:
        super().__init__()
        coefficients = (
            leaky_hmm_coefficient,
            l2_regularize,
            xent_regularize,
            out_of_range_regularize,
        )
        if not all(0 <= coefficient < math.inf for coefficient in coefficients):
            raise InputError("the coefficients of LFMMILoss must be finite, and not negative")
        self.graphs = graphs
        self.leaky_hmm_coefficient = leaky_hmm_coefficient
        self.l2_regularize = l2_regularize
        self.xent_regularize = xent_regularize
        self.out_of_range_regularize = out_of_range_regularize
        self.objective = torch.zeros(())
        self.frames = 0
        self.skipped: list[int] = []
        self._matrices: dict[tuple[torch.device, torch.dtype], DenominatorTensors] = {}
        if check_frame_rate:
            self._frame_rate = FrameRateCheck()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_matrices": {}}  # torch cannot copy sparse tensors.

    def forward(
        self,
        output: Tensor,
        transcripts: Sequence[Transcript | Numerator],
        lengths: Sequence[int] | Tensor | None = None,
        xent_output: Tensor | None = None,
    ) -> Tensor:
        """Return the loss, a scalar, of an `output` of shape (batch, frames, pdfs).

        A transcript is a string, a list of words, or what `graphs.numerator` made of one.
        `lengths` says how many frames of each sequence are not padding. `xent_output` holds the
        log-softmax of a second branch, for `xent_regularize`.
        """
        self._check_outputs(output, xent_output, batch=len(transcripts))
        frame_counts = _checked_lengths(lengths, output)
        unweighted = [
            each if isinstance(each, Numerator) else self.graphs.numerator(each)
            for each in transcripts
        ]
        if self._frame_rate:
            self._frame_rate.observe(unweighted, frame_counts)
        numerators = self._weighted_numerators(unweighted, frame_counts)
        for sequence in self.skipped:
            frame_counts[sequence] = 0
        self.frames = sum(frame_counts)

        # From here on, tensors are (frames, batch, pdfs), and zero in the padding.
        ends = uploaded(np.array(frame_counts), output.device)
        is_inside = (torch.arange(output.shape[1], device=output.device)[:, None] < ends)[..., None]
        precision = torch.promote_types(output.dtype, torch.float32)
        scores = torch.where(is_inside, output.transpose(0, 1).to(precision), 0)
        with torch.no_grad(), torch.autocast(output.device.type, enabled=False):
            log_numerators, targets = numerator_posteriors(numerators, scores)
            log_denominators, posteriors = denominator_posteriors(
                self._matrices_like(scores), scores, ends, self.leaky_hmm_coefficient
            )
        log_posteriors = torch.where(ends > 0, log_numerators - log_denominators, 0)
        self.objective = log_posteriors.sum().to(precision)

        with torch.no_grad():
            gradient = posteriors - targets
            value = self._add_penalties(scores, gradient) - self.objective
        loss = _WithGradient.apply(scores, value, gradient)  # type: ignore[no-untyped-call]
        if xent_output is not None:
            log_probs = torch.where(is_inside, xent_output.transpose(0, 1), 0)
            loss = loss - self.xent_regularize * (log_probs * targets).sum()
        return cast(Tensor, loss)

    def _add_penalties(self, scores: Tensor, gradient: Tensor) -> Tensor | float:
        """Return the penalties for large scores, and add their gradient to `gradient`."""
        total: Tensor | float = 0.0
        if self.l2_regularize:
            total += self.l2_regularize / 2 * scores.square().sum()
            gradient.add_(scores, alpha=self.l2_regularize)
        if self.out_of_range_regularize:
            excess = nn.functional.softshrink(scores, _OUTPUT_RANGE)
            gradient.add_(excess, alpha=2 * self.out_of_range_regularize)
            total += self.out_of_range_regularize * excess.square_().sum()
        return total

    def _check_outputs(self, output: Tensor, xent_output: Tensor | None, batch: int) -> None:
        pdfs = self.graphs.num_pdfs
        fits = output.ndim == 3 and output.shape[0] == batch and output.shape[2] == pdfs
        if not fits or not output.numel():
            raise InputError(
                f"for {batch} transcripts, the output must be ({batch}, frames, {pdfs}), "
                f"not {tuple(output.shape)}"
            )
        if (xent_output is not None) != bool(self.xent_regularize):
            raise InputError("xent_regularize and xent_output go together: give both or neither")
        if xent_output is not None and xent_output.shape != output.shape:
            raise InputError(f"xent_output must have the output's shape, {tuple(output.shape)}")

    def _weighted_numerators(
        self, numerators: Sequence[Numerator], frame_counts: Sequence[int]
    ) -> list[WeightedNumerator | None]:
        """Return each sequence's numerator, or None if it has no path, and set `skipped`."""
        denominator = self.graphs.denominator
        self.skipped = []
        weighted: list[WeightedNumerator | None] = []
        for sequence, (numerator, frames) in enumerate(zip(numerators, frame_counts, strict=True)):
            try:
                weighted.append(denominator.weigh(numerator, frames, self.leaky_hmm_coefficient))
            except InputError as error:
                log.warning("sequence %d of a minibatch is left out: %s", sequence, error)
                self.skipped.append(sequence)
                weighted.append(None)
        return weighted

    def _matrices_like(self, scores: Tensor) -> DenominatorTensors:
        """Return the denominator on the device and in the precision of `scores`."""
        key = (scores.device, scores.dtype)
        if key not in self._matrices:
            self._matrices[key] = tensors_of(self.graphs.denominator, scores)
        return self._matrices[key]


class _WithGradient(torch.autograd.Function):
    """Gives a scalar function of `scores` whose value and gradient are both known already."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, value: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, d_value: Tensor) -> tuple[Tensor, None, None]:
        (gradient,) = ctx.saved_tensors
        return gradient * d_value, None, None


def _checked_lengths(lengths: Sequence[int] | Tensor | None, output: Tensor) -> list[int]:
    """Return a new list of the number of frames of each sequence, by default all of them."""
    batch, frames, _ = output.shape
    counts = [frames] * batch if lengths is None else [int(length) for length in lengths]
    if len(counts) != batch or not all(0 <= count <= frames for count in counts):
        raise InputError(f"lengths must be {batch} numbers of output frames, up to {frames}")
    return counts
