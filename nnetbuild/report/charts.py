"""A line chart, as SVG."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 860, 260, 56, 28, 36
_TICKS = 7

Points = Sequence[tuple[float, float]]


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers, from at most `low` to at least `high`."""
    rough = (high - low or abs(high) or 1) / _TICKS
    power = 10 ** math.floor(math.log10(rough))
    step = next(n * power for n in (1, 2, 5, 10) if n * power >= rough)
    first = math.floor(low / step)
    return [n * step for n in range(first, max(math.ceil(high / step), first + 1) + 1)]


def chart_lines(series: Mapping[str, Points], x_label: str) -> Iterator[str]:
    values = sorted(y for points in series.values() for _, y in points)
    # The first few objectives are far below the rest, and would flatten the curve.
    middle = values[len(values) // 2]
    ys = _ticks(max(values[0], middle - 8 * (values[-1] - middle or 1)), values[-1])
    xs = _ticks(0, max(x for points in series.values() for x, _ in points))

    def place(x: float, y: float) -> tuple[float, float]:
        share = (ys[-1] - max(y, ys[0])) / (ys[-1] - ys[0])
        left = _LEFT + x / xs[-1] * (_WIDTH - _LEFT - 24)
        return round(left, 1), round(_TOP + share * (_HEIGHT - _TOP - _BOTTOM), 1)

    yield f'<svg role="img" aria-label="Learning curves" viewBox="0 0 {_WIDTH} {_HEIGHT}">'
    for tick in ys:
        y = place(0, tick)[1]
        yield f'<path class="grid" d="M{_LEFT} {y}H{_WIDTH - 24}"/>'
        yield f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{tick:g}</text>'
    for tick in xs:
        x = place(tick, 0)[0]
        yield f'<text x="{x}" y="{_HEIGHT - 18}" text-anchor="middle">{tick:g}</text>'
    yield f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 2}" text-anchor="middle">{escape(x_label)}</text>'
    for number, (name, points) in enumerate(series.items()):
        path = "L".join("{} {}".format(*place(*point)) for point in [points[0], *points])
        left = _LEFT + 130 * number
        yield f'<path class="series{number}" d="M{path}M{left} 10h24"/>'
        yield f'<text x="{left + 32}" y="14">{escape(name)}</text>'
    yield "</svg>"
