"""What flows between layers: a descriptor, its dimension, and how its row is laid out."""

from dataclasses import dataclass, replace
from itertools import groupby

from nnetbuild.config.limits import MAX_DIM
from nnetbuild.config.lines import NAME
from nnetbuild.errors import InputError, quoted

# A layer's output may be a Sum that holds its input, so a few lines can double the text each time.
_MAX_TEXT = 1_000_000


@dataclass(frozen=True)
class Volume:
    """A row as (x, y, z). x varies slowest, and the first letter of `order` fastest."""

    x: int
    y: int
    z: int
    order: str = "zyx"

    @property
    def dim(self) -> int:
        return self.x * self.y * self.z


@dataclass(frozen=True)
class Value:
    text: str
    dim: int
    volume: Volume | None  # None when the parts of an Append do not line up.
    frame: int = 0  # The time offset, by which Append tells spliced frames from planes.

    def __post_init__(self) -> None:
        if self.dim > MAX_DIM:
            raise InputError(
                f"{quoted(self.text)} has dimension {self.dim:,}, above the limit of {MAX_DIM:,}"
            )
        if len(self.text) > _MAX_TEXT:
            raise InputError(f"a descriptor expands to more than {_MAX_TEXT:,} characters")

    def node_name(self) -> str:
        if not NAME.fullmatch(self.text):
            raise InputError(
                f"the input must be one node, not {quoted(self.text)}; "
                "put a no-op-component before this layer"
            )
        return self.text


def named(text: str, shape: int | Volume) -> Value:
    """A row with no other layout lies along y."""
    volume = shape if isinstance(shape, Volume) else Volume(1, shape, 1)
    return Value(text, volume.dim, volume)


def _call(function: str, *arguments: object) -> str:
    texts = (item.text if isinstance(item, Value) else str(item) for item in arguments)
    return f"{function}({', '.join(texts)})"


def wrap(function: str, value: Value, *arguments: object) -> Value:
    """A descriptor that only chooses which frame of `value` is read."""
    return replace(value, text=_call(function, value, *arguments))


def offset(value: Value, frames: int, *x_offset: int) -> Value:
    return replace(wrap("Offset", value, frames, *x_offset), frame=value.frame + frames)


def shifted(value: Value, frames: int) -> Value:
    return offset(value, frames) if frames else value


def scale(factor: float, value: Value) -> Value:
    return replace(value, text=_call("Scale", factor, value))


def const(number: float, dim: int) -> Value:
    return named(_call("Const", number, dim), dim)


def combine(function: str, *values: Value) -> Value:
    """A descriptor whose arguments all have its own dimension."""
    first = values[0]
    for value in values:
        if value.dim != first.dim:
            raise InputError(
                f"the arguments of {function} must have one dimension, but {quoted(first.text)} "
                f"has {first.dim} and {quoted(value.text)} has {value.dim}"
            )
    frame = first.frame if all(value.frame == first.frame for value in values) else 0
    return replace(first, text=_call(function, *values), frame=frame)


def add(*values: Value) -> Value:
    return combine("Sum", *values)


def append(*values: Value) -> Value:
    """Neighbours at one time offset are planes along z, and the offsets lie along x."""
    frames = [_planes(list(group)) for _, group in groupby(values, lambda value: value.frame)]
    first, volume = frames[0], None
    if first and all(frame == first for frame in frames):
        volume = replace(first, x=first.x * len(frames))
    dim = sum(value.dim for value in values)
    return Value(_call("Append", *values), dim, volume, values[0].frame if len(frames) == 1 else 0)


def _planes(values: list[Value]) -> Volume | None:
    first = values[0].volume
    if first is None or len(values) == 1:
        return first
    depth = 0
    for volume in (value.volume for value in values):
        if not volume or (volume.x, volume.y) != (1, first.y):
            return None
        if volume.z > 1 and volume.order != "yzx":
            return None
        depth += volume.z
    return Volume(1, first.y, depth, "yzx")
