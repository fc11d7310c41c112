"""What flows between layers: a descriptor, its dimension, and how its row is laid out."""

from dataclasses import dataclass, replace
from itertools import groupby

from nnetbuild.config.limits import MAX_DIM
from nnetbuild.config.lines import NAME
from nnetbuild.errors import InputError, quoted

# A layer's output may be a Sum that holds its input, so a few lines can double the text each time.
_MAX_TEXT_LENGTH = 1_000_000


@dataclass(frozen=True)
class Volume:
    """The sizes of a row that is seen as a block: x is usually time, y height and z filters.

    Along the row, x varies slowest, and the first letter of `order` fastest.
    """

    x: int
    y: int
    z: int
    order: str = "zyx"

    @property
    def dim(self) -> int:
        """The number of columns in the row."""
        return self.x * self.y * self.z


@dataclass(frozen=True)
class Value:
    """A descriptor as the config will spell it, and what is known about the row that it gives."""

    text: str
    dim: int
    volume: Volume | None  # None when the parts of an Append do not line up.
    time_offset: int = 0  # By this, Append tells spliced frames from planes of one frame.

    def __post_init__(self) -> None:
        if self.dim > MAX_DIM:
            raise InputError(
                f"{quoted(self.text)} has dimension {self.dim:,}, above the limit of {MAX_DIM:,}"
            )
        if len(self.text) > _MAX_TEXT_LENGTH:
            raise InputError(f"a descriptor expands to more than {_MAX_TEXT_LENGTH:,} characters")

    def node_name(self) -> str:
        """Return the name of the node that this is, and refuse any other descriptor."""
        if not NAME.fullmatch(self.text):
            raise InputError(
                f"the input must be one node, not {quoted(self.text)}; "
                "put a no-op-component before this layer"
            )
        return self.text


def shaped(text: str, shape: int | Volume) -> Value:
    """Return the descriptor `text` as a value. A `shape` that is just a dimension lies along y."""
    volume = shape if isinstance(shape, Volume) else Volume(x=1, y=shape, z=1)
    return Value(text, volume.dim, volume)


def offset(value: Value, frames: int, x_offset: int | None = None) -> Value:
    """Return Offset(value, frames[, x_offset]), which is spelled out even for 0 frames."""
    offsets = [frames] if x_offset is None else [frames, x_offset]
    text = _call_text("Offset", value, *offsets)
    return replace(value, text=text, time_offset=value.time_offset + frames)


def shifted(value: Value, frames: int) -> Value:
    """Return Offset(value, frames), or `value` itself for 0 frames."""
    return offset(value, frames) if frames else value


def rounded(value: Value, modulus: int) -> Value:
    """Return Round(value, modulus), which reads the last frame that is a multiple of `modulus`."""
    return replace(value, text=_call_text("Round", value, modulus))


def replace_index(value: Value, index: str, position: int) -> Value:
    """Return ReplaceIndex(value, index, position), which holds "t" or "x" at `position`."""
    return replace(value, text=_call_text("ReplaceIndex", value, index, position))


def if_defined(value: Value) -> Value:
    """Return IfDefined(value), which is zero where `value` cannot be computed."""
    return replace(value, text=_call_text("IfDefined", value))


def scale(factor: float, value: Value) -> Value:
    """Return Scale(factor, value), which has the layout of `value`."""
    return replace(value, text=_call_text("Scale", factor, value))


def const(number: float, dim: int) -> Value:
    """Return Const(number, dim), a row of `dim` columns that each hold `number`."""
    return shaped(_call_text("Const", number, dim), dim)


def combine(function: str, *values: Value) -> Value:
    """Return the Sum, Switch or Failover of values of one dimension, with the first's layout."""
    first = values[0]
    for value in values:
        if value.dim != first.dim:
            raise InputError(
                f"the arguments of {function} must have one dimension, but {quoted(first.text)} "
                f"has {first.dim} and {quoted(value.text)} has {value.dim}"
            )
    text = _call_text(function, *values)
    return replace(first, text=text, time_offset=_shared_time_offset(values))


def add(*values: Value) -> Value:
    """Return the Sum of values of one dimension."""
    return combine("Sum", *values)


def append(*values: Value) -> Value:
    """Return the Append of `values`, which has a volume if they line up.

    Neighbours at one time offset are planes along z, and the time offsets lie along x.
    """
    frames = groupby(values, key=lambda value: value.time_offset)
    frame_volumes = [_stack_planes(list(planes)) for _, planes in frames]
    first = frame_volumes[0]
    volume = None
    if first and all(frame_volume == first for frame_volume in frame_volumes):
        volume = replace(first, x=first.x * len(frame_volumes))
    return Value(
        text=_call_text("Append", *values),
        dim=sum(value.dim for value in values),
        volume=volume,
        time_offset=_shared_time_offset(values),
    )


def _stack_planes(planes: list[Value]) -> Volume | None:
    """Return the volume of values that follow one another along z, or None if they cannot."""
    first = planes[0].volume
    if first is None or len(planes) == 1:
        return first
    depth = 0
    for plane in planes:
        volume = plane.volume
        if volume is None or volume.x != 1 or volume.y != first.y:
            return None
        if volume.z > 1 and volume.order != "yzx":
            return None
        depth += volume.z
    return Volume(x=1, y=first.y, z=depth, order="yzx")


def _shared_time_offset(values: tuple[Value, ...]) -> int:
    """Return the time offset that all of `values` have, or 0 if they differ."""
    offsets = {value.time_offset for value in values}
    return offsets.pop() if len(offsets) == 1 else 0


def _call_text(function: str, *arguments: object) -> str:
    texts = (item.text if isinstance(item, Value) else str(item) for item in arguments)
    return f"{function}({', '.join(texts)})"
