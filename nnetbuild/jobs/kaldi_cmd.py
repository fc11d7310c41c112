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
from nnetbuild.jobs.backends import load_all_backends
from nnetbuild.jobs.settings import QUEUE_KEYS, ClusterSettings
from nnetbuild.settings import parse_scalar, settings_of

_ASSIGNMENT = re.compile(r"(?P<name>\w+)=(?P<value>.*)", re.DOTALL)
_BLOCK_OPENERS = ("if", "case", "do", "{")
_BLOCK_CLOSERS = ("fi", "esac", "done", "}")
_UNKNOWN_VALUE = "$?"  # Stands for a value that only running the file would give.

# The launcher's options that set a field of ClusterSettings, and those that take a count.
_KEY_OF_OPTION = {
    "--num-threads": "cpus",
    "--mem": "memory",
    "-p": "partition",
    "-A": "account",
    "--time": "time",
    "--nodes": "nodes",
    **{f"--{key}": key for key in QUEUE_KEYS},
}
_COUNT_OPTIONS = ("--gpu", "--max-jobs-run")


@dataclass(frozen=True)
class Launcher:
    """What a command such as `slurm.pl --gpu 1 --mem 4G` asks for."""

    place: object  # Where it was written, for messages.
    values: dict[str, Any]  # By field of ClusterSettings.
    has_gpu: bool = False  # One for each worker.
    max_workers: int | None = None


def read_cmd_file(path: Path) -> Launcher:
    """Return the launcher that a shell script assigns to `train_cmd`."""
    variables: dict[str, str] = {}
    places: dict[str, Place] = {}
    block_depth = 0
    for place, words in _logical_lines(path):
        follows_condition = False
        for word in words:
            if word in _BLOCK_OPENERS:
                block_depth += 1
            elif word in _BLOCK_CLOSERS:
                block_depth -= 1
            elif word in ("&&", "||"):
                follows_condition = True
            elif assignment := _ASSIGNMENT.fullmatch(word):
                name = assignment["name"]
                places[name] = place
                if block_depth > 0 or follows_condition:
                    variables[name] = _UNKNOWN_VALUE
                else:
                    variables[name] = Template(assignment["value"]).safe_substitute(variables)
    if "train_cmd" not in variables:
        raise InputError('expected a line such as: export train_cmd="slurm.pl --gpu 1"', path)
    if re.search("[$`]", variables["train_cmd"]):
        raise InputError(
            "train_cmd depends on a condition, a command or the environment, but this file is "
            "read and not run; write the value out, or give --cmd",
            places["train_cmd"],
        )
    return parse_cmd(variables["train_cmd"], places["train_cmd"])


def _logical_lines(path: Path) -> Iterator[tuple[Place, list[str]]]:
    """Yield each line's place and words, joining lines that a quote or a backslash continues."""
    start: Place | None = None
    text = ""
    for place, line in read_lines(path):
        if start is None:
            start = place
        text += line
        lexer = shlex.shlex(text, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        try:
            words = list(lexer)
        except ValueError:  # The next line continues this one.
            text = text.removesuffix("\\") if text.endswith("\\") else f"{text}\n"
            continue
        yield start, words
        start = None
        text = ""
    if start is not None:
        raise InputError("a quote is never closed", start)


def parse_cmd(text: str, place: object) -> Launcher:
    """Return what the launcher command `text` asks for. Its mistakes are reported at `place`."""
    with located(place):
        try:
            program, *words = shlex.split(text) or [""]
        except ValueError:
            raise InputError("a quote is never closed") from None
        values: dict[str, Any] = {"backend": _backend_of(program)}
        counts = {}
        for option, value in _options(words):
            if option in _COUNT_OPTIONS:
                counts[option] = parse_scalar(value, int, option)
            else:
                key = _KEY_OF_OPTION[option]
                values[key] = settings_of(ClusterSettings)[key].parse(value, option)
        gpu_count = counts.get("--gpu", 0)
        if gpu_count not in (0, 1):
            raise InputError("--gpu must be 0 or 1, since a worker uses one GPU; add --workers")
        ClusterSettings(**values)  # Checks the values while their place is known.
    return Launcher(place, values, has_gpu=gpu_count == 1, max_workers=counts.get("--max-jobs-run"))


def _backend_of(program: str) -> str:
    """Return the name of the back end that one of Kaldi's launcher scripts stands for."""
    backend_of_script = {
        backend.kaldi_launcher: name
        for name, backend in load_all_backends().items()
        if backend.kaldi_launcher
    }
    script = Path(program).name
    if script not in backend_of_script:
        known = " and ".join(backend_of_script)
        hint = "name a file with --cmd-file" if program.endswith(".sh") else "give --cmd"
        raise InputError(f"only {known} are known, not {quoted(program)}; {hint}")
    return backend_of_script[script]


def _options(words: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each option with its value, which follows an `=` or is the next word."""
    known = [*_KEY_OF_OPTION, *_COUNT_OPTIONS]
    remaining = iter(words)
    for word in remaining:
        option, equals_sign, value = word.partition("=")
        if option not in known:
            raise InputError(f"{quoted(option)} cannot be honoured{suggestion(option, known)}")
        if not equals_sign:
            value = next(remaining, "")
        if not value:
            raise InputError(f"{option} needs a value")
        yield option, value
