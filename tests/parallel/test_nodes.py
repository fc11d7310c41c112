"""Several nodes, each with a cache of its own, that share a shard set."""

import os
import shutil
import socket
import subprocess
import sys
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnetbuild.data.batches import (
    NO_LABEL,
    ChunkShape,
    Division,
    LoadedUtterance,
    Mixing,
    UtterancePool,
)
from nnetbuild.data.buckets import Bucketer
from nnetbuild.data.chunks import Chunker
from nnetbuild.data.corpus import read_corpus
from nnetbuild.data.ownership import owners_of
from nnetbuild.data.shards.fetching import fetched_ahead
from nnetbuild.data.shards.index import Index, Shard
from nnetbuild.data.shards.sets import Member, ShardSet
from nnetbuild.data.shards.store import Store
from nnetbuild.data.stored_features import StoredFeatures
from nnetbuild.errors import InputError
from nnetbuild.io.locations import parse_location
from nnetbuild.parallel.team import Team
from nnetbuild.train.checkpoints import Progress
from nnetbuild.train.schedule import Schedule
from nnetbuild.train.settings import TrainSettings
from tests.support.commands import run_ok, stages_in
from tests.support.files import json_lines
from tests.support.paths import DEMO, ROOT
from tests.support.shards import contents, feature_data, flipped, shard
from tests.support.slurm import until
from tests.support.toy_task import ToyTask

_FOLDER_AS_A_STORE = "local://"  # Unlike file://, it goes through fsspec and the cache.


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 9)), min_size=1), st.integers(1, 5))
def test_nodes_get_equal_shares_and_few_shards_in_common(items, nodes):
    shards, sizes = np.array(sorted(items)).T
    owners = owners_of(shards, sizes, [1] * nodes)
    shares = np.bincount(owners, sizes, nodes)
    assert np.abs(shares - sizes.sum() / nodes).max() <= sizes.max()
    assert len(set(zip(shards, owners, strict=True))) < len(set(shards)) + nodes


def division_of(rank, nodes, lanes, position=0):
    """Return a worker's share of a step, in a team that has two on each node."""
    team = Team()
    team.size, team.rank = 2 * nodes, rank
    team.ranks_by_node = [(2 * node, 2 * node + 1) for node in range(nodes)]
    settings = TrainSettings(minibatch_size=2, accumulation=2)
    return Schedule(settings, 1000, Progress(position=position), team).division(lanes)


@pytest.mark.parametrize("kind", [Chunker, Bucketer])
@pytest.mark.parametrize(
    ("nodes", "shards_at_once", "position"), [(2, 0, 0), (3, 1, 0), (2, 0.5, 7)]
)
def test_an_epoch_is_whole_and_each_node_loads_its_own_part(kind, nodes, shards_at_once, position):
    lengths = np.random.default_rng(0).integers(5, 30, 300).tolist()
    starts = np.cumsum([0, *lengths])
    local = ShardSet(Store(ROOT), Index("features", (Shard("", 60, "", 60, 0),) * 5, ()))
    members = [Member(local, *divmod(index, 60), 1, 0) for index in range(300)]
    loaded = set()

    def load(index):
        loaded.add(index)
        numbers = np.arange(starts[index], starts[index + 1])
        return LoadedUtterance(numbers[:, None].astype(np.float32), numbers, numbers)

    pool = UtterancePool(lengths, load, members)
    batches = kind(pool, ChunkShape(width=10), 8 * nodes, mixing=Mixing(nodes, shards_at_once))

    def labels_of(rank, team_nodes):
        division = division_of(rank, team_nodes, nodes, position)
        steps = batches.steps(0, 1, position, division)
        labels = np.concatenate([b.labels.ravel() for step in steps for b in step.batches.values()])
        return labels[labels != NO_LABEL].tolist()

    seen = []
    for node in range(nodes):
        loaded.clear()
        seen += labels_of(2 * node, nodes) + labels_of(2 * node + 1, nodes)
        assert len(loaded) <= 300 / nodes + 15
    assert len(seen) == len(set(seen))
    assert position or len(seen) == sum(lengths)
    assert sorted(seen) == sorted(labels_of(0, 1) + labels_of(1, 1))  # As after a change of team.


