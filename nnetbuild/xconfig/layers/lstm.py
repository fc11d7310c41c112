"""LSTMs with peepholes: gate by gate, or "fast" around one LstmNonlinearityComponent."""

from dataclasses import dataclass
from typing import Any

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.settings import setting
from nnetbuild.xconfig.layer import Layer, chosen
from nnetbuild.xconfig.layers.recurrence import (
    Cell,
    GateOptions,
    ProjectionOptions,
    RecurrentOptions,
    diagonal_options,
    projection_dims,
    squash,
)
from nnetbuild.xconfig.registry import register
from nnetbuild.xconfig.values import Value, add, append, scale


@dataclass(kw_only=True)
class _DecayOptions(RecurrentOptions):
    decay_time: float | None = setting(None, "Frames over which the state fades", above=0)


def _decay(options: _DecayOptions) -> float:
    """What the state is multiplied by at each step."""
    if options.decay_time is None:
        return 1.0
    if options.decay_time <= abs(options.delay):
        raise InputError(
            f"decay-time={options.decay_time:g} must be longer than the delay of "
            f"{abs(options.delay)} frames"
        )
    return 1 - abs(options.delay) / options.decay_time


def _normalized(layer: Layer, value: Value) -> Value:
    """Batch norm on one of the layer's nodes, named after it."""
    return layer.keep(f"{value.text.removeprefix(layer.name)}_batchnorm", "BatchNorm", value)


@dataclass(kw_only=True)
class LstmOptions(_DecayOptions, GateOptions):
    pass


def _gated(cell: Cell, options: LstmOptions, recurrent_dim: int, dropout: dict[str, Any]) -> Value:
    """c = f c' + i g, and m = o tanh(c). The gates i and f see c', and o sees c."""
    layer = cell.layer
    both = append(cell.source, cell.fed_back(".r_t", recurrent_dim))
    diagonal = diagonal_options(layer, options, "l2_regularize")

    def gate(name: str, seen: Value) -> Value:
        full = cell.affine((f".W_{name}.xr", f".{name}1_t"), both, cell.dim)
        peephole = layer.keep(
            (f".w_{name}.c", f".{name}2_t"), "NaturalGradientPerElementScale", seen, **diagonal
        )
        node = f".{name}_t_predrop" if dropout else f".{name}_t"
        value = squash(layer, options, (f".{name}", node), "Sigmoid", add(full, peephole))
        if dropout:
            value = layer.keep((".dropout", f".{name}_t"), "Dropout", value, **dropout)
        return value

    old = cell.fed_back(".c_t", cell.dim)
    kept = cell.product((".c1", ".c1_t"), gate("f", old), old)
    candidate = cell.affine((".W_c.xr", ".g1_t"), both, cell.dim)
    candidate = squash(layer, options, (".g", ".g_t"), "Tanh", candidate)
    added = cell.product((".c2", ".c2_t"), gate("i", old), candidate)
    state = cell.truncate((".c", ".c_t"), add(kept, added), _decay(options))
    squashed = squash(layer, options, (".h", ".h_t"), "Tanh", state)
    return cell.product((".m", ".m_t"), gate("o", state), squashed)


@register("lstm-layer")
def lstm(layer: Layer, options: LstmOptions) -> Value:
    """An LSTM with a component for each gate."""
    cell = Cell(layer, options)
    output = _gated(cell, options, cell.dim, {})
    cell.truncate((".r", ".r_t"), output, _decay(options))
    return output


@dataclass(kw_only=True)
class LstmpOptions(ProjectionOptions, LstmOptions):
    dropout_per_frame: bool = setting(False)


@register("lstmp-layer", "lstmp-batchnorm-layer")
def lstmp(layer: Layer, options: LstmpOptions) -> Value:
    """The same with a projection, whose first columns are fed back."""
    cell, (recurrent_dim, dim) = Cell(layer, options), projection_dims(options)
    dropout = {}
    if options.dropout_proportion is not None:
        dropout = chosen(options, "dropout_proportion", "dropout_per_frame")
    output = cell.affine((".W_rp.m", ".rp_t"), _gated(cell, options, recurrent_dim, dropout), dim)
    recurrent = layer.columns(".r_t_preclip", output, 0, recurrent_dim)
    cell.truncate((".r", ".r_t"), recurrent, _decay(options))
    return _normalized(layer, output) if "batchnorm" in layer.words else output


