from collections import Counter

import pytest

from nnetbuild.data.shards.store import Store
from tests.support.shards import audio_data, shard


@pytest.fixture
def shards(tmp_path):
    data = audio_data(tmp_path / "data")
    return shard(data, tmp_path / "shards", f"--lexicon={data}/text", count=4)


@pytest.fixture
def fetches(monkeypatch):
    """How often this process has downloaded each shard."""
    counts = Counter()
    pieces = Store.pieces

    def counted(self, name, size):
        if name.endswith(".tar") and not self.is_local:
            counts[name] += 1
        return pieces(self, name, size)

    monkeypatch.setattr(Store, "pieces", counted)
    return counts
