"""The option files of Kaldi's online decoder: Vosk's model.conf, and Kaldi's online.conf."""

import logging
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, TypeVar

from nnetbuild.errors import InputError, located, quoted, some_of, suggestion
from nnetbuild.io.text import read_lines
from nnetbuild.settings import parse_scalar, settings_of

log = logging.getLogger(__name__)

Number = TypeVar("Number", int, float)


def _names(text: str, prefix: str = "") -> frozenset[str]:
    return frozenset(prefix + name for name in text.split())


_RULE_PARTS = "must-contain-nonsilence min-trailing-silence max-relative-cost min-utterance-length"
DECODER_FLAGS = frozenset().union(
    _names("beam max-active min-active lattice-beam acoustic-scale frame-subsampling-factor"),
    _names("frames-per-chunk extra-left-context-initial endpoint.silence-phones"),
    *(_names(_RULE_PARTS, f"endpoint.rule{number}.") for number in range(1, 6)),
)
ONLINE_FLAGS = DECODER_FLAGS.union(
    _names("feature-type mfcc-config fbank-config plp-config add-pitch online-pitch-config"),
    _names("cmvn-config global-cmvn-stats ivector-extraction-config word-symbol-table"),
    _names("silence-phones silence-weight max-state-duration", "ivector-silence-weighting."),
)
EXTRACTOR_FLAGS = _names(
    "lda-matrix global-cmvn-stats cmvn-config splice-config diag-ubm ivector-extractor "
    "online-cmvn-iextractor ivector-period num-gselect min-post posterior-scale max-count "
    "max-remembered-frames"
)
# These tune how Kaldi's own programs compute, log and keep lattices.
_INTERNAL_FLAGS = _names(
    "prune-interval beam-delta hash-ratio determinize-lattice determinize-max-delay "
    "determinize-min-chunk-size determinize-max-active determinize-period delta max-mem minimize "
    "phone-determinize word-determinize debug-computation print-args verbose num-threads-startup "
    "chunk-length online do-endpointing use-most-recent-ivector greedy-ivector-extractor"
)
_INTERNAL_PREFIXES = ("optimization.", "computation.")


class _Flag(NamedTuple):
    text: str
    place: object


class KaldiConf:
    """The values of a file with one `--name=value` on each line. Of repeats, the last counts."""

    def __init__(self, path: Path | None, flags: Mapping[str, _Flag]) -> None:
        self.path = path
        self._flags = dict(flags)

    @classmethod
    def of(cls, values: Mapping[str, object]) -> "KaldiConf":
        """Return options that no file holds, such as a decoder's defaults."""
        return cls(None, {name: _Flag(str(value), None) for name, value in values.items()})

    @classmethod
    def read(cls, path: Path, known: Collection[str]) -> "KaldiConf":
        """Read a file. It may have the `known` options, and those for Kaldi's inner workings."""
        flags = {}
        for place, line in read_lines(path):
            flag = line.partition("#")[0].strip()
            if not flag:
                continue
            dashed, equals, text = flag.partition("=")
            name = dashed.strip().removeprefix("--").replace("_", "-").lower()
            if not flag.startswith("--") or len(name.split()) != 1:
                raise InputError(f"expected --name=value, found {quoted(flag)}", place)
            if name not in known and not _is_internal(name):
                hint = suggestion(dashed, (f"--{option}" for option in known), list_all=False)
                raise InputError(f"unknown option {quoted(dashed)}{hint}", place)
            flags[name] = _Flag(text.strip() if equals else "true", place)
        return cls(path, flags)

    def over(self, defaults: "KaldiConf") -> "KaldiConf":
        """Return these options, with `defaults` for those that are not set."""
        return KaldiConf(self.path, defaults._flags | self._flags)

    def texts(self) -> dict[str, str]:
        """Return each value as it is written, by the name of its option."""
        return {name: flag.text for name, flag in self._flags.items()}

    def place_of(self, name: str) -> object:
        """Return the line that sets an option, or else the file."""
        return self._flags[name].place if name in self._flags else self.path

    def value(self, name: str, kind: type, default: Any = None) -> Any:
        """Return an option's value as a bool, int, float or str."""
        if name not in self._flags:
            return default
        with located(self.place_of(name)):
            return parse_scalar(self._flags[name].text, kind, f"--{name}")

    def number(self, name: str, default: Number, least: float, most: float) -> Number:
        """Return an option's value, which is of the default's type and within these bounds."""
        value: Number = self.value(name, type(default), default)
        if name in self._flags and not least <= value <= most:
            problem = f"--{name} is {value}, but must be from {least:,} to {most:,}"
            raise InputError(problem, self.place_of(name))
        return value

    def fields_of(self, cls: type) -> dict[str, Any]:
        """Return the checked values of the options that are named like fields of a dataclass."""
        values = {}
        for setting in settings_of(cls).values():
            if flag := self._flags.get(setting.dashed):
                with located(flag.place):
                    values[setting.name] = setting.parse(flag.text, f"--{setting.dashed}")
        return values

    def file(self, name: str, folders: Iterable[Path]) -> Path | None:
        """Return the file that an option names, in the first of `folders` that has one so called.

        The path is that of the machine that wrote the option, and Kaldi would even run a command
        in its place, so only its last part is used.
        """
        text = self.value(name, str)
        if not text:
            return None
        if text.endswith("|"):
            raise InputError(f"--{name} is a command; it must name a file", self.place_of(name))
        file_name = PureWindowsPath(text).name  # It takes both kinds of slash.
        candidates = [folder / file_name for folder in folders]
        for candidate in candidates:
            if candidate.is_file():
                return candidate
        problem = f"there is no such file, but {self.place_of(name)} names it as --{name}"
        raise InputError(problem, candidates[0])

    def mention_unused(self) -> None:
        """Say which options have no effect, because they tune Kaldi's inner workings."""
        if unused := [f"--{name}" for name in self._flags if _is_internal(name)]:
            log.info("%s: these apply to Kaldi's programs only: %s", self.path, some_of(unused))


def _is_internal(name: str) -> bool:
    return name in _INTERNAL_FLAGS or name.startswith(_INTERNAL_PREFIXES)
