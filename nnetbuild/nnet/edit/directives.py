"""The directives of `nnet3-copy --edits`. Each is a dataclass of its options."""

import logging
from abc import ABC, abstractmethod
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
from nnetbuild.nnet.edit.draft import Draft, having_option, keep_acoustic_model
from nnetbuild.nnet.edit.low_rank import Decomposition, factorize
from nnetbuild.nnet.network import Network
from nnetbuild.settings import setting

log = logging.getLogger(__name__)

_AFFINE_TYPES = ("AffineComponent", "NaturalGradientAffineComponent")


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """Return the names that match. As in Kaldi, only `*` is special, and stands for any text."""
    if "*" not in pattern:
        return [name for name in names if name == pattern]
    prefix, *infixes, suffix = pattern.split("*")

    # A regular expression could take exponential time on a pattern with many stars.
    def matches(name: str) -> bool:
        if not name.startswith(prefix):
            return False
        position = len(prefix)
        for infix in infixes:
            start = name.find(infix, position)
            if start < 0:
                return False
            position = start + len(infix)
        return name[position:].endswith(suffix)

    return [name for name in names if matches(name)]


def select(pattern: str, names: Iterable[str], kind: str, where: object) -> list[str]:
    """Return the names that match, or warn at `where` that the pattern matches no `kind`."""
    names = list(names)
    selected = matching(pattern, names)
    if not selected:
        hint = suggestion(pattern, names, list_all=False)
        log.warning("%s: %s matches no %s%s", where, quoted(pattern), kind, hint)
    return selected


def _select_trained(draft: Draft, pattern: str, where: object) -> list[Component[Any]]:
    names = having_option(draft.components, "learning_rate_factor")
    chosen = select(pattern, names, "trained component", where)
    return [draft.components[name] for name in chosen]


def _select_affine(draft: Draft, pattern: str, where: object, *, above: int = 0) -> list[str]:
    """Return the affine components that match, and whose dimensions are both above `above`."""
    components = draft.components
    names = [name for name in components if components[name].type_name in _AFFINE_TYPES]
    selected = []
    for name in select(pattern, names, "affine component", where):
        rank = min(components[name].input_dim, components[name].output_dim)
        if rank > above:
            selected.append(name)
        else:
            log.warning("%s: %s is left as it is: its rank is %d already", where, name, rank)
    return selected


class _Directive(ABC):
    @abstractmethod
    def apply(self, draft: Draft, where: object) -> None:
        """Change the draft. Warnings name `where`."""


@dataclass(kw_only=True)
class _RenameNode(_Directive):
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
class _RemoveOutputNodes(_Directive):
    name: str

    def apply(self, draft: Draft, where: object) -> None:
        draft.remove_nodes(select(self.name, draft.outputs, "output-node", where))
        if not draft.outputs:
            raise InputError(f"{quoted(self.name)} matches every output; one must remain")


@dataclass(kw_only=True)
class _RemoveOrphanNodes(_Directive):
    remove_orphan_inputs: bool = False

    def apply(self, draft: Draft, where: object) -> None:
        draft.remove_orphan_nodes(inputs_too=self.remove_orphan_inputs)


@dataclass(kw_only=True)
class _RemoveOrphanComponents(_Directive):
    def apply(self, draft: Draft, where: object) -> None:
        draft.remove_orphan_components()


@dataclass(kw_only=True)
class _RemoveOrphans(_RemoveOrphanNodes):
    def apply(self, draft: Draft, where: object) -> None:
        super().apply(draft, where)
        draft.remove_orphan_components()


@dataclass(kw_only=True)
class _SetLearningRate(_Directive):
    name: str = "*"
    learning_rate: float = setting(at_least=0)

    def apply(self, draft: Draft, where: object) -> None:
        for component in _select_trained(draft, self.name, where):
            options = component.options
            options.learning_rate = self.learning_rate * options.learning_rate_factor
            # A CompositeComponent hands its own rate down.
            _, *descendants = component.modules()
            for inner in descendants:
                if isinstance(inner, Component) and hasattr(inner.options, "learning_rate_factor"):
                    factor = inner.options.learning_rate_factor
                    inner.options.learning_rate = options.learning_rate * factor


@dataclass(kw_only=True)
class _SetLearningRateFactor(_Directive):
    name: str = "*"
    learning_rate_factor: float = setting(at_least=0)

    def apply(self, draft: Draft, where: object) -> None:
        for component in _select_trained(draft, self.name, where):
            component.options.learning_rate_factor = self.learning_rate_factor


@dataclass(kw_only=True)
class _SetDropoutProportion(_Directive):
    name: str = "*"
    proportion: float = setting(at_least=0, at_most=1)

    def apply(self, draft: Draft, where: object) -> None:
        names = having_option(draft.components, "dropout_proportion")
        for name in select(self.name, names, "dropout component", where):
            draft.components[name].options.dropout_proportion = self.proportion


