"""Kaldi's update: natural gradient, learning rate, L2, momentum and max-change, in that order.

For each parameter W, with G its gradient after natural gradient, a step computes

    delta = rate * (G + 2 * l2 * sequences * W) + momentum * (the previous step's delta)
    W <- W - (max-change's factor) * (1 - momentum) * delta

The rate includes the component's learning-rate-factor, and `sequences` counts the minibatch's.
"""

import inspect
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from nnetbuild.errors import DivergenceError, InputError
from nnetbuild.nnet.components.composite import CompositeComponent
from nnetbuild.nnet.components.updatable import TrainedComponent
from nnetbuild.nnet.graph.nodes import ComponentNode
from nnetbuild.nnet.network import Network
from nnetbuild.nnet.recorder import Recorder
from nnetbuild.optim.combining import add_over_workers
from nnetbuild.optim.gradient_stack import Block, GradientStack
from nnetbuild.optim.grouping import grouped
from nnetbuild.optim.max_change import limit_changes
from nnetbuild.optim.natural_gradient import NaturalGradient
from nnetbuild.optim.norms import SumsOfSquares
from nnetbuild.optim.orthonormal import constrain_orthonormal

log = logging.getLogger(__name__)

_CONSTRAINT_PERIOD = 4  # Steps between two applications of the orthonormal constraint.


@dataclass(frozen=True)
class _Owner:
    """A component that has parameters, and where it stands. Pickled optimizers hold these."""

    name: str  # Its name in the network, or that of the composite that it is part of.
    component: TrainedComponent[Any]
    network: Network
    outer_factor: float  # The learning-rate factor of the composite that it is part of.


@dataclass
class _Change:
    """The proposed update of one component, or of one parameter that belongs to none."""

    name: str
    parameters: Sequence[Tensor]
    group: dict[str, Any]  # The optimizer's parameter group that holds them.
    component: TrainedComponent[Any] | None = None
    # To be subtracted from the parameters, before momentum's (1 - momentum) and max-change.
    deltas: dict[Tensor, Tensor] = field(default_factory=dict)


