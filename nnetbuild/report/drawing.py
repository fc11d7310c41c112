"""A network's summary as Graphviz text, and as SVG."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any

Row = Mapping[str, Any]

_ROW, _BOX, _WIDTH, _MARGIN = 26, 20, 640, 110


def _shape(row: Row) -> str:
    axes = " ".join(f"{axis}={size}" for axis, size in (row["shape"] or {}).items())
    return f"{row['dim']} ({axes})" if axes else str(row["dim"])


def _kind(row: Row) -> str:
    return str(row["type"].removesuffix("Component").removesuffix("-node"))


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def dot_lines(rows: Sequence[Row]) -> Iterator[str]:
    yield "digraph network {"
    yield '  node [shape=box, style="rounded,filled", fontname=Helvetica];'
    for row in rows:
        label = _quoted("\n".join([row["name"], _kind(row), _shape(row)]))
        colour = "lightblue" if row["num_parameters"] else "white"
        yield f"  {_quoted(row['name'])} [label={label}, fillcolor={colour}];"
        for source, offsets in row["sources"].items():
            text = "" if offsets == [0] else ",".join(map(str, offsets))
            yield f"  {_quoted(source)} -> {_quoted(row['name'])} [label={_quoted(text)}];"
    yield "}"


def svg_lines(rows: Sequence[Row]) -> Iterator[str]:
    """One box for each node, in reading order. Links that skip or lead back arc to the side."""
    places = {row["name"]: index for index, row in enumerate(rows)}
    size = f"{_WIDTH + 2 * _MARGIN} {_ROW * len(rows)}"
    yield f'<svg role="img" aria-label="The network" viewBox="0 0 {size}">'
    for index, row in enumerate(rows):
        top = _ROW * index
        for source in row["sources"]:
            span = index - places[source]
            if span == 1:
                path = f"M{_MARGIN + _WIDTH / 2} {top}v{_BOX - _ROW}"
            else:
                bulge = min(_MARGIN, 14 + 5 * abs(span)) * (-1 if span > 0 else 1)
                x, rise = _MARGIN + _WIDTH * (span <= 0), -span * _ROW or _BOX / 2
                path = f"M{x} {top + _BOX / 2}c{bulge} 0 {bulge} {rise} 0 {rise}"
            yield f'<path class="{"link" if span > 0 else "link back"}" d="{path}"/>'
        style = "trained" if row["num_parameters"] else "plain"
        yield f"<g><title>{escape(row['input'] or '')}</title>"
        yield f'<rect class="{style}" x="{_MARGIN}" y="{top}"'
        yield f'width="{_WIDTH}" height="{_BOX}" rx="4"/>'
        parameters = f"{row['num_parameters']:,}" if row["num_parameters"] else ""
        for x, anchor, text in (
            (8, "start", row["name"]),
            (200, "start", _kind(row)),
            (370, "start", _shape(row)),
            (_WIDTH - 8, "end", parameters),
        ):
            place = f'x="{_MARGIN + x}" y="{top + 14}" text-anchor="{anchor}"'
            yield f"<text {place}>{escape(text)}</text>"
        yield "</g>"
    yield "</svg>"
