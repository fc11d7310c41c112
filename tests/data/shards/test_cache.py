"""Shard sets behind URLs that need no server, and the cache."""

import shutil

import fsspec
import pytest

from nnetbuild.data.corpus import read_corpus
from nnetbuild.data.shards.local_paths import local_path, with_local_paths
from nnetbuild.io.locations import parse_location
from nnetbuild.recipe.settings import read_recipe
from tests.support.commands import refused, run_ok
from tests.support.shards import contents, files_in, flipped


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NNETBUILD_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def url(shards, tmp_path):
    location = f"memory://{tmp_path}/set"
    run_ok("upload", shards, location)
    return parse_location(location)


def test_a_recipe_gets_its_side_files(shards, url, tmp_path):
    keys = f"train: {url}, test: {url}, lexicon: {url}/lexicon.txt, lm: lm"
    (tmp_path / "r.yaml").write_text(f"net: n\ndata: {{{keys}}}")
    data = with_local_paths(read_recipe(tmp_path / "r.yaml", tmp_path)).data
    assert (data.train, data.lm) == (url, tmp_path / "lm")
    assert data.lexicon.read_bytes() == (shards / "lexicon.txt").read_bytes()
    here, there = (read_corpus(path).shards.fingerprint_files() for path in (shards, url))
    assert [path.read_bytes() for path in here] == [path.read_bytes() for path in there]


def test_damage_in_the_cache_heals(url, tmp_path):
    expected = contents(url)
    for path in tmp_path.glob("cache/*/*.tar"):
        path.write_bytes(flipped(path.read_bytes(), 600))
    assert contents(url) == expected
    shutil.rmtree(tmp_path / "cache")
    assert contents(url) == expected


def test_a_small_cache_is_kept_small_and_not_thrashed(shards, url, fetches, tmp_path, monkeypatch):
    limit = max(path.stat().st_size for path in shards.glob("*.tar")) + 5000
    monkeypatch.setenv("NNETBUILD_CACHE_SIZE", str(limit))
    lexicon = local_path(url / "lexicon.txt")
    (tmp_path / "cache/notes").write_text("mine")
    log = run_ok("features", "--data", url, "--dir", tmp_path / "f", "--speeds=0.9,1,1.1").err
    assert "warning" not in log
    assert list(fetches.values()) == [1] * 4
    assert sum(map(len, files_in(tmp_path / "cache").values())) <= limit
    assert lexicon.exists()
    assert (tmp_path / "cache/notes").exists()


@pytest.mark.parametrize("scheme", ["memory://", "local://"])
def test_any_fsspec_store_works(scheme, shards, tmp_path):
    url = f"{scheme}{tmp_path}/set"
    run_ok("upload", shards, url)
    assert "sent 0 files" in run_ok("upload", shards, url).out
    assert contents(local_path(parse_location(url))) == contents(shards)


def test_without_s3fs_the_extra_is_named(monkeypatch):
    def absent(_):
        raise ImportError

    monkeypatch.setattr(fsspec, "get_filesystem_class", absent)
    assert "nnetbuild[s3]" in refused("verify", "s3://corpora/x")
