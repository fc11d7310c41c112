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
from nnetbuild.train.dropout_schedule import parse_schedule
from nnetbuild.train.settings import TrainSettings

log = logging.getLogger(__name__)


class Controls:
    """Make it before loading a checkpoint, which would give every batch norm statistics."""

    def __init__(self, network: Network, settings: TrainSettings) -> None:
        self._components = network.components
        dropouts = having_option(self._components, "dropout_proportion")
        self._curves = {
            name: curve
            for pattern, curve in parse_schedule(settings.dropout_schedule)
            for name in select(pattern, dropouts, "dropout component", "dropout_schedule")
        }
        self._held_norms: list[BatchNormComponent] = []
        self._freeze(settings.freeze)
        graph = network.graph
        nodes = (graph.nodes[name] for name in upstream(graph.nodes, [graph.main_output]))
        used = (self._components[n.component] for n in nodes if isinstance(n, ComponentNode))
        if not any(p.requires_grad for component in used for p in component.parameters()):
            raise InputError(
                "freeze leaves nothing to train"
                if settings.freeze
                else "the network has no parameters to train"
            )

    def _freeze(self, patterns: tuple[str, ...]) -> None:
        learning = [
            name
            for name, component in self._components.items()
            if list(component.parameters()) or isinstance(component, BatchNormComponent)
        ]
        names = [n for p in patterns for n in select(p, learning, "trained component", "freeze")]
        for name in names:
            for part in self._components[name].requires_grad_(False).modules():
                # One that has seen no data has no statistics to hold.
                if isinstance(part, BatchNormComponent) and part.count > 0:
                    if not part.options.test_mode:
                        self._held_norms.append(part)
                    part.options.test_mode = True
        if names:
            log.info("frozen: %s", some_of(list(dict.fromkeys(names))))

    def set_dropout(self, fraction_done: float) -> None:
        for name, curve in self._curves.items():
            self._components[name].options.dropout_proportion = curve.at(fraction_done)

    @contextmanager
    def thawed(self) -> Iterator[None]:
        """For saving: the file must not stay frozen for the next run."""
        for norm in self._held_norms:
            norm.options.test_mode = False
        try:
            yield
        finally:
            for norm in self._held_norms:
                norm.options.test_mode = True
