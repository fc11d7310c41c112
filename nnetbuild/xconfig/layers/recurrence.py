"""What the LSTM and GRU layers share."""

from dataclasses import dataclass
from typing import Any

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.settings import setting
from nnetbuild.xconfig.layer import Layer, Suffix, chosen
from nnetbuild.xconfig.options import LayerOptions, amount, frames, proportion
from nnetbuild.xconfig.values import Value, append, offset, wrap


@dataclass(kw_only=True)
class RecurrentOptions(LayerOptions):
    cell_dim: int = dimension(0, "Default: the input's. Required with a projection")
    delay: int = frames(-1, "The frame that is fed back; positive to run backwards")
    clipping_threshold: float = amount(30.0)
    zeroing_threshold: float = amount(15.0)
    zeroing_interval: int = dimension(20)
    ng_affine_options: str = setting("max-change=0.75")
    l2_regularize: float | None = amount()


@dataclass(kw_only=True)
class GateOptions(RecurrentOptions):
    """For layers whose gates are separate components."""

    ng_per_element_scale_options: str = setting("max-change=0.75")
    self_repair_scale_nonlinearity: float = proportion(1e-5)


@dataclass(kw_only=True)
class ProjectionOptions:
    cell_dim: int = dimension()
    recurrent_projection_dim: int = dimension(0, "Default: a quarter of cell-dim")
    non_recurrent_projection_dim: int = dimension(0, "Default: recurrent-projection-dim")
    dropout_proportion: float | None = proportion(None, "Adds dropout to the gates")


def projection_dims(options: ProjectionOptions) -> tuple[int, int]:
    """The dimensions that are fed back, and that the layer gives."""
    recurrent = options.recurrent_projection_dim or max(1, options.cell_dim // 4)
    other = options.non_recurrent_projection_dim or recurrent
    if recurrent + other > options.cell_dim:
        raise InputError(
            f"recurrent-projection-dim={recurrent} and non-recurrent-projection-dim={other} "
            f"add up to more than cell-dim={options.cell_dim}"
        )
    return recurrent, recurrent + other


class Cell:
    """A recurrent layer's input and size, and the pieces that it is built from."""

    def __init__(self, layer: Layer, options: RecurrentOptions) -> None:
        if not options.delay:
            raise InputError("delay cannot be 0: a frame would depend on itself")
        self.layer, self._options = layer, options
        self.source = layer.read(options.input)
        self.dim = options.cell_dim or self.source.dim
        self.weights = layer.passed_on(options, "ng_affine_options", "l2_regularize")

    def earlier(self, value: Value) -> Value:
        """`value` one delay away, and zero where the sequence starts."""
        return wrap("IfDefined", offset(value, self._options.delay))

    def fed_back(self, suffix: str, dim: int) -> Value:
        return self.earlier(self.layer.node(suffix, dim))

    def affine(self, suffix: Suffix, source: Value, dim: int) -> Value:
        return self.layer.affine(suffix, source, dim, **self.weights)

    def product(self, suffix: Suffix, first: Value, second: Value) -> Value:
        return self.layer.map(suffix, "ElementwiseProduct", append(first, second), first.dim)

    def truncate(self, suffix: Suffix, value: Value, scale: float | None = None) -> Value:
        options = self._options
        return self.layer.keep(
            suffix,
            "BackpropTruncation",
            value,
            **chosen(options, "clipping_threshold", "zeroing_threshold", "zeroing_interval"),
            recurrence_interval=abs(options.delay),
            scale=scale,
        )


def squash(layer: Layer, options: GateOptions, suffix: Suffix, kind: str, value: Value) -> Value:
    return layer.keep(suffix, kind, value, self_repair_scale=options.self_repair_scale_nonlinearity)


def diagonal_options(layer: Layer, options: GateOptions, *names: str) -> dict[str, Any]:
    """Per-element weights start as standard normal, unless the user says how they start."""
    passed = layer.passed_on(options, "ng_per_element_scale_options", *names)
    if not passed.keys() & {"param_mean", "param_stddev"}:
        passed |= {"param_mean": 0.0, "param_stddev": 1.0}
    return passed
