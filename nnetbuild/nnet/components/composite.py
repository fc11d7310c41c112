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
from nnetbuild.nnet.components.updatable import UPDATABLE_HEADER
from nnetbuild.settings import setting, settings_of

# As in Kaldi, a part must be a fixed function of one row.
_NOT_PARTS = """
    BackpropTruncation Composite Constant Distribute Dropout DropoutMask GeneralDropout
    RestrictedAttention SpecAugmentTimeMask StatisticsExtraction StatisticsPooling Tdnn
    TimeHeightConvolution
""".split()  # noqa: SIM905
_LINES = [f"component{number}" for number in range(1, 17)]


@dataclass(kw_only=True)
class _Settings:
    num_components: int = setting(at_least=1)
    max_rows_process: int = setting(4096, "Stored for Kaldi's tools")
    learning_rate: float = setting(0.001, "Stored for Kaldi's tools", at_least=0)
    learning_rate_factor: float = setting(1.0, "Multiplies every part's own", at_least=0)


CompositeOptions = make_dataclass(
    "CompositeOptions",
    [(name, str, setting("", "In quotes: type= and that type's options")) for name in _LINES],
    bases=(_Settings,),
    namespace={"__module__": __name__},
    kw_only=True,
)


def part_type(name: str) -> type[Component[Any]]:
    if name.removesuffix("Component") in _NOT_PARTS:
        raise InputError(f"a {name} cannot be part of a composite; give it a node of its own")
    return component_type(name)


@register
class CompositeComponent(Component[_Settings]):
    """Applies component1, component2 and so on in turn. A config can list 16."""

    options_type = CompositeOptions
    layout = (  # The parts follow these fields.
        *UPDATABLE_HEADER[:2],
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

    def __init__(self, options: _Settings, parts: Sequence[Component[Any]] = ()) -> None:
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
        """The record's `parts` are components that are already filled."""
        given = {
            name: option.check(record[name], option.dashed)
            for name, option in settings_of(_Settings).items()
            if name in record
        }
        return cls(CompositeOptions(**given), record["parts"])

    def to_record(self) -> Record:
        return dict(vars(self.options))


def _parse_parts(options: _Settings) -> list[Component[Any]]:
    count = options.num_components
    if count > len(_LINES):
        raise InputError(f"num-components is {count}, above the limit of {len(_LINES)}")
    if extra := [name for name in _LINES[count:] if getattr(options, name)]:
        raise InputError(f"{extra[0]} is given, but num-components is {count}")
    parts = []
    for name in _LINES[:count]:
        if not (text := getattr(options, name)):
            raise InputError(f"add the missing option {name}=")
        try:
            values = dict(parse_line(f"component {text}".strip(), Place(name, 1)).values)
            if "type" not in values:
                raise InputError("add the missing option type=")
            cls = part_type(values.pop("type"))
            parts.append(cls(parse_options(cls.options_type, values, Path())))  # type: ignore[call-arg]
        except InputError as error:
            raise InputError(f"{name}: {error.problem}") from None
    return parts
