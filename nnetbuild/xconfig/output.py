"""What an xconfig expands to."""

from dataclasses import dataclass, field
from itertools import groupby

from nnetbuild.arrays import Array
from nnetbuild.config.lines import ConfigLine


@dataclass(frozen=True)
class Transform:
    """The matrix of a `fixed-affine-layer`, which training estimates if its file is absent."""

    node: str
    input_dim: int  # The matrix has one more column, for the bias.
    output_dim: int
    delay: int  # The label of frame t goes with the layer's input at t + delay.


@dataclass
class Expansion:
    """Config lines, each with the place of its layer, and the matrices that they name.

    `files` holds the matrices that layers computed, and `transforms` describes those that must come
    from elsewhere. Both are keyed by the file names in the lines.
    """

    lines: list[ConfigLine] = field(default_factory=list)
    files: dict[str, Array] = field(default_factory=dict)
    transforms: dict[str, Transform] = field(default_factory=dict)

    def text(self) -> str:
        """Return the text of final.config, with a blank line between layers."""
        paragraphs = []
        for _, layer_lines in groupby(self.lines, key=lambda line: line.place):
            paragraphs.append("".join(_format_line(line) for line in layer_lines))
        return "\n".join(paragraphs)


def _format_line(line: ConfigLine) -> str:
    pairs = [f"{key}={_quote_if_needed(value)}" for key, value in line.values.items()]
    return " ".join([line.keyword, *pairs]) + "\n"


def _quote_if_needed(value: str) -> str:
    """Return `value` in a form that a config's reader turns back into `value`."""
    if "=" not in value and not value.startswith(("'", '"')) and value == value.strip():
        return value
    return f"'{value}'" if '"' in value else f'"{value}"'
