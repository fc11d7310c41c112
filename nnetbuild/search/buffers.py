"""Arrays that are filled as a search goes on."""

import numpy as np

from nnetbuild.arrays import Array


def with_room(buffer: Array, needed: int, used: int) -> Array:
    """Return the buffer if it has `needed` items, or else a larger one with its first `used`.

    The size at least doubles, so that growing takes constant time for each item. The items
    after the used ones are not initialised.
    """
    if needed <= len(buffer):
        return buffer
    larger = np.empty(max(needed, 2 * len(buffer)), buffer.dtype)
    if used:
        larger[:used] = buffer[:used]
    return larger
