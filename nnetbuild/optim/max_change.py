"""Max-change: limits on how far one step may move the parameters.

Each component's change is scaled down, if need be, until its 2-norm is within that component's
limit. All are then scaled down together until their joint norm is within a global limit. With n[i]
the norm of change i, its factor is f[i] * g, where

    f[i] = min(1, limit[i] / n[i])
    g = min(1, global_limit / sqrt(sum((f[i] * n[i])^2)))
"""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Verdict(NamedTuple):
    """What max-change decided. The lists have an item for each change."""

    factors: list[float]
    is_limited: list[bool]
    is_globally_limited: bool


def limit_changes(norms: Sequence[float], limits: Sequence[float], global_limit: float) -> Verdict:
    """Return the factors that keep changes of these `norms` within their limits. 0 is no limit."""
    own_factors = [_factor(norm, limit) for norm, limit in zip(norms, limits, strict=True)]
    total = math.hypot(*(factor * norm for factor, norm in zip(own_factors, norms, strict=True)))
    global_factor = _factor(total, global_limit)
    return Verdict(
        factors=[factor * global_factor for factor in own_factors],
        is_limited=[factor < 1 for factor in own_factors],
        is_globally_limited=global_factor < 1,
    )


def _factor(norm: float, limit: float) -> float:
    return limit / norm if norm > limit > 0 else 1.0
