"""Reading and writing archives and scp files."""

import gzip
import io
import os
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from nnetbuild import InputError
from nnetbuild.io.atomic import atomic_write
from nnetbuild.io.long_matrix import LongMatrix
from nnetbuild.io.reader import Reader
from nnetbuild.io.tables import read_entry, read_table, write_archive, write_table
from nnetbuild.io.writer import Writer
from tests.support.commands import refused, run, run_ok
from tests.support.files import write_matrices

MATRICES = arrays(
    np.float32,
    array_shapes(min_dims=2, max_dims=2),
    elements=st.floats(width=32, allow_nan=False),
)
TABLE = {"a": np.arange(12, dtype=np.float32).reshape(4, 3), "b": np.ones((1, 3), np.float32)}


@pytest.fixture
def archive(tmp_path):
    write_matrices(tmp_path / "x.ark", TABLE)
    return tmp_path / "x.ark"


@given(st.dictionaries(st.text("ab-é1", min_size=1), MATRICES), st.sampled_from(["", ",t"]))
def test_round_trip(tmp_path_factory, table, mode):
    folder = tmp_path_factory.mktemp("table")
    with write_table(f"ark,scp{mode}:{folder}/x.ark,{folder}/x.scp") as add:
        for key, value in table.items():
            add(key, value)
    np.testing.assert_equal(dict(read_table(f"ark,s,cs:{folder}/x.ark")), table)
    np.testing.assert_equal(dict(read_table(f"scp:{folder}/x.scp")), table)


@given(st.lists(st.integers(-(2**31), 2**31 - 1)), st.booleans())
def test_integer_vectors_round_trip(values, binary):
    stream = io.BytesIO()
    Writer(stream, binary).integers(np.array(values, np.int32))
    reader = Reader(io.BytesIO(stream.getvalue()), "x")
    reader.binary = binary
    assert reader.integers().tolist() == values


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_integer_vectors_in_text_may_have_any_line_ending(ending, tmp_path):
    path = tmp_path / "ali.txt"
    path.write_text("a 1 2\nb\nc [ 3 ]\n", newline=ending)
    table = dict(read_table(f"ark:{path}", Reader.integers))
    np.testing.assert_equal(table, {"a": [1, 2], "b": [], "c": [3]})


def test_integers_with_no_last_line_ending_may_have_lost_digits(tmp_path):
    (tmp_path / "ali.txt").write_text("a 1 2\nb 3")
    with pytest.raises(InputError, match=r"'b'.*no ending: add one, unless the file is truncated"):
        list(read_table(f"ark:{tmp_path}/ali.txt", Reader.integers))


def test_the_bytes_of_a_table_never_change(tmp_path):
    """A finished stage is known by the digests of its files."""
    write_matrices(tmp_path / "x.ark", {"é": [[1, -2]], "empty": np.zeros((0, 3))})
    assert (tmp_path / "x.ark").read_bytes() == (
        b"\xc3\xa9 \0BFM \4\1\0\0\0\4\2\0\0\0\0\0\x80\x3f\0\0\0\xc0empty \0BFM \4\0\0\0\0\4\0\0\0\0"
    )
    assert (tmp_path / "x.scp").read_text() == f"é {tmp_path}/x.ark:3\nempty {tmp_path}/x.ark:32\n"


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize(
    ("kind", "program", "value"),
    [
        ("matrix", "copy-feats", np.array([[0.1, -2e-30], [1 / 3, 4]], np.float32)),
        ("vector", "copy-vector", np.array([0.1, 1 / 3, 7e20], np.float32)),
        ("integers", "copy-int-vector", np.array([3, -1, 2**31 - 1], np.int32)),
    ],
)
def test_kaldi_reads_every_kind_of_table(kind, program, value, binary, kaldi, tmp_path):
    archive = str(tmp_path / "x.ark")
    script = str(tmp_path / "x.scp")
    with write_archive(archive, script, getattr(Writer, kind), binary=binary) as add:
        add("a", value)
        add("b", value[:1])
    for specifier in (f"ark:{archive}", f"scp:{script}"):
        kaldi(program, specifier, f"ark:{tmp_path}/copy.ark")
        copy = dict(read_table(f"ark:{tmp_path}/copy.ark", getattr(Reader, kind)))
        np.testing.assert_equal(copy, {"a": value, "b": value[:1]})


