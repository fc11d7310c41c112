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
        """Return the node's frame that is read at `t`, which is an integer or an array of them."""
        for shift, modulus in self.rounds:
            t = (t + shift) // modulus * modulus
        if self.pinned:
            t = 0 * t  # An array keeps its shape.
        return t + self.offset

    def shifted(self, frames: int) -> "Term":
        """Return the term that stands for Offset(self, frames)."""
        if self.rounds:
            shift, modulus = self.rounds[0]
            outermost = (shift + frames, modulus)
            return replace(self, rounds=(outermost, *self.rounds[1:]))
        return self if self.pinned else replace(self, offset=self.offset + frames)

    def at_x(self, x: int, *, pinned: bool) -> "Term":
        """Return the term for ReplaceIndex(self, x, `x`) if `pinned`, else Offset(self, 0, `x`)."""
        return self if self.x_pinned else replace(self, x=self.x + x, x_pinned=pinned)

    def rounded(self, modulus: int) -> "Term":
        """Return the term that stands for Round(self, modulus)."""
        return self if self.pinned else replace(self, rounds=((0, modulus), *self.rounds))

    def __str__(self) -> str:
        text = self.node if self.scale == 1 else f"Scale({format_real(self.scale)}, {self.node})"
        if self.x_pinned:
            text = f"ReplaceIndex({text}, x, {self.x})"
        elif self.x:
            text = f"Offset({text}, 0, {self.x})"
        if self.pinned:
            return f"ReplaceIndex({text}, t, {self.offset})"
        text = _with_offset(text, self.offset)
        for shift, modulus in reversed(self.rounds):
            text = _with_offset(f"Round({text}, {modulus})", shift)
        return text


def _with_offset(text: str, frames: int) -> str:
    return f"Offset({text}, {frames})" if frames else text


@dataclass(frozen=True)
class Choice:
    """A summand that picks one of its options for each frame t, in the way that `kind` names.

    IfDefined gives its one option where that can be computed, and zero elsewhere. Failover gives
    the first of two options that can be computed. Switch gives option t modulo their number.
    """

    kind: str
    options: tuple["Part", ...]

    def __str__(self) -> str:
        return f"{self.kind}({', '.join(map(str, self.options))})"


