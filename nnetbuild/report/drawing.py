"""A network's summary as Graphviz text, and as SVG."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any

NodeFacts = Mapping[str, Any]  # One of the "nodes" that `summarize` gives.

_ROW_HEIGHT = 26
_BOX_HEIGHT = 20
_BOX_WIDTH = 640
_MARGIN = 110  # On each side of the boxes, for the links.


def dot_lines(nodes: Sequence[NodeFacts]) -> Iterator[str]:
    """Yield the lines of a Graphviz graph, whose links are labelled with their time offsets."""
    yield "digraph network {"
    yield '  node [shape=box, style="rounded,filled", fontname=Helvetica];'
    for node in nodes:
        name = _dot_string(node["name"])
        label = _dot_string("\n".join([node["name"], _kind(node), _dim_and_shape(node)]))
        colour = "lightblue" if node["num_parameters"] else "white"
        yield f"  {name} [label={label}, fillcolor={colour}];"
        for source, offsets in node["sources"].items():
            text = "" if offsets == [0] else ",".join(map(str, offsets))
            yield f"  {_dot_string(source)} -> {name} [label={_dot_string(text)}];"
    yield "}"


def svg_lines(nodes: Sequence[NodeFacts]) -> Iterator[str]:
    """Yield the lines of an SVG element that has a box for each node, in reading order."""
    rows = {node["name"]: row for row, node in enumerate(nodes)}
    size = f"{_BOX_WIDTH + 2 * _MARGIN} {_ROW_HEIGHT * len(nodes)}"
    yield f'<svg role="img" aria-label="The network" viewBox="0 0 {size}">'
    for row, node in enumerate(nodes):
        top = _ROW_HEIGHT * row
        for source in node["sources"]:
            yield _link(top, rows_above=row - rows[source])
        yield from _box(node, top)
    yield "</svg>"


def shape_text(node: NodeFacts) -> str:
    """Return the sizes of a node's named axes, such as "height=40 filters=32", or ""."""
    return " ".join(f"{axis}={size}" for axis, size in (node["shape"] or {}).items())


def parameters_text(node: NodeFacts) -> str:
    """Return a node's number of parameters, such as "1,024", or "" if it has none."""
    return f"{node['num_parameters']:,}" if node["num_parameters"] else ""


def _link(top: int, rows_above: int) -> str:
    """Return the path from the box at `top` to a box that it reads.

    A link that skips boxes arcs to the left, and one that leads back arcs to the right.
    """
    if rows_above == 1:
        start = f"{_MARGIN + _BOX_WIDTH / 2} {top}"
        return f'<path class="link" d="M{start}v{_BOX_HEIGHT - _ROW_HEIGHT}"/>'
    reach = min(_MARGIN, 14 + 5 * abs(rows_above))
    if rows_above > 0:
        style, edge, bulge = "link", _MARGIN, -reach
    else:
        style, edge, bulge = "link back", _MARGIN + _BOX_WIDTH, reach
    drop = -rows_above * _ROW_HEIGHT or _BOX_HEIGHT / 2  # A node may read itself.
    path = f"M{edge} {top + _BOX_HEIGHT / 2}c{bulge} 0 {bulge} {drop} 0 {drop}"
    return f'<path class="{style}" d="{path}"/>'


def _box(node: NodeFacts, top: int) -> Iterator[str]:
    style = "trained" if node["num_parameters"] else "plain"
    yield f"<g><title>{escape(node['input'] or '')}</title>"
    yield f'<rect class="{style}" x="{_MARGIN}" y="{top}"'
    yield f'width="{_BOX_WIDTH}" height="{_BOX_HEIGHT}" rx="4"/>'
    for indent, anchor, text in (
        (8, "start", node["name"]),
        (200, "start", _kind(node)),
        (370, "start", _dim_and_shape(node)),
        (_BOX_WIDTH - 8, "end", parameters_text(node)),
    ):
        position = f'x="{_MARGIN + indent}" y="{top + 14}" text-anchor="{anchor}"'
        yield f"<text {position}>{escape(text)}</text>"
    yield "</g>"


def _dim_and_shape(node: NodeFacts) -> str:
    shape = shape_text(node)
    return f"{node['dim']} ({shape})" if shape else str(node["dim"])


def _kind(node: NodeFacts) -> str:
    return str(node["type"].removesuffix("Component").removesuffix("-node"))


def _dot_string(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'"{escaped}"'
