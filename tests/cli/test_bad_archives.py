"""Every kind of bad archive, given to every command that reads features."""

import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from nnetbuild.io.tables import read_table
from tests.support.commands import refused
from tests.support.files import write_matrices
from tests.support.paths import FIXTURES

COMMANDS = {
    "compute": "compute work/model/final.mdl scp:data/feats.scp ark,scp:out/y.ark,out/y.scp",
    "decode": "decode --model=work/model/final.mdl --graph=graph --data=data --dir=out --lattices",
    "train": "train --net=net.config --data=data --ali=ali --dir=out --epochs=1",
}
# Each kind of damage, and a pattern that its message must match.
KINDS = {
    "cut": "truncated",
    "uneven": "uneven",
    "nan": "NaN",
    "infinity": "infinity",
    "dimension": "dimension 7, but .* 8",
    "repeated": "repeated",
    "range": "range",
    "pipe": "exit status 3",
    "pickle": "pickle",
}


class Trap:
    """Leaves a file behind if it is unpickled."""

    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def bad_entry(kind, key, rows):
    """Write a bad archive, and return the rest of the utterance's line in the scp."""
    spoiled = {"nan": rows * np.nan, "infinity": rows + np.inf, "dimension": rows[:, :7]}
    archive = Path("bad.ark")
    write_matrices(archive, {key: spoiled.get(kind, rows)})
    start = f"{key} ".encode()
    entry = f"bad.ark:{len(start)}"
    contents = {
        "cut": archive.read_bytes()[:-5],
        "uneven": start + b" [\n 1 2 3 4 5 6 7 8\n 1 2 ]\n",
        "pickle": start + b"PKL" + pickle.dumps(Trap()),
    }
    archive.write_bytes(contents.get(kind, archive.read_bytes()))
    return {
        "repeated": f"{entry}\n{key} {entry}",
        "range": f"{entry}[0:{len(rows) + 50}]",
        "pipe": f"tail -c +{len(start) + 1} bad.ark; exit 3 |",
    }.get(kind, entry)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("kind", KINDS)
def test_it_is_named_and_nothing_is_written(kind, command, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "v1", tmp_path / "v1"))
    table = dict(read_table("ark:data/feats.ark"))
    key, rows = table.popitem()
    write_matrices(Path("data/feats.ark"), table)
    with Path("data/feats.scp").open("a") as script:
        print(key, bad_entry(kind, key, rows), file=script)
    message = refused(*COMMANDS[command].split()).splitlines()[-1]
    assert re.search(KINDS[kind], message)
    assert "feats.scp" in message
    assert repr(key) in message
    assert {path.name for path in Path("out").rglob("*")} <= {".lock"}
    assert not Path("unpickled").exists()
