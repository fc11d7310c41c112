"""Recognising a ReLU and its batch norm, with the dropout and the bypass that may follow."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nnetbuild.config.descriptors import Part, Term
from nnetbuild.native.product import can_bypass_torch
from nnetbuild.nnet.components.base import Component
from nnetbuild.nnet.components.batch_norm import BatchNormComponent
from nnetbuild.nnet.components.masks import GeneralDropoutComponent
from nnetbuild.nnet.components.no_op import NoOpComponent
from nnetbuild.nnet.components.nonlinear import RectifiedLinearComponent
from nnetbuild.nnet.graph.availability import plain_summands
from nnetbuild.nnet.graph.frames import Frames, join
from nnetbuild.nnet.graph.nodes import ComponentNode
from nnetbuild.nnet.plan.lowering import Action
from nnetbuild.nnet.plan.operation import Operation
from nnetbuild.nnet.plan.reading import PartReader

_MOST_THREADS = 4  # The loops take one. With more than these, torch's own operations are faster.


class FusedLayer:
    """Runs its members as one in training on a CPU, and one after another elsewhere."""

    def __init__(
        self,
        members: Sequence[Operation],
        components: Mapping[str, Component[Any]],
        held: Mapping[str, Frames],
    ) -> None:
        self.members, self._bypass, self._weight = members, None, 0.0
        inner = {member.step.value for member in members}
        self.sources = [name for member in members for name in member.sources if name not in inner]
        last = members[-1]
        if isinstance(_component(last, components), NoOpComponent):
            (term,) = (term for term in last.step.parts[0].terms if term.node not in inner)
            summands = plain_summands(Part((replace(term, scale=1.0),)))
            self._bypass = PartReader(summands, last.step.dims[0], last.frames, held)
            self._weight = term.scale

    def run_apart(
        self, components: Mapping[str, Component[Any]], values: Mapping[str, Tensor], like: Tensor
    ) -> dict[str, Tensor]:
        """Every member's value."""
        results: dict[str, Tensor] = {}
        for member in self.members:
            results |= member.run(components, {**values, **results}, like)
        return results

    def run(
        self, components: Mapping[str, Component[Any]], values: Mapping[str, Tensor], like: Tensor
    ) -> dict[str, Tensor]:
        parts: list[Any] = [_component(member, components) for member in self.members]
        (relu, norm, *rest), name = parts, self.members[-1].step.value
        if not _suits(parts, [like, *(values[source] for source in self.sources)]):
            result: dict[str, Tensor] = {}
            for member in self.members:  # Only the last value is kept, which spares the cache.
                result = member.run(components, {**values, **result}, like)
            return result
        # Here, so that a command that only evaluates does not wait for numba to load.
        from nnetbuild.nnet.components.rectified_norm import rectified_norm

        inputs = join(self.members[0].read(values, like))
        mask = rest[0].masks(inputs, 1)[0] if rest and rest[0].is_random else None
        bypass = self._bypass.read(values, like) if self._bypass else None
        return {name: rectified_norm(inputs, relu, norm, mask, bypass, self._weight)}


def _suits(parts: Sequence[Any], tensors: Sequence[Tensor]) -> bool:
    norm = parts[1]
    return (
        norm.training
        and not norm.options.test_mode
        and {t.dtype for t in (norm.mean, *tensors)} in ({torch.float32}, {torch.float64})
        and torch.get_num_threads() <= _MOST_THREADS
        and can_bypass_torch(*tensors)
        and not any(part.has_hooks for part in parts)
    )


def _component(operation: object, components: Mapping[str, Component[Any]]) -> Any:
    if not isinstance(operation, Operation) or operation.step.action is not Action.ROWS:
        return None
    node = operation.step.node
    return components[node.component] if isinstance(node, ComponentNode) else None


def with_fused_layers(
    operations: Sequence[Any], components: Mapping[str, Component[Any]], held: Mapping[str, Frames]
) -> Iterator[Any]:
    readers = Counter(name for operation in operations for name in operation.sources)
    position = 0
    while position < len(operations):
        members = _members(operations[position : position + 4], components, readers)
        yield FusedLayer(members, components, held) if members else operations[position]
        position += len(members) or 1


def _members(
    coming: Sequence[Any], components: Mapping[str, Component[Any]], readers: Mapping[str, int]
) -> Sequence[Operation]:
    """The layer that the operations begin with, if they do."""
    count = 1

    def takes(kind: type, terms: int = 1) -> Any:
        """The next component, if it is the only reader of the last."""
        component = _component(coming[count], components) if count < len(coming) else None
        if type(component) is not kind or readers[value := coming[count - 1].step.value] != 1:
            return None
        part, *others = coming[count].step.parts
        is_plain = not (others or part.choices or part.constant) and len(part.terms) == terms
        return component if is_plain and Term(value) in part.terms else None

    is_relu = type(_component(coming[0], components)) is RectifiedLinearComponent
    if not (is_relu and takes(BatchNormComponent)):
        return []
    count += 1
    if (dropout := takes(GeneralDropoutComponent)) and not dropout.options.time_period:
        count += 1
    if (total := takes(NoOpComponent, terms=2)) and total.options.backprop_scale == 1:
        count += 1
    return coming[:count]
