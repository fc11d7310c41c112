"""How compiled code holds a graph, builds one, and numbers its states.

A new graph is built breadth first. A state gets its number when an arc first leads to it, and
states get their arcs in that order, so the arrays are only ever appended to.
"""

from typing import NamedTuple, cast

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.io.fst import Fst

# Of a hash table from digests to numbers. The number is stored plus one, so a free slot is zeros.
SLOT = np.dtype([("digest", "u8"), ("count", "i4")])
FIRST_SIZE = 64  # Of an array that grows. A hash table's size is always a power of two.
# To start a counter with. Numba would compile each function again for a literal 0.
ZERO = cast(int, np.int64(0))

_MAX_LOAD = 0.75
_COST_STEPS = 1024  # Costs that agree to one part in this many are the same, as in Kaldi.


class Graph(NamedTuple):
    """The fields of an `Fst`, in the form that compiled code can take and return."""

    start: int
    first_arc: Array
    arcs: Array
    final_costs: Array

    @classmethod
    def of(cls, fst: Fst) -> "Graph":
        """Return the graph that shares its arrays with an FST."""
        return cls(fst.start, fst.first_arc, fst.arcs, fst.final_costs)

    def fst(self) -> Fst:
        """Return the FST that shares its arrays with this graph."""
        return Fst(self.start, self.first_arc, self.arcs, self.final_costs)


@compiled
def finished(first_arc: Array, arcs: Array, final_costs: Array, num_states: int) -> Graph:
    """Return the graph that starts in state 0, from arrays that have room to spare."""
    return Graph(
        0, first_arc[: num_states + 1], arcs[: first_arc[num_states]], final_costs[:num_states]
    )


@compiled
def enlarged(array: Array, needed: int) -> Array:
    """Return a copy with room for twice `needed` items. Room takes no memory until it is used."""
    larger = np.empty(2 * needed, array.dtype)
    for index in range(len(array)):
        larger[index] = array[index]
    return larger


@compiled
def set_arc(arc: Array, input_label: int, output_label: int, cost: float, target: int) -> None:
    """Fill in an `ARC` record."""
    arc["input"] = input_label
    arc["output"] = output_label
    arc["cost"] = cost
    arc["target"] = target


@compiled
def mixed(digest: np.uint64, value: int | np.uint64) -> np.uint64:
    """Return the digest of a sequence, from that of all but its last value, by SplitMix64.

    Things with the same digest are taken to be the same. Among ten million states, the chance
    that any two are confused is 3 in a million.
    """
    bits = np.uint64(digest) * np.uint64(0xD1342543DE82EF95) + np.uint64(value)
    bits += np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@compiled
def pair_digest(first: int, second: int) -> np.uint64:
    """Return the digest of two integers."""
    return mixed(mixed(np.uint64(0), first), second)


@compiled
def with_cost(digest: np.uint64, cost: float) -> np.uint64:
    """Return `mixed` of a digest and a rounded cost, which may be infinite."""
    steps = np.float64(np.floor(np.float64(cost) * _COST_STEPS + 0.5))
    return mixed(digest, steps.view(np.uint64))


@compiled
def number_of(table: Array, digest: np.uint64, next_number: int) -> int:
    """Return the number of a digest in a hash table. One that is new gets `next_number`."""
    mask = len(table) - 1
    index = np.int64(digest) & mask
    while table[index]["count"] and table[index]["digest"] != digest:
        index = (index + 1) & mask
    slot = table[index]
    if not slot["count"]:
        slot["digest"] = digest
        slot["count"] = next_number + 1
    return int(slot["count"] - 1)


@compiled
def is_crowded(table: Array, needed: int) -> bool:
    """Return whether a hash table is too small for `needed` digests."""
    return needed > _MAX_LOAD * len(table)


@compiled
def rehashed(table: Array, needed: int) -> Array:
    """Return a copy of a hash table that is large enough for `needed` digests."""
    size = len(table)
    while needed > _MAX_LOAD * size:
        size *= 2
    larger = np.zeros(size, SLOT)
    for slot in table:
        if slot["count"]:
            number_of(larger, slot["digest"], slot["count"] - 1)
    return larger
