"""Max-change as tensor operations, so that a GPU need not wait for the host."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Verdict(NamedTuple):
    factors: Tensor  # For each proposal. All are 0 if one is not finite.
    flags: Tensor

    def read(self) -> tuple[list[bool], list[bool], bool]:
        """Which proposals were finite, which were limited, and whether the global limit acted."""
        *flags, is_globally_limited = self.flags.tolist()
        return flags[: len(self.factors)], flags[len(self.factors) :], is_globally_limited


def limit_changes(
    norms: Tensor, shares: Sequence[float], limits: Sequence[float], global_limit: float
) -> Verdict:
    """A change is its share of a proposal with that norm. A limit of 0 is none."""
    share, limit = torch.tensor([shares, limits], dtype=norms.dtype).to(norms, non_blocking=True)
    norms = norms * share
    is_finite, is_limited = norms.isfinite(), (limit > 0) & (norms > limit)
    factors = torch.where(is_limited, limit / norms, 1)
    total = torch.linalg.vector_norm(factors * norms)
    is_too_large = total > (global_limit or torch.inf)
    factors *= share * torch.where(is_too_large, global_limit / total, 1)
    flags = torch.cat([is_finite, is_limited, is_too_large[None]])
    return Verdict(torch.where(is_finite.all(), factors, 0), flags)
