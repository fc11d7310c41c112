"""Kaldi's table specifiers, such as `scp,p:feats.scp` and `ark,scp:out.ark,out.scp`."""

import os
from typing import NamedTuple

from nnetbuild.errors import InputError, quoted

# Kaldi's hints about order and read-ahead promise things that a reader is free not to use.
_READ_OPTIONS = {"b", "t", "o", "no", "s", "ns", "cs", "ncs", "p", "np", "bg"}
_WRITE_OPTIONS = {"b", "t", "f", "nf"}


class TableSource(NamedTuple):
    """Where a table is read from. A `permissive` read warns of a bad entry and does not fail."""

    name: str
    is_script: bool
    permissive: bool


class TableTarget(NamedTuple):
    """The archive that a table is written to, and the scp that indexes it, if there is one."""

    archive: str
    script: str | None
    binary: bool


def parse_source(specifier: str) -> TableSource:
    """Parse what Kaldi calls an rspecifier."""
    kinds, options, name = _split(specifier, _READ_OPTIONS)
    if len(kinds) > 1:
        raise InputError("a table is read from ark: or from scp:, not from both", specifier)
    return TableSource(name, is_script=kinds == ["scp"], permissive="p" in options)


def parse_target(specifier: str) -> TableTarget:
    """Parse what Kaldi calls a wspecifier."""
    kinds, options, names = _split(specifier, _WRITE_OPTIONS)
    binary = "t" not in options
    if kinds == ["ark"]:
        return TableTarget(names, None, binary)
    if kinds != ["ark", "scp"] or "," not in names:
        raise InputError("write to ark:FILE or to ark,scp:ARK,SCP", specifier)
    archive, script = names.split(",", 1)
    if archive == "-" or archive.startswith("|"):
        raise InputError("an scp can only point into a file, not into a pipe", specifier)
    if os.path.abspath(archive) == os.path.abspath(script):
        raise InputError("the ark and the scp need different names", specifier)
    return TableTarget(archive, script, binary)


def _split(specifier: str, allowed_options: set[str]) -> tuple[list[str], set[str], str]:
    """Return the kinds (ark and scp) in their order, the options, and what follows the colon."""
    prefix, colon, names = specifier.partition(":")
    words = [word.strip() for word in prefix.split(",")]
    kinds = [word for word in words if word in ("ark", "scp")]
    if not colon or not kinds or not names.strip():
        raise InputError(
            f"{quoted(specifier, 200)} is not a table; write ark:FILE, ark,t:FILE or scp:FILE"
        )
    options = set(words) - set(kinds)
    if unknown := options - allowed_options:
        raise InputError(f"unknown table option {quoted(min(unknown))}", specifier)
    return kinds, options, names.strip()
