"""Options and file fields that come in threes, one for each of x, y and z."""

from nnetbuild.nnet.components.layout import Field, Kind

Triple = tuple[int, int, int]


def along_axes(options: object, pattern: str) -> Triple:
    """Return the options for x, y and z whose names fit a pattern such as `input_{}_dim`."""
    x, y, z = (getattr(options, pattern.format(axis)) for axis in "xyz")
    return x, y, z


def axis_fields(tag: str, name: str = "") -> tuple[Field, ...]:
    """Return the integer fields for x, y and z whose tags fit a pattern such as `Input{}Dim`.

    `name` is the pattern of their options, where that is not the tag in snake case.
    """
    return tuple(
        Field(tag.format(axis.upper()), Kind.INTEGER, name=name.format(axis)) for axis in "xyz"
    )
