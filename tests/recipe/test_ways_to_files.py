"""The source reaches files only in the ways that keep the rules of `nnetbuild.io`."""

import ast
import re
from functools import cache

from tests.support.paths import ROOT

PACKAGE = ROOT / "nnetbuild"
READS_UNSEEN = re.compile(r"(?!read_bytes$|read_text$)(.*\.)?(open|read_bytes|read_text)")
OPENS_NO_FILE = ("ShardSet.open", "os.open", "av.open", "archive.open", "tarfile.open")
# What these read is no input of a stage, or is covered by a shard set's index.
MAY_READ_UNSEEN = (
    *("cli/", "export/", "jobs/", "native/", "report/", "submit/", "data/shards/"),
    *("io/atomic.py", "io/locks.py", "io/streams.py"),
    *("recipe/file_hashes.py", "recipe/runner.py", "train/journal.py"),
)
TAKES_COMMANDS = ("open_input", "open_output", "read_archive", "write_archive", "read_entry")
NAMES = ("open", "read_bytes", "read_text", *TAKES_COMMANDS)


@cache
def calls():
    """Return the place, the function's name and the arguments' text of each call of interest."""
    found = []
    for file in sorted(PACKAGE.rglob("*.py")):
        text = file.read_text()
        if not re.search(rf"\b({'|'.join(NAMES)})\(", text):
            continue
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Call) and last_name(node.func) in NAMES:
                place = f"{file.relative_to(PACKAGE)}:{node.lineno}"
                found.append((place, ast.unparse(node.func), list(map(ast.unparse, node.args))))
    return found


def last_name(function):
    return getattr(function, "attr", None) or getattr(function, "id", None)


def test_no_stage_can_read_a_file_unseen():
    """Use `open_file`, `read_bytes` or `read_text` of `nnetbuild.io`, which note what is read."""
    unseen = [
        place
        for place, function, arguments in calls()
        if READS_UNSEEN.fullmatch(function)
        and function not in OPENS_NO_FILE
        and not {"'w'", "'wb'", "'ab'"} & set(arguments)
        and not place.startswith(MAY_READ_UNSEEN)
    ]
    assert unseen == []


def test_no_path_is_made_a_name_that_could_be_a_command():
    """Pass the `Path` itself."""
    converted = [
        place
        for place, function, arguments in calls()
        if function in TAKES_COMMANDS and any(text.startswith("str(") for text in arguments)
    ]
    assert converted == []


def test_python_is_started_only_without_the_current_directory():
    """Use `module_command`."""
    unsafe = re.compile(r'sys\.executable,\s*"-[mc]"')
    assert [file for file in PACKAGE.rglob("*.py") if unsafe.search(file.read_text())] == []
