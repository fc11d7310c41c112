"""Kaldi's rules for when an utterance has ended, in a stream of speech."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from nnetbuild.errors import InputError, quoted, suggestion
from nnetbuild.settings import Setting, parse_scalar, setting, settings_of

_ROUNDING = 1e-6  # Seconds. Frames times their length may fall just short of a rule's figure.


class Progress(NamedTuple):
    """How an utterance stands, by the best path so far. Times are in seconds."""

    length: float
    trailing_silence: float
    relative_cost: float  # How much more the best path that could end here costs.

    @property
    def has_speech(self) -> bool:
        """Whether the path has any phone but silence."""
        return self.length > self.trailing_silence


@dataclass(frozen=True, kw_only=True)
class EndpointRule:
    """An utterance ends when all of this holds."""

    must_contain_nonsilence: bool = setting(True, "It has some speech")
    min_trailing_silence: float = setting(0.0, "It ends in so many seconds of silence", at_least=0)
    max_relative_cost: float = setting(math.inf, "Ending here adds no more than this to its cost")
    min_utterance_length: float = setting(0.0, "It has lasted so many seconds", at_least=0)

    def holds(self, progress: Progress) -> bool:
        """Return whether the utterance has ended by this rule."""
        return (
            (progress.has_speech or not self.must_contain_nonsilence)
            and progress.trailing_silence + _ROUNDING >= self.min_trailing_silence
            and progress.relative_cost <= self.max_relative_cost
            and progress.length + _ROUNDING >= self.min_utterance_length
        )


@dataclass(frozen=True)
class EndpointRules:
    """An utterance ends when any of the rules holds. The defaults are Kaldi's five."""

    rules: tuple[EndpointRule, ...] = (
        EndpointRule(must_contain_nonsilence=False, min_trailing_silence=5.0),
        EndpointRule(min_trailing_silence=0.5, max_relative_cost=2.0),
        EndpointRule(min_trailing_silence=1.0, max_relative_cost=8.0),
        EndpointRule(min_trailing_silence=2.0),
        EndpointRule(must_contain_nonsilence=False, min_utterance_length=20.0),
    )
    silence_phones: tuple[int, ...] = ()  # If none are given, they are found in the model.

    def flag_names(self) -> list[str]:
        """Return the names of the options that `with_flags` takes."""
        return [*self._rule_flags(), "silence-phones"]

    def with_flags(self, flags: Mapping[str, str]) -> "EndpointRules":
        """Return the rules as changed by Kaldi's options, such as "rule2.min-trailing-silence".

        A name may have "endpoint." before it. "silence-phones" is the only one outside a rule.
        """
        known = self._rule_flags()
        rules = list(self.rules)
        silence_phones = self.silence_phones
        for flag, text in flags.items():
            name = flag.replace("_", "-").removeprefix("--").removeprefix("endpoint.")
            if name == "silence-phones":
                silence_phones = parse_phones(text, flag)
            elif name in known:
                index, field = known[name]
                is_endless = field.kind is float and text.lower() in ("inf", "infinity")
                value = math.inf if is_endless else field.parse(text, flag)
                changes = {field.name: value}
                rules[index] = replace(rules[index], **changes)  # type: ignore[arg-type]
            else:
                hint = suggestion(name, self.flag_names())
                raise InputError(f"unknown option {quoted(flag)}{hint}")
        return EndpointRules(tuple(rules), silence_phones)

    def have_ended(self, progress: Progress) -> bool:
        """Return whether the utterance has ended."""
        return any(rule.holds(progress) for rule in self.rules)

    def silence_to_go(self, progress: Progress) -> float:
        """Return the seconds of further silence that could end an utterance which has speech."""
        waits = [
            max(
                rule.min_trailing_silence - progress.trailing_silence,
                rule.min_utterance_length - progress.length,
            )
            for rule in self.rules
            if rule.min_trailing_silence and progress.has_speech
        ]
        return max(0.0, min(waits, default=math.inf) - _ROUNDING)

    def _rule_flags(self) -> dict[str, tuple[int, Setting]]:
        """Return the index of the rule and its field, by the option's name."""
        return {
            f"rule{index + 1}.{field.dashed}": (index, field)
            for index in range(len(self.rules))
            for field in settings_of(EndpointRule).values()
        }


def parse_phones(text: str, label: str) -> tuple[int, ...]:
    """Return the phones of a list such as 1:2:3, which may be empty. Messages call it `label`."""
    items = text.replace(",", ":").split(":") if text else []
    return tuple(parse_scalar(item, int, f"each phone of {label}") for item in items)
