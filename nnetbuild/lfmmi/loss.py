"""The LF-MMI loss as a torch module."""

import logging
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nnetbuild.errors import InputError
from nnetbuild.graph.denominator import WeightedNumerator
from nnetbuild.graph.numerator import Numerator
from nnetbuild.lfmmi.denominator import DenominatorMatrices, denominator_posteriors
from nnetbuild.lfmmi.graphs import ChainGraphs, Transcript
from nnetbuild.lfmmi.numerator import numerator_posteriors

log = logging.getLogger(__name__)

_RANGE = 30.0  # Kaldi's training treats outputs beyond this as if they were at it.


class LFMMILoss(nn.Module):
    """Minus the log posterior of each transcript, summed over a minibatch, for any network.

    The options have the names and meanings of Kaldi's `nnet3-chain-train`. After a call,
    `objective` is the log posterior without the regularizers, `frames` is the number of frames
    that it covers, and `skipped` lists the sequences that were too short for their transcripts.
    Those add nothing to the loss or its gradient.
    """

    def __init__(
        self,
        graphs: ChainGraphs,
        *,
        leaky_hmm_coefficient: float = 0.1,
        l2_regularize: float = 0.0,
        xent_regularize: float = 0.0,
        out_of_range_regularize: float = 0.01,
    ) -> None:
        super().__init__()
        weights = leaky_hmm_coefficient, l2_regularize, xent_regularize, out_of_range_regularize
        if not all(0 <= weight < math.inf for weight in weights):
            raise InputError("the coefficients of LFMMILoss must be finite, and not negative")
        self.graphs = graphs
        self.leaky_hmm_coefficient, self.l2_regularize = weights[:2]
        self.xent_regularize, self.out_of_range_regularize = weights[2:]
        self.objective, self.frames = torch.zeros(()), 0
        self.skipped: list[int] = []
        self._matrices: dict[object, DenominatorMatrices] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_matrices": {}}  # torch cannot copy sparse tensors.

    def forward(
        self,
        output: Tensor,
        transcripts: Sequence[Transcript | Numerator],
        lengths: Sequence[int] | Tensor | None = None,
        xent_output: Tensor | None = None,
    ) -> Tensor:
        """`output` is (batch, frames, pdfs), and `lengths` says how many frames are not padding.

        A transcript is a string, a list of words, or what `graphs.numerator` made of one.
        `xent_output` holds the log-softmax of a second branch, for `xent_regularize`.
        """
        counts = self._checked_lengths(output, len(transcripts), lengths, xent_output)
        self.skipped = []
        numerators = list(map(self._weighted, range(len(counts)), transcripts, counts))
        counts = [count if own else 0 for count, own in zip(counts, numerators, strict=True)]
        ends = torch.tensor(counts, device=output.device)
        is_inside = (torch.arange(output.shape[1], device=output.device)[:, None] < ends)[..., None]
        precision = torch.promote_types(output.dtype, torch.float32)
        scores = torch.where(is_inside, output.transpose(0, 1).to(precision), 0)
        with torch.no_grad(), torch.autocast(output.device.type, enabled=False):
            wanted, targets = numerator_posteriors(numerators, scores)
            possible, posteriors = denominator_posteriors(
                self._matrices_like(scores), scores, ends, self.leaky_hmm_coefficient
            )
        self.objective = torch.where(ends > 0, wanted - possible, 0).sum().to(precision)
        self.frames = sum(counts)

        # The second term is zero, and has the objective's gradient.
        loss = -self.objective + ((scores - scores.detach()) * (posteriors - targets)).sum()
        if self.l2_regularize:
            loss = loss + self.l2_regularize / 2 * scores.square().sum()
        if self.out_of_range_regularize:
            excess = nn.functional.softshrink(scores, _RANGE)
            loss = loss + self.out_of_range_regularize * excess.square().sum()
        if xent_output is not None:
            log_probs = torch.where(is_inside, xent_output.transpose(0, 1), 0)
            loss = loss - self.xent_regularize * (log_probs * targets).sum()
        return loss

    def _checked_lengths(
        self,
        output: Tensor,
        batch: int,
        lengths: Sequence[int] | Tensor | None,
        xent_output: Tensor | None,
    ) -> list[int]:
        pdfs = self.graphs.num_pdfs
        if output.ndim != 3 or output.shape[::2] != (batch, pdfs) or not output.numel():
            raise InputError(
                f"for {batch} transcripts, the output must be ({batch}, frames, {pdfs}), "
                f"not {tuple(output.shape)}"
            )
        if (xent_output is None) == bool(self.xent_regularize):
            raise InputError("xent_regularize and xent_output go together: give both or neither")
        if xent_output is not None and xent_output.shape != output.shape:
            raise InputError(f"xent_output must have the output's shape, {tuple(output.shape)}")
        frames = output.shape[1]
        counts = [frames] * batch if lengths is None else list(map(int, lengths))
        if len(counts) != batch or not all(0 <= count <= frames for count in counts):
            raise InputError(f"lengths must be {batch} numbers of output frames, up to {frames}")
        return counts

    def _weighted(
        self, index: int, transcript: Transcript | Numerator, frames: int
    ) -> WeightedNumerator | None:
        if not isinstance(transcript, Numerator):
            transcript = self.graphs.numerator(transcript)
        try:
            return self.graphs.denominator.weigh(transcript, frames, self.leaky_hmm_coefficient)
        except InputError as error:
            log.warning("sequence %d of a minibatch is left out: %s", index, error)
            self.skipped.append(index)
            return None

    def _matrices_like(self, scores: Tensor) -> DenominatorMatrices:
        key = scores.device, scores.dtype
        if key not in self._matrices:
            self._matrices[key] = DenominatorMatrices.of(self.graphs.denominator, scores)
        return self._matrices[key]
