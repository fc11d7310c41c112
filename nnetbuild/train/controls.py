"""What training imposes on components for its own duration: freezing, and dropout's schedule."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from nnetbuild.errors import InputError, some_of
from nnetbuild.nnet.components.batch_norm import BatchNormComponent
from nnetbuild.nnet.edit.directives import select
from nnetbuild.nnet.edit.draft import having_option, upstream
from nnetbuild.nnet.graph.nodes import ComponentNode
from nnetbuild.nnet.network import Network
from nnetbuild.train.dropout_schedule import Curve, parse_schedule
from nnetbuild.train.settings import TrainSettings

log = logging.getLogger(__name__)


class Controls:
    """Freezes the components that the settings name, and sets the dropout of others.

    Make it before loading a checkpoint, which would give every batch norm statistics.
    """

    def __init__(self, network: Network, settings: TrainSettings) -> None:
        self._components = network.components
        self._curves = self._dropout_curves(settings.dropout_schedule)
        self._held_norms: list[BatchNormComponent] = []  # Those that only freezing holds still.
        self._freeze(settings.freeze)
        if not _can_learn(network):
            raise InputError(
                "freeze leaves nothing to train"
                if settings.freeze
                else "the network has no parameters to train"
            )

    def _dropout_curves(self, schedule: str) -> dict[str, Curve]:
        dropouts = having_option(self._components, "dropout_proportion")
        curves = {}
        for pattern, curve in parse_schedule(schedule):
            for name in select(pattern, dropouts, "dropout component", "dropout_schedule"):
                curves[name] = curve
        return curves

    def _freeze(self, patterns: tuple[str, ...]) -> None:
        learning = [
            name
            for name, component in self._components.items()
            if list(component.parameters()) or isinstance(component, BatchNormComponent)
        ]
        frozen: list[str] = []
        for pattern in patterns:
            frozen += select(pattern, learning, "trained component", "freeze")
        for name in frozen:
            component = self._components[name]
            component.requires_grad_(False)
            for part in component.modules():
                if isinstance(part, BatchNormComponent):
                    self._hold_statistics(part)
        if frozen:
            log.info("frozen: %s", some_of(list(dict.fromkeys(frozen))))

    def _hold_statistics(self, norm: BatchNormComponent) -> None:
        # One that has seen no data has no statistics to hold.
        if norm.count > 0 and not norm.options.test_mode:
            norm.options.test_mode = True
            self._held_norms.append(norm)

    def set_dropout(self, fraction_done: float) -> None:
        """Set each dropout proportion to the schedule's at this point of the run, from 0 to 1."""
        for name, curve in self._curves.items():
            self._components[name].options.dropout_proportion = curve.at(fraction_done)

    @contextmanager
    def thawed(self) -> Iterator[None]:
        """Release the batch norms within the block, so that a saved model does not stay frozen."""
        for norm in self._held_norms:
            norm.options.test_mode = False
        try:
            yield
        finally:
            for norm in self._held_norms:
                norm.options.test_mode = True


def _can_learn(network: Network) -> bool:
    """Return whether the main output depends on any parameter that is not frozen."""
    graph = network.graph
    for name in upstream(graph.nodes, [graph.main_output]):
        node = graph.nodes[name]
        if isinstance(node, ComponentNode):
            parameters = network.components[node.component].parameters()
            if any(parameter.requires_grad for parameter in parameters):
                return True
    return False
