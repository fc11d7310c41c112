"""Recognising a ReLU and its batch norm, with the dropout and the bypass that may follow."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nnetbuild.bypass.conditions import can_bypass_torch, suits_compiled_loops
from nnetbuild.config.descriptors import Term
from nnetbuild.gpu.launching import can_use_kernels
from nnetbuild.nnet.components.affine import AffineComponent, NaturalGradientAffineComponent
from nnetbuild.nnet.components.batch_norm import BatchNormComponent
from nnetbuild.nnet.components.masks import GeneralDropoutComponent
from nnetbuild.nnet.components.no_op import NoOpComponent
from nnetbuild.nnet.components.nonlinear import RectifiedLinearComponent
from nnetbuild.nnet.components.tdnn import TdnnComponent
from nnetbuild.nnet.frames import Frames, Piece, join
from nnetbuild.nnet.graph.availability import Summand
from nnetbuild.nnet.graph.nodes import ComponentsByName, component_of
from nnetbuild.nnet.plan.lowering import Action
from nnetbuild.nnet.plan.operation import Operation, Runnable
from nnetbuild.nnet.plan.reading import PartReader

_MOST_MEMBERS = 4  # The ReLU, the batch norm, the dropout, and the sum with the bypass.
_AFFINE_TYPES = (AffineComponent, NaturalGradientAffineComponent, TdnnComponent)


class FusedLayer:
    """Runs its members as one where it can, and otherwise one after another.

    `product` is the affine operation whose result nothing but this layer reads, if there is one.
    """

    def __init__(
        self,
        members: Sequence[Operation],
        product: Operation | None,
        components: ComponentsByName,
        held: Mapping[str, Frames],
    ) -> None:
        self._members = members
        self._product = product
        inner = {member.instruction.value for member in members}
        self.sources = [name for member in members for name in member.sources if name not in inner]
        self._bypass: PartReader | None = None
        self._bypass_scale = 0.0
        last = members[-1]
        if isinstance(_row_component(last, components), NoOpComponent):
            (part,) = last.instruction.parts
            (dim,) = last.instruction.dims
            (bypass,) = (term for term in part.terms if term.node not in inner)
            unscaled = Summand(replace(bypass, scale=1.0))
            self._bypass = PartReader([unscaled], dim, last.frames, held)
            self._bypass_scale = bypass.scale

    def run(
        self, components: ComponentsByName, values: Mapping[str, Tensor], like: Tensor
    ) -> dict[str, Tensor]:
        """Return the last member's value, (frames, sequences, dim), under its name."""
        layer = [_row_component(member, components) for member in self._members]
        tensors = [like, *(values[source] for source in self.sources)]
        fused = _fused_function(layer, tensors)
        if self._product and _can_overwrite(
            _row_component(self._product, components), layer, tensors
        ):
            fused = _evaluate_in_place
        if fused:
            value = self._run_fused(fused, layer, values, like)
            return {self._members[-1].instruction.value: value}
        latest: dict[str, Tensor] = {}
        for member in self._members:  # Only the latest value is kept, which spares the cache.
            latest = member.run(components, {**values, **latest}, like)
        return latest

    def run_apart(
        self, components: ComponentsByName, values: Mapping[str, Tensor], like: Tensor
    ) -> dict[str, Tensor]:
        """Run the members one after another, and return the value of each."""
        results: dict[str, Tensor] = {}
        for member in self._members:
            results |= member.run(components, {**values, **results}, like)
        return results

    def _run_fused(
        self,
        fused: Callable[..., Tensor],
        layer: Sequence[Any],
        values: Mapping[str, Tensor],
        like: Tensor,
    ) -> Tensor:
        relu, norm, *followers = layer
        inputs = join(self._members[0].read(values, like))
        mask = None
        if followers and followers[0].is_random:
            dropout = followers[0]
            mask = dropout.masks(inputs, 1)[0]
        bypass = self._bypass.read(values, like) if self._bypass else None
        return fused(inputs, relu, norm, mask, bypass, self._bypass_scale)


def _fused_function(
    layer: Sequence[Any], tensors: Sequence[Tensor]
) -> Callable[..., Tensor] | None:
    """Return what can compute a layer's components as one, on these inputs, at present."""
    relu, norm, *_ = layer
    if not norm.training or norm.options.test_mode or any(member.has_hooks for member in layer):
        return None
    # The imports are here, so that a command that only evaluates waits for no compiler to load.
    if can_use_kernels(norm.mean, *tensors):
        from nnetbuild.nnet.components import rectified_norm_on_gpu as on_gpu

        return on_gpu.rectified_norm if on_gpu.suits(relu, norm) else None
    if suits_compiled_loops(norm.mean, *tensors):
        from nnetbuild.nnet.components.rectified_norm import rectified_norm

        return rectified_norm
    return None


