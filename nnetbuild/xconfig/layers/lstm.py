"""LSTMs with peepholes: gate by gate, or "fast" around one LstmNonlinearityComponent.

The suffixes use Kaldi's letters, and ' marks a value of one delay ago:

    i, f, o   the input, forget and output gates
    g         the candidate
    c         the memory, f c' + i g
    m         the cell's output, o tanh(c)
    r         what is fed back to the gates: m, or the first columns of its projection
"""

from dataclasses import dataclass
from typing import Any

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.settings import setting
from nnetbuild.xconfig.builder import LayerBuilder, Suffixes
from nnetbuild.xconfig.layers.recurrence import (
    Cell,
    GatedCell,
    GateOptions,
    ProjectionOptions,
    RecurrentOptions,
    gate_dropout_options,
    projection_of,
)
from nnetbuild.xconfig.options import pick
from nnetbuild.xconfig.registry import register
from nnetbuild.xconfig.values import Value, add, append, scale

_NUM_GATES = 3
_NUM_AFFINE_BLOCKS = _NUM_GATES + 1  # The gates and the candidate.
_SCALE_AND_OFFSET_MAX_CHANGE = 0.75


@dataclass(kw_only=True)
class _DecayOptions(RecurrentOptions):
    decay_time: float | None = setting(None, "Frames over which the state fades", above=0)


def _decay_factor(options: _DecayOptions) -> float:
    """Return what the state is multiplied by each time that it is fed back."""
    if options.decay_time is None:
        return 1.0
    if options.decay_time <= abs(options.delay):
        raise InputError(
            f"decay-time={options.decay_time:g} must be longer than the delay of "
            f"{abs(options.delay)} frames"
        )
    return 1 - abs(options.delay) / options.decay_time


def _batch_norm(layer: LayerBuilder, node: Value) -> Value:
    """Apply batch norm to one of the layer's nodes, under a name that extends the node's."""
    suffix = node.text.removeprefix(layer.name)
    return layer.apply_same_dim(f"{suffix}_batchnorm", "BatchNorm", node)


@dataclass(kw_only=True)
class LstmOptions(_DecayOptions, GateOptions):
    """The options of an LSTM with a component for each gate."""


def _gate_by_gate(
    cell: GatedCell,
    options: LstmOptions,
    recurrent_dim: int,
    dropout_options: dict[str, Any] | None = None,
) -> Value:
    """Write the cell with a component for each gate, and return m. The caller writes r."""
    layer = cell.layer
    gate_input = append(cell.source, cell.fed_back(".r_t", recurrent_dim))
    peephole_options = cell.diagonal_options(fields=("l2_regularize",))

    def gate(letter: str, peeped_memory: Value) -> Value:
        affine = cell.affine(Suffixes(f".W_{letter}.xr", f".{letter}1_t"), gate_input, cell.dim)
        peephole = layer.apply_same_dim(
            Suffixes(f".w_{letter}.c", f".{letter}2_t"),
            "NaturalGradientPerElementScale",
            peeped_memory,
            **peephole_options,
        )
        node = f".{letter}_t_predrop" if dropout_options else f".{letter}_t"
        value = cell.squash(Suffixes(f".{letter}", node), "Sigmoid", add(affine, peephole))
        if dropout_options:
            suffixes = Suffixes(".dropout", f".{letter}_t")
            value = layer.apply_same_dim(suffixes, "Dropout", value, **dropout_options)
        return value

    old_memory = cell.fed_back(".c_t", cell.dim)
    kept = cell.product(Suffixes(".c1", ".c1_t"), gate("f", old_memory), old_memory)
    candidate = cell.affine(Suffixes(".W_c.xr", ".g1_t"), gate_input, cell.dim)
    candidate = cell.squash(Suffixes(".g", ".g_t"), "Tanh", candidate)
    added = cell.product(Suffixes(".c2", ".c2_t"), gate("i", old_memory), candidate)
    memory = cell.truncate(Suffixes(".c", ".c_t"), add(kept, added), _decay_factor(options))
    squashed = cell.squash(Suffixes(".h", ".h_t"), "Tanh", memory)
    return cell.product(Suffixes(".m", ".m_t"), gate("o", memory), squashed)


@register("lstm-layer")
def lstm(layer: LayerBuilder, options: LstmOptions) -> Value:
    """Apply an LSTM with a component for each gate."""
    cell = GatedCell(layer, options)
    output = _gate_by_gate(cell, options, recurrent_dim=cell.dim)
    cell.truncate(Suffixes(".r", ".r_t"), output, _decay_factor(options))
    return output


@dataclass(kw_only=True)
class LstmpOptions(ProjectionOptions, LstmOptions):
    """The options of a projected LSTM with a component for each gate."""

    dropout_per_frame: bool = setting(False)


@register("lstmp-layer", "lstmp-batchnorm-layer")
def lstmp(layer: LayerBuilder, options: LstmpOptions) -> Value:
    """Apply an LSTM gate by gate, and a projection whose first columns are fed back."""
    cell = GatedCell(layer, options)
    projection = projection_of(options)
    output = _gate_by_gate(cell, options, projection.recurrent_dim, gate_dropout_options(options))
    projected = cell.affine(Suffixes(".W_rp.m", ".rp_t"), output, projection.dim)
    recurrent = layer.dim_range(".r_t_preclip", projected, start=0, dim=projection.recurrent_dim)
    cell.truncate(Suffixes(".r", ".r_t"), recurrent, _decay_factor(options))
    return _batch_norm(layer, projected) if "batchnorm" in layer.type_words else projected


