"""Workers and GPUs, with stand-ins for what torch says of the GPUs."""

import pytest
import torch

from nnetbuild.errors import NnetbuildError
from nnetbuild.parallel import distributed
from nnetbuild.parallel.devices import worker_device
from nnetbuild.parallel.team import Team


def member(rank, size):
    team = Team()
    team.size, team.rank, team.local_rank = size, rank, rank
    return team


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)


@pytest.mark.usefixtures("two_gpus")
def test_more_workers_than_gpus_share_them(monkeypatch):
    cuda = torch.device("cuda", 0)
    assert [worker_device(cuda, member(rank, 5)).index for rank in range(5)] == [0, 1, 0, 1, 0]
    monkeypatch.setattr(torch.distributed, "new_group", lambda backend, **_: backend)
    assert distributed.group_for(cuda, member(1, 2)) == "nccl"
    assert distributed.group_for(cuda, member(2, 3)) == "gloo"


def test_the_text_of_an_error_of_nccl_is_kept(monkeypatch):
    def fail():
        raise RuntimeError("NCCL error: unhandled system error")

    monkeypatch.setattr(distributed, "DistributedTeam", fail)
    monkeypatch.setattr(distributed.time, "sleep", lambda _: None)
    with pytest.raises(NnetbuildError, match="NCCL error: unhandled system error"):
        distributed.run_in_team(print)