class NaturalGradientSGD(torch.optim.Optimizer):
    """The update of Kaldi's `nnet3-train`, for a loss that is summed over frames.

    `net` is a network, or any module that contains networks. Each component's own options
    (`max-change`, `learning-rate-factor`, `l2-regularize`, the natural-gradient settings) apply.
    Parameters outside a network get plain gradient descent under the global limit.

    An update that is not finite is skipped, and leaves the Fisher estimates as they were.
    `max_skipped_steps` of those in a row raise `DivergenceError`.

    With a `process_group` of `torch.distributed`, each process applies natural gradient to its
    own gradient, and the limits apply to the sum of all. Do not wrap `net` in
    `DistributedDataParallel`, and start every process from the same parameters.

    `steps`, `skipped_steps`, `max_change_counts` (by component) and `global_max_change_count`
    say how often each safeguard has acted.
    """

    def __init__(
        self,
        net: nn.Module,
        lr: float = 0.001,
        max_param_change: float = 2.0,
        *,
        momentum: float = 0.0,
        l2_regularize_factor: float = 1.0,
        natural_gradient: bool = True,
        component_max_change: bool = True,
        max_skipped_steps: int = 10,
        process_group: Any = None,
    ) -> None:
        if not isinstance(net, nn.Module):
            raise InputError("NaturalGradientSGD takes the network itself, not its parameters()")
        defaults = {"lr": lr, "momentum": momentum, "l2_regularize_factor": l2_regularize_factor}
        for name, value in {**defaults, "max_param_change": max_param_change}.items():
            limit = 1 if name == "momentum" else math.inf
            if not 0 <= value < limit:
                raise InputError(f"{name} cannot be {value}")
        super().__init__(net.parameters(), defaults)
        self.max_param_change = max_param_change
        self.natural_gradient = natural_gradient
        self.component_max_change = component_max_change
        self.max_skipped_steps = max_skipped_steps
        self._process_group = process_group
        self._accumulated: dict[Tensor, Tensor] = {}

        self.steps = 0
        self.skipped_steps = 0
        self.global_max_change_count = 0
        self._skipped_in_a_row = 0
        self.max_change_counts: Counter[str] = Counter()

        networks = [module for module in net.modules() if isinstance(module, Network)]
        self._owners = [owner for network in networks for owner in _owners_of(network)]
        self._names: dict[Tensor, str] = {
            parameter: name for name, parameter in net.named_parameters()
        }
        self._recorder = Recorder([*networks, *_components_needing_rows(self._owners)])
        _warn_of_unused_learning_rates(self._owners)

    def __getstate__(self) -> dict[str, Any]:
        """Return what a copy or a pickle holds. torch would keep only the state and the groups."""
        attributes = {
            name: value
            for name, value in vars(self).items()
            if "hook" not in name and not callable(value)
        }
        return super().__getstate__() | attributes

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, with settings of their own."""
        _without_dynamo(torch.optim.Optimizer.add_param_group)(self, param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, and the rows that were recorded for natural gradient."""
        _without_dynamo(torch.optim.Optimizer.zero_grad)(self, set_to_none)
        self._recorder.clear()

    def accumulate(self) -> None:
        """Add the gradient to the coming step, and clear it.

        Several backward passes add up without this too, but natural gradient then holds on to
        the activations of all of them.
        """
        with torch.no_grad():
            for change in self._propose(NaturalGradient(self._recorder)):
                self._accumulated |= change.deltas
        self.zero_grad()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. A `closure` is called first, and the loss it gives is returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            natural_gradient = NaturalGradient(self._recorder)
            changes = self._propose(natural_gradient)
            self._recorder.clear()
            self._accumulated.clear()
            if self._process_group is not None:
                _add_other_workers_deltas(changes, self._process_group)
            changes = [change for change in changes if change.deltas]
            if changes:
                self._add_momentum(changes)
                self._take_step(changes, natural_gradient)
        return loss

    def _propose(self, natural_gradient: NaturalGradient) -> list[_Change]:
        """Return the changes that this process's gradients ask for. Some may have no deltas."""
        unclaimed = {
            parameter: group for group in self.param_groups for parameter in group["params"]
        }
        changes = []
        blocks: list[Block] = []
        for owner in self._owners:
            parameters = list(owner.component.parameters())
            groups = [unclaimed.pop(parameter) for parameter in parameters]
            change = _Change(owner.name, parameters, groups[0], owner.component)
            changes.append(change)
            if any(parameter.grad is not None for parameter in parameters):
                blocks += self._blocks_of(owner, change.group, natural_gradient)

        stacks = [GradientStack(alike) for alike in grouped(blocks, key=lambda block: block.kind)]
        natural_gradient.precondition(stacks)
        deltas = dict(pair for stack in stacks for pair in stack.deltas())
        for change in changes:
            change.deltas = {each: deltas[each] for each in change.parameters if each in deltas}

        changes += [self._plain_change(parameter, group) for parameter, group in unclaimed.items()]
        if self._accumulated:
            self._add_accumulated(changes)
        return changes

    def _blocks_of(
        self, owner: _Owner, group: dict[str, Any], natural_gradient: NaturalGradient
    ) -> Iterator[Block]:
        """Yield each of the component's parameter blocks."""
        component = owner.component
        options = component.options
        rate = group["lr"] * options.learning_rate_factor * owner.outer_factor
        sequences = self._recorder.sequences[owner.network]
        decay = 2 * rate * options.l2_regularize * group["l2_regularize_factor"] * sequences
        for block in component.parameter_blocks():
            parameters = [component.get_parameter(name) for name in block.names]
            if not (self.natural_gradient and rate):
                block = block._replace(natural_gradient=None)
            input_rows, output_rows = natural_gradient.rows_of(component, block)
            yield Block(
                parameters=parameters,
                state=self.state[parameters[0]],
                rate=rate,
                decay=decay,
                natural_gradient=block.natural_gradient,
                input_rows=input_rows,
                output_rows=output_rows,
            )

    def _plain_change(self, parameter: Tensor, group: dict[str, Any]) -> _Change:
        """Return plain gradient descent's change to a parameter outside any component."""
        change = _Change(self._names.get(parameter, "a parameter"), [parameter], group)
        if parameter.grad is not None:
            change.deltas[parameter] = parameter.grad * group["lr"]
        return change

    def _add_accumulated(self, changes: Sequence[_Change]) -> None:
        for change in changes:
            for parameter in change.parameters:
                earlier = self._accumulated.get(parameter)
                if earlier is not None:
                    change.deltas[parameter] = earlier + change.deltas.get(parameter, 0)

    def _add_momentum(self, changes: Sequence[_Change]) -> None:
        for change in changes:
            for parameter, delta in change.deltas.items():
                velocity = self.state[parameter].get("velocity")
                if velocity is not None:
                    delta.add_(velocity, alpha=change.group["momentum"])

    def _take_step(self, changes: Sequence[_Change], natural_gradient: NaturalGradient) -> None:
        """Apply the changes and update what later steps build on, unless one is not finite."""
        squares = SumsOfSquares()
        for change in changes:
            squares.add(list(change.deltas.values()))
        norms = [math.sqrt(square) for square in squares.result().tolist()]  # The one wait.
        self.steps += 1
        for change, norm in zip(changes, norms, strict=True):
            if not math.isfinite(norm):
                self._count_skipped_step(change.name)
                return
        self._skipped_in_a_row = 0
        self._apply_within_limits(changes, norms)
        for change in changes:
            self._keep_velocities(change)
        if self.steps % _CONSTRAINT_PERIOD == 0:
            _constrain([change.component for change in changes if change.component])
        natural_gradient.update_estimates()

    def _apply_within_limits(self, changes: Sequence[_Change], norms: Sequence[float]) -> None:
        """Subtract the deltas, which have these norms, as far as max-change allows."""
        shares = [1 - change.group["momentum"] for change in changes]
        verdict = limit_changes(
            norms=[share * norm for share, norm in zip(shares, norms, strict=True)],
            limits=[self._max_change_of(change) for change in changes],
            global_limit=self.max_param_change,
        )
        self.global_max_change_count += verdict.is_globally_limited
        by_factor: dict[float, dict[Tensor, Tensor]] = defaultdict(dict)
        for index, change in enumerate(changes):
            self.max_change_counts[change.name] += verdict.is_limited[index]
            by_factor[shares[index] * verdict.factors[index]] |= change.deltas
        for factor, deltas in by_factor.items():
            torch._foreach_sub_(list(deltas), list(deltas.values()), alpha=factor)

    def _max_change_of(self, change: _Change) -> float:
        """Return the change's own limit, or 0 for none."""
        if change.component and self.component_max_change:
            limit: float = change.component.options.max_change
            return limit
        return 0

    def _keep_velocities(self, change: _Change) -> None:
        for parameter, delta in change.deltas.items():
            self.state[parameter].pop("velocity", None)
            if change.group["momentum"]:
                self.state[parameter]["velocity"] = delta.clone()  # It is part of a stack.

    def _count_skipped_step(self, component: str) -> None:
        """Drop the momentum, and warn or give up, naming the first `component` that went wrong."""
        self.skipped_steps += 1
        self._skipped_in_a_row += 1
        for state in self.state.values():
            state.pop("velocity", None)
        if self._skipped_in_a_row >= self.max_skipped_steps:
            raise DivergenceError(
                f"training diverged: {self._skipped_in_a_row} updates in a row were not finite, "
                f"and none was applied. The first component that went wrong is '{component}'. "
                "Lower the learning rate, or set or lower max-change and max_param_change",
                component,
            )
        log.warning("skipped an update that was not finite, first in '%s'", component)

    def state_dict(self) -> dict[str, Any]:
        """Return the Fisher estimates, the momentum, the parameter groups and the counts."""
        counts = {
            "steps": self.steps,
            "skipped_steps": self.skipped_steps,
            "_skipped_in_a_row": self._skipped_in_a_row,
            "global_max_change_count": self.global_max_change_count,
            "max_change_counts": dict(self.max_change_counts),
        }
        state: dict[str, Any] = _without_dynamo(torch.optim.Optimizer.state_dict)(self)
        return state | {"counts": counts}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a copy of what `state_dict` gave."""
        # torch would round the double-precision estimates to the parameters' precision.
        groups = {"state": {}, "param_groups": state_dict["param_groups"]}
        _without_dynamo(torch.optim.Optimizer.load_state_dict)(self, groups)
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        for index, state in state_dict["state"].items():
            self.state[parameters[index]] = _copied_to(state, parameters[index].device)
        counts = state_dict["counts"]
        vars(self).update(counts, max_change_counts=Counter(counts["max_change_counts"]))


def _without_dynamo(method: Callable[..., Any]) -> Any:
    """Return one of torch's methods less its guard against compiling, which is slow to import."""
    return inspect.unwrap(method)


