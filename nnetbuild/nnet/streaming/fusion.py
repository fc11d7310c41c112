"""Finding the affine maps and convolutions that can do their ReLU, batch norm and bypass too."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch

from nnetbuild.arrays import Array
from nnetbuild.native.packed_layer import Finish
from nnetbuild.native.product import is_native_code_wanted
from nnetbuild.nnet.components.base import Component
from nnetbuild.nnet.components.batch_norm import BatchNormComponent
from nnetbuild.nnet.components.nonlinear import RectifiedLinearComponent
from nnetbuild.nnet.components.time_height_convolution import TimeHeightConvolutionComponent
from nnetbuild.nnet.frames import Piece
from nnetbuild.nnet.graph.nodes import ComponentsByName, component_of
from nnetbuild.nnet.plan.lowering import Action
from nnetbuild.nnet.streaming.schedule import Addend, Schedule, Task


class Layer(NamedTuple):
    """An affine task, with those after it that it does too. It computes the last one's `value`."""

    task: Task
    value: str
    weight: Array
    finish: Finish
    bypass: Addend | None = None
    is_linear: bool = True  # Whether nothing but the bias has been put into the finish.
    # If it is one, the weight and the finish are those of one height, and have no bypass.
    convolution: TimeHeightConvolutionComponent | None = None


def fused_groups(schedule: Schedule, components: ComponentsByName) -> list[list[Task | Layer]]:
    """Return the schedule's groups, with each affine map as a layer that does all that it can."""
    readers = Counter(
        source for group in schedule.groups for task in group for source, _ in task.reads()
    )
    groups: dict[str, list[Task | Layer]] = {}  # By the value of the first member.
    for group in schedule.groups:
        members = [_as_layer(task, components) or task for task in group]
        task, *_ = members
        if isinstance(task, Task) and not task.instruction.recurrence:
            for source, _ in task.reads():
                earlier, *_ = groups.get(source, [None])
                if readers[source] > 1 or not isinstance(earlier, Layer):
                    continue
                if longer := _extended(earlier, task, components):
                    del groups[source]
                    members = [longer]
                    break
        groups[members[0].value] = members
    return list(groups.values())


def _as_layer(task: Task, components: ComponentsByName) -> Layer | None:
    if task.instruction.action not in (Action.ROWS, Action.HOISTED) or not is_native_code_wanted():
        return None
    component = component_of(task.instruction.node, components)
    if isinstance(component, TimeHeightConvolutionComponent):
        filters = component.filters().detach().flatten(1).numpy()
        finish = Finish(bias=component.bias.detach().numpy())
        return Layer(task, task.value, filters, finish, convolution=component)
    affine_map = component.affine_map() if component else None
    if affine_map is None:
        return None
    weight, bias = affine_map
    finish = Finish() if bias is None else Finish(bias=bias.detach().numpy())
    return Layer(task, task.value, weight.detach().numpy(), finish)


def _extended(layer: Layer, task: Task, components: ComponentsByName) -> Layer | None:
    """Return a layer that also does a task which reads it, if there is one."""
    action = task.instruction.action
    is_open = layer.bypass is None and not layer.task.instruction.recurrence
    if not is_open or len(task.parts) != 1 or action not in (Action.ROWS, Action.COPY):
        return None
    others = [addend for addend in task.parts[0] if addend != Addend(layer.value, 0, 1.0)]
    if len(others) == len(task.parts[0]) or len(others) > 1:
        return None
    component = component_of(task.instruction.node, components) if action is Action.ROWS else None
    finish = layer.finish
    longer = layer._replace(value=task.value)
    if component is None or _is_identity(component):
        if not others:
            return longer
        if others[0].is_plain and not layer.convolution:
            finish = finish._replace(bypass_scale=others[0].scale)
            return longer._replace(finish=finish, bypass=others[0])
    elif not others and isinstance(component, BatchNormComponent):
        blocks = component.stored_transform()
        columns = len(layer.weight)
        if columns % blocks[0].numel():  # It treats a convolution's heights differently.
            return None
        scale, offset = (np.resize(block.numpy(), columns) for block in blocks)
        finish = finish._replace(scale=finish.scale * scale, offset=finish.offset * scale + offset)
        return longer._replace(finish=finish, is_linear=False)
    elif not others and layer.is_linear and isinstance(component, RectifiedLinearComponent):
        return longer._replace(finish=finish._replace(floor=0.0), is_linear=False)
    return None


def _is_identity(component: Component[Any]) -> bool:
    """Whether it hands back the very tensor that it is given, as dropout does outside training."""
    rows = torch.zeros(1, 1, component.input_dim)
    return not component.splice() and component.forward_at([Piece(rows)], range(1)) is rows
