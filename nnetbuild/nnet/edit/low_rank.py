"""Approximating affine components by the largest singular values of their weights."""

from collections.abc import Container
from dataclasses import fields, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from nnetbuild.config.descriptors import Descriptor
from nnetbuild.errors import InputError, quoted
from nnetbuild.nnet.components.affine import (
    LinearComponent,
    LinearOptions,
    NaturalGradientAffineComponent,
    NaturalGradientAffineOptions,
)
from nnetbuild.nnet.components.base import Component
from nnetbuild.nnet.components.updatable import AFFINE_RANK_IN, AFFINE_RANK_OUT, LearningOptions
from nnetbuild.nnet.edit.draft import Draft
from nnetbuild.nnet.graph.nodes import ComponentNode, Node

_LINEAR_RANK_IN = 40  # Of the Fisher estimate that Kaldi gives the first factor.


class Decomposition(NamedTuple):
    """A weight matrix as `left` diag(`values`) `right`, with the largest value first."""

    left: Tensor  # (outputs, rank)
    values: Tensor  # (rank,)
    right: Tensor  # (rank, inputs)

    @classmethod
    def of(cls, component: Component[Any]) -> Self:
        """Decompose the weights of an affine component, in double precision."""
        weight = component.state_dict()["weight"].cpu().double()
        return cls(*torch.linalg.svd(weight, full_matrices=False))

    @property
    def energy(self) -> float:
        """The sum of the squared singular values, which is that of the squared weights."""
        return float(self.values.square().sum())

    def rank_holding(self, share: float) -> int:
        """Return the lowest rank that keeps this share of the energy."""
        is_too_low = self.values.square().cumsum(0) < share * self.energy
        return min(int(is_too_low.sum()) + 1, len(self.values))

    def truncated(self, rank: int) -> "Decomposition":
        """Return the nearest matrix of this rank."""
        return Decomposition(self.left[:, :rank], self.values[:rank], self.right[:rank])

    def product(self) -> Tensor:
        """Return the matrix, (outputs, inputs)."""
        return self.left * self.values @ self.right


def factorize(draft: Draft, name: str, decomposition: Decomposition) -> None:
    """Replace an affine component, and each node of it, by a linear NAME_a and an affine NAME_b."""
    first, second = _names_of_factors(name, draft.components, "component")
    affine = draft.components.pop(name)
    draft.components[first], draft.components[second] = _factors(affine, decomposition)
    users = [
        node.name
        for node in draft.nodes.values()
        if isinstance(node, ComponentNode) and node.component == name
    ]
    for user in users:
        _split_node(draft, user, first, second)


def _names_of_factors(name: str, taken: Container[str], kind: str) -> tuple[str, str]:
    names = f"{name}_a", f"{name}_b"
    for new_name in names:
        if new_name in taken:
            raise InputError(f"there is a {kind} {quoted(new_name)} already")
    return names


def _factors(
    affine: Component[Any], decomposition: Decomposition
) -> tuple[LinearComponent, NaturalGradientAffineComponent]:
    """Return two components that train like `affine`. Each has the values' square roots."""
    learning = {
        field.name: getattr(affine.options, field.name) for field in fields(LearningOptions)
    }
    left, values, right = decomposition
    roots = values.sqrt()
    first = LinearComponent(
        LinearOptions(
            input_dim=affine.input_dim,
            output_dim=len(values),
            rank_in=_LINEAR_RANK_IN,
            rank_out=AFFINE_RANK_OUT,
            **learning,
        )
    )
    first.fill({"weight": roots[:, None] * right})
    second = NaturalGradientAffineComponent(
        NaturalGradientAffineOptions(
            input_dim=len(values),
            output_dim=affine.output_dim,
            rank_in=AFFINE_RANK_IN,
            rank_out=AFFINE_RANK_OUT,
            **learning,
        )
    )
    second.fill({"weight": left * roots, "bias": affine.state_dict()["bias"].cpu()})
    return first, second


def _split_node(draft: Draft, name: str, first_component: str, second_component: str) -> None:
    """Put two nodes in the place of one. Its readers read the second."""
    first, second = _names_of_factors(name, draft.nodes, "node")
    draft.rename_node(name, second)
    nodes: list[Node] = []
    for node in draft.nodes.values():
        if isinstance(node, ComponentNode) and node.name == second:
            nodes.append(replace(node, name=first, component=first_component))
            nodes.append(replace(node, component=second_component, input=Descriptor.of_node(first)))
        else:
            nodes.append(node)
    draft.nodes = {node.name: node for node in nodes}
