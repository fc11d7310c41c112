"""From a network's graph to an ONNX model. A recurrence becomes a Scan over its frames."""

import graphlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, TensorProto, helper

from nnetbuild import __version__
from nnetbuild.config.descriptors import Part, Term
from nnetbuild.errors import InputError, located, quoted
from nnetbuild.export.builder import Builder, Value
from nnetbuild.export.components import affine, convert, convert_pooling
from nnetbuild.export.timing import Clock, Grid, grids_of
from nnetbuild.nnet.graph.nodes import ComponentNode, DimRangeNode
from nnetbuild.nnet.graph.wiring import Vertex
from nnetbuild.nnet.network import Network

_OPSET, _IR_VERSION = 18, 8


def _declared(name: str, shape: Sequence[int | str] | None, kind: int = TensorProto.FLOAT) -> Any:
    return helper.make_tensor_value_info(name, kind, shape)


class Translation:
    def __init__(self, network: Network, outputs: Sequence[str], stride: int) -> None:
        self._network, self._graph, self._op = network, network.graph, Builder()
        self._outputs, self._stride = outputs, stride
        self._grids = grids_of(network.graph, outputs, stride)
        self._values: dict[str, Value] = {}
        self.inputs: dict[str, bool] = {}  # Whether each has frames.
        self.sensitive: list[str] = []  # Products that should keep their precision.
        main = network.graph.main_input
        self._batch = self._op.size(main, 0)
        self._clock = Clock(self._op, network.graph, self._op("Squeeze", self._op.size(main, 1)))

    @torch.no_grad()
    def model(self) -> ModelProto:
        op, graph = self._op, self._graph
        for name in graph.inputs:
            if name in self._grids or name == graph.main_input:
                self._add_input(name)
        for block in graph.blocks:
            used = [
                v for v in block.vertices if v.name in self._grids and v.name not in graph.inputs
            ]
            if block.is_recurrent and used:
                self._add_recurrence(used)
            elif used:
                self._values[used[0].name] = self._plain(used[0])
        for name in self._outputs:
            op.nodes.append(
                helper.make_node("Transpose", [self._values[name]], [name], perm=[1, 0, 2])
            )
        inputs = [
            _declared(name, ["batch", *["input_frames"] * timed, graph.inputs[name]])
            for name, timed in self.inputs.items()
        ]
        outputs = [
            _declared(n, ["batch", "output_frames", graph.outputs[n]]) for n in self._outputs
        ]
        model = helper.make_model(
            helper.make_graph(op.nodes, "nnet3", inputs, outputs, op.constants),
            producer_name="nnetbuild",
            producer_version=__version__,
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
        )
        network = self._network
        facts = {"left_context": network.left_context, "right_context": network.right_context}
        facts |= {"frame_subsampling_factor": self._stride, **network.provenance}
        helper.set_model_props(model, {key: str(value) for key, value in facts.items()})
        return model

    def _add_input(self, name: str) -> None:
        timed = self.inputs[name] = name in self._graph.timed_inputs
        op = self._op
        self._values[name] = (
            op("Transpose", name, perm=[1, 0, 2]) if timed else op("Unsqueeze", name, [0])
        )
        self._grids[name] = self._clock.input_grid if timed else Grid(0, 0, 0)

    def _plain(self, vertex: Vertex) -> Value:
        grid = self._grids[vertex.name]
        frames = self._clock.frames(grid)
        if vertex.pooling:
            source = next(vertex.terms()).node
            sums = partial(self._clock.sum_ranges, vertex, grid=self._grids[source], frames=frames)
            return convert_pooling(self._op, self._component(vertex), self._values[source], sums)
        start = len(self._op.nodes)
        parts = [self._outer_part(part, grid) for part in vertex.parts]
        result = self._apply(self._op, vertex, parts or [self._filled(self._op, 0, 1, frames)])
        # Features have a wider range than activations, and lose too much in 8 bits.
        sources = self._graph.sources_of(vertex.name) - {vertex.name}
        if not any(self._is_nonlinear(self._graph.vertices[name]) for name in sources):
            self.sensitive += [node.name for node in self._op.nodes[start:]]
        return result

    def _is_nonlinear(self, vertex: Vertex) -> bool:
        component = self._component(vertex)
        return bool(
            component and (hasattr(component, "deriv_avg") or "Pnorm" in component.type_name)
        )

    def _component(self, vertex: Vertex) -> Any:
        node = vertex.node
        if isinstance(node, ComponentNode) and not vertex.is_gathered_input:
            return self._network.components[node.component]
        return None

    def _apply(self, op: Builder, vertex: Vertex, parts: Sequence[Value]) -> Value:
        rows, node = op.join(parts), vertex.node
        if isinstance(node, DimRangeNode):
            return op("Slice", rows, [node.dim_offset], [node.dim_offset + node.dim], [2])
        with located(node.place, f"node {quoted(node.name)}"):
            return convert(op, part, rows) if (part := self._component(vertex)) else rows

    def _dim(self, part: Part) -> int:
        term = next(part.all_terms(), None)
        return self._graph.dims[term.node] if term else max(p.constant_dim for p in part.nested())

    def _filled(self, op: Builder, value: float, dim: int, frames: Value) -> Value:
        return op(
            "Expand", float(value), op.join([op.size(frames, 0), self._batch, op.constant([dim])])
        )

    def _outer_term(self, term: Term, grid: Grid) -> Value:
        frames = self._clock.frames(grid)
        if term.node not in self._values:  # An option that is never taken.
            return self._filled(self._op, 0, self._graph.dims[term.node], frames)
        if self._grids[term.node] == grid and term == Term(term.node, scale=term.scale):
            return self._values[term.node]
        read = self._clock.read_by(term, frames)
        return self._clock.pick(self._values[term.node], self._grids[term.node], read)

    def _outer_part(self, part: Part, grid: Grid) -> Value:
        return self._part(self._op, part, grid, partial(self._outer_term, grid=grid), str)

    def _part(
        self,
        op: Builder,
        part: Part,
        grid: Grid,
        read: Callable[[Term], Value],
        now: Callable[[Value], Value],
    ) -> Value:
        """`now` cuts a value of all the grid's frames down to those that `op` works on."""
        clock, frames = self._clock, self._clock.frames(grid)
        addends = [op.scaled(read(term), term.scale) for term in part.terms]
        for choice in part.choices:
            if choice.kind == "Switch":
                count = len(choice.options)
                masks = [clock.is_phase(frames, count, phase) for phase in range(count)]
            else:
                first = clock.can_read(choice.options[0], frames)
                masks = [first, self._op("Not", first)]
            for option, mask in zip(choice.options, masks, strict=False):
                column = now(self._op("Reshape", mask, [-1, 1, 1]))
                addends.append(op("Where", column, self._part(op, option, grid, read, now), 0.0))
        if part.constant or not addends:
            addends.append(self._filled(op, part.constant, self._dim(part), now(frames)))
        return op.fold("Add", addends)

    def _add_recurrence(self, members: Sequence[Vertex]) -> None:
        outer, body, grid = self._op, self._op.inner(), self._grids[members[0].name]
        by_name = {vertex.name: vertex for vertex in members}
        links = {v.name: [term for term in v.terms() if term.node in by_name] for v in members}
        terms = [term for own in links.values() for term in own]
        offsets, step = [term.offset for term in terms], grid.step or 1
        if any(t.rounds or t.pinned for t in terms) or min(offsets) < 0 < max(offsets):
            raise InputError(
                "a recurrence has an ONNX form only if all its offsets are plain, and lead one way",
                members[0].node.place,
            )
        # Each state holds a vertex's latest frames, the oldest first.
        lags: dict[str, int] = {}
        for term in (term for term in terms if term.offset):
            lags[term.node] = max(lags.get(term.node, 1), abs(term.offset) // step)
        states, row = {name: body.name("state") for name in lags}, body.name("row")
        current: dict[str, Value] = {}

        def now(value: Value) -> Value:
            return body("Gather", value, row)

        def read(term: Term) -> Value:
            if term.node not in by_name:
                return now(self._outer_term(term, grid))
            if not term.offset:
                return current[term.node]
            return body("Gather", states[term.node], [-max(1, abs(term.offset) // step)])

        at_once = {name: [t.node for t in own if not t.offset] for name, own in links.items()}
        for name in graphlib.TopologicalSorter(at_once).static_order():
            vertex = by_name[name]
            inside = [any(t.node in by_name for t in part.all_terms()) for part in vertex.parts]
            parts = [
                self._part(body, part, grid, read, now)
                if is_inside
                else self._outer_part(part, grid)
                for part, is_inside in zip(vertex.parts, inside, strict=True)
            ]
            current[name] = self._in_loop(body, vertex, parts, inside, now)

        others = (v for name, v in self._graph.vertices.items() if name not in by_name)
        exported = sorted(
            {term.node for vertex in others for term in vertex.terms()} & by_name.keys()
        )
        results = [
            body("Slice", body.join([states[name], current[name]], 0), [1], [lag + 1], [0])
            for name, lag in lags.items()
        ]
        results += [body("Squeeze", current[name], [0]) for name in exported]
        inputs = [
            *(_declared(state, None) for state in states.values()),
            _declared(row, [1], TensorProto.INT64),
        ]
        graph = helper.make_graph(
            body.nodes, "round", inputs, [_declared(name, None) for name in results], body.constants
        )
        count = outer("Squeeze", outer.size(self._clock.frames(grid), 0))
        starts = [
            self._filled(outer, 0, self._graph.dims[name], outer.constant(np.arange(lag)))
            for name, lag in lags.items()
        ]
        backward = int(max(offsets) > 0)
        scanned = outer.several(
            "Scan",
            len(results),
            *starts,
            outer("Unsqueeze", outer("Range", 0, count, 1), [1]),
            body=graph,
            num_scan_inputs=1,
            scan_input_directions=[backward],
            scan_output_directions=[backward] * len(exported),
        )
        self._values |= zip(exported, scanned[len(lags) :], strict=True)

    def _in_loop(
        self,
        body: Builder,
        vertex: Vertex,
        parts: Sequence[Value],
        inside: Sequence[bool],
        now: Callable[[Value], Value],
    ) -> Value:
        """An affine layer multiplies what comes from outside beforehand, for all frames."""
        component = self._component(vertex)
        if all(inside) or not (parameters := component and component.affine_map()):
            rows = [
                own if is_inside else now(own) for own, is_inside in zip(parts, inside, strict=True)
            ]
            return self._apply(body, vertex, rows)
        columns = parameters[0].split(list(map(self._dim, vertex.parts)), 1)

        def product(op: Builder, which: bool, bias: torch.Tensor | None) -> Value:
            chosen = [index for index, is_inside in enumerate(inside) if is_inside == which]
            weight = torch.cat([columns[index] for index in chosen], 1)
            return affine(op, op.join([parts[index] for index in chosen]), weight, bias)

        return body("Add", now(product(self._op, False, parameters[1])), product(body, True, None))
