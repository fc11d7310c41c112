"""Shard sets on a disk. test_store.py and test_cache.py have them behind URLs."""

import json
import shutil
import tarfile
import tempfile
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import read_corpus
from nnetbuild.data.shards.index import File, member_stem
from nnetbuild.data.shards.local_paths import local_path
from nnetbuild.data.shards.sets import ShardSet
from nnetbuild.data.shards.writing import cut_points
from nnetbuild.errors import InputError
from nnetbuild.features.options import FeatureOptions
from nnetbuild.io.locations import Url, as_location, parse_location
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.recipe.settings import read_recipe
from tests.support.commands import refused, run_ok
from tests.support.paths import FIXTURES
from tests.support.shards import (
    audio_data,
    contents,
    feature_data,
    files_in,
    flipped,
    shard,
    write_noise,
)


@pytest.fixture
def data(tmp_path):
    return audio_data(tmp_path / "data")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def member_names(folder):
    names = []
    for path in sorted(folder.glob("*.tar")):
        with tarfile.open(path) as tar:
            names += tar.getnames()
    return names


def write_manifest(path, *lines):
    path.write_text("".join(f"{json.dumps(line, default=str)}\n" for line in lines))
    return path


@pytest.mark.parametrize("count", [1, 4, 12])
def test_a_set_stands_in_for_its_data(count, data, out):
    expected = contents(data)
    shard(data, out, count=count)
    shutil.rmtree(data)
    assert len(list(out.rglob("*.tar"))) == count
    assert member_names(out)[:2] == ["u00.wav", "u00.json"]
    assert contents(out) == expected
    numbers = [utterance.shard for utterance in read_corpus(out).utterances]
    assert numbers == sorted(numbers)
    assert set(numbers) == set(range(count))
    assert "intact" in run_ok("verify", out).out


@given(st.lists(st.integers(0, 100), min_size=1, max_size=60), st.data())
def test_shards_are_never_empty(durations, data):
    count = data.draw(st.integers(1, len(durations)))
    cuts = cut_points(durations, count)
    assert (len(cuts), cuts[0], cuts[-1]) == (count + 1, 0, len(durations))
    assert all(start < end for start, end in pairwise(cuts))


@given(st.lists(st.integers(1, 20), min_size=40, max_size=100), st.integers(1, 8))
def test_shards_are_about_equal(durations, count):
    for start, end in pairwise(cut_points(durations, count)):
        assert abs(sum(durations[start:end]) - sum(durations) / count) <= 1.5 * max(durations)


def test_segments_and_commands_lose_nothing_and_give_the_same_bytes(tmp_path, out):
    data = tmp_path / "data"
    mono = write_noise(data / "a.wav", 1)
    stereo = write_noise(data / "b.flac", 1, channels=2)
    (data / "wav.scp").write_text(f"a echo >> {data}/runs; cat {mono} |\nb {stereo}\n")
    (data / "segments").write_text("a1 a 0.1 0.4\na2 a 0 -1\na3 a 1 1.2\nb1 b 0.5 -1\n")
    (data / "utt2uniq").write_text("a2 a1\n")
    shard(data, out)
    assert (data / "runs").read_text() == "\n"
    assert contents(out) == contents(data)
    assert b"cat " not in b"".join(files_in(out).values())
    moved = shard(shard(out, tmp_path / "two", count=2), tmp_path / "again")
    assert files_in(moved) == files_in(out) == files_in(shard(data, tmp_path / "same"))


def test_features_keep_their_options_and_statistics(data, out):
    features = data.parent / "features"
    run_ok("features", "--data", data, "--dir", features, "--speeds=0.9,1")
    (features / "feats.scp").write_text((features / "feats.scp").read_text().partition("\n")[2])
    shard(features, out)
    assert contents(out) == contents(features)
    assert ModelDirectory.at(out).read_feature_options(40) == FeatureOptions(num_mel_bins=40)


def test_kaldis_compressed_features_stay_compressed(an4, out):
    shard(an4 / "test_hires", out)
    assert contents(out) == contents(an4 / "test_hires")
    size = sum(path.stat().st_size for path in out.glob("*.tar"))
    assert size < 1.5 * (an4 / "test_hires/feats.ark").stat().st_size


def test_features_of_a_set_are_those_of_its_data(data, out):
    shard(data, out)
    for source, name in ((data, "plain"), (out, "packed")):
        run_ok("features", "--data", source, "--dir", out.parent / name, "--speeds=0.9,1,1.1")
    assert contents(out.parent / "packed") == contents(out.parent / "plain")
    for table in ("feats.scp", "utt2spk", "text", "utt2num_frames"):
        lines = (out.parent / "packed" / table).read_text().splitlines()
        assert lines == sorted(lines)
    assert "never changes" in refused("features", "--data", out, "--dir", out)


def test_several_corpora_are_merged(tmp_path, out):
    odd = feature_data(tmp_path / "odd", "ac")
    even = feature_data(tmp_path / "even", "bd")
    assert contents(shard(odd, even, out)) == contents(odd) | contents(even)
    assert "feats.scp:1 too" in refused("shard", odd, odd, tmp_path / "x", "--num-shards=1")
    audio = audio_data(tmp_path / "audio", 1)
    assert "one kind" in refused("shard", odd, audio, tmp_path / "x", "--num-shards=1")