def _add_other_workers_deltas(changes: Sequence[_Change], process_group: Any) -> None:
    """Replace each delta by its sum over the workers, which need not all have one."""
    change_of = {
        parameter: change
        for change in changes
        for parameter in change.parameters
        if parameter.requires_grad
    }
    has_delta = []
    totals = []
    for parameter, change in change_of.items():
        delta = change.deltas.get(parameter)
        has_delta.append(delta is not None)
        totals.append(torch.zeros_like(parameter) if delta is None else delta)
    contributors = totals[0].new_tensor(has_delta)
    add_over_workers([*totals, contributors], process_group)
    for parameter, total, count in zip(change_of, totals, contributors.tolist(), strict=True):
        if count:
            change_of[parameter].deltas[parameter] = total


def _constrain(components: Sequence[TrainedComponent[Any]]) -> None:
    """Apply the orthonormal constraints of those that have one."""
    scales = {
        component.get_parameter("weight"): component.orthonormal_constraint
        for component in components
        if component.orthonormal_constraint
    }
    for alike in grouped(scales, key=lambda weight: (weight.shape, weight.dtype, scales[weight])):
        constrain_orthonormal(alike, scales[alike[0]])


def _copied_to(value: Any, device: torch.device) -> Any:
    """Return a copy of a tensor, or of nested dicts that hold tensors, on `device`."""
    if isinstance(value, dict):
        return {key: _copied_to(item, device) for key, item in value.items()}
    return value.to(device, copy=True) if isinstance(value, Tensor) else value


