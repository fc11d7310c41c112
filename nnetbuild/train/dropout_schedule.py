"""Kaldi's dropout schedules, such as '0,0@0.20,0.5@0.50,0' or '*=0,0.5,0 lstm*=0,0.3@0.75,0'."""

from bisect import bisect_right
from typing import NamedTuple

from nnetbuild.errors import InputError, quoted
from nnetbuild.settings import Rule, Setting

_SHARE = Setting("", float, None, Rule(at_least=0, at_most=1))


class Curve(NamedTuple):
    """Straight lines between points. Two points at one time make a jump."""

    times: list[float]
    values: list[float]

    def at(self, time: float) -> float:
        after = bisect_right(self.times, time)
        if after == len(self.times):
            return self.values[-1]
        start, end = self.times[after - 1 : after + 1]
        low, high = self.values[after - 1 : after + 1]
        return low + (high - low) * (time - start) / (end - start)


def parse_schedule(text: str) -> list[tuple[str, Curve]]:
    """Name patterns with their curves. Where several match a component, the last counts."""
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
    pairs = [point.split("@", 1) for point in points]
    inner = [_SHARE.parse(time[0], "a time") if time else 0.5 for _, *time in pairs[1:-1]]
    if inner != sorted(inner):
        raise InputError("the times after @ must not decrease")
    return Curve([0.0, *inner, 1.0], [_SHARE.parse(pair[0], "a proportion") for pair in pairs])
