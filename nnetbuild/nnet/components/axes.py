"""Options and file fields that come in threes, one for each of x, y and z."""

from nnetbuild.nnet.components.layout import Field, Kind

Triple = tuple[int, int, int]


def along_axes(options: object, pattern: str) -> Triple:
    x, y, z = (getattr(options, pattern.format(axis)) for axis in "xyz")
    return x, y, z


def axis_fields(tag: str, name: str = "") -> tuple[Field, ...]:
    return tuple(
        Field(tag.format(axis.upper()), Kind.INTEGER, name=name.format(axis)) for axis in "xyz"
    )
