"""Shard sets in a real S3-compatible store."""

import multiprocessing
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from fsspec.asyn import sync_wrapper

from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import read_corpus
from nnetbuild.data.shards.sets import ShardSet
from nnetbuild.data.shards.store import Store
from nnetbuild.errors import NnetbuildError
from nnetbuild.io.locations import parse_location
from tests.support.commands import refused, run, run_ok
from tests.support.paths import FIXTURES
from tests.support.shards import contents, feature_data, files_in, flipped, shard
from tests.support.toy_task import ToyTask

pytestmark = [pytest.mark.xdist_group("store"), pytest.mark.slow]


@pytest.fixture
def url(shards, store):
    run_ok("upload", shards, store.url)
    return parse_location(store.url)


def test_a_second_upload_moves_nothing(shards, url, store, fetches, monkeypatch):
    assert {Path(name).name for name in store.files.find(store.url)} == set(files_in(shards))
    monkeypatch.delattr(Store, "send")
    assert f"{store.url}: sent 0 files" in run_ok("upload", shards, store.url).out
    assert not fetches
    assert f"{store.url}: intact" in run_ok("verify", store.url).out
    assert contents(url) == contents(Path(store.url)) == contents(shards)
    assert ShardSet.open(url).fingerprint == ShardSet.open(shards).fingerprint


def test_a_shard_repeats_only_the_part_that_fails(store, tmp_path, fetches, monkeypatch):
    sent = []
    system_type = type(store.files)
    call_s3 = system_type.call_s3

    def fail_once(system, method, **fields):
        if method == "upload_part":
            sent.append(fields["PartNumber"])
            if sent == [1, 2]:
                raise ConnectionResetError
        return call_s3(system, method, **fields)

    monkeypatch.setattr(system_type, "call_s3", fail_once)
    shards = shard(feature_data(tmp_path / "data", "ab", 600_000), tmp_path / "shards", count=1)
    run_ok("upload", shards, store.url)
    assert sent == [1, 2, *range(2, len(sent))]
    assert len(sent) > 3
    assert "sent 0 files" in run_ok("upload", shards, store.url).out
    assert not fetches
    run_ok("verify", store.url)


def test_training_and_decoding_need_only_the_store(store, tmp_path):
    task = ToyTask(tmp_path / "task", utterances=12)
    run_ok(*task.command("--epochs=1", directory=tmp_path / "local"))
    run_ok("upload", shard(task.data, tmp_path / "train", f"--ali={task.ali}"), store.url)
    old = FIXTURES / "v1"
    test = f"{store.url}-test"
    side = f"--side={old}/work/model", f"--graph={old}/work/model/graph"
    run_ok("upload", shard(old / "data", tmp_path / "test", *side), test)
    for folder in (task.data, task.ali, tmp_path / "train", tmp_path / "test"):
        shutil.rmtree(folder)

    task.data = store.url
    task.ali = f"{store.url}/ali"
    run_ok(*task.command("--epochs=1"))
    assert (task.dir / "final.mdl").read_bytes() == (tmp_path / "local/final.mdl").read_bytes()
    model = f"--model={test}/model/final.mdl", f"--graph={test}/graph", "--threads=1"
    run_ok("decode", *model, "--data", test, "--dir", tmp_path / "decode")
    assert (tmp_path / "decode/text").read_text() == (old / "work/decode/text").read_text()


def test_mistakes_name_the_url(url, tmp_path, monkeypatch):
    lang = "lang", "--dir", tmp_path / "lang", "--lexicon"
    assert "did you mean 'lexicon.txt'" in refused(*lang, url / "lexicon")
    assert f"{url}x/lexicon: this is not a shard set" in refused(*lang, f"{url}x/lexicon")
    assert "s3://nothing/x: there is no shard set" in refused("verify", "s3://nothing/x")
    assert "bucket is missing" in refused("verify", "s3:///x")
    monkeypatch.setenv("NNETBUILD_CACHE_SIZE", "big")
    assert "500M" in refused(*lang, url / "lexicon.txt")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "check the credentials" in refused("verify", url)