@dataclass(frozen=True)
class Part:
    """One block of a descriptor's columns: the sum of its terms, its choices and a constant."""

    terms: tuple[Term, ...] = ()
    constant: float = 0.0
    constant_dim: int = 0  # 0 when the sum has no Const.
    choices: tuple[Choice, ...] = ()

    def __add__(self, addend: "Part") -> "Part":
        dims = sorted({self.constant_dim, addend.constant_dim} - {0})
        if len(dims) > 1:
            raise InputError(f"Sum adds constants of dimension {dims[0]} and {dims[1]}")
        return Part(
            terms=self.terms + addend.terms,
            constant=self.constant + addend.constant,
            constant_dim=max(dims, default=0),
            choices=self.choices + addend.choices,
        )

    def nested(self) -> Iterator["Part"]:
        """Yield this part, and then the options of its choices at every depth."""
        yield self
        for choice in self.choices:
            for option in choice.options:
                yield from option.nested()

    def all_terms(self) -> Iterator[Term]:
        """Yield every term, including those within choices."""
        return (term for part in self.nested() for term in part.terms)

    def required_terms(self) -> Iterator[Term]:
        """Yield the terms that have nothing to fall back on where they cannot be computed."""
        yield from self.terms
        for choice in self.choices:
            # The first option of an IfDefined or a Failover may be missing.
            required = choice.options if choice.kind == "Switch" else choice.options[1:]
            for option in required:
                yield from option.required_terms()

    def _all_choices(self, kind: str) -> Iterator[Choice]:
        """Yield the choices of one kind, at every depth."""
        for part in self.nested():
            for choice in part.choices:
                if choice.kind == kind:
                    yield choice

    @property
    def modulus(self) -> int:
        """The smallest shift in time that changes nothing about the wiring."""
        periods = [len(switch.options) for switch in self._all_choices("Switch")]
        periods += [modulus for term in self.all_terms() for _, modulus in term.rounds]
        return math.lcm(*periods)

    def kaldi_objection(self) -> str | None:
        """Return why Kaldi could not run this part, to follow a node's name, or None if it can."""
        nodes = {term.node for term in self.all_terms()}
        scaled_nodes = {(term.node, term.scale) for term in self.all_terms()}
        if len(scaled_nodes) > len(nodes):
            return "takes one node at two scales; take one from a copy, made by a dim-range-node"
        for failover in self._all_choices("Failover"):
            if len({option.constant for option in failover.options}) > 1:
                return "has a Const in a Failover; give the constant a node of its own"
        return None

    def map_terms(self, change: Callable[[Term], Term]) -> "Part":
        """Return this part with `change` applied to every term, including those within choices."""
        return self._mapped(change, lambda option: option.map_terms(change))

    def scaled(self, factor: float) -> "Part":
        """Return the part that stands for Scale(factor, self)."""
        part = self._mapped(
            change_term=lambda term: replace(term, scale=term.scale * factor),
            change_option=lambda option: option.scaled(factor),
        )
        return replace(part, constant=self.constant * factor)

    def shifted(self, frames: int) -> "Part":
        """Return the part that stands for Offset(self, frames)."""
        return self._mapped(
            change_term=lambda term: term.shifted(frames),
            change_option=lambda option: option.shifted(frames),
            switch_times=lambda length: [t + frames for t in range(length)],
        )

    def pinned(self, frame: int) -> "Part":
        """Return the part that stands for ReplaceIndex(self, t, frame)."""

        def pin(term: Term) -> Term:
            return replace(term, offset=term.frame(frame), pinned=True, rounds=())

        return self._mapped(
            change_term=pin,
            change_option=lambda option: option.pinned(frame),
            switch_times=lambda length: [frame] * length,
        )

    def rounded(self, modulus: int) -> "Part":
        """Return the part that stands for Round(self, modulus)."""

        def rounded_times(length: int) -> list[int]:
            period = checked_modulus(math.lcm(length, modulus))
            return [t // modulus * modulus for t in range(period)]

        return self._mapped(
            change_term=lambda term: term.rounded(modulus),
            change_option=lambda option: option.rounded(modulus),
            switch_times=rounded_times,
        )

    def _mapped(
        self,
        change_term: Callable[[Term], Term],
        change_option: Callable[["Part"], "Part"],
        switch_times: Callable[[int], list[int]] | None = None,
    ) -> "Part":
        """Return this part with each of its terms, and each option of its choices, changed.

        A change to t also changes which option a Switch picks. `switch_times` takes a Switch's
        length, and gives the time that the Switch sees at t = 0, 1, ... for one whole period.
        """
        choices = []
        for choice in self.choices:
            options = [change_option(option) for option in choice.options]
            if switch_times and choice.kind == "Switch":
                options = [options[t % len(options)] for t in switch_times(len(options))]
            choices.append(Choice(choice.kind, tuple(options)))
        return replace(self, terms=tuple(map(change_term, self.terms)), choices=tuple(choices))

    def __str__(self) -> str:
        summands = [str(summand) for summand in self.terms + self.choices]
        if self.constant_dim:
            summands.append(f"Const({format_real(self.constant)}, {self.constant_dim})")
        return summands[0] if len(summands) == 1 else f"Sum({', '.join(summands)})"


def checked_modulus(modulus: int) -> int:
    """Return `modulus`, the frames after which some wiring repeats, unless it is too large."""
    if modulus > MAX_MODULUS:
        raise InputError(
            f"Round and Switch repeat every {modulus} frames, above the limit of {MAX_MODULUS:,}"
        )
    return modulus


@dataclass(frozen=True)
class Descriptor:
    """What a node reads: the columns of its parts, side by side. `str` gives it as Kaldi's text."""

    parts: tuple[Part, ...]

    @classmethod
    def of_node(cls, name: str) -> "Descriptor":
        """Return the descriptor that reads the node `name` at frame t, unchanged."""
        part = Part(terms=(Term(name),))
        return cls((part,))

    def terms(self) -> Iterator[Term]:
        """Yield every term of every part, including those within choices."""
        return (term for part in self.parts for term in part.all_terms())

    def __str__(self) -> str:
        parts = ", ".join(map(str, self.parts))
        return parts if len(self.parts) == 1 else f"Append({parts})"