def _owners_of(network: Network) -> Iterator[_Owner]:
    """Yield the trained components, in the order that data flows through them."""
    used = [node.component for node in network.graph.order if isinstance(node, ComponentNode)]
    for name in dict.fromkeys([*used, *network.components]):
        component = network.components[name]
        is_composite = isinstance(component, CompositeComponent)
        outer_factor = component.options.learning_rate_factor if is_composite else 1
        for part in component.modules():
            if isinstance(part, TrainedComponent) and part.parameter_blocks():
                yield _Owner(name, part, network, outer_factor)


def _components_needing_rows(owners: Sequence[_Owner]) -> Iterator[nn.Module]:
    """Yield the components whose natural gradient is estimated from the minibatch's rows."""
    for owner in owners:
        for block in owner.component.parameter_blocks():
            if block.natural_gradient and block.natural_gradient.from_rows:
                yield owner.component


def _warn_of_unused_learning_rates(owners: Sequence[_Owner]) -> None:
    """Warn if the components' stored rates differ by more than their factors explain."""
    stored_rates = set()
    rates_before_factors = set()
    for owner in owners:
        options = owner.component.options
        if options.learning_rate_factor:  # As text, so that rounding makes no difference.
            stored_rates.add(f"{options.learning_rate:.3e}")
            rates_before_factors.add(f"{options.learning_rate / options.learning_rate_factor:.3e}")
    if len(stored_rates) > 1 and len(rates_before_factors) > 1:
        log.warning(
            "the components have different learning-rate= values, which the optimizer's rate "
            "replaces, as in Kaldi's recipes; use learning-rate-factor= to keep a difference"
        )