def test_a_killed_upload_resumes(shards, store):
    code = """if True:
        import os, sys
        from nnetbuild.cli.main import main
        from nnetbuild.data.shards.store import Store

        def send(self, source, name, send=Store.send):
            send(self, source, name) if name < "shard-00002" else os.kill(os.getpid(), 9)

        Store.send = send
        main(sys.argv[1:])
    """
    command = sys.executable, "-c", code, "upload", shards, store.url, "--jobs=1"
    assert subprocess.run(command, check=False).returncode == -9
    assert "finish the upload" in refused("verify", store.url)
    assert "2 were there already" in run_ok("upload", shards, store.url).out
    run_ok("verify", store.url)


@pytest.mark.parametrize("pattern", ["shard-00002*", "utterances.jsonl", "index.json"])
def test_a_flipped_bit_is_named_and_repaired(pattern, shards, url, store, tmp_path):
    path = next(shards.glob(pattern))
    store.files.pipe_file(f"{url}/{path.name}", flipped(path.read_bytes()))
    assert f"{url}/{path.name}: " in refused("verify", url)
    features = "features", "--data", url, "--dir", tmp_path / "features"
    assert f"{url}/{path.name}: " in refused(*features)
    assert not list(tmp_path.glob("features/*"))
    assert "sent 1 files" in run_ok("upload", shards, url).out
    run_ok(*features)


@pytest.mark.parametrize("outage", ["gone", "frozen"])
def test_the_store_going_away_is_an_error(outage, shards, url, store, monkeypatch):
    first, *_, last = read_corpus(url).utterances
    AudioReader().read(first.audio)
    with getattr(store, outage)(), monkeypatch.context() as patch:
        patch.setenv("NNETBUILD_STORE_TIMEOUT", "0.2")
        patch.setenv("NNETBUILD_STORE_RETRIES", "1")
        started = time.monotonic()
        AudioReader().read(first.audio)
        with pytest.raises(NnetbuildError, match=f"{url}/shard-00003.* failed 2 times"):
            AudioReader().read(last.audio)
        result = run("upload", shards, url)
        assert result.status == 1
        assert time.monotonic() - started < 30
    AudioReader().read(last.audio)


def test_a_passing_failure_is_retried(shards, store, monkeypatch):
    call = type(store.files)._call_s3
    failures = [ConnectionResetError("reset")]

    async def flaky(system, method, *arguments, **options):
        if method == "put_object" and failures:
            raise failures.pop()
        return await call(system, method, *arguments, **options)

    monkeypatch.setattr(type(store.files), "_call_s3", flaky)
    monkeypatch.setattr(type(store.files), "call_s3", sync_wrapper(flaky))
    monkeypatch.setenv("NNETBUILD_STORE_TIMEOUT", "16")  # For a new connection.
    assert "trying again" in run_ok("upload", shards, store.url).err
    run_ok("verify", store.url)


def read_at_random(utterances, seed):
    order = np.random.default_rng(seed).permutation(len(utterances))
    return {utterances[n].id: AudioReader().read(utterances[n].audio)[0].sum() for n in order}


def test_processes_share_a_cache_that_is_too_small(shards, url, tmp_path, monkeypatch):
    monkeypatch.setenv("NNETBUILD_CACHE_SIZE", "40K")
    utterances = pickle.loads(pickle.dumps(read_corpus(url).utterances))
    with multiprocessing.get_context("fork").Pool(3) as pool:
        results = pool.starmap_async(read_at_random, [(utterances, n) for n in range(3)]).get(120)
    assert results == [read_at_random(read_corpus(shards).utterances, 0)] * 3
    assert len(list(tmp_path.glob("cache/*/*.tar"))) <= 3
