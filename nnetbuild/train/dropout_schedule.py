"""Kaldi's dropout schedules, such as '0,0@0.20,0.5@0.50,0' or '*=0,0.5,0 lstm*=0,0.3@0.75,0'."""

from bisect import bisect_right
from typing import NamedTuple

from nnetbuild.errors import InputError, quoted
from nnetbuild.settings import Rule, Setting

_SHARE = Setting("", float, None, Rule(at_least=0, at_most=1))
_DEFAULT_TIME = 0.5  # Of an inner point without @.


class Curve(NamedTuple):
    """Straight lines between points. Two points at one time make a jump."""

    times: list[float]
    values: list[float]

    def at(self, time: float) -> float:
        """Return the proportion at a time from 0, the start of training, to 1, its end."""
        after = bisect_right(self.times, time)
        if after == len(self.times):
            return self.values[-1]
        start, end = self.times[after - 1 : after + 1]
        low, high = self.values[after - 1 : after + 1]
        return low + (high - low) * (time - start) / (end - start)


def parse_schedule(text: str) -> list[tuple[str, Curve]]:
    """Return name patterns with their curves. Where several match a component, the last counts."""
    schedule = []
    for item in text.split():
        pattern, _, points = item.rpartition("=")
        try:
            schedule.append((pattern or "*", _parse_curve(points.split(","))))
        except InputError as error:
            raise InputError(f"dropout_schedule {quoted(item)}: {error.problem}") from None
    return schedule


def _parse_curve(points: list[str]) -> Curve:
    if len(points) < 2 or "@" in points[0] + points[-1]:
        raise InputError("start and end with a plain proportion, as in 0,0.5@0.2,0")
    inner_times = [_time_of(point) for point in points[1:-1]]
    if inner_times != sorted(inner_times):
        raise InputError("the times after @ must not decrease")
    values = [_proportion_of(point) for point in points]
    return Curve([0.0, *inner_times, 1.0], values)


def _time_of(point: str) -> float:
    _, separator, time = point.partition("@")
    return float(_SHARE.parse(time, "a time")) if separator else _DEFAULT_TIME


def _proportion_of(point: str) -> float:
    proportion, _, _ = point.partition("@")
    return float(_SHARE.parse(proportion, "a proportion"))
