"""GRUs. The words of a type choose the variant:

    pgru    projects the cell, and feeds back the projection's first columns
    opgru   does too, and has an output gate in place of the reset gate
    norm    adds batch norm to the output and renorm to what is fed back
    fast    computes the cell with one component

The suffixes use Kaldi's letters, and ' marks a value of one delay ago:

    z, r, o   the update, reset and output gates
    h         the candidate, which sees the input and r s' (or y', with an output gate)
    y         the memory, z y' + (1 - z) h, which the fast projected layers call c
    s         the state that is fed back to the gates: y, or the first columns of its projection

The names are irregular because trained models and `--edits` depend on Kaldi's.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from nnetbuild.settings import setting
from nnetbuild.xconfig.builder import LayerBuilder, Suffixes
from nnetbuild.xconfig.layers.recurrence import (
    GatedCell,
    GateOptions,
    ProjectionOptions,
    gate_dropout_options,
    projection_of,
)
from nnetbuild.xconfig.registry import register
from nnetbuild.xconfig.values import Value, add, append, const, scale


@dataclass(kw_only=True)
class GruOptions(GateOptions):
    """The options of a GRU."""

    gru_nonlinearity_options: str = setting("max-change=0.75", "For the fast layers")


@dataclass(kw_only=True)
class ProjectedGruOptions(ProjectionOptions, GruOptions):
    """The options of a GRU, and of its projection."""

    dropout_per_frame: bool = setting(True)


class _GruCell(GatedCell):
    """The gates and memory of any variant. `recurrent_dim` is 0 for one without a projection."""

    def __init__(
        self,
        layer: LayerBuilder,
        options: GruOptions,
        recurrent_dim: int = 0,
        dropout_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(layer, options)
        self.is_fast = "fast" in layer.type_words
        self.has_output_gate = "opgru" in layer.type_words
        self._is_projected = recurrent_dim > 0
        self._dropout_options = dropout_options
        self._old_state = self.fed_back(".s_t", recurrent_dim or self.dim)

    def gate(self, letter: str, dim: int) -> Value:
        """Write and return the gate z, r or o, which sees the input and s'."""
        if self.is_fast:
            weights = f".W_{letter}.xs" if self._is_projected else f".W_{letter}.xh"
            before_dropout = f".{letter}_t_predrop"
        else:
            weights = f".W_z.xs_{letter}"
            before_dropout = f".{letter}_predrop_t"
        gate_input = append(self.source, self._old_state)
        value = self.affine(Suffixes(weights, f".{letter}_t_pre"), gate_input, dim)
        if not self._dropout_options:
            return self.squash(Suffixes(f".{letter}", f".{letter}_t"), "Sigmoid", value)
        value = self.squash(Suffixes(f".{letter}", before_dropout), "Sigmoid", value)
        dropout = ".dropout" if self.has_output_gate else f".dropout_{letter}"
        return self.layer.apply_same_dim(
            Suffixes(dropout, f".{letter}_t"), "Dropout", value, **self._dropout_options
        )

    def memory(self) -> Value:
        """Write and return y, with the gates and the candidate that it needs."""
        update_gate = self.gate("z", self.dim)
        if self.is_fast:
            return self._memory_in_one_component(update_gate)
        return self._memory_in_pieces(update_gate)

    def feed_back(self, state: Value) -> Value:
        """Write and return s, which is `state` with its gradients truncated."""
        return self.truncate(Suffixes(".s_r", ".s_t"), state)

    def _memory_in_pieces(self, update_gate: Value) -> Value:
        old_memory = self.fed_back(".y_t", self.dim) if self._is_projected else self._old_state
        candidate = self._candidate(old_memory)
        complement = add(scale(-1.0, update_gate), const(1.0, self.dim))
        added = self.product(Suffixes(".y1", ".y1_t"), candidate, complement)
        kept = self.product(Suffixes(".y2", ".y2_t"), old_memory, update_gate)
        return self.layer.apply_same_dim(Suffixes(".y", ".y_t"), "NoOp", add(added, kept))

    def _candidate(self, old_memory: Value) -> Value:
        weights = Suffixes(".W_h.UW", ".h_t_pre")
        if self.has_output_gate:
            from_input = self.affine(weights, self.source, self.dim)
            from_memory = self.layer.apply_same_dim(
                Suffixes(".W_h.UW_elementwise", ".h_t_pre2"),
                "NaturalGradientPerElementScale",
                old_memory,
                **self.diagonal_options(),
            )
            total = add(from_input, from_memory)
        else:
            reset_gate = self.gate("r", self._old_state.dim)
            reset_state = self.product(Suffixes(".h1", ".h1_t"), reset_gate, self._old_state)
            total = self.affine(weights, append(self.source, reset_state), self.dim)
        return self.squash(Suffixes(".h", ".h_t"), "Tanh", total)

    def _memory_in_one_component(self, update_gate: Value) -> Value:
        from_input = self.affine(Suffixes(".W_hpart.x", ".hpart_t"), self.source, self.dim)
        recurrent_dim = None
        if self.has_output_gate:
            kind = "OutputGruNonlinearity"
            inputs = [update_gate, from_input, self.fed_back(".c_t", self.dim)]
        elif self._is_projected:
            kind = "GruNonlinearity"
            recurrent_dim = self._old_state.dim
            old_memory = self.fed_back(".c_t", self.dim)
            reset_gate = self.gate("r", recurrent_dim)
            inputs = [update_gate, reset_gate, from_input, old_memory, self._old_state]
        else:
            kind = "GruNonlinearity"
            inputs = [update_gate, self.gate("r", self.dim), from_input, self._old_state]
        candidate_and_memory = self.layer.apply(
            Suffixes(".gru_nonlin", ".gru_nonlin_t"),
            kind,
            append(*inputs),
            2 * self.dim,
            cell_dim=self.dim,
            recurrent_dim=recurrent_dim,
            **self.layer.merge_options(self._options, "gru_nonlinearity_options"),
        )
        suffix = ".c_t" if self._is_projected else ".y_t"
        return self.layer.dim_range(suffix, candidate_and_memory, start=self.dim, dim=self.dim)


