"""Which node reads which part of a shard set."""

from collections.abc import Sequence

import numpy as np

from nnetbuild.arrays import Array

_GOLDEN_RATIO = (5**0.5 - 1) / 2


def owners_of(shards: Sequence[int] | Array, sizes: Sequence[int], shares: Sequence[int]) -> Array:
    """Return the node of each item, given its shard and its size, and each node's share.

    The shards are lined up in a fixed order that scatters neighbours, so that every node gets
    some of all parts of the corpus. Each node takes one stretch of the line. Thus it reads the
    same in every pass, and has at most two shards in common with other nodes.
    """
    line = np.argsort(np.array(shards) * _GOLDEN_RATIO % 1, kind="stable")
    lined_sizes = np.array(sizes)[line]
    middles = np.cumsum(lined_sizes) - lined_sizes / 2
    bounds = np.cumsum(shares)[:-1] / sum(shares) * lined_sizes.sum()
    owners = np.empty(len(line), int)
    owners[line] = np.searchsorted(bounds, middles)
    return owners