def test_equal_file_names_do_not_collide(tmp_path, out):
    files = [write_noise(tmp_path / name / "x.wav", 0.1, n) for n, name in enumerate("abc")]
    lines = [{"audio_filepath": file, "text": file.parent.name} for file in files]
    first = write_manifest(tmp_path / "1.jsonl", *lines[:2])
    packed = contents(shard(first, write_manifest(tmp_path / "2.jsonl", lines[2]), out))
    assert list(packed) == ["a-x", "b-x", "c-x"]
    assert len({samples for *_, samples in packed.values()}) == 3
    twice = write_manifest(tmp_path / "3.jsonl", lines[0], lines[0])
    assert "3.jsonl:2: utterance 'x' is repeated" in refused("shard", twice, out, "--num-shards=1")


_IDS = st.text(st.characters(codec="utf-8"), min_size=1).filter(lambda key: key.split() == [key])


@settings(max_examples=5)
@given(st.sets(_IDS, min_size=1, max_size=5))
@example({"../../x", "/etc/x", "..", "a/b", "a%2Fb", "a.json", "a", "x|", "\0"})
@example({"é" * 500, "é" * 501})
def test_no_id_collides_or_escapes(keys):
    with tempfile.TemporaryDirectory() as name:
        audio = write_noise(Path(name, "a.wav"), 0.01)
        lines = ({"audio_filepath": audio, "id": key} for key in keys)
        out = shard(write_manifest(Path(name, "m.jsonl"), *lines), Path(name, "out"), count=1)
        assert set(contents(out)) == keys
        names = member_names(out)
    assert len(set(names)) == 2 * len(keys)
    assert all("/" not in n and n.count(".") == 1 and n[0] != "." and len(n) < 255 for n in names)


@given(_IDS, _IDS)
def test_stems_differ_as_ids_do(first, second):
    assert (member_stem(first) == member_stem(second)) == (first == second)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "give --num-shards"),
        ("--num-shards=0", "at least 1"),
        ("--num-shards=13", "only 12 utterances"),
        ("--num-shards=1 --lexicon=nothing", "nothing: there is no such file"),
        ("--num-shards=1 --lang=data", "L.fst: there is no such file"),
        ("--num-shards=1 --ali=data", "final.mdl: there is no such file"),
        ("--num-shards=1 --side=data", "an scp may run commands"),
        ("--num-shards=1 --side=../x=data/text", "cannot be called '../x'"),
        ("--num-shards=1 --side=index.json=data/text", "two things called"),
        ("--num-shards=1 --side=data/text --side=text/a=data/text", "two things called"),
    ],
)
def test_mistakes_leave_nothing(options, message, data, monkeypatch):
    monkeypatch.chdir(data.parent)
    assert message in refused("shard", data, "out", *options.split())
    assert list(data.parent.iterdir()) == [data]


def test_bad_audio_is_named_and_leaves_nothing(data, out):
    (data / "u07.wav").write_text("no audio")
    assert "wav.scp:8: utterance 'u07'" in refused("shard", data, out, "--num-shards=2")
    assert list(data.parent.iterdir()) == [data]


def test_only_a_set_is_replaced_and_only_by_force(data, out):
    assert "other files" in refused("shard", data, data, "--num-shards=2", "--force")
    assert files_in(shard(data, out)) == files_in(shard(data, out))
    assert "--force" in refused("shard", data, out, "--num-shards=2")
    assert "--force" in refused("shard", data, out, "--num-shards=3", f"--lm={data}/text")
    assert len(list(shard(data, out, "--force", count=2).glob("*.tar"))) == 2
    (out / "notes").touch()
    assert "such as notes" in refused("shard", data, out, "--num-shards=2", "--force")


def test_verify_names_each_bad_file_and_upload_repairs_it(data, out):
    copy = out.parent / "copy"
    run_ok("upload", shard(data, out, count=4), f"file://{copy}")
    changed, cut, lost, good = sorted(copy.glob("*.tar"))
    changed.write_bytes(flipped(changed.read_bytes(), -1))
    cut.write_bytes(cut.read_bytes()[:1000])
    lost.unlink()
    message = refused("verify", copy)
    assert all(path.name in message for path in (changed, cut, lost))
    assert good.name not in message
    assert changed.name in refused("features", "--data", copy, "--dir", out.parent / "f")
    assert "shard-0000" in refused("upload", copy, out.parent / "third")
    assert not (out.parent / "third").exists()
    assert "sent 3 files" in run_ok("upload", out, copy).out
    assert files_in(copy) == files_in(out)


def test_damage_during_a_run_is_noticed(data, out):
    first = read_corpus(shard(data, out)).utterances[0].audio
    AudioReader().read(first)
    path = Path(str(first.source))
    path.write_bytes(flipped(path.read_bytes(), first.source.offset + 100))
    with pytest.raises(InputError, match=f"{path.name}: this file is damaged"):
        AudioReader().read(first)


