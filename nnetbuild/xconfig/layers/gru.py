"""GRUs. The words of a type choose the variant:

    pgru    projects the cell, and feeds back the projection's first columns
    opgru   does too, and has an output gate in place of the reset gate
    norm    adds batch norm to the output and renorm to what is fed back
    fast    computes the cell with one component

The names of the nodes are irregular because trained models and `--edits` depend on Kaldi's.
"""

from dataclasses import dataclass
from typing import Any

from nnetbuild.settings import setting
from nnetbuild.xconfig.layer import Layer, chosen
from nnetbuild.xconfig.layers.recurrence import (
    Cell,
    GateOptions,
    ProjectionOptions,
    diagonal_options,
    projection_dims,
    squash,
)
from nnetbuild.xconfig.registry import register
from nnetbuild.xconfig.values import Value, add, append, const, scale


@dataclass(kw_only=True)
class GruOptions(GateOptions):
    gru_nonlinearity_options: str = setting("max-change=0.75", "For the fast layers")


@dataclass(kw_only=True)
class ProjectedGruOptions(ProjectionOptions, GruOptions):
    dropout_per_frame: bool = setting(True)


class _Gru(Cell):
    """y = z y' + (1 - z) h, where the candidate h sees the fed-back state s'."""

    def __init__(self, layer: Layer, options: GruOptions, recurrent_dim: int = 0) -> None:
        super().__init__(layer, options)
        self.options = options
        self.fast, self.output_gated = "fast" in layer.words, "opgru" in layer.words
        self.projected = bool(recurrent_dim)
        self.state = self.fed_back(".s_t", recurrent_dim or self.dim)
        self.dropout: dict[str, Any] = {}

    def gate(self, name: str, dim: int) -> Value:
        weights, undropped = f".W_z.xs_{name}", f".{name}_predrop_t"
        if self.fast:
            weights, undropped = (
                f".W_{name}.x{'s' if self.projected else 'h'}",
                f".{name}_t_predrop",
            )
        value = self.affine((weights, f".{name}_t_pre"), append(self.source, self.state), dim)
        node = undropped if self.dropout else f".{name}_t"
        value = squash(self.layer, self.options, (f".{name}", node), "Sigmoid", value)
        if self.dropout:
            component = ".dropout" if self.output_gated else f".dropout_{name}"
            value = self.layer.keep((component, f".{name}_t"), "Dropout", value, **self.dropout)
        return value

    def memory(self) -> Value:
        update = self.gate("z", self.dim)
        return self._fused(update) if self.fast else self._in_pieces(update)

    def _in_pieces(self, update: Value) -> Value:
        layer, weights = self.layer, (".W_h.UW", ".h_t_pre")
        old = self.fed_back(".y_t", self.dim) if self.projected else self.state
        if self.output_gated:
            direct = self.affine(weights, self.source, self.dim)
            recurrent = layer.keep(
                (".W_h.UW_elementwise", ".h_t_pre2"),
                "NaturalGradientPerElementScale",
                old,
                **diagonal_options(layer, self.options),
            )
            candidate = add(direct, recurrent)
        else:
            reset = self.product((".h1", ".h1_t"), self.gate("r", self.state.dim), self.state)
            candidate = self.affine(weights, append(self.source, reset), self.dim)
        candidate = squash(layer, self.options, (".h", ".h_t"), "Tanh", candidate)
        complement = add(scale(-1.0, update), const(1.0, self.dim))
        added = self.product((".y1", ".y1_t"), candidate, complement)
        kept = self.product((".y2", ".y2_t"), old, update)
        return layer.keep((".y", ".y_t"), "NoOp", add(added, kept))

    def _fused(self, update: Value) -> Value:
        layer, memory = self.layer, ".c_t" if self.projected else ".y_t"
        direct = self.affine((".W_hpart.x", ".hpart_t"), self.source, self.dim)
        old = [self.fed_back(memory, self.dim)] if self.projected else []
        if self.output_gated:
            kind, parts = "OutputGruNonlinearity", [update, direct, *old]
        else:
            reset = self.gate("r", self.state.dim)
            kind, parts = "GruNonlinearity", [update, reset, direct, *old, self.state]
        both = layer.apply(
            (".gru_nonlin", ".gru_nonlin_t"),
            kind,
            append(*parts),
            2 * self.dim,
            cell_dim=self.dim,
            recurrent_dim=self.state.dim if self.projected and not self.output_gated else None,
            **layer.passed_on(self.options, "gru_nonlinearity_options"),
        )
        return layer.columns(memory, both, self.dim, self.dim)


@register("gru-layer", "fast-gru-layer")
def gru(layer: Layer, options: GruOptions) -> Value:
    """A GRU."""
    cell = _Gru(layer, options)
    memory = cell.memory()
    state = cell.truncate((".s_r", ".s_t"), memory)
    return memory if cell.fast else state


# The projection's component, and the nodes of its fed-back columns before and after renorm.
_PROJECTION_NAMES = {
    "pgru-layer": (".W_s.ys", ".s_t_preclip", ""),
    "opgru-layer": (".W_s.ys", ".s_t_preclip", ""),
    "norm-pgru-layer": (".W_s.ys", ".s_t_preclip", ".s_renorm_t"),
    "norm-opgru-layer": (".W_s.ys", ".s_t_preclip", ".s_t_preclip_renorm"),
    "fast-pgru-layer": (".W_y.c", ".s_t_pre", ""),
    "fast-opgru-layer": (".W_y.cdoto", ".s_t_preclip", ""),
    "fast-norm-pgru-layer": (".W_y.c", ".s_t_pre", ".s_t_renorm"),
    "fast-norm-opgru-layer": (".W_y.cdoto", ".s_t_pre", ".s_t_renorm"),
}


@register(*_PROJECTION_NAMES)
def projected_gru(layer: Layer, options: ProjectedGruOptions) -> Value:
    """A GRU with a projection, whose first columns are fed back."""
    recurrent_dim, dim = projection_dims(options)
    cell = _Gru(layer, options, recurrent_dim)
    if options.dropout_proportion is not None:
        cell.dropout = chosen(options, "dropout_proportion", "dropout_per_frame")
    value = cell.memory()
    if cell.output_gated and cell.fast:
        value = cell.product(".cdoto", value, cell.gate("o", cell.dim))
    elif cell.output_gated:
        value = cell.product((".o1", ".y_o_t"), cell.gate("o", cell.dim), value)
    weights, columns, renormed = _PROJECTION_NAMES[layer.line.keyword]
    output, raw = (".y_t", ".y_t_tmp") if cell.fast else (".sn_t", ".sn_nobatchnorm_t")
    value = cell.affine((weights, raw if renormed else output), value, dim)
    state = layer.columns(columns, value, 0, recurrent_dim)
    if renormed:
        state = layer.keep((".renorm", renormed), "Normalize", state, target_rms=1.0)
        value = layer.keep((".batchnorm", output), "BatchNorm", value, target_rms=1.0)
    cell.truncate((".s_r", ".s_t"), state)
    return value
