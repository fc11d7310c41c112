"""The files that say how a model's features are normalized."""

from pathlib import Path

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError, located
from nnetbuild.features.online_cmvn import OnlineCmvnOptions, OnlineNormalization
from nnetbuild.features.options import NO_CMVN, CmvnOptions
from nnetbuild.features.pipeline import Normalization
from nnetbuild.io.atomic import write_lines
from nnetbuild.io.flags import format_flags, read_flags
from nnetbuild.io.objects import reading_object, writing_object
from nnetbuild.io.tables import require_finite
from nnetbuild.model_dir.layouts import Layout


def read_normalization(files: Layout) -> Normalization:
    """Return the normalization that a directory records, or else the usual one of its layout."""
    if online := files.online_cmvn_files():
        options = OnlineCmvnOptions.read(online.options) if online.options else OnlineCmvnOptions()
        statistics = read_global_statistics(online.global_statistics)
        with located(online.options):
            options.skipped(statistics.shape[1] - 1)
        return OnlineNormalization(options, statistics, remembers_speakers=not files.is_vosk)
    if files.is_deployed:
        return NO_CMVN
    values = read_flags(files.cmvn_options, CmvnOptions) if files.cmvn_options.is_file() else {}
    with located(files.cmvn_options):
        return CmvnOptions(**values)


def write_normalization(files: Layout, cmvn: Normalization) -> None:
    """Record a normalization in a flat directory, as Kaldi's training scripts do."""
    options = cmvn.options if isinstance(cmvn, OnlineNormalization) else cmvn
    write_lines(files.cmvn_options, [" ".join(format_flags(options))])
    if isinstance(cmvn, OnlineNormalization):
        write_global_statistics(files.global_statistics, cmvn.global_statistics)
        write_lines(files.online_cmvn, [])
    else:
        files.online_cmvn.unlink(missing_ok=True)


def write_global_statistics(path: Path, statistics: Array) -> None:
    """Write statistics, (2, dim + 1), as text."""
    with writing_object(path, binary=False) as writer:
        writer.matrix(statistics, double=True)


def read_global_statistics(path: Path) -> Array:
    """Return the checked statistics, (2, dim + 1), in a file such as global_cmvn.stats."""
    statistics = read_matrix(path).astype(np.float64)
    if len(statistics) != 2 or statistics.shape[1] < 2 or not statistics[0, -1] > 0:
        raise InputError(
            "expected CMVN statistics: two rows, of which the first ends with a positive count",
            path,
        )
    return statistics


def read_matrix(path: Path) -> Array:
    """Return the finite matrix that a file holds, in text or binary."""
    with reading_object(path) as reader, located(path):
        matrix = reader.matrix()
        require_finite(matrix)
    return matrix
