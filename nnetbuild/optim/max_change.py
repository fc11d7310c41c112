"""Max-change: limits on how far one step may move the parameters.

Each component's change is scaled down, if need be, until its 2-norm is within that component's
limit. All are then scaled down together until their joint norm is within a global limit. With n[i]
the norm of change i, its factor is f[i] * g, where

    f[i] = min(1, limit[i] / n[i])
    g = min(1, global_limit / sqrt(sum((f[i] * n[i])^2)))

These are tensor operations, so that a GPU need not wait for the host.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Outcome(NamedTuple):
    """What max-change found, as values on the host. The lists have an item for each change."""

    is_finite: list[bool]
    is_limited: list[bool]
    is_globally_limited: bool


class Verdict(NamedTuple):
    """What max-change decided, as tensors on the parameters' device."""

    factors: Tensor  # For each change. All are 0 if one is not finite.
    flags: Tensor  # The fields of an `Outcome`, end to end, so that one transfer fetches them.

    def read(self) -> Outcome:
        """Return the flags, which waits for the device."""
        flags = self.flags.tolist()
        count = len(self.factors)
        return Outcome(
            is_finite=flags[:count], is_limited=flags[count:-1], is_globally_limited=flags[-1]
        )


def limit_changes(
    norms: Tensor, shares: Sequence[float], limits: Sequence[float], global_limit: float
) -> Verdict:
    """Return the factors that keep some proposed changes, of `norms`, within their limits.

    Only `shares[i]` of proposal i is to be applied: that part is what the limits hold for, and
    the factors include it. A limit of 0 means that there is none.
    """
    share, limit = torch.tensor([shares, limits], dtype=norms.dtype).to(norms, non_blocking=True)
    norms = norms * share
    is_finite = norms.isfinite()
    is_limited = (limit > 0) & (norms > limit)
    factors = torch.where(is_limited, limit / norms, 1)

    total_norm = torch.linalg.vector_norm(factors * norms)
    is_globally_limited = total_norm > (global_limit or torch.inf)
    factors *= share * torch.where(is_globally_limited, global_limit / total_norm, 1)
    return Verdict(
        factors=torch.where(is_finite.all(), factors, 0),
        flags=torch.cat([is_finite, is_limited, is_globally_limited[None]]),
    )
