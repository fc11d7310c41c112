"""The directives of `nnet3-copy --edits`. Each is a dataclass of its options."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nnetbuild.config.lines import NAME, ConfigLine, parse_lines
from nnetbuild.config.options import MatrixFile, parse_options
from nnetbuild.errors import InputError, located, quoted, suggestion
from nnetbuild.io.streams import open_input
from nnetbuild.io.text import Place, decode_lines
from nnetbuild.nnet.components.affine import FixedAffineComponent, FixedAffineOptions
from nnetbuild.nnet.components.base import Component
from nnetbuild.nnet.edit.draft import Draft, having_option, keep_acoustic_model, matching
from nnetbuild.nnet.network import Network
from nnetbuild.settings import setting

log = logging.getLogger(__name__)

_UNSUPPORTED = ("apply-svd", "reduce-rank")
_AFFINE_TYPES = ("AffineComponent", "NaturalGradientAffineComponent")


def select(pattern: str, names: Iterable[str], kind: str, where: object) -> list[str]:
    """The names that match, with a warning if there are none."""
    names = list(names)
    found = matching(pattern, names)
    if not found:
        hint = suggestion(pattern, names, list_all=False)
        log.warning("%s: %s matches no %s%s", where, quoted(pattern), kind, hint)
    return found


def _trained(draft: Draft, pattern: str, where: object) -> list[Component[Any]]:
    names = having_option(draft.components, "learning_rate_factor")
    chosen = select(pattern, names, "trained component", where)
    return [draft.components[name] for name in chosen]


class _Edit:
    def apply(self, draft: Draft, where: object) -> None:
        raise NotImplementedError


@dataclass(kw_only=True)
class _RenameNode(_Edit):
    old_name: str
    new_name: str

    def apply(self, draft: Draft, where: object) -> None:
        if self.old_name not in draft.nodes:
            hint = suggestion(self.old_name, draft.nodes, list_all=False)
            raise InputError(f"there is no node {quoted(self.old_name)}{hint}")
        if self.new_name in draft.nodes:
            raise InputError(f"there is a node {quoted(self.new_name)} already; remove it first")
        if not NAME.fullmatch(self.new_name):
            raise InputError(f"{quoted(self.new_name)} is not a valid name")
        draft.rename_node(self.old_name, self.new_name)


@dataclass(kw_only=True)
class _RemoveOutputNodes(_Edit):
    name: str

    def apply(self, draft: Draft, where: object) -> None:
        draft.remove_nodes(select(self.name, draft.outputs, "output-node", where))
        if not draft.outputs:
            raise InputError(f"{quoted(self.name)} matches every output; one must remain")


@dataclass(kw_only=True)
class _RemoveOrphanNodes(_Edit):
    remove_orphan_inputs: bool = False

    def apply(self, draft: Draft, where: object) -> None:
        draft.remove_orphan_nodes(inputs_too=self.remove_orphan_inputs)


@dataclass(kw_only=True)
class _RemoveOrphanComponents(_Edit):
    def apply(self, draft: Draft, where: object) -> None:
        draft.remove_orphan_components()


@dataclass(kw_only=True)
class _RemoveOrphans(_RemoveOrphanNodes):
    def apply(self, draft: Draft, where: object) -> None:
        super().apply(draft, where)
        draft.remove_orphan_components()


@dataclass(kw_only=True)
class _SetLearningRate(_Edit):
    name: str = "*"
    learning_rate: float = setting(at_least=0)

    def apply(self, draft: Draft, where: object) -> None:
        for component in _trained(draft, self.name, where):
            options = component.options
            options.learning_rate = self.learning_rate * options.learning_rate_factor
            # A CompositeComponent hands its own rate down.
            for inner in list(component.modules())[1:]:
                if isinstance(inner, Component) and hasattr(inner.options, "learning_rate_factor"):
                    factor = inner.options.learning_rate_factor
                    inner.options.learning_rate = options.learning_rate * factor


@dataclass(kw_only=True)
class _SetLearningRateFactor(_Edit):
    name: str = "*"
    learning_rate_factor: float = setting(at_least=0)

    def apply(self, draft: Draft, where: object) -> None:
        for component in _trained(draft, self.name, where):
            component.options.learning_rate_factor = self.learning_rate_factor


@dataclass(kw_only=True)
class _SetDropoutProportion(_Edit):
    name: str = "*"
    proportion: float = setting(at_least=0, at_most=1)

    def apply(self, draft: Draft, where: object) -> None:
        names = having_option(draft.components, "dropout_proportion")
        for name in select(self.name, names, "dropout component", where):
            draft.components[name].options.dropout_proportion = self.proportion


@dataclass(kw_only=True)
class _ConvertToFixedAffine(_Edit):
    name: str = "*"

    def apply(self, draft: Draft, where: object) -> None:
        names = [name for name, part in draft.components.items() if part.type_name in _AFFINE_TYPES]
        for name in select(self.name, names, "affine component", where):
            values = draft.components[name].state_dict()
            matrix = torch.column_stack([values["weight"], values["bias"]]).cpu().numpy()
            fixed = FixedAffineComponent(FixedAffineOptions(matrix=MatrixFile(matrix)))
            fixed.fill(fixed.initial_values())
            draft.components[name] = fixed


_DIRECTIVES: dict[str, type[_Edit]] = {
    "rename-node": _RenameNode,
    "remove-output-nodes": _RemoveOutputNodes,
    "remove-orphan-nodes": _RemoveOrphanNodes,
    "remove-orphan-components": _RemoveOrphanComponents,
    "remove-orphans": _RemoveOrphans,
    "set-learning-rate": _SetLearningRate,
    "set-learning-rate-factor": _SetLearningRateFactor,
    "set-dropout-proportion": _SetDropoutProportion,
    "convert-to-fixed-affine": _ConvertToFixedAffine,
}


def read_edits(source: str) -> list[ConfigLine]:
    with open_input(source) as stream:
        return parse_lines(decode_lines(stream, source), {})


def parse_edits(text: str, source: str) -> list[ConfigLine]:
    """Directives separated by semicolons. Messages number them as if they were lines."""
    lines = text.replace(";", "\n").splitlines()
    return parse_lines(((Place(source, n), line) for n, line in enumerate(lines, 1)), {})


def apply_edits(network: Network, lines: Sequence[ConfigLine]) -> Network:
    """The edited network, which takes over the components of the given one."""
    if not lines:
        return network
    draft = Draft(network)
    for line in lines:
        with located(line.place):
            if line.keyword in _UNSUPPORTED:
                raise InputError(f"Kaldi's directive {line.keyword} is not supported")
            if line.keyword not in _DIRECTIVES:
                hint = suggestion(line.keyword, _DIRECTIVES)
                raise InputError(f"unknown directive {quoted(line.keyword)}{hint}")
        with located(line.place, line.keyword):
            parse_options(_DIRECTIVES[line.keyword], line.values, Path()).apply(draft, line.place)
    source = lines[-1].place.path
    edited = draft.build(source)
    keep_acoustic_model(network, edited, source)
    edited.provenance = network.provenance
    return edited
