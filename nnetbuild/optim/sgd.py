"""Kaldi's update: natural gradient, learning rate, L2, momentum and max-change, in that order."""

import logging
import math
from collections import Counter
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
from nnetbuild.optim.fisher import joint_norm
from nnetbuild.optim.max_change import limit_changes
from nnetbuild.optim.natural_gradient import BlockGradient, NaturalGradient
from nnetbuild.optim.orthonormal import constrain_orthonormal

log = logging.getLogger(__name__)

_CONSTRAINT_PERIOD = 4


@dataclass(frozen=True)
class _Owner:
    name: str
    component: TrainedComponent[Any]
    network: Network
    outer_factor: float  # The learning-rate factor of the composite that it is part of.


@dataclass
class _Change:
    """The proposed update of one component, or of one parameter that belongs to none."""

    name: str
    parameters: Sequence[Tensor]
    group: dict[str, Any]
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
            if not 0 <= value < (1 if name == "momentum" else math.inf):
                raise InputError(f"{name} cannot be {value}")
        super().__init__(net.parameters(), defaults)
        self.max_param_change = max_param_change
        self.natural_gradient = natural_gradient
        self.component_max_change = component_max_change
        self.max_skipped_steps = max_skipped_steps
        self._process_group = process_group
        self._accumulated: dict[Tensor, Tensor] = {}

        self.steps = self.skipped_steps = self.global_max_change_count = self._skipped_in_a_row = 0
        self.max_change_counts: Counter[str] = Counter()

        networks = [module for module in net.modules() if isinstance(module, Network)]
        self._owners = [owner for network in networks for owner in _owners_of(network)]
        self._names = {parameter: name for name, parameter in net.named_parameters()}
        from_rows = [
            owner.component
            for owner in self._owners
            for block in owner.component.parameter_blocks()
            if block.natural_gradient and block.natural_gradient.from_rows
        ]
        self._recorder = Recorder([*networks, *from_rows])
        _warn_of_unused_learning_rates(self._owners)

    def __getstate__(self) -> dict[str, Any]:
        """torch would copy only the state and the groups."""
        own = {k: v for k, v in vars(self).items() if "hook" not in k and not callable(v)}
        return super().__getstate__() | own

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._recorder.clear()

    def accumulate(self) -> None:
        """Add the gradient to the coming step, and clear it.

        Several backward passes add up without this too, but natural gradient then holds on to
        the activations of all of them.
        """
        with torch.no_grad():
            for change in self._propose()[0]:
                self._accumulated |= change.deltas
        self.zero_grad()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            changes, natural_gradient = self._propose()
            self._recorder.clear()
            self._accumulated.clear()
            if (changes := self._combined(changes)) and self._apply(changes):
                natural_gradient.learn()
        return loss

    def _propose(self) -> tuple[list[_Change], NaturalGradient]:
        groups = {p: group for group in self.param_groups for p in group["params"]}
        changes, proposals = [], []
        for owner in self._owners:
            parameters = list(owner.component.parameters())
            group, *_ = [groups.pop(parameter) for parameter in parameters]
            changes.append(_Change(owner.name, parameters, group, owner.component))
            if any(parameter.grad is not None for parameter in parameters):
                proposals += [(changes[-1], *found) for found in self._gradients_of(owner, group)]
        gradients = [gradient for _, gradient, _ in proposals] if self.natural_gradient else []
        natural_gradient = NaturalGradient(gradients, self._recorder)
        for change, gradient, decay in proposals:
            gradient.matrix *= gradient.scale
            for parameter, delta in zip(gradient.parameters, gradient.by_parameter, strict=True):
                if parameter.grad is not None:
                    change.deltas[parameter] = (
                        delta.add_(parameter, alpha=decay) if decay else delta
                    )
        for parameter, group in groups.items():
            changes.append(_Change(self._names.get(parameter, "a parameter"), [parameter], group))
            if parameter.grad is not None:
                changes[-1].deltas[parameter] = parameter.grad * group["lr"]
        for change in changes if self._accumulated else ():
            for parameter in change.parameters:
                if (earlier := self._accumulated.get(parameter)) is not None:
                    change.deltas[parameter] = earlier + change.deltas.get(parameter, 0)
        return changes, natural_gradient

    def _combined(self, changes: list[_Change]) -> list[_Change]:
        """With the other processes' deltas and with momentum. Those that are empty are dropped."""
        if self._process_group is not None:
            owners = {p: change for change in changes for p in change.parameters if p.requires_grad}
            counts = next(iter(owners)).new_tensor([p in c.deltas for p, c in owners.items()])
            totals = [
                c.deltas[p] if p in c.deltas else torch.zeros_like(p) for p, c in owners.items()
            ]
            add_over_workers([*totals, counts], self._process_group)
            for parameter, total, count in zip(owners, totals, counts.tolist(), strict=True):
                if count:
                    owners[parameter].deltas[parameter] = total
        for change in changes:
            for parameter, delta in change.deltas.items():
                if (velocity := self.state[parameter].get("velocity")) is not None:
                    delta.add_(velocity, alpha=change.group["momentum"])
        return [change for change in changes if change.deltas]

    def _gradients_of(
        self, owner: _Owner, group: dict[str, Any]
    ) -> Iterator[tuple[BlockGradient, float]]:
        """Each with the share of its parameters that L2 takes away."""
        component, options = owner.component, owner.component.options
        rate = group["lr"] * options.learning_rate_factor * owner.outer_factor
        sequences = self._recorder.sequences[owner.network]
        decay = 2 * rate * options.l2_regularize * group["l2_regularize_factor"] * sequences
        for block in component.parameter_blocks():
            parameters = [component.get_parameter(name) for name in block.names]
            yield (
                BlockGradient(component, block, parameters, self.state[parameters[0]], rate),
                decay,
            )

    def _apply(self, changes: list[_Change]) -> bool:
        """Returns whether the update was finite. The host waits only once it is under way."""
        norms = torch.stack([joint_norm(list(change.deltas.values())) for change in changes])
        shares = [1 - change.group["momentum"] for change in changes]
        limits = [
            change.component.options.max_change if change.component else 0 for change in changes
        ]
        limits = limits if self.component_max_change else [0] * len(changes)
        verdict = limit_changes(norms, shares, limits, self.max_param_change)
        for change, factor in zip(changes, verdict.factors, strict=True):
            for parameter, delta in change.deltas.items():
                parameter.addcmul_(delta.nan_to_num_(0, 0, 0), factor, value=-1)

        is_finite, is_limited, is_globally_limited = verdict.read()
        self.steps += 1
        if not all(is_finite):
            self._skip(changes[is_finite.index(False)].name)
            return False
        self._skipped_in_a_row = 0
        self.global_max_change_count += is_globally_limited
        for change, limited in zip(changes, is_limited, strict=True):
            self.max_change_counts[change.name] += limited
            for parameter, delta in change.deltas.items():
                self.state[parameter].pop("velocity", None)
                if change.group["momentum"]:
                    self.state[parameter]["velocity"] = delta.contiguous()
            part = change.component
            if part and part.orthonormal_constraint and self.steps % _CONSTRAINT_PERIOD == 0:
                constrain_orthonormal(part.get_parameter("weight"), part.orthonormal_constraint)
        return True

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


def _owners_of(network: Network) -> Iterator[_Owner]:
    """Trained components, in the order that data flows through them."""
    used = [node.component for node in network.graph.order if isinstance(node, ComponentNode)]
    for name in dict.fromkeys([*used, *network.components]):
        whole = network.components[name]
        factor = whole.options.learning_rate_factor if isinstance(whole, CompositeComponent) else 1
        for part in whole.modules():
            if isinstance(part, TrainedComponent) and part.parameter_blocks():
                yield _Owner(name, part, network, factor)


def _warn_of_unused_learning_rates(owners: Sequence[_Owner]) -> None:
    options = [o.component.options for o in owners if o.component.options.learning_rate_factor]
    stored = {f"{option.learning_rate:.3e}" for option in options}
    underlying = {f"{option.learning_rate / option.learning_rate_factor:.3e}" for option in options}
    if len(stored) > 1 and len(underlying) > 1:
        log.warning(
            "the components have different learning-rate= values, which the optimizer's rate "
            "replaces, as in Kaldi's recipes; use learning-rate-factor= to keep a difference"
        )
