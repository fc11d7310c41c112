"""The source reaches files only in the ways that keep the rules of `nnetbuild.io`."""

import ast
import re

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


def calls():
    """Yield the place, the function's name and the arguments' text of each call in the source."""
    for file in sorted(PACKAGE.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call):
                place = f"{file.relative_to(PACKAGE)}:{node.lineno}"
                yield place, ast.unparse(node.func), [ast.unparse(each) for each in node.args]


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
    starters = [file for file in PACKAGE.rglob("*.py") if "sys.executable" in file.read_text()]
    assert starters == [PACKAGE / "interpreter.py"]
