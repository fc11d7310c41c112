"""Writing inputs and reading results."""

import json

import numpy as np

from nnetbuild.data.corpus import read_transcripts
from nnetbuild.io.tables import write_archive
from nnetbuild.io.writer import Writer


def write_matrices(path, table, write=Writer.matrix):
    with write_archive(str(path), str(path.with_suffix(".scp")), write) as add:
        for key, value in table.items():
            add(key, np.asarray(value))


def write_matrix(path, value):
    with path.open("wb") as file:
        writer = Writer(file, binary=np.size(value) > 1000)
        writer.start_object()
        (writer.matrix if np.ndim(value) == 2 else writer.vector)(np.asarray(value))


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def merged(path):
    return {
        k: ["O" if w == "OH" else w for w in words] for k, words in read_transcripts(path).items()
    }