@register("gru-layer", "fast-gru-layer")
def gru(layer: LayerBuilder, options: GruOptions) -> Value:
    """Apply a GRU that feeds back all of its memory."""
    cell = _GruCell(layer, options)
    memory = cell.memory()
    state = cell.feed_back(memory)
    return memory if cell.is_fast else state


class _ProjectionSuffixes(NamedTuple):
    weights: str  # The projection's component.
    state: str  # The node of the columns that are fed back.
    renormed_state: str | None = None  # Their node after renorm, in the norm variants.


_PROJECTION_SUFFIXES = {
    "pgru-layer": _ProjectionSuffixes(".W_s.ys", ".s_t_preclip"),
    "opgru-layer": _ProjectionSuffixes(".W_s.ys", ".s_t_preclip"),
    "norm-pgru-layer": _ProjectionSuffixes(".W_s.ys", ".s_t_preclip", ".s_renorm_t"),
    "norm-opgru-layer": _ProjectionSuffixes(".W_s.ys", ".s_t_preclip", ".s_t_preclip_renorm"),
    "fast-pgru-layer": _ProjectionSuffixes(".W_y.c", ".s_t_pre"),
    "fast-opgru-layer": _ProjectionSuffixes(".W_y.cdoto", ".s_t_preclip"),
    "fast-norm-pgru-layer": _ProjectionSuffixes(".W_y.c", ".s_t_pre", ".s_t_renorm"),
    "fast-norm-opgru-layer": _ProjectionSuffixes(".W_y.cdoto", ".s_t_pre", ".s_t_renorm"),
}


@register(*_PROJECTION_SUFFIXES)
def projected_gru(layer: LayerBuilder, options: ProjectedGruOptions) -> Value:
    """Apply a GRU, and a projection whose first columns are fed back."""
    projection = projection_of(options)
    cell = _GruCell(layer, options, projection.recurrent_dim, gate_dropout_options(options))
    value = cell.memory()
    if cell.has_output_gate:
        output_gate = cell.gate("o", cell.dim)
        if cell.is_fast:
            value = cell.product(".cdoto", value, output_gate)
        else:
            value = cell.product(Suffixes(".o1", ".y_o_t"), output_gate, value)

    suffixes = _PROJECTION_SUFFIXES[layer.line.keyword]
    output_node = ".y_t" if cell.is_fast else ".sn_t"
    projected_node = output_node
    if suffixes.renormed_state:
        projected_node = ".y_t_tmp" if cell.is_fast else ".sn_nobatchnorm_t"
    value = cell.affine(Suffixes(suffixes.weights, projected_node), value, projection.dim)
    state = layer.dim_range(suffixes.state, value, start=0, dim=projection.recurrent_dim)
    if suffixes.renormed_state:
        state = layer.apply_same_dim(
            Suffixes(".renorm", suffixes.renormed_state), "Normalize", state, target_rms=1.0
        )
        value = layer.apply_same_dim(
            Suffixes(".batchnorm", output_node), "BatchNorm", value, target_rms=1.0
        )
    cell.feed_back(state)
    return value