@dataclass(kw_only=True)
class _ConvertToFixedAffine(_Directive):
    name: str = "*"

    def apply(self, draft: Draft, where: object) -> None:
        for name in _select_affine(draft, self.name, where):
            values = draft.components[name].state_dict()
            matrix = torch.column_stack([values["weight"], values["bias"]]).cpu().numpy()
            fixed = FixedAffineComponent(FixedAffineOptions(matrix=MatrixFile(matrix)))
            fixed.fill(fixed.initial_values())
            draft.components[name] = fixed


@dataclass(kw_only=True)
class _ApplySvd(_Directive):
    name: str
    bottleneck_dim: int = setting(0, at_least=1)
    energy_threshold: float = setting(0.0, above=0, at_most=1)
    shrinkage_threshold: float = setting(1.0, above=0)

    def apply(self, draft: Draft, where: object) -> None:
        if not (self.bottleneck_dim or self.energy_threshold):
            raise InputError("add bottleneck-dim= or energy-threshold=")
        if self.bottleneck_dim and self.energy_threshold:
            log.warning("%s: energy-threshold chooses the rank, and not bottleneck-dim", where)
        names = _select_affine(draft, self.name, where, above=self.bottleneck_dim)
        factorized = [name for name in names if self._try_to_factorize(draft, name, where)]
        if factorized:
            _RemoveOrphans().apply(draft, where)

    def _try_to_factorize(self, draft: Draft, name: str, where: object) -> bool:
        affine = draft.components[name]
        whole = Decomposition.of(affine)
        rank = self.bottleneck_dim
        if self.energy_threshold:
            rank = whole.rank_holding(self.energy_threshold)
        inputs, outputs = affine.input_dim, affine.output_dim
        shrinkage = rank * (inputs + outputs) / (inputs * outputs)
        if shrinkage > self.shrinkage_threshold:
            problem = f"at rank {rank} it would have {shrinkage:.2f} times its weights"
            log.warning("%s: %s is left as it is: %s", where, name, problem)
            return False
        factorize(draft, name, whole.truncated(rank))
        log.info("%s has rank %d, with %.2f times its weights", name, rank, shrinkage)
        return True


@dataclass(kw_only=True)
class _ReduceRank(_Directive):
    name: str
    rank: int = setting(at_least=1)

    def apply(self, draft: Draft, where: object) -> None:
        for name in _select_affine(draft, self.name, where, above=self.rank):
            affine = draft.components[name]
            weight = Decomposition.of(affine).truncated(self.rank).product()
            affine.state_dict()["weight"].copy_(weight)


_DIRECTIVES: dict[str, type[_Directive]] = {
    "rename-node": _RenameNode,
    "remove-output-nodes": _RemoveOutputNodes,
    "remove-orphan-nodes": _RemoveOrphanNodes,
    "remove-orphan-components": _RemoveOrphanComponents,
    "remove-orphans": _RemoveOrphans,
    "set-learning-rate": _SetLearningRate,
    "set-learning-rate-factor": _SetLearningRateFactor,
    "set-dropout-proportion": _SetDropoutProportion,
    "convert-to-fixed-affine": _ConvertToFixedAffine,
    "apply-svd": _ApplySvd,
    "reduce-rank": _ReduceRank,
}


def read_edits(source: str) -> list[ConfigLine]:
    """Return the directives in a file or a command's output, which has one on each line."""
    with open_input(source) as stream:
        return parse_lines(decode_lines(stream, source), {})


def parse_edits(text: str, source: str) -> list[ConfigLine]:
    """Return the directives in `text`, between semicolons. Messages number them like lines."""
    lines = text.replace(";", "\n").splitlines()
    placed = [(Place(source, number), line) for number, line in enumerate(lines, 1)]
    return parse_lines(placed, {})


def apply_edits(network: Network, lines: Sequence[ConfigLine]) -> Network:
    """Return the edited network, which takes over the components of the given one."""
    if not lines:
        return network
    draft = Draft(network)
    for line in lines:
        with located(line.place):
            directive_type = _directive_type(line.keyword)
        with located(line.place, line.keyword):
            directive = parse_options(directive_type, line.values, Path())
            directive.apply(draft, line.place)
    source = lines[-1].place.path
    edited = draft.build(source)
    keep_acoustic_model(network, edited, source)
    edited.provenance = network.provenance
    return edited


def _directive_type(keyword: str) -> type[_Directive]:
    if keyword not in _DIRECTIVES:
        raise InputError(f"unknown directive {quoted(keyword)}{suggestion(keyword, _DIRECTIVES)}")
    return _DIRECTIVES[keyword]