def test_side_files_are_checked_and_other_paths_left_alone(data, out):
    shard(data, out, f"--lexicon={data}/text")
    for path in (out, out / "lexicon.txt", out / "unlisted", data / "text", Path("nothing")):
        assert local_path(path) == path
    (out / "lexicon.txt").write_bytes(flipped((data / "text").read_bytes()))
    options = "--lexicon", out / "lexicon.txt", "--dir", out.parent / "lang"
    assert "lexicon.txt: this file is damaged" in refused("lang", *options)


def test_any_flipped_bit_of_the_index_is_refused(data, out):
    whole = (shard(data, out) / "index.json").read_bytes()
    for position in range(0, len(whole), 7):
        (out / "index.json").write_bytes(flipped(whole, position))
        with pytest.raises(InputError, match=r"index\.json: "):
            read_corpus(out)


@pytest.mark.parametrize("name", ["../x", "/tmp/x", "a/../../x", "a//b", "", "x|", "d/wav.scp", 7])
def test_an_index_cannot_name_other_places(name, data, out):
    index = ShardSet.open(shard(data, out)).index
    hostile = replace(index, files=(*index.files, File(name, 0, "0" * 64)))
    (out / "index.json").write_bytes(hostile.encode().replace(b"\n", b""))
    assert "index.json: " in refused("upload", out, out.parent / "copy")
    assert not (out.parent / "copy").exists()


@pytest.mark.parametrize("change", [{"shard": 3}, {"offset": -1}, {"size": 2**40}, {"id": "a b"}])
def test_a_false_record_is_refused(change, data, out):
    index = ShardSet.open(shard(data, out)).index
    table = out / "utterances.jsonl"
    write_manifest(table, json.loads(table.read_text().splitlines()[0]) | change)
    (out / "index.json").write_bytes(replace(index, files=(File.of(table, table.name),)).encode())
    with pytest.raises(InputError, match=r"utterances\.jsonl:1: "):
        read_corpus(out)


def test_upload_leaves_the_users_files(data, out):
    target = out.parent / "target"
    target.mkdir()
    (target / "notes").write_text("mine")
    (target / "lm.arpa").write_text("mine")
    shard(data, out, f"--lm={data}/text")
    assert "lm.arpa: a different file" in refused("upload", out, target)
    assert files_in(target) == {"notes": b"mine", "lm.arpa": b"mine"}
    (target / "lm.arpa").write_bytes((out / "lm.arpa").read_bytes()[:9])  # As a break may leave it.
    run_ok("upload", out, target)
    assert files_in(target) == files_in(out) | {"notes": b"mine"}
    other_set = shard(data, out.parent / "other", count=2)
    assert "a different index" in refused("upload", other_set, target)
    run_ok("upload", other_set, target, "--force")
    assert files_in(target) == files_in(out) | files_in(other_set) | {"notes": b"mine"}


@pytest.mark.parametrize("text", ["s3://b", "s3://b/a b/c", "hdfs:///a/b", "simplecache::s3://b/c"])
def test_urls_survive_as_paths(text):
    url = parse_location(text)
    assert str(url) == f"{url.absolute()}" == str((url / "x").parent) == text
    assert str(url / "x") == f"{text}/x"
    assert str(as_location(Path("s3://b/c"))) == "s3://b/c"


def test_urls_survive_recipes(tmp_path):
    (tmp_path / "r.yaml").write_text("net: n\ndata: {train: s3://b/t, lexicon: l, lm: file:///lm}")
    data = read_recipe(tmp_path / "r.yaml", tmp_path, ["data.test=s3://b/e"]).data
    assert [str(path) for path in (data.train, data.test, data.lm)] == [
        "s3://b/t",
        "s3://b/e",
        "/lm",
    ]
    assert isinstance(data.test, Url)


def test_unusable_urls_are_explained(data):
    assert "no store of the kind nope://" in refused("verify", "nope://a/b")
    assert "must be a local path" in refused("shard", data, "nope://a/b", "--num-shards=1")
    assert "no shard set here" in refused("verify", data)


def test_version_1_still_opens(tmp_path):
    """Never regenerate this fixture."""
    for kind in ("audio", "features"):
        run_ok("verify", FIXTURES / "shards_v1" / kind)
    audio = read_corpus(FIXTURES / "shards_v1/audio").utterances
    assert [(u.id, u.speaker, u.words, u.copy_of, u.shard) for u in audio] == [
        ("a/1", "é", ("ONE", "TWO"), None, 0),
        ("b.2", "é", None, "a/1", 1),
    ]
    samples, rate = AudioReader().read(audio[1].audio)
    assert (samples.tolist(), rate) == (list(range(80, 160)), 8000)
    normalized = np.frombuffer(contents(FIXTURES / "shards_v1/features")["b.2"][3], np.float32)
    assert normalized.tolist() == [1, 1]

    index = shutil.copytree(FIXTURES / "shards_v1/audio", tmp_path / "new") / "index.json"
    index.write_text(index.read_text().replace('"version": 1', '"version": 9'))
    assert "upgrade" in refused("verify", index.parent)
