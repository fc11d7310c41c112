"""Descriptors, the expressions after `input=`, in a normal form.

Every descriptor is an Append of parts, and every part is a sum of terms, choices and a constant.
Offset, Round, ReplaceIndex and Scale are pushed down into the terms.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from nnetbuild.config.limits import MAX_MODULUS
from nnetbuild.errors import InputError
from nnetbuild.io.writer import format_real


@dataclass(frozen=True)
class Term:
    """`scale` times a node at frame t + offset or, if pinned, at frame `offset` for every t.

    Before that, each (shift, modulus) of `rounds` shifts t and rounds it down to a multiple.
    `x` and `x_pinned` do for the x index what `offset` and `pinned` do for t.
    """

    node: str
    offset: int = 0
    pinned: bool = False
    scale: float = 1.0
    rounds: tuple[tuple[int, int], ...] = ()
    x: int = 0
    x_pinned: bool = False

    def frame(self, t: Any) -> Any:
        """The node's frame for t, which is an integer or an array of them."""
        for shift, modulus in self.rounds:
            t = (t + shift) // modulus * modulus
        return (0 * t if self.pinned else t) + self.offset

    def shifted(self, frames: int) -> "Term":
        if self.rounds:
            (shift, modulus), *inner = self.rounds
            return replace(self, rounds=((shift + frames, modulus), *inner))
        return self if self.pinned else replace(self, offset=self.offset + frames)

    def at_x(self, x: int, *, pinned: bool) -> "Term":
        return self if self.x_pinned else replace(self, x=self.x + x, x_pinned=pinned)

    def rounded(self, modulus: int) -> "Term":
        return self if self.pinned else replace(self, rounds=((0, modulus), *self.rounds))

    def __str__(self) -> str:
        text = self.node if self.scale == 1 else f"Scale({format_real(self.scale)}, {self.node})"
        if self.x_pinned:
            text = f"ReplaceIndex({text}, x, {self.x})"
        elif self.x:
            text = f"Offset({text}, 0, {self.x})"
        if self.pinned:
            return f"ReplaceIndex({text}, t, {self.offset})"
        text = _offset(text, self.offset)
        for shift, modulus in reversed(self.rounds):
            text = _offset(f"Round({text}, {modulus})", shift)
        return text


def _offset(text: str, frames: int) -> str:
    return f"Offset({text}, {frames})" if frames else text


@dataclass(frozen=True)
class Choice:
    """IfDefined: its option where that can be computed, and zero elsewhere.

    Failover: the first of two options that can be computed. Switch: option t modulo their number.
    """

    kind: str
    options: tuple["Part", ...]

    def __str__(self) -> str:
        return f"{self.kind}({', '.join(map(str, self.options))})"


@dataclass(frozen=True)
class Part:
    terms: tuple[Term, ...] = ()
    constant: float = 0.0
    constant_dim: int = 0  # 0 when the sum has no Const.
    choices: tuple[Choice, ...] = ()

    def __add__(self, other: "Part") -> "Part":
        dims = sorted({self.constant_dim, other.constant_dim} - {0})
        if len(dims) > 1:
            raise InputError(f"Sum adds constants of dimension {dims[0]} and {dims[1]}")
        terms, choices = self.terms + other.terms, self.choices + other.choices
        return Part(terms, self.constant + other.constant, max(dims, default=0), choices)

    def nested(self) -> Iterator["Part"]:
        """This part, and all the options within it."""
        yield self
        for choice in self.choices:
            for option in choice.options:
                yield from option.nested()

    def all_terms(self) -> Iterator[Term]:
        return (term for part in self.nested() for term in part.terms)

    def required_terms(self) -> Iterator[Term]:
        """Without those that have something to fall back on."""
        yield from self.terms
        for choice in self.choices:
            for option in choice.options[0 if choice.kind == "Switch" else 1 :]:
                yield from option.required_terms()

    def kaldi_objection(self) -> str | None:
        """Why Kaldi could not run this part, if it could not."""
        scales = {(term.node, term.scale) for term in self.all_terms()}
        if len(scales) > len({node for node, _ in scales}):
            return "takes one node at two scales; take one from a copy, made by a dim-range-node"
        failovers = (c for part in self.nested() for c in part.choices if c.kind == "Failover")
        if any(len({option.constant for option in failover.options}) > 1 for failover in failovers):
            return "has a Const in a Failover; give the constant a node of its own"
        return None

    def _mapped(
        self,
        term: Callable[[Term], Term],
        option: Callable[["Part"], "Part"],
        switch: Callable[[int], list[int]] | None = None,
    ) -> "Part":
        """`switch` says, from a Switch's length, which old option each new one is."""
        choices = []
        for choice in self.choices:
            options = [option(part) for part in choice.options]
            if switch and choice.kind == "Switch":
                options = [options[index % len(options)] for index in switch(len(options))]
            choices.append(Choice(choice.kind, tuple(options)))
        return replace(self, terms=tuple(map(term, self.terms)), choices=tuple(choices))

    def map_terms(self, change: Callable[[Term], Term]) -> "Part":
        return self._mapped(change, lambda part: part.map_terms(change))

    def scaled(self, factor: float) -> "Part":
        return replace(self, constant=self.constant * factor)._mapped(
            lambda term: replace(term, scale=term.scale * factor), lambda part: part.scaled(factor)
        )

    def shifted(self, frames: int) -> "Part":
        return self._mapped(
            lambda term: term.shifted(frames),
            lambda part: part.shifted(frames),
            lambda length: [t + frames for t in range(length)],
        )

    def pinned(self, frame: int) -> "Part":
        return self._mapped(
            lambda term: replace(term, offset=term.frame(frame), pinned=True, rounds=()),
            lambda part: part.pinned(frame),
            lambda length: [frame] * length,
        )

    def rounded(self, modulus: int) -> "Part":
        def one_period(length: int) -> list[int]:
            period = checked_modulus(math.lcm(length, modulus))
            return [t // modulus * modulus for t in range(period)]

        return self._mapped(lambda t: t.rounded(modulus), lambda p: p.rounded(modulus), one_period)

    @property
    def modulus(self) -> int:
        """The smallest shift in time that changes nothing about the wiring."""
        switches = (c for part in self.nested() for c in part.choices if c.kind == "Switch")
        moduli = (modulus for term in self.all_terms() for _, modulus in term.rounds)
        return math.lcm(*(len(switch.options) for switch in switches), *moduli)

    def __str__(self) -> str:
        summands = [*map(str, self.terms), *map(str, self.choices)]
        if self.constant_dim:
            summands.append(f"Const({format_real(self.constant)}, {self.constant_dim})")
        return summands[0] if len(summands) == 1 else f"Sum({', '.join(summands)})"


def checked_modulus(modulus: int) -> int:
    if modulus > MAX_MODULUS:
        raise InputError(
            f"Round and Switch repeat every {modulus} frames, above the limit of {MAX_MODULUS:,}"
        )
    return modulus


@dataclass(frozen=True)
class Descriptor:
    parts: tuple[Part, ...]

    @classmethod
    def of_node(cls, name: str) -> "Descriptor":
        return cls((Part((Term(name),)),))

    def terms(self) -> Iterator[Term]:
        return (term for part in self.parts for term in part.all_terms())

    def __str__(self) -> str:
        parts = ", ".join(map(str, self.parts))
        return parts if len(self.parts) == 1 else f"Append({parts})"
