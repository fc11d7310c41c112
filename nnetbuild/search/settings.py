"""Settings of the search and of scoring."""

import math
from dataclasses import dataclass

from nnetbuild.config.limits import MAX_CONTEXT
from nnetbuild.errors import InputError, quoted
from nnetbuild.settings import setting

USUAL_ACOUSTIC_SCALE = 0.1
_INT32_MAX = 2**31 - 1
_BY_RECORDING = "In the CTM, give recordings and times within them"


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    """How a search weighs and prunes its paths, and how the network is run for it."""

    acoustic_scale: float | None = setting(
        None,
        "The inverse of the language model's weight. Default: 0.1, or 1 without priors",
        above=0,
        aliases=("acwt",),
    )
    beam: float = setting(15.0, above=0)
    max_active: int = setting(7000, at_least=1, at_most=_INT32_MAX)
    min_active: int = setting(200, at_least=0, at_most=_INT32_MAX)
    lattice_beam: float = setting(8.0, "For lattices, and all that comes from them", above=0)
    word_ins_penalty: float = setting(0.0, "A cost for each word")
    extra_left_context: int = setting(
        0,
        "Further copies of the first frame, for a recurrence to start on",
        at_least=0,
        at_most=MAX_CONTEXT,
    )
    extra_right_context: int = setting(0, "Likewise of the last", at_least=0, at_most=MAX_CONTEXT)
    frame_subsampling_factor: int | None = setting(
        None, "For a model whose directory does not say it", at_least=1, at_most=100
    )
    int8: bool = setting(False, "Multiply in 8 bits, on a CPU, with ONNX Runtime")


@dataclass(frozen=True, kw_only=True)
class AlignSettings:
    """How widely a forced alignment searches."""

    beam: float = setting(20.0, above=0)
    retry_beam: float | None = setting(
        None,
        "For an utterance that fails or fits badly. Default: ten times the beam, then no limit",
        above=0,
    )

    def __post_init__(self) -> None:
        if self.retry_beam and self.retry_beam <= self.beam:
            raise InputError(f"retry-beam must be wider than the beam, which is {self.beam:g}")

    @property
    def retry_beams(self) -> tuple[float, ...]:
        """The beams to try after the first, in order."""
        return (self.retry_beam,) if self.retry_beam else (10 * self.beam, math.inf)


@dataclass(frozen=True, kw_only=True)
class TimeFormats:
    """Which files of times to write beside the alignments."""

    ctm: bool = setting(False, "Also write words.ctm and phones.ctm")
    textgrid: bool = setting(False, "Also write a TextGrid for each utterance")
    use_segments: bool = setting(False, _BY_RECORDING)

    def __post_init__(self) -> None:
        _check_use_segments(self.use_segments, self.ctm)


def _check_use_segments(use_segments: bool, ctm: bool) -> None:
    if use_segments and not ctm:
        raise InputError("use-segments applies only with ctm")


@dataclass(frozen=True, kw_only=True)
class OutputSettings:
    """What decoding writes beside the best words."""

    lattices: bool = setting(False, "Write lat.1.gz, for Kaldi's lattice tools")
    nbest: int = setting(
        0, "Write this many sentences for each utterance", at_least=1, at_most=10_000
    )
    ctm: bool = setting(False, "Write each word's time and confidence")
    sweep: bool = setting(False, "Score other acoustic scales and word penalties too")
    use_segments: bool = setting(False, _BY_RECORDING)

    def __post_init__(self) -> None:
        _check_use_segments(self.use_segments, self.ctm)

    @property
    def need_lattices(self) -> bool:
        """Whether any output is wanted, since all of them are made from lattices."""
        return self != OutputSettings()


@dataclass(frozen=True, kw_only=True)
class ScoreSettings:
    """How recognised words are compared with a transcript."""

    same_words: tuple[str, ...] = setting((), "Words that count as one, such as O=OH")
    ignored_words: tuple[str, ...] = setting(
        (), "Words that are removed from both sides first, such as <UNK>"
    )

    def __post_init__(self) -> None:
        for group in self.same_words:
            if "=" not in group or not all(group.split("=")):
                raise InputError(f"same-words takes groups such as O=OH, not {quoted(group)}")
