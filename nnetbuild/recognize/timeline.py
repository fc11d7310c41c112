"""From times in audio that has had gaps taken out, back to times in the recording."""

from bisect import bisect_right
from collections.abc import Iterable

from nnetbuild.io.timed_text import Word

_ROUNDING = 1e-6  # Seconds.


class Timeline:
    """Where each stretch of the shortened audio came from. All times are in seconds."""

    def __init__(self, start: float = 0.0) -> None:
        self._kept = [0.0]
        self._real = [start]

    def resume(self, kept: float, real: float) -> None:
        """Note that after a gap, the shortened audio from `kept` on is the recording's `real`."""
        self._kept.append(kept)
        self._real.append(real)

    def start_at(self, kept: float) -> float:
        """Return the real time of something that starts then, which is after any gap there."""
        return self._real_time(kept, _ROUNDING)

    def end_at(self, kept: float) -> float:
        """Return the real time of something that ends then, which is before any gap there."""
        return self._real_time(kept, -_ROUNDING)

    def place(self, words: Iterable[Word], delay: float = 0.0) -> list[Word]:
        """Return words with their real times. Their own count from `delay`."""
        placed = []
        for word in words:
            start = self.start_at(delay + word.start)
            end = max(start, self.end_at(delay + word.end))
            placed.append(word._replace(start=round(start, 3), end=round(end, 3)))
        return placed

    def _real_time(self, kept: float, nudge: float) -> float:
        stretch = max(0, bisect_right(self._kept, kept + nudge) - 1)
        return self._real[stretch] + kept - self._kept[stretch]