@pytest.fixture
def on_one_of_two_nodes(tmp_path, monkeypatch):
    """A set of one shard in a store, its contents, and the sizes of the reads from the store."""
    keys = [f"u{number:02d}" for number in range(40)]
    shards = shard(feature_data(tmp_path / "data", keys, frames=500), tmp_path / "set", count=1)
    expected = contents(shards)
    monkeypatch.setenv("NNETBUILD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    sizes = []
    read = Store._read

    def counted(self, name, start, end):
        sizes.extend([end - start] if name.endswith(".tar") else [])
        return read(self, name, start, end)

    monkeypatch.setattr(Store, "_read", counted)
    return parse_location(f"{_FOLDER_AS_A_STORE}{shards}"), expected, sizes


def read_ahead(utterances):
    return [item.member.read() for item in fetched_ahead(utterances, lambda item: [item.member])]


def test_a_node_fetches_its_part_of_a_shard_once_and_others_to_the_byte(on_one_of_two_nodes):
    url, expected, sizes = on_one_of_two_nodes
    corpus = read_corpus(url)
    own, stray = corpus.utterances[:20], corpus.utterances[-1].member
    assert read_ahead(own) == read_ahead(own)
    assert 0.45 < sum(sizes) / corpus.shards.index.shards[0].size < 0.6
    sizes.clear()
    stray.read()
    assert sizes == [stray.size]
    assert contents(url) == expected


def test_slices_stay_within_the_cache_and_damage_is_found(
    on_one_of_two_nodes, tmp_path, monkeypatch
):
    url, expected, _ = on_one_of_two_nodes
    monkeypatch.setenv("NNETBUILD_CACHE_SIZE", "140K")
    read_ahead(read_corpus(url).utterances)
    slices = list(tmp_path.glob("cache/*/*.tar"))
    assert 0 < sum(path.stat().st_size for path in slices) <= 140 * 1024
    for path in slices:
        path.write_bytes(flipped(path.read_bytes()))
    assert contents(url) == expected

    (stored,) = tmp_path.glob("set/*.tar")
    stored.write_bytes(flipped(stored.read_bytes(), 2000))
    with pytest.raises(InputError, match=r"shard-.*damaged"):
        contents(url)


@pytest.mark.parametrize("kind", [Chunker, Bucketer])
def test_a_cache_smaller_than_a_shard_is_not_thrashed(kind, tmp_path, request, monkeypatch):
    keys = [f"u{number:03d}" for number in range(500)]
    folder = feature_data(tmp_path / "large", keys, frames=500)
    shards = shard(folder, tmp_path / "large_set", count=3)
    *_, sizes = request.getfixturevalue("on_one_of_two_nodes")
    monkeypatch.setenv("NNETBUILD_CACHE_SIZE", "1200K")
    corpus = read_corpus(parse_location(f"{_FOLDER_AS_A_STORE}{shards}"))

    def load(index):
        return LoadedUtterance(StoredFeatures().read(corpus.utterances[index]), np.zeros(500), None)

    pool = UtterancePool([500] * 500, load, [utterance.member for utterance in corpus.utterances])
    batches = kind(pool, ChunkShape(width=250), 16, mixing=Mixing(2, corpus.shards.count_to_mix(2)))
    for _ in batches.steps(0, 0, 0, Division(16, parts=2, local_parts=range(1, 2), lane=1)):
        pass
    assert 0.45 < sum(sizes) / sum(shard.size for shard in corpus.shards.index.shards) < 0.6


def start_nodes(arguments, folder):
    """Start a command on two nodes that have a worker each."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    team = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    processes = []
    for rank in "01":
        own = {"RANK": rank, "LOCAL_RANK": "0", "NNETBUILD_CACHE": f"{folder}/cache{rank}"}
        command = [sys.executable, "-m", "nnetbuild", *arguments]
        processes.append(subprocess.Popen(command, env=os.environ | team | own))
    return processes


def cached_shares(shards, folder):
    """Return how much of a set each node's cache holds."""
    whole = sum(path.stat().st_size for path in shards.glob("*.tar"))
    caches = (folder.glob(f"cache{rank}/*/*.tar") for rank in "01")
    return [sum(path.stat().st_size for path in cache) / whole for cache in caches]


@pytest.mark.slow
def test_two_nodes_train_on_their_own_shards_and_one_goes_on(tmp_path, monkeypatch):
    task = ToyTask(tmp_path, utterances=500)
    shards = shard(task.data, tmp_path / "set", count=3)
    task.data = f"{_FOLDER_AS_A_STORE}{shards}"
    command = task.command("--epochs=3", "--held-out-fraction=0.02")
    nodes = start_nodes(command, tmp_path)
    try:
        until(lambda: any(task.dir.glob("checkpoints/epoch001*")), 200)
        nodes[1].terminate()
        assert nodes[0].wait(60) == 75
    finally:
        for node in nodes:
            node.kill()
            node.wait()
    assert all(0.4 < share < 0.6 for share in cached_shares(shards, tmp_path))

    monkeypatch.setenv("NNETBUILD_CACHE", str(tmp_path / "cache0"))
    run_ok(*command)
    held_out = (task.dir / "valid_uttlist").read_text().split()
    trained = chain.from_iterable(task.labels[key] for key in task.labels.keys() - held_out)
    final = json_lines(task.dir / "log.jsonl")[-1]
    assert final["frames"] == 3 * len(list(trained))
    assert final["accuracy"] > 0.6


@pytest.mark.slow
def test_nodes_share_a_set_of_audio_and_no_stage_rests_on_their_caches(tmp_path, monkeypatch):
    shards = shard(DEMO / "corpus/test", tmp_path / "set", count=3)
    arguments = "run", DEMO / "recipe.yaml", "--set=perturb.speeds=1", "--set=gmm.iterations=2"
    features = *arguments, f"--set=data.train={_FOLDER_AS_A_STORE}{shards}", "--stop-stage=0"
    assert [n.wait(100) for n in start_nodes([*features, f"--dir={tmp_path}/a"], tmp_path)] == [
        0,
        0,
    ]
    assert max(cached_shares(shards, tmp_path)) < 0.6
    assert len(read_corpus(tmp_path / "a/features").utterances) == 96

    shards = shard(tmp_path / "a/features", tmp_path / "features", count=3)
    aligning = *arguments, f"--set=data.train={_FOLDER_AS_A_STORE}{shards}", "--stop-stage=3"
    aligning += (f"--dir={tmp_path}/b",)
    assert [node.wait(100) for node in start_nodes(aligning, tmp_path)] == [0, 0]
    shutil.rmtree(tmp_path / "cache1")
    monkeypatch.setenv("NNETBUILD_CACHE", str(tmp_path / "cache2"))
    assert stages_in(run_ok(*aligning).err) == []
