"""Writing inputs and reading results."""

import json
import shutil

import numpy as np

from nnetbuild.data.corpus import read_transcripts
from nnetbuild.io.tables import write_archive
from nnetbuild.io.writer import Writer

_LARGEST_TEXT_MATRIX = 1000  # Elements. Text is slow to read.
_TABLES_BY_UTTERANCE = ("segments", "feats.scp", "text", "utt2spk", "utt2uniq")


def write_matrices(path, table, write=Writer.matrix):
    """Write a dict of arrays as an archive, with its scp beside it."""
    with write_archive(str(path), str(path.with_suffix(".scp")), write) as add:
        for key, value in table.items():
            add(key, np.asarray(value))


def write_matrix(path, value):
    """Write one matrix or vector as a file of Kaldi's."""
    with path.open("wb") as file:
        writer = Writer(file, binary=np.size(value) > _LARGEST_TEXT_MATRIX)
        writer.start_object()
        write = writer.matrix if np.ndim(value) == 2 else writer.vector
        write(np.asarray(value))


def json_lines(path):
    """Return the values in a JSON Lines file."""
    return [json.loads(line) for line in path.read_text().splitlines()]


def merged(path):
    """Return the transcripts in a file of AN4's words, with OH written as O, which sounds alike."""
    return {
        utterance: ["O" if word == "OH" else word for word in words]
        for utterance, words in read_transcripts(path).items()
    }


def copy_part(source, target, part):
    """Copy a data directory with only the utterances that the slice `part` chooses.

    Return `target`. The directory must have `segments` or `feats.scp`.
    """
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    for name in _TABLES_BY_UTTERANCE:
        if (target / name).exists():
            lines = sorted((target / name).read_text().splitlines(keepends=True))
            (target / name).write_text("".join(lines[part]))
    return target
