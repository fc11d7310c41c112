"""What an xconfig expands to."""

from dataclasses import dataclass, field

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
    """Each line has the place of its layer. Matrices are keyed by the file names in the lines."""

    lines: list[ConfigLine] = field(default_factory=list)
    files: dict[str, Array] = field(default_factory=dict)
    transforms: dict[str, Transform] = field(default_factory=dict)

    def text(self) -> str:
        """The text of final.config, with a blank line between layers."""
        rows = []
        for index, line in enumerate(self.lines):
            if index and line.place != self.lines[index - 1].place:
                rows.append("")
            pairs = (f"{key}={_protected(value)}" for key, value in line.values.items())
            rows.append(" ".join((line.keyword, *pairs)))
        return "".join(f"{row}\n" for row in rows)


def _protected(value: str) -> str:
    if "=" not in value and not value.startswith(("'", '"')) and value == value.strip():
        return value
    return f"'{value}'" if '"' in value else f'"{value}"'