@given(MATRICES, st.lists(st.integers(0, 6), max_size=3), st.booleans())
def test_a_matrix_in_blocks_is_written_as_a_whole_one(matrix, cuts, binary):
    at_once, in_blocks = io.BytesIO(), io.BytesIO()
    Writer(at_once, binary).matrix(matrix)
    Writer(in_blocks, binary).matrix(LongMatrix(matrix.shape, np.split(matrix, sorted(cuts))))
    assert in_blocks.getvalue() == at_once.getvalue()


@pytest.mark.parametrize("compress", [False, True])
def test_a_long_matrix_is_written_in_bounded_memory(compress):
    block = np.ones((100, 1000), np.float32)
    tracemalloc.start()
    try:
        with write_archive(os.devnull, None, compress=compress) as add:
            add("long", LongMatrix((10_000, 1000), (block.copy() for _ in range(100))))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 5 * block.nbytes


def test_pipes_and_gzip(archive, tmp_path):
    with write_table(f"ark:| gzip -c > {tmp_path}/y.gz") as add:
        for key, value in read_table(f"ark:cat {archive} |"):
            add(key, value)
    assert gzip.decompress((tmp_path / "y.gz").read_bytes()) == archive.read_bytes()
    np.testing.assert_equal(dict(read_table(f"ark:{tmp_path}/y.gz")), TABLE)


@pytest.mark.parametrize(
    "command", ["false", "cat {}; false", "head -c 30 {}; exit 3", "false | cat"]
)
def test_a_failing_pipe_is_an_error(command, archive):
    with pytest.raises(InputError, match="exit status"):
        list(read_table(f"ark:{command.format(archive)} |"))


def test_ranges(archive):
    assert read_entry(f"{archive}:2[1:2,0:1]").tolist() == [[3, 4], [6, 7]]
    assert read_entry(f"{archive}:2[:,2:2]").shape == (4, 1)
    with pytest.raises(InputError, match="past the end"):
        read_entry(f"{archive}:2[1:20]")


@pytest.mark.parametrize("offset", [1000, 10**18 - 1])
def test_an_offset_past_the_end_is_refused(offset, archive):
    with pytest.raises(InputError, match=rf"x\.ark: .*byte {offset}"):
        read_entry(f"{archive}:{offset}")


def test_an_archive_cut_anywhere_is_truncated(archive):
    data = archive.read_bytes()
    for size in set(range(1, len(data))) - {data.index(b"b \0B")}:
        archive.write_bytes(data[:size])
        with pytest.raises(InputError, match="truncated"):
            list(read_table(f"ark:{archive}"))


def test_a_repeated_key_is_refused_unless_permissive(archive):
    archive.write_bytes(archive.read_bytes() * 2)
    with pytest.raises(InputError, match=r"'a'.*repeated"):
        list(read_table(f"ark:{archive}"))
    assert [key for key, _ in read_table(f"ark,p:{archive}")] == ["a", "b"]


def test_a_failed_write_leaves_the_old_file(archive):
    before = archive.read_bytes(), sorted(os.listdir(archive.parent))

    def fail():
        with atomic_write(archive) as file:
            file.write(b"half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    assert (archive.read_bytes(), sorted(os.listdir(archive.parent))) == before


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("dim", ["dimension", "takes 8"]),
        ("nan", ["NaN"]),
        ("pickle", ["pickle"]),
        ("ragged", ["uneven"]),
        ("trunc_key", ["truncated"]),
        ("trunc_mid", ["truncated"]),
        ("trunc_text", ["truncated"]),
    ],
)
def test_bad_archives(name, words, shared, tmp_path):
    net = shared / "config-cases/clean.config"
    table = f"ark:{shared}/bad-archives/{name}.ark"
    message = refused("compute", net, table, f"ark,scp:{tmp_path}/y.ark,{tmp_path}/y.scp")
    assert all(word in message for word in [f"{name}.ark", "utterance", *words])
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["good", "short"])
def test_good_archives(name, shared, tmp_path):
    net = shared / "config-cases/clean.config"
    table = f"ark:{shared}/bad-archives/{name}.ark"
    (tmp_path / "y.txt").write_text(run_ok("compute", net, table, "ark,t:-").out)
    shapes = {key: value.shape for key, value in read_table(f"ark:{tmp_path}/y.txt")}
    assert shapes == {key: (len(value), 10) for key, value in read_table(table)}
    assert run("compute", net, table, "ark:/dev/null").status == 0
    assert not os.path.isfile("/dev/null")
