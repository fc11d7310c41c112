"""Kaldi's update: natural gradient, learning rate, L2, momentum and max-change, in that order."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nnetbuild.errors import DivergenceError, InputError
from nnetbuild.nnet.components.updatable import NaturalGradientOptions, UpdatableComponent
from nnetbuild.nnet.network import Network
from nnetbuild.nnet.nodes import ComponentNode
from nnetbuild.nnet.recorder import Recorder
from nnetbuild.optim.fisher import Preconditioner, squared_norm
from nnetbuild.optim.orthonormal import constrain_orthonormal

log = logging.getLogger(__name__)

_CONSTRAINT_PERIOD = 4
_SIDES = ("input_fisher", "output_fisher")


@dataclass(frozen=True)
class _Owner:
    name: str
    component: UpdatableComponent[Any]
    network: Network


@dataclass
class _Change:
    """The proposed update of one component, or of one parameter that belongs to none."""

    name: str
    parameters: list[Tensor]
    deltas: list[Tensor]  # To be subtracted, before momentum's (1 - momentum) and max-change.
    group: dict[str, Any]
    component: UpdatableComponent[Any] | None = None
    preconditioners: Sequence[Preconditioner] = ()


class NaturalGradientSGD(torch.optim.Optimizer):
    """The update of Kaldi's `nnet3-train`, for a loss that is summed over frames.

    `net` is a network, or any module that contains networks. Each component's own options
    (`max-change`, `learning-rate-factor`, `l2-regularize`, the natural-gradient settings) apply.
    Parameters outside a network get plain gradient descent under the global limit.

    An update that is not finite is skipped, and leaves the Fisher estimates as they were.
    `max_skipped_steps` of those in a row raise `DivergenceError`.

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
    ) -> None:
        if not isinstance(net, nn.Module):
            raise InputError("NaturalGradientSGD takes the network itself, not its parameters()")
        defaults = {"lr": lr, "momentum": momentum, "l2_regularize_factor": l2_regularize_factor}
        for name, value in {**defaults, "max_param_change": max_param_change}.items():
            if not 0 <= value < (1 if name == "momentum" else math.inf):
                raise InputError(f"{name} cannot be {value}")
        super().__init__(net.parameters(), defaults)
        self.max_param_change = max_param_change
        self.natural_gradient = natural_gradient
        self.component_max_change = component_max_change
        self.max_skipped_steps = max_skipped_steps

        self.steps = self.skipped_steps = self.global_max_change_count = self._skipped_in_a_row = 0
        self.max_change_counts: Counter[str] = Counter()

        networks = [module for module in net.modules() if isinstance(module, Network)]
        self._owners = [owner for network in networks for owner in _owners_of(network)]
        self._names = {parameter: name for name, parameter in net.named_parameters()}
        from_rows = [
            owner.component
            for owner in self._owners
            if (options := owner.component.natural_gradient()) and options.from_rows
        ]
        self._recorder = Recorder([*networks, *from_rows])
        _warn_of_unused_learning_rates(self._owners)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._recorder.clear()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            changes = self._propose()
            self._recorder.clear()
            if changes:
                self._apply(changes)
        return loss

    def _propose(self) -> list[_Change]:
        groups = {p: group for group in self.param_groups for p in group["params"]}
        changes = []
        for owner in self._owners:
            parameters = list(owner.component.parameters())
            group, *_ = [groups.pop(parameter) for parameter in parameters]
            if any(parameter.grad is not None for parameter in parameters):
                changes.append(self._component_change(owner, group))
        for parameter, group in groups.items():
            if parameter.grad is not None:
                name = self._names.get(parameter, "a parameter")
                changes.append(_Change(name, [parameter], [parameter.grad * group["lr"]], group))
        for change in changes:
            for parameter, delta in zip(change.parameters, change.deltas, strict=True):
                if (velocity := self.state[parameter].get("velocity")) is not None:
                    delta.add_(velocity, alpha=change.group["momentum"])
        return changes

    def _component_change(self, owner: _Owner, group: dict[str, Any]) -> _Change:
        component, options = owner.component, owner.component.options
        both = list(component.parameters())
        gradient = torch.column_stack(
            [torch.zeros_like(p) if p.grad is None else p.grad for p in both]
        )
        rate = group["lr"] * options.learning_rate_factor
        scale: Tensor | float = rate
        preconditioners = []
        if self.natural_gradient and rate and (fisher := component.natural_gradient()):
            preconditioners = self._precondition(component, fisher, gradient)
            for preconditioner in preconditioners:
                scale = scale * preconditioner.scale()
        gradient *= scale

        sequences = self._recorder.sequences[owner.network]
        decay = 2 * rate * options.l2_regularize * group["l2_regularize_factor"] * sequences
        change = _Change(owner.name, [], [], group, component, preconditioners)
        deltas = gradient[:, : component.weight.shape[1]], gradient[:, -1]
        for parameter, delta in zip(both, deltas, strict=False):
            if parameter.grad is not None:
                change.parameters.append(parameter)
                change.deltas.append(delta.add_(parameter, alpha=decay) if decay else delta)
        return change

    def _precondition(
        self, component: UpdatableComponent[Any], options: NaturalGradientOptions, gradient: Tensor
    ) -> list[Preconditioner]:
        """Precondition `gradient` in place, on the input side and then the output side."""
        rows = self._recorder.rows[component]
        if options.from_rows and not rows:  # The gradient did not come through the layer.
            return []
        input_state, output_state = (self.state[component.weight].get(s, {}) for s in _SIDES)
        inputs = [list(part.inputs) for part in rows]
        if component.bias is not None:
            for blocks in inputs:
                blocks.append(gradient.new_ones(len(blocks[0]), 1))
        first = Preconditioner(options.input, input_state, inputs or [[gradient.clone()]])
        first.apply(gradient)
        derivatives = [[part.derivative] for part in rows]
        second = Preconditioner(options.output, output_state, derivatives or [[gradient.T.clone()]])
        second.apply(gradient.T)
        return [first, second]

    def _apply(self, changes: list[_Change]) -> None:
        squares = [torch.stack(list(map(squared_norm, c.deltas))).sum() for c in changes]
        norms = [
            (1 - change.group["momentum"]) * math.sqrt(square)
            for change, square in zip(changes, torch.stack(squares).tolist(), strict=True)
        ]
        self.steps += 1
        bad = [c.name for c, norm in zip(changes, norms, strict=True) if not math.isfinite(norm)]
        if bad:
            self._skip(bad[0])
            return
        self._skipped_in_a_row = 0
        for change, factor in zip(changes, self._limit(changes, norms), strict=True):
            momentum = change.group["momentum"]
            for parameter, delta in zip(change.parameters, change.deltas, strict=True):
                parameter.sub_(delta, alpha=factor * (1 - momentum))
                self.state[parameter].pop("velocity", None)
                if momentum:
                    self.state[parameter]["velocity"] = delta.contiguous()
            if component := change.component:
                for side, preconditioner in zip(_SIDES, change.preconditioners, strict=False):
                    self.state[component.weight][side] = preconditioner.next_estimate()
                if component.orthonormal_constraint and self.steps % _CONSTRAINT_PERIOD == 0:
                    constrain_orthonormal(component.weight, component.orthonormal_constraint)

    def _limit(self, changes: list[_Change], norms: list[float]) -> list[float]:
        """The factors that keep each change within its max-change, and all within the global."""
        factors = []
        for change, norm in zip(changes, norms, strict=True):
            limit = change.component.options.max_change if change.component else 0
            limited = self.component_max_change and 0 < limit < norm
            self.max_change_counts[change.name] += limited
            factors.append(limit / norm if limited else 1.0)
        total = math.hypot(*(factor * norm for factor, norm in zip(factors, norms, strict=True)))
        if 0 < self.max_param_change < total:
            self.global_max_change_count += 1
            return [factor * self.max_param_change / total for factor in factors]
        return factors

    def _skip(self, component: str) -> None:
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
        counts = {
            "steps": self.steps,
            "skipped_steps": self.skipped_steps,
            "_skipped_in_a_row": self._skipped_in_a_row,
            "global_max_change_count": self.global_max_change_count,
            "max_change_counts": dict(self.max_change_counts),
        }
        return super().state_dict() | {"counts": counts}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # torch would round the double-precision estimates to the parameters' precision.
        super().load_state_dict({"state": {}, "param_groups": state_dict["param_groups"]})
        parameters = [p for group in self.param_groups for p in group["params"]]
        for index, state in state_dict["state"].items():
            self.state[parameters[index]] = _copied_to(state, parameters[index].device)
        counts = state_dict["counts"]
        vars(self).update(counts, max_change_counts=Counter(counts["max_change_counts"]))


def _copied_to(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {key: _copied_to(item, device) for key, item in value.items()}
    return value.to(device, copy=True) if isinstance(value, Tensor) else value


def _owners_of(network: Network) -> list[_Owner]:
    """Updatable components, in the order that data flows through them."""
    used = [node.component for node in network.graph.order if isinstance(node, ComponentNode)]
    return [
        _Owner(name, component, network)
        for name in dict.fromkeys([*used, *network.components])
        if isinstance(component := network.components[name], UpdatableComponent)
    ]


def _warn_of_unused_learning_rates(owners: Sequence[_Owner]) -> None:
    options = [o.component.options for o in owners if o.component.options.learning_rate_factor]
    stored = {f"{option.learning_rate:.3e}" for option in options}
    underlying = {f"{option.learning_rate / option.learning_rate_factor:.3e}" for option in options}
    if len(stored) > 1 and len(underlying) > 1:
        log.warning(
            "the components have different learning-rate= values, which the optimizer's rate "
            "replaces, as in Kaldi's recipes; use learning-rate-factor= to keep a difference"
        )