def _can_overwrite(affine: Any, layer: Sequence[Any], tensors: Sequence[Tensor]) -> bool:
    """Whether a layer is only evaluated, on a CPU, and nothing can have kept its input."""
    _, norm, *followers = layer
    return (
        not torch.is_grad_enabled()
        and (norm.options.test_mode or not norm.training)
        and not any(member.is_random for member in followers)
        and not any(member.has_hooks for member in (affine, *layer))
        and all(tensor.dtype == norm.mean.dtype for tensor in tensors)
        and can_bypass_torch(*tensors)
    )


def _evaluate_in_place(
    inputs: Tensor,
    relu: RectifiedLinearComponent,
    norm: BatchNormComponent,
    mask: None,
    bypass: Piece | None,
    bypass_weight: float,
) -> Tensor:
    """Compute the layer in its input's memory, which the product has just left in the cache."""
    output = norm.with_stored_statistics(inputs.relu_(), out=inputs)
    return output.add_(join([bypass]), alpha=bypass_weight) if bypass else output


def _row_component(operation: Operation, components: ComponentsByName) -> Any:
    """Return the component that an operation applies to whole rows, or None if there is none."""
    if operation.instruction.action is not Action.ROWS:
        return None
    return component_of(operation.instruction.node, components)


def with_fused_layers(
    operations: Sequence[Runnable], components: ComponentsByName, held: Mapping[str, Frames]
) -> Iterator[Runnable]:
    """Yield the operations, with each run of them that forms such a layer made into one."""
    times_read = Counter(name for operation in operations for name in operation.sources)
    position = 0
    while position < len(operations):
        coming = operations[position : position + _MOST_MEMBERS]
        if members := _leading_layer(coming, components, times_read):
            before = operations[position - 1] if position else None
            product = _sole_product(before, members[0], components, times_read)
            yield FusedLayer(members, product, components, held)
            position += len(members)
        else:
            yield operations[position]
            position += 1


def _sole_product(
    before: Runnable | None,
    relu: Operation,
    components: ComponentsByName,
    times_read: Mapping[str, int],
) -> Operation | None:
    """Return the operation before a ReLU, if that is affine, and is read by the ReLU alone."""
    if isinstance(before, Operation) and type(_row_component(before, components)) in _AFFINE_TYPES:
        value = before.instruction.value
        if times_read[value] == 1 and _is_plain_sum(relu, value, 1):
            return before
    return None


def _leading_layer(
    coming: Sequence[Runnable], components: ComponentsByName, times_read: Mapping[str, int]
) -> list[Operation]:
    """Return the members of the layer that the operations begin with, or none."""
    members: list[Operation] = []
    kinds: list[type] = []
    for operation in coming:
        if not isinstance(operation, Operation):
            break
        component = _row_component(operation, components)
        if not _can_come_next(component, kinds):
            break
        if members:
            previous = members[-1].instruction.value
            num_terms = 2 if type(component) is NoOpComponent else 1
            if times_read[previous] != 1 or not _is_plain_sum(operation, previous, num_terms):
                break
        members.append(operation)
        kinds.append(type(component))
    return members if BatchNormComponent in kinds else []


def _can_come_next(component: Any, kinds: Sequence[type]) -> bool:
    """Whether a component can join a layer whose members so far have the types `kinds`."""
    kind = type(component)  # A subclass may compute something else.
    if not kinds:
        return kind is RectifiedLinearComponent
    if kinds[-1] is RectifiedLinearComponent:
        return kind is BatchNormComponent
    if kind is GeneralDropoutComponent:
        return kinds[-1] is BatchNormComponent and not component.options.time_period
    if kind is NoOpComponent:
        return kinds[-1] is not NoOpComponent and component.options.backprop_scale == 1
    return False


def _is_plain_sum(operation: Operation, value: str, num_terms: int) -> bool:
    """Whether an operation's input is a sum of `num_terms` terms, of which one is just `value`."""
    part, *further_parts = operation.instruction.parts
    if further_parts or part.choices or part.constant:
        return False
    return len(part.terms) == num_terms and Term(value) in part.terms
