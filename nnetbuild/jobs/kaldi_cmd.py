"""Kaldi's `cmd.sh`, and the launcher commands that it holds. They are parsed, never run."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

from nnetbuild.errors import InputError, located, quoted, suggestion
from nnetbuild.io.text import Place, read_lines
from nnetbuild.jobs.settings import SLURM_NAMES, ClusterSettings
from nnetbuild.settings import parse_scalar, settings_of

_VARIABLE = "train_cmd"
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
_DEPTHS = {"if": 1, "case": 1, "do": 1, "{": 1, "fi": -1, "esac": -1, "done": -1, "}": -1}
_UNKNOWN = "$?"  # The value of a variable that only running the file would give.
_BACKENDS = {"run.pl": "local", "slurm.pl": "slurm"}
_KEYS = {
    "--num-threads": "cpus",
    "--mem": "memory",
    "-p": "partition",
    "-A": "account",
    **{f"--{name}": name for name in ("time", "nodes", *SLURM_NAMES)},
}
_COUNTS = ("--gpu", "--max-jobs-run")


@dataclass(frozen=True)
class Launcher:
    where: object
    values: dict[str, Any]  # Fields of ClusterSettings.
    gpu: bool = False  # One for each worker.
    max_workers: int | None = None


def read_cmd_file(path: Path) -> Launcher:
    variables: dict[str, str] = {}
    place, depth = None, 0
    for start, words in _statements(path):
        is_conditional = False
        for word in words:
            depth += _DEPTHS.get(word, 0)
            is_conditional |= word in ("&&", "||")
            if match := _ASSIGNMENT.fullmatch(word):
                value = Template(match[2]).safe_substitute(variables)
                variables[match[1]] = _UNKNOWN if depth > 0 or is_conditional else value
                place = start if match[1] == _VARIABLE else place
    if place is None:
        raise InputError(f'expected a line such as: export {_VARIABLE}="slurm.pl --gpu 1"', path)
    if re.search("[$`]", variables[_VARIABLE]):
        raise InputError(
            f"{_VARIABLE} depends on a condition, a command or the environment, but this file is "
            "read and not run; write the value out, or give --cmd",
            place,
        )
    return parse_cmd(variables[_VARIABLE], place)


def _statements(path: Path) -> Iterator[tuple[Place, list[str]]]:
    """Lines as words, joined where a quote or a backslash continues them."""
    start, text = None, ""
    for place, line in read_lines(path):
        start, text = start or place, text + line
        lexer = shlex.shlex(text, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        try:
            words = list(lexer)
        except ValueError:
            text = text[:-1] if text.endswith("\\") else f"{text}\n"
            continue
        yield start, words
        start, text = None, ""
    if start:
        raise InputError("a quote is never closed", start)


def parse_cmd(text: str, where: object) -> Launcher:
    with located(where):
        try:
            program, *words = shlex.split(text) or [""]
        except ValueError:
            raise InputError("a quote is never closed") from None
        if Path(program).name not in _BACKENDS:
            hint = "name a file with --cmd-file" if program.endswith(".sh") else "give --cmd"
            raise InputError(f"only run.pl and slurm.pl are known, not {quoted(program)}; {hint}")
        values: dict[str, Any] = {"backend": _BACKENDS[Path(program).name]}
        counts = {}
        for option, value in _options(words):
            if option in _COUNTS:
                counts[option] = parse_scalar(value, int, option)
            else:
                key = _KEYS[option]
                values[key] = settings_of(ClusterSettings)[key].parse(value, option)
        if counts.get("--gpu", 0) not in (0, 1):
            raise InputError("--gpu must be 0 or 1, since a worker uses one GPU; add --workers")
        ClusterSettings(**values)
    return Launcher(where, values, bool(counts.get("--gpu")), counts.get("--max-jobs-run"))


def _options(words: list[str]) -> Iterator[tuple[str, str]]:
    remaining = iter(words)
    for word in remaining:
        option, equals, value = word.partition("=")
        if option not in (known := (*_KEYS, *_COUNTS)):
            raise InputError(f"{quoted(option)} cannot be honoured{suggestion(option, known)}")
        if not (value := value if equals else next(remaining, "")):
            raise InputError(f"{option} needs a value")
        yield option, value
