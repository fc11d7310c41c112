"""A line chart, as SVG."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

# The size of the picture, and its margins around the plot.
_WIDTH = 860
_HEIGHT = 260
_LEFT = 56
_RIGHT = 24
_TOP = 28
_BOTTOM = 36
_LEGEND_SPACING = 130

_MOST_INTERVALS = 7  # Between ticks, before rounding adds one at each end.
_DEEPEST_FALL = 8  # Below the median, as a multiple of the rise from the median to the top.

Points = Sequence[tuple[float, float]]


class _Axes(NamedTuple):
    """The ticks of each axis. The x axis starts at 0."""

    x_ticks: list[float]
    y_ticks: list[float]

    def across(self, x: float) -> float:
        """Return how far a value lies from the picture's left edge."""
        return round(_LEFT + x / self.x_ticks[-1] * (_WIDTH - _LEFT - _RIGHT), 1)

    def down(self, y: float) -> float:
        """Return how far a value lies from the picture's top. One below the axis is put on it."""
        lowest, highest = self.y_ticks[0], self.y_ticks[-1]
        share = (highest - max(y, lowest)) / (highest - lowest)
        return round(_TOP + share * (_HEIGHT - _TOP - _BOTTOM), 1)


def chart_lines(series: Mapping[str, Points], x_label: str) -> Iterator[str]:
    """Yield the lines of an SVG element with a named curve for each series. None may be empty."""
    axes = _axes_for([point for points in series.values() for point in points])
    yield f'<svg role="img" aria-label="Learning curves" viewBox="0 0 {_WIDTH} {_HEIGHT}">'
    for tick in axes.y_ticks:
        y = axes.down(tick)
        yield f'<path class="grid" d="M{_LEFT} {y}H{_WIDTH - _RIGHT}"/>'
        yield f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{tick:g}</text>'
    for tick in axes.x_ticks:
        x = axes.across(tick)
        yield f'<text x="{x}" y="{_HEIGHT - 18}" text-anchor="middle">{tick:g}</text>'
    yield f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 2}" text-anchor="middle">{escape(x_label)}</text>'
    for number, (name, points) in enumerate(series.items()):
        # The first point comes twice, so that a curve of one point is a dot.
        curve = "L".join(f"{axes.across(x)} {axes.down(y)}" for x, y in [points[0], *points])
        legend_left = _LEFT + _LEGEND_SPACING * number
        yield f'<path class="series{number}" d="M{curve}M{legend_left} 10h24"/>'
        yield f'<text x="{legend_left + 32}" y="14">{escape(name)}</text>'
    yield "</svg>"


def _axes_for(points: Points) -> _Axes:
    values = sorted(y for _, y in points)
    median = values[len(values) // 2]
    highest = values[-1]
    # The first few objectives are far below the rest, and would flatten the curve.
    lowest = max(values[0], median - _DEEPEST_FALL * (highest - median or 1))
    return _Axes(x_ticks=_ticks(0, max(x for x, _ in points)), y_ticks=_ticks(lowest, highest))


def _ticks(low: float, high: float) -> list[float]:
    """Return two or more round numbers, evenly spaced from at most `low` to at least `high`."""
    least_spacing = (high - low or abs(high) or 1) / _MOST_INTERVALS
    power = 10 ** math.floor(math.log10(least_spacing))
    spacing = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least_spacing)
    first = math.floor(low / spacing)
    last = max(math.ceil(high / spacing), first + 1)
    return [number * spacing for number in range(first, last + 1)]