@dataclass(kw_only=True)
class FastLstmOptions(_DecayOptions):
    """The options of an LSTM that is one affine component and one nonlinearity."""

    ng_affine_options: str = setting("max-change=1.5")
    lstm_nonlinearity_options: str = setting("max-change=0.75")


def _lstm_nonlinearity(
    cell: Cell,
    options: FastLstmOptions,
    gates: Value,
    dropout_mask: Value | None = None,
    **fixed_options: object,
) -> tuple[Value, Value]:
    """Return c and m side by side, and m alone, from the affine parts of the gates and of g."""
    layer = cell.layer
    inputs = [gates, cell.fed_back(".c_trunc", cell.dim)]
    if dropout_mask is not None:
        inputs.append(dropout_mask)
    memory_and_output = layer.apply(
        ".lstm_nonlin",
        "LstmNonlinearity",
        append(*inputs),
        2 * cell.dim,
        cell_dim=cell.dim,
        **layer.merge_options(
            options, "lstm_nonlinearity_options", fields=("l2_regularize",), fixed=fixed_options
        ),
    )
    output = layer.dim_range(".m", memory_and_output, start=cell.dim, dim=cell.dim)
    return memory_and_output, output


def _feed_back(cell: Cell, options: FastLstmOptions, letter: str, state: Value) -> None:
    """Truncate `state`, which is c followed by m or r as `letter` says, and split it again."""
    truncated = cell.truncate(f".c{letter}_trunc", state, _decay_factor(options))
    cell.layer.dim_range(".c_trunc", truncated, start=0, dim=cell.dim)
    cell.layer.dim_range(f".{letter}_trunc", truncated, start=cell.dim, dim=state.dim - cell.dim)


@register("fast-lstm-layer", "fast-lstm-batchnorm-layer")
def fast_lstm(layer: LayerBuilder, options: FastLstmOptions) -> Value:
    """Apply an LSTM with one affine component for all gates."""
    cell = Cell(layer, options)
    gate_input = append(cell.source, cell.fed_back(".m_trunc", cell.dim))
    gates = cell.affine(".W_all", gate_input, _NUM_AFFINE_BLOCKS * cell.dim)
    memory_and_output, output = _lstm_nonlinearity(cell, options, gates)
    _feed_back(cell, options, "m", memory_and_output)
    return _batch_norm(layer, output) if "batchnorm" in layer.type_words else output


@dataclass(kw_only=True)
class LstmbOptions(FastLstmOptions):
    """The options of a fast LSTM, and of the bottleneck in front of its gates."""

    bottleneck_dim: int = dimension()
    orthonormal_constraint: float = setting(1.0)
    self_scale: float = setting(1.0, "Multiplies what is fed back")


@register("lstmb-layer")
def lstmb(layer: LayerBuilder, options: LstmbOptions) -> Value:
    """Apply a fast LSTM whose gates are computed through a bottleneck, and then batch norm."""
    cell = Cell(layer, options)
    recurrent = cell.delayed(scale(options.self_scale, layer.declare_node(".m_trunc", cell.dim)))
    bottleneck_options = layer.merge_options(
        options, "ng_affine_options", fixed=pick(options, "orthonormal_constraint")
    )
    gate_input = append(cell.source, recurrent)
    narrowed = layer.apply_new_dim(
        ".W_all_a", "Linear", gate_input, options.bottleneck_dim, **bottleneck_options
    )
    gates = layer.apply_new_dim(
        ".W_all_b", "Linear", narrowed, _NUM_AFFINE_BLOCKS * cell.dim, **cell.affine_options
    )
    gates = layer.apply_same_dim(
        ".W_all_b_so", "ScaleAndOffset", gates, max_change=_SCALE_AND_OFFSET_MAX_CHANGE
    )
    memory_and_output, output = _lstm_nonlinearity(cell, options, gates)
    _feed_back(cell, options, "m", memory_and_output)
    return _batch_norm(layer, output)


@dataclass(kw_only=True)
class FastLstmpOptions(ProjectionOptions, FastLstmOptions):
    """The options of a fast LSTM, and of its projection."""


@register("fast-lstmp-layer", "fast-lstmp-batchnorm-layer")
def fast_lstmp(layer: LayerBuilder, options: FastLstmpOptions) -> Value:
    """Apply a fast LSTM, and a projection whose first columns are fed back."""
    cell = Cell(layer, options)
    projection = projection_of(options)
    gate_input = append(cell.source, cell.fed_back(".r_trunc", projection.recurrent_dim))
    gates = cell.affine(".W_all", gate_input, _NUM_AFFINE_BLOCKS * cell.dim)
    mask = None
    if options.dropout_proportion is not None:
        mask = _dropout_mask(layer, options.dropout_proportion)
    memory_and_output, output = _lstm_nonlinearity(
        cell, options, gates, mask, use_dropout=mask is not None
    )
    memory = layer.dim_range(".c", memory_and_output, start=0, dim=cell.dim)
    projected = cell.affine(Suffixes(".W_rp", ".rp"), output, projection.dim)
    recurrent = layer.dim_range(".r", projected, start=0, dim=projection.recurrent_dim)
    _feed_back(cell, options, "r", append(memory, recurrent))
    return _batch_norm(layer, projected) if "batchnorm" in layer.type_words else projected


def _dropout_mask(layer: LayerBuilder, dropout_proportion: float) -> Value:
    """Write and return a node that holds a random factor for each gate."""
    # The component has no input, so its node names itself.
    itself = layer.declare_node(".dropout_mask", _NUM_GATES)
    return layer.apply(
        ".dropout_mask",
        "DropoutMask",
        itself,
        _NUM_GATES,
        output_dim=_NUM_GATES,
        dropout_proportion=dropout_proportion,
    )
