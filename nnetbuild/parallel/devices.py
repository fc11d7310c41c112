"""Where the work runs: the device and the number of threads."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import threadpoolctl
import torch

from nnetbuild.errors import InputError, quoted
from nnetbuild.parallel.team import ALONE, Team


def choose_device(name: str, team: Team = ALONE) -> torch.device:
    """Return the device of this name, having checked that it is here."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    match = re.fullmatch(r"cpu|cuda(?::(?P<index>[0-9]{1,3}))?", name)
    if not match:
        raise InputError(f"the device must be auto, cpu, cuda or cuda:N, not {quoted(name)}")
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "no GPU was found" if torch.version.cuda else "this torch is a CPU-only build"
        raise InputError(f"device {name}: no CUDA GPU is available ({cause}); choose cpu")
    index = int(match["index"] or 0)
    count = torch.cuda.device_count()
    if index >= count:
        raise InputError(f"device {name}: the GPUs here are cuda:0 to cuda:{count - 1}")
    if match["index"] and team.size > 1:
        raise InputError(f"device {name}: several workers need a GPU each; choose cuda")
    return torch.device("cuda", index)


def worker_device(leaders_device: torch.device, team: Team) -> torch.device:
    """Return this worker's device, which is of the kind that the leader chose.

    Where there are more workers than GPUs, they share them in turn.
    """
    if leaders_device.type != "cuda" or team.size == 1:
        return leaders_device
    if not torch.cuda.device_count():
        raise InputError(f"worker {team.rank} has no GPU, but the first has; use --device cpu")
    index = team.local_rank % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextmanager
def cuda_products(
    device: torch.device, *, allow_tf32: bool = False, tries_kernels: bool = False
) -> Iterator[None]:
    """Set how a GPU multiplies within the block. Left to itself, torch convolves in TF32."""
    if device.type != "cuda":
        yield
        return
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark
    matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark = allow_tf32, allow_tf32, tries_kernels
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark = before


def use_threads(threads: int | None) -> None:
    """Limit torch and NumPy to `threads` each. None leaves them at one for each core."""
    if threads is not None:
        torch.set_num_threads(threads)
        threadpoolctl.threadpool_limits(threads, user_api="blas")
