"""A recurrence as an ONNX Scan, whose body computes one frame of each member.

A member that others read at an offset has a state, (lag, sequences, dim). It holds that member's
latest frames, the oldest first, and starts as zeros.
"""

import graphlib
from collections.abc import Sequence

import numpy as np
import torch
from onnx import GraphProto, TensorProto, helper
from torch import Tensor

from nnetbuild.config.descriptors import Part, Term
from nnetbuild.errors import InputError
from nnetbuild.export.components import affine
from nnetbuild.export.onnx_graph import GraphBuilder, Value, declaration
from nnetbuild.export.vertices import Scope, VertexTranslator
from nnetbuild.nnet.graph.wiring import Vertex


def add_recurrence(translator: VertexTranslator, members: Sequence[Vertex]) -> None:
    """Give `translator` the values of those members of a recurrence that are read outside it."""
    translator.values |= _Recurrence(translator, members).scan()


class _Recurrence:
    def __init__(self, translator: VertexTranslator, members: Sequence[Vertex]) -> None:
        self._translator = translator
        self._members = {vertex.name: vertex for vertex in members}
        self._grid = translator.grids[members[0].name]

        links = [term for vertex in members for term in self._links_of(vertex)]
        reads_past = any(term.offset < 0 for term in links)
        self._reads_future = any(term.offset > 0 for term in links)
        if any(term.rounds or term.pinned for term in links) or (reads_past and self._reads_future):
            raise InputError(
                "a recurrence has an ONNX form only if all its offsets are plain, and lead one way",
                members[0].node.place,
            )
        self._lags: dict[str, int] = {}  # The frames in each state.
        for term in links:
            if term.offset:
                self._lags[term.node] = max(self._lags.get(term.node, 1), self._lag_of(term))

        self._body = translator.op.subgraph()
        self._states = {name: self._body.new_name("state") for name in self._lags}
        self._row = self._body.new_name("row")  # The round's place on the grid, (1,).
        self._current: dict[str, Value] = {}  # Each member in this round, (1, sequences, dim).

    def scan(self) -> dict[str, Value]:
        """Add the Scan, and return the values of the members that other vertices read."""
        translator = self._translator
        op = translator.op
        exported = self._members_read_outside()
        body = self._build_body(exported)
        num_rounds = op("Squeeze", op.size(translator.arithmetic.frames_of(self._grid), 0))
        first_states = [
            translator.filled(op, 0, translator.graph.dims[name], op.constant(np.arange(lag)))
            for name, lag in self._lags.items()
        ]
        rows = op("Unsqueeze", op("Range", 0, num_rounds, 1), [1])
        direction = 1 if self._reads_future else 0  # ONNX's 1 is backward.
        results = op.with_results(
            "Scan",
            len(body.output),
            *first_states,
            rows,
            body=body,
            num_scan_inputs=1,
            scan_input_directions=[direction],
            scan_output_directions=[direction] * len(exported),
        )
        return dict(zip(exported, results[len(first_states) :], strict=True))

    def _links_of(self, vertex: Vertex) -> list[Term]:
        """Return the terms by which a vertex reads members."""
        return [term for term in vertex.terms() if term.node in self._members]

    def _lag_of(self, link: Term) -> int:
        """Return how many rounds ago the frame was computed that a link with an offset reads."""
        return max(1, abs(link.offset) // (self._grid.step or 1))

    def _members_read_outside(self) -> list[str]:
        read_outside = {
            term.node
            for name, vertex in self._translator.graph.vertices.items()
            if name not in self._members
            for term in self._links_of(vertex)
        }
        return sorted(read_outside)

    def _build_body(self, exported: Sequence[str]) -> GraphProto:
        """Return a graph from the states and a row to the next states and the exported frames."""
        same_frame_sources = {
            name: [term.node for term in self._links_of(vertex) if not term.offset]
            for name, vertex in self._members.items()
        }
        for name in graphlib.TopologicalSorter(same_frame_sources).static_order():
            self._current[name] = self._compute_member(self._members[name])

        body = self._body
        results = []
        for name, lag in self._lags.items():
            extended = body.join([self._states[name], self._current[name]], axis=0)
            results.append(body("Slice", extended, [1], [lag + 1], [0]))  # Less the oldest frame.
        results += [body("Squeeze", self._current[name], [0]) for name in exported]

        inputs = [declaration(state) for state in self._states.values()]
        inputs.append(declaration(self._row, [1], TensorProto.INT64))
        outputs = [declaration(result) for result in results]
        return helper.make_graph(body.nodes, "round", inputs, outputs, body.constants)

    def _compute_member(self, vertex: Vertex) -> Value:
        """Compute one frame. Parts that read no member are computed before the loop."""
        translator = self._translator
        scope = Scope(self._body, self._grid, self._read_term, self._this_round)
        values = [
            translator.part_in_scope(part, scope)
            if self._is_recurrent(part)
            else translator.part_on_grid(part, self._grid)
            for part in vertex.parts
        ]
        component = translator.component_of(vertex)
        if component and not all(map(self._is_recurrent, vertex.parts)):
            affine_map = component.affine_map()
            if affine_map:
                weight, bias = affine_map
                return self._split_affine(vertex.parts, values, weight, bias)
        round_values = [
            value if self._is_recurrent(part) else self._this_round(value)
            for part, value in zip(vertex.parts, values, strict=True)
        ]
        return translator.apply(self._body, vertex, round_values)

    def _split_affine(
        self, parts: Sequence[Part], values: Sequence[Value], weight: Tensor, bias: Tensor | None
    ) -> Value:
        """Apply an affine map, and multiply the parts from outside beforehand, for all frames."""
        weight_columns = weight.split_with_sizes(
            [self._translator.dim_of(part) for part in parts], 1
        )
        inside = [index for index, part in enumerate(parts) if self._is_recurrent(part)]
        outside = [index for index in range(len(parts)) if index not in inside]

        def partial_product(op: GraphBuilder, chosen: list[int], offset: Tensor | None) -> Value:
            rows = op.join([values[index] for index in chosen])
            return affine(
                op, rows, torch.cat([weight_columns[index] for index in chosen], 1), offset
            )

        from_outside = self._this_round(partial_product(self._translator.op, outside, bias))
        return self._body("Add", from_outside, partial_product(self._body, inside, None))

    def _is_recurrent(self, part: Part) -> bool:
        return any(term.node in self._members for term in part.all_terms())

    def _this_round(self, value: Value) -> Value:
        """Return this round's frame of a value that lies on the grid."""
        return self._body("Gather", value, self._row)

    def _read_term(self, term: Term) -> Value:
        if term.node not in self._members:
            return self._this_round(self._translator.term_on_grid(term, self._grid))
        if not term.offset:
            return self._current[term.node]
        return self._body("Gather", self._states[term.node], [-self._lag_of(term)])