@dataclass(kw_only=True)
class FastLstmOptions(_DecayOptions):
    ng_affine_options: str = setting("max-change=1.5")
    lstm_nonlinearity_options: str = setting("max-change=0.75")


def _fused(
    cell: Cell, options: FastLstmOptions, gates: Value, *mask: Value, **fixed: object
) -> tuple[Value, Value]:
    """The nonlinearity's output, which is c and m side by side, and m alone."""
    layer = cell.layer
    both = layer.apply(
        ".lstm_nonlin",
        "LstmNonlinearity",
        append(gates, cell.fed_back(".c_trunc", cell.dim), *mask),
        2 * cell.dim,
        cell_dim=cell.dim,
        **layer.passed_on(options, "lstm_nonlinearity_options", "l2_regularize", **fixed),
    )
    return both, layer.columns(".m", both, cell.dim, cell.dim)


def _feed_back(cell: Cell, options: FastLstmOptions, letter: str, state: Value) -> None:
    """`state` is c followed by the node called `letter`. They are truncated together."""
    both = cell.truncate(f".c{letter}_trunc", state, _decay(options))
    cell.layer.columns(".c_trunc", both, 0, cell.dim)
    cell.layer.columns(f".{letter}_trunc", both, cell.dim, state.dim - cell.dim)


@register("fast-lstm-layer", "fast-lstm-batchnorm-layer")
def fast_lstm(layer: Layer, options: FastLstmOptions) -> Value:
    """An LSTM with one affine component for all gates."""
    cell = Cell(layer, options)
    both = append(cell.source, cell.fed_back(".m_trunc", cell.dim))
    state, output = _fused(cell, options, cell.affine(".W_all", both, 4 * cell.dim))
    _feed_back(cell, options, "m", state)
    return _normalized(layer, output) if "batchnorm" in layer.words else output


@dataclass(kw_only=True)
class LstmbOptions(FastLstmOptions):
    bottleneck_dim: int = dimension()
    orthonormal_constraint: float = setting(1.0)
    self_scale: float = setting(1.0, "Multiplies what is fed back")


@register("lstmb-layer")
def lstmb(layer: Layer, options: LstmbOptions) -> Value:
    """A fast LSTM whose gates are computed through a bottleneck, with batch norm."""
    cell = Cell(layer, options)
    recurrent = cell.earlier(scale(options.self_scale, layer.node(".m_trunc", cell.dim)))
    narrowing = layer.passed_on(
        options, "ng_affine_options", orthonormal_constraint=options.orthonormal_constraint
    )
    both = append(cell.source, recurrent)
    gates = layer.map(".W_all_a", "Linear", both, options.bottleneck_dim, **narrowing)
    gates = layer.map(".W_all_b", "Linear", gates, 4 * cell.dim, **cell.weights)
    gates = layer.keep(".W_all_b_so", "ScaleAndOffset", gates, max_change=0.75)
    state, output = _fused(cell, options, gates)
    _feed_back(cell, options, "m", state)
    return _normalized(layer, output)


@dataclass(kw_only=True)
class FastLstmpOptions(ProjectionOptions, FastLstmOptions):
    pass


@register("fast-lstmp-layer", "fast-lstmp-batchnorm-layer")
def fast_lstmp(layer: Layer, options: FastLstmpOptions) -> Value:
    """A fast LSTM with a projection, whose first columns are fed back."""
    cell, (recurrent_dim, dim) = Cell(layer, options), projection_dims(options)
    both = append(cell.source, cell.fed_back(".r_trunc", recurrent_dim))
    gates = cell.affine(".W_all", both, 4 * cell.dim)
    masks = []
    if (dropped := options.dropout_proportion) is not None:
        # A factor for each of three gates. The component has no input, so its node names itself.
        mask = layer.node(".dropout_mask", 3)
        layer.apply(
            ".dropout_mask", "DropoutMask", mask, 3, output_dim=3, dropout_proportion=dropped
        )
        masks.append(mask)
    state, output = _fused(cell, options, gates, *masks, use_dropout=bool(masks))
    memory = layer.columns(".c", state, 0, cell.dim)
    output = cell.affine((".W_rp", ".rp"), output, dim)
    _feed_back(cell, options, "r", append(memory, layer.columns(".r", output, 0, recurrent_dim)))
    return _normalized(layer, output) if "batchnorm" in layer.words else output
