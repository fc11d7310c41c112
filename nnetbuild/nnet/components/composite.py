"""Several components in a row, under one name."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from nnetbuild.config.lines import parse_line
from nnetbuild.config.options import parse_options
from nnetbuild.errors import InputError
from nnetbuild.io.text import Place
from nnetbuild.nnet.components.base import Component, component_type, register
from nnetbuild.nnet.components.layout import Field, Kind, Presence, Record
from nnetbuild.nnet.components.updatable import IS_GRADIENT, LEARNING_RATE_FACTOR
from nnetbuild.settings import setting, settings_of

# As in Kaldi, a part must be a fixed function of one row.
_NOT_PARTS = {
    "BackpropTruncation",
    "Composite",
    "Constant",
    "Distribute",
    "Dropout",
    "DropoutMask",
    "GeneralDropout",
    "RestrictedAttention",
    "SpecAugmentTimeMask",
    "StatisticsExtraction",
    "StatisticsPooling",
    "Tdnn",
    "TimeHeightConvolution",
}
_MAX_PARTS = 16  # In a config line. A model file can hold any number.
_PART_OPTIONS = [f"component{number}" for number in range(1, _MAX_PARTS + 1)]


@dataclass(kw_only=True)
class _OverallOptions:
    """The options of a CompositeComponent other than the lines of its parts."""

    num_components: int = setting(at_least=1)
    max_rows_process: int = setting(4096, "Stored for Kaldi's tools")
    learning_rate: float = setting(0.001, "Stored for Kaldi's tools", at_least=0)
    learning_rate_factor: float = setting(1.0, "Multiplies every part's own", at_least=0)


# The overall options, and one more for each part that a config line can list.
CompositeOptions = make_dataclass(
    "CompositeOptions",
    [
        (name, str, setting("", "In quotes: type= and that type's options"))
        for name in _PART_OPTIONS
    ],
    bases=(_OverallOptions,),
    namespace={"__module__": __name__},  # Where pickle is to find the class.
    kw_only=True,
)


def part_type(name: str) -> type[Component[Any]]:
    """Return the class registered as `name`, or raise an InputError if it cannot be a part."""
    if name.removesuffix("Component") in _NOT_PARTS:
        raise InputError(f"a {name} cannot be part of a composite; give it a node of its own")
    return component_type(name)


@register
class CompositeComponent(Component[_OverallOptions]):
    """Applies its parts in turn, y = component2(component1(x)) for two. A config can list 16.

    Each part's output dimension must be the next one's input dimension. A part must be a fixed
    function of one row, which rules out dropout and the components that read several frames.
    """

    options_type = CompositeOptions
    layout = (  # The parts follow these fields.
        LEARNING_RATE_FACTOR,
        IS_GRADIENT,
        Field("LearningRate", Kind.REAL, Presence.NEWER),
        Field("MaxRowsProcess", Kind.INTEGER),
        Field("NumComponents", Kind.INTEGER),
    )
    examples = (
        "num-components=3 component1='type=PermuteComponent column-map=0,2,4,6,1,3,5,7' "
        "component2='type=TanhComponent dim=8' "
        "component3='type=NaturalGradientRepeatedAffineComponent input-dim=8 output-dim=6 "
        "num-repeats=2'",
        "num-components=2 max-rows-process=2048 "
        "component1='type=NaturalGradientAffineComponent input-dim=6 output-dim=5' "
        "component2='type=ScaleAndOffsetComponent dim=5 learning-rate-factor=0.5'",
    )

    def __init__(self, options: _OverallOptions, parts: Sequence[Component[Any]] = ()) -> None:
        parts = parts or _parse_parts(options)
        for number, (first, second) in enumerate(itertools.pairwise(parts), 1):
            if first.output_dim != second.input_dim:
                raise InputError(
                    f"component{number} gives {first.output_dim} values, "
                    f"but component{number + 1} takes {second.input_dim}"
                )
        super().__init__(options, parts[0].input_dim, parts[-1].output_dim)
        for number, part in enumerate(parts, 1):
            self.add_module(f"component{number}", part)

    @property
    def parts(self) -> dict[str, Component[Any]]:
        """The parts in order, under the names `component1`, `component2` and so on."""
        return {name: part for name, part in self._modules.items() if isinstance(part, Component)}

    def initial_values(self) -> Mapping[str, Any]:
        return {
            f"{name}.{key}": value
            for name, part in self.parts.items()
            for key, value in part.initial_values().items()
        }

    def fill(self, values: Mapping[str, Any]) -> None:
        for name, part in self.parts.items():
            part.fill({key: values.get(f"{name}.{key}") for key in part.state_dict()})

    def forward(self, rows: Tensor) -> Tensor:
        for part in self.children():
            rows = part(rows)
        return rows

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Return the composite of the record's `parts`, components that are already filled."""
        given = {
            name: option.check(record[name], option.dashed)
            for name, option in settings_of(_OverallOptions).items()
            if name in record
        }
        return cls(CompositeOptions(**given), record["parts"])

    def to_record(self) -> Record:
        return dict(vars(self.options))


def _parse_parts(options: _OverallOptions) -> list[Component[Any]]:
    """Return the components that the options component1, component2 and so on declare."""
    count = options.num_components
    if count > _MAX_PARTS:
        raise InputError(f"num-components is {count}, above the limit of {_MAX_PARTS}")
    for name in _PART_OPTIONS[count:]:
        if getattr(options, name):
            raise InputError(f"{name} is given, but num-components is {count}")
    return [_parse_part(name, getattr(options, name)) for name in _PART_OPTIONS[:count]]


def _parse_part(name: str, text: str) -> Component[Any]:
    """Return the component that the option `name` declares, as in `type=TanhComponent dim=8`."""
    if not text:
        raise InputError(f"add the missing option {name}=")
    try:
        line = parse_line(f"component {text}".strip(), Place(name, 1))
        values = dict(line.values)
        if "type" not in values:
            raise InputError("add the missing option type=")
        cls = part_type(values.pop("type"))
        return cls(parse_options(cls.options_type, values, Path()))  # type: ignore[call-arg]
    except InputError as error:
        raise InputError(f"{name}: {error.problem}") from None
