"""Compressed matrices, against Kaldi's and against the values that checkpoints depend on."""

import hashlib
import io
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from nnetbuild import InputError
from nnetbuild.io.compressed import payload_size
from nnetbuild.io.long_matrix import LongMatrix
from nnetbuild.io.reader import Reader
from nnetbuild.io.tables import read_table, write_archive
from nnetbuild.io.writer import Writer
from tests.support.files import write_matrices

# Of the values that the first release gives for `arbitrary_matrix`.
RELEASED_DIGESTS = {"CM": "d92908e342949bd3", "CM2": "513f151f327e7e6a", "CM3": "1d4d7be56ab0b3c8"}


def arbitrary_matrix(kind, rows=300, columns=40):
    header = struct.pack("<ffII", -73.21, 181.7, rows, columns)
    payload = hashlib.shake_128(b"codes").digest(payload_size(kind, rows, columns))
    return f"\0B{kind} ".encode() + header + payload


def read_matrix(data):
    reader = Reader(io.BytesIO(data), "x")
    reader.start_object()
    return reader.matrix()


def write_compressed(path, table):
    with write_archive(str(path), str(path.with_suffix(".scp")), compress=True) as add:
        for key, matrix in table.items():
            add(key, matrix)


@st.composite
def matrices(draw):
    """Columns may be constant, or narrow and far from zero."""
    shape = draw(st.tuples(st.integers(1, 30), st.integers(1, 5)))
    values = draw(arrays(np.float32, shape, elements=st.integers(-1000, 1000)))
    scale = draw(st.sampled_from([1e-12, 1e-5, 0.013, 1, 1e9]))
    return (scale * values + draw(st.sampled_from([0, -3.7, 1000]))).astype(np.float32)


@pytest.mark.parametrize("kind", RELEASED_DIGESTS)
def test_expanded_values_never_change(kind):
    """A checkpoint holds a digest of its features, and would not resume."""
    values = read_matrix(arbitrary_matrix(kind))
    assert hashlib.sha256(values.tobytes()).hexdigest()[:16] == RELEASED_DIGESTS[kind]


@pytest.mark.parametrize("kind", RELEASED_DIGESTS)
def test_a_matrix_cut_anywhere_is_truncated(kind):
    data = arbitrary_matrix(kind, rows=9, columns=2)
    for size in range(len(data)):
        with pytest.raises(InputError, match="truncated"):
            read_matrix(data[:size])


@pytest.mark.parametrize("method", [2, 3, 5])
def test_what_kaldi_compresses_expands_as_in_kaldi(method, kaldi, tmp_path):
    write_matrices(tmp_path / "x.ark", {"u": np.random.default_rng(0).normal(size=(50, 7))})
    options = "--compress=true", f"--compression-method={method}"
    kaldi("copy-feats", *options, "ark:x.ark", "ark:c.ark", cwd=tmp_path)
    kaldi("copy-feats", "ark:c.ark", "ark:plain.ark", cwd=tmp_path)
    expanded = dict(read_table(f"ark:{tmp_path}/c.ark"))
    expanded_by_kaldi = dict(read_table(f"ark:{tmp_path}/plain.ark"))
    np.testing.assert_allclose(expanded["u"], expanded_by_kaldi["u"], atol=1e-5)


@settings(max_examples=settings().max_examples // 3)
@given(st.lists(matrices(), min_size=1, max_size=8))
def test_we_compress_as_kaldi_does(kaldi, tmp_path_factory, drawn):
    folder = tmp_path_factory.mktemp("compressed")
    table = {f"u{number}": matrix for number, matrix in enumerate(drawn)}
    write_matrices(folder / "plain.ark", table)
    write_compressed(folder / "compressed.ark", table)
    kaldi("copy-feats", "scp:compressed.scp", "ark:expanded.ark", cwd=folder)
    kaldi("copy-feats", "--compress=true", "ark:plain.ark", "ark:kaldi.ark", cwd=folder)
    assert (folder / "compressed.ark").stat().st_size == (folder / "kaldi.ark").stat().st_size

    expanded = dict(read_table(f"scp:{folder}/compressed.scp"))
    expanded_by_kaldi = dict(read_table(f"ark:{folder}/expanded.ark"))
    for key, matrix in table.items():
        rounding = 1e-6 * np.abs(matrix).max()
        span = np.ptp(matrix) or 1 + np.abs(matrix).max()
        # The quantiles have 16 bits. At least 63 codes lie between one quantile and the next.
        half_step = np.ptp(matrix, axis=0) / 126 if len(matrix) > 8 else 0
        allowed = half_step + 2 * span / 65535 + rounding
        assert (np.abs(expanded[key] - matrix) <= allowed).all()
        np.testing.assert_allclose(expanded[key], expanded_by_kaldi[key], rtol=0, atol=rounding)


def test_what_cannot_be_compressed_is_written_in_full(tmp_path):
    rows = np.random.default_rng(0).normal(size=(20, 3))
    table = {
        "empty": np.zeros((0, 3)),
        "nan": np.array([[1, np.nan]]),
        "infinite": np.array([[1, -np.inf]]),
        "huge": np.array([[-3e38, 3e38]]),
    }
    write_matrices(tmp_path / "plain.ark", table | {"long": rows})
    write_compressed(tmp_path / "x.ark", table | {"long": LongMatrix(rows.shape, [rows])})
    assert (tmp_path / "x.ark").read_bytes() == (tmp_path / "plain.ark").read_bytes()


def test_only_matrices_are_compressed(tmp_path):
    archive = write_archive(str(tmp_path / "x.ark"), None, Writer.integers, compress=True)
    with pytest.raises(ValueError, match="matrices"), archive:
        pass
