"""What the LSTM and GRU layers share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.settings import setting
from nnetbuild.xconfig.builder import LayerBuilder, Suffix
from nnetbuild.xconfig.options import LayerOptions, frames, non_negative, pick, proportion
from nnetbuild.xconfig.values import Value, append, if_defined, offset


@dataclass(kw_only=True)
class RecurrentOptions(LayerOptions):
    """A recurrent layer's size and delay, and how its gradients are held in check."""

    cell_dim: int = dimension(0, "Default: the input's. Required with a projection")
    delay: int = frames(-1, "The frame that is fed back; positive to run backwards")
    clipping_threshold: float = non_negative(30.0)
    zeroing_threshold: float = non_negative(15.0)
    zeroing_interval: int = dimension(20)
    ng_affine_options: str = setting("max-change=0.75")
    l2_regularize: float | None = non_negative()


@dataclass(kw_only=True)
class GateOptions(RecurrentOptions):
    """The options of a recurrent layer whose gates are separate components."""

    ng_per_element_scale_options: str = setting("max-change=0.75")
    self_repair_scale_nonlinearity: float = proportion(1e-5)


@dataclass(kw_only=True)
class ProjectionOptions:
    """The sizes of a cell and of the projection of its output, and the dropout of its gates."""

    cell_dim: int = dimension()
    recurrent_projection_dim: int = dimension(0, "Default: a quarter of cell-dim")
    non_recurrent_projection_dim: int = dimension(0, "Default: recurrent-projection-dim")
    dropout_proportion: float | None = proportion(None, "Adds dropout to the gates")


class Projection(NamedTuple):
    """The columns that a projection gives, and how many of the first of them are fed back."""

    dim: int
    recurrent_dim: int


def projection_of(options: ProjectionOptions) -> Projection:
    """Return the sizes of a layer's projection, which cannot be wider than its cell."""
    recurrent_dim = options.recurrent_projection_dim or max(1, options.cell_dim // 4)
    non_recurrent_dim = options.non_recurrent_projection_dim or recurrent_dim
    dim = recurrent_dim + non_recurrent_dim
    if dim > options.cell_dim:
        raise InputError(
            f"recurrent-projection-dim={recurrent_dim} and "
            f"non-recurrent-projection-dim={non_recurrent_dim} "
            f"add up to more than cell-dim={options.cell_dim}"
        )
    return Projection(dim=dim, recurrent_dim=recurrent_dim)


def gate_dropout_options(options: ProjectionOptions) -> dict[str, Any] | None:
    """Return the options of the DropoutComponent after each gate, or None if there is none.

    `options` must also have `dropout_per_frame`, whose default differs between LSTMs and GRUs.
    """
    if options.dropout_proportion is None:
        return None
    return pick(options, "dropout_proportion", "dropout_per_frame")


class Cell:
    """A recurrent layer's input and size, and the pieces that it is built from."""

    def __init__(self, layer: LayerBuilder, options: RecurrentOptions) -> None:
        if not options.delay:
            raise InputError("delay cannot be 0: a frame would depend on itself")
        self.layer = layer
        self.source = layer.read(options.input)
        self.dim = options.cell_dim or self.source.dim
        self.affine_options = layer.merge_options(
            options, "ng_affine_options", fields=("l2_regularize",)
        )
        self._options = options

    def delayed(self, value: Value) -> Value:
        """Return `value` one delay away, and zero where the sequence starts."""
        return if_defined(offset(value, self._options.delay))

    def fed_back(self, suffix: str, dim: int) -> Value:
        """Return one of the layer's nodes one delay away. It need not be written yet."""
        return self.delayed(self.layer.declare_node(suffix, dim))

    def affine(self, suffix: Suffix, source: Value, dim: int) -> Value:
        """Apply an affine component of `dim` columns, with the layer's options for those."""
        return self.layer.affine(suffix, source, dim, **self.affine_options)

    def product(self, suffix: Suffix, left: Value, right: Value) -> Value:
        """Multiply two values of one dimension, column by column."""
        return self.layer.apply_new_dim(suffix, "ElementwiseProduct", append(left, right), left.dim)

    def truncate(self, suffix: Suffix, source: Value, scale: float | None = None) -> Value:
        """Pass on `source` times `scale`, and clip or zero the large gradients that come back."""
        options = self._options
        return self.layer.apply_same_dim(
            suffix,
            "BackpropTruncation",
            source,
            clipping_threshold=options.clipping_threshold,
            zeroing_threshold=options.zeroing_threshold,
            zeroing_interval=options.zeroing_interval,
            recurrence_interval=abs(options.delay),
            scale=scale,
        )


class GatedCell(Cell):
    """A cell whose gates are separate components, with the further pieces that those need."""

    def __init__(self, layer: LayerBuilder, options: GateOptions) -> None:
        super().__init__(layer, options)
        self._gate_options = options

    def squash(self, suffix: Suffix, kind: str, source: Value) -> Value:
        """Apply a "Sigmoid" or a "Tanh", with the layer's self-repair."""
        self_repair_scale = self._gate_options.self_repair_scale_nonlinearity
        return self.layer.apply_same_dim(suffix, kind, source, self_repair_scale=self_repair_scale)

    def diagonal_options(self, fields: Sequence[str] = ()) -> dict[str, Any]:
        """Return the options of a diagonal matrix, with the layer's `fields` among them.

        Its weights start as standard normal, unless the user says how they start.
        """
        merged = self.layer.merge_options(
            self._gate_options, "ng_per_element_scale_options", fields
        )
        if "param_mean" not in merged and "param_stddev" not in merged:
            merged.update(param_mean=0.0, param_stddev=1.0)
        return merged
