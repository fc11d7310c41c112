"""Recognising the recurrence that `fast-lstm-layer` and `fast-lstmp-layer` make.

It is found by its wiring, whatever its names. Any other cycle is run by `recurrence`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnetbuild.config.descriptors import Term
from nnetbuild.nnet.components.backprop_truncation import BackpropTruncationComponent
from nnetbuild.nnet.components.base import Component
from nnetbuild.nnet.components.lstm import LstmNonlinearityComponent
from nnetbuild.nnet.components.lstm_sequence import Wiring, delayed, run_lstm
from nnetbuild.nnet.components.spliced_product import deferred_affine
from nnetbuild.nnet.graph.availability import Availability
from nnetbuild.nnet.graph.frames import Frames, Selection, as_array, as_tensor, join
from nnetbuild.nnet.graph.nodes import ComponentNode, DimRangeNode
from nnetbuild.nnet.plan.lowering import Action, Step
from nnetbuild.nnet.plan.reading import PartReader, summands_of


class NotAnLstmError(Exception):
    pass


class _Columns(NamedTuple):
    value: str
    first: int
    end: int
    offset: int = 0


def _require(condition: object) -> None:
    if not condition:
        raise NotAnLstmError


class LstmCycle:
    def __init__(
        self,
        steps: Sequence[Step],
        components: Mapping[str, Component[Any]],
        needed: Mapping[str, Frames],
        held: Mapping[str, Frames],
        availability: Availability | None,
        read_outside: set[str],
    ) -> None:
        self._steps = {step.value: step for step in steps}
        self._needed, self._availability = needed, availability
        self._find_members(components)
        frames, cells = needed[self._cell], self._part(components, self._cell).output_dim // 2
        _require(isinstance(frames, range) and len(frames) > 1)
        assert isinstance(frames, range)
        self._frames = frames

        gates, previous, *masks = self._inputs(self._cell)
        _require(previous and previous[:3] == (self._truncation, 0, cells) and not any(masks))
        assert previous
        self._lag, rest = divmod(abs(previous.offset), frames.step)
        self._is_backward = previous.offset > 0
        _require(0 < self._lag < len(frames) and not rest and len(masks) < 2)
        _require(gates == (self._affine, 0, 4 * cells, 0))
        fed = frames[self._lag :] if self._is_backward else frames[: -self._lag]
        for name in (self._affine, self._projection or self._cell, self._truncation):
            _require(
                np.array_equal(as_array(needed[name]), fed if name == self._truncation else frames)
            )

        width = self._part(components, self._truncation).output_dim - cells
        fed_back = [part for part in self._inputs(self._affine) if part]
        _require(fed_back == [(self._truncation, cells, cells + width, previous.offset)])
        cell, output = (self._cell, 0, cells, 0), (self._cell, cells, 2 * cells, 0)
        if self._projection:
            _require(self._inputs(self._projection) == [output])
            _require(self._inputs(self._truncation) == [cell, (self._projection, 0, width, 0)])
        else:
            _require(
                self._inputs(self._truncation) in ([cell, output], [(*cell[:2], 2 * cells, 0)])
            )

        self._early = self._readers(self._affine, held)
        self._masks = self._readers(self._cell, held)[2:]
        self.sources = [s for r in (*self._early, *self._masks) if r for s in r.sources]
        self._exports = {
            name: (self._columns_of(name), Selection(frames, needed[name]))
            for name in self._steps.keys() & read_outside
        }
        _require(
            all(own.value in (self._cell, self._projection) for own, _ in self._exports.values())
        )

    def _part(self, components: Mapping[str, Component[Any]], name: str) -> Any:
        node = self._steps[name].node
        assert isinstance(node, ComponentNode)
        return components[node.component]

    def _find_members(self, components: Mapping[str, Component[Any]]) -> None:
        names = [name for name, step in self._steps.items() if step.action is not Action.NARROW]
        _require(all(self._steps[name].action in (Action.ROWS, Action.HOISTED) for name in names))
        cells, truncations = (
            [name for name in names if isinstance(self._part(components, name), kind)]
            for kind in (LstmNonlinearityComponent, BackpropTruncationComponent)
        )
        affines = [name for name in names if self._steps[name].action is Action.HOISTED]
        _require(len(cells) == len(truncations) == 1 and len(affines) == len(names) - 2 <= 2)
        self._cell, self._truncation = cells[0], truncations[0]
        inputs = self._inputs(self._cell)
        _require(len(inputs) > 1 and inputs[0] and inputs[0].value in affines)
        assert inputs[0]
        self._affine = inputs[0].value
        self._projection = next((name for name in affines if name != self._affine), None)

    def _columns_of(self, name: str, dim: int = 0) -> _Columns:
        node = self._steps[name].node
        if not isinstance(node, DimRangeNode):
            return _Columns(name, 0, dim)
        inputs = self._inputs(name)
        _require(len(inputs) == 1 and inputs[0] and not inputs[0].offset)
        assert inputs[0]
        first = inputs[0].first + node.dim_offset
        return _Columns(inputs[0].value, first, first + node.dim)

    def _inputs(self, name: str) -> list[_Columns | None]:
        """None for a part that comes from outside the cycle."""
        step, frames, found = self._steps[name], self._needed[name], list[_Columns | None]()
        for part, dim in zip(step.parts, step.dims, strict=True):
            if not any(term.node in self._steps for term in part.all_terms()):
                found.append(None)
                continue
            summands = [own for own in summands_of(part, frames, self._availability) if own.value]
            _require(len(summands) == 1)
            term, where = summands[0]
            _require(isinstance(term, Term) and term.node in self._steps)
            assert isinstance(term, Term)
            _require(term.scale == 1 and not (term.pinned or term.rounds))
            exists = np.isin(as_array(frames) + term.offset, as_array(frames))
            _require(exists.all() if where is None else np.array_equal(where, exists))
            found.append(self._columns_of(term.node, dim)._replace(offset=term.offset))
        return found

    def _readers(self, name: str, held: Mapping[str, Frames]) -> list[PartReader | None]:
        step, frames = self._steps[name], self._frames
        return [
            None
            if inside
            else PartReader(summands_of(part, frames, self._availability), dim, frames, held)
            for part, dim, inside in zip(step.parts, step.dims, self._inputs(name), strict=True)
        ]

    def run(
        self, components: Mapping[str, Component[Any]], values: Mapping[str, Tensor], like: Tensor
    ) -> dict[str, Tensor]:
        def in_order(tensor: Tensor) -> Tensor:
            return tensor.flip(0) if self._is_backward else tensor

        def deferred(name: str, early: list[Tensor | None]) -> tuple[Tensor, Tensor, list[Tensor]]:
            owner, rows = self._part(components, name), len(self._frames) * like.shape[1]
            weight, bias = owner.affine_map()
            known, ((columns, seen),) = deferred_affine(
                owner, weight, bias, early, self._steps[name].dims, rows
            )
            return known.view(len(self._frames), like.shape[1], -1), columns, seen

        early, masks = (
            [in_order(join([r.read(values, like)])) if r else None for r in readers]
            for readers in (self._early, self._masks)
        )
        gates, feedback, fed_back = deferred(self._affine, early)
        projected, projection, outputs = (
            deferred(self._projection, [None]) if self._projection else (None, None, [])
        )
        lstm, truncation = (self._part(components, n) for n in (self._cell, self._truncation))
        mask = masks[0] if masks else None
        tensors = gates, projected, mask, lstm.weight
        trained = torch.is_grad_enabled() and any(
            t is not None and t.requires_grad for t in tensors
        )
        frames = in_order(as_tensor(self._frames, like.device))
        wiring = Wiring(lstm, truncation, frames, self._lag, feedback, projection, trained)
        cell, output, last = run_lstm(wiring, gates, projected, mask)
        if trained:
            state = delayed(last.detach()[..., : feedback.shape[1]], self._lag)
            fed_back.append(state.flatten(0, 1) * truncation.options.scale)
            outputs.append(output.detach().flatten(0, 1))

        results = {}
        for name, ((value, first, end, _), selection) in self._exports.items():
            whole = last
            if value == self._cell and end and first >= cell.shape[2]:
                whole, first, end = output, first - cell.shape[2], end - cell.shape[2]
            elif value == self._cell:
                whole = torch.cat([cell, output], dim=2)
            results[name] = join([selection.pick(in_order(whole[..., first : end or None]))])
        return results
