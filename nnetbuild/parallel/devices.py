"""Where the work runs: the device, copies to and from it, and the number of threads."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import threadpoolctl
import torch
from torch import Tensor

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError, quoted
from nnetbuild.parallel.team import ALONE, Team


def choose_device(name: str, team: Team = ALONE) -> torch.device:
    """Return the device of this name, having checked that it is here."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    match = re.fullmatch(r"cpu|cuda(?::(?P<index>[0-9]{1,3}))?", name)
    if not match:
        raise InputError(f"the device must be auto, cpu, cuda or cuda:N, not {quoted(name)}")
    return torch.device("cpu") if name == "cpu" else _gpu_named(name, match["index"], team)


def _gpu_named(name: str, given_index: str | None, team: Team) -> torch.device:
    if not torch.cuda.is_available():
        cause = "no GPU was found" if torch.version.cuda else "this torch is a CPU-only build"
        raise InputError(f"device {name}: no CUDA GPU is available ({cause}); choose cpu")
    index = int(given_index or 0)
    count = torch.cuda.device_count()
    if index >= count:
        raise InputError(f"device {name}: the GPUs here are cuda:0 to cuda:{count - 1}")
    if given_index and team.size > 1:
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


def team_for(device: torch.device, team: Team) -> Team:
    """Return the team to map a network over items with. A forked process cannot use a GPU."""
    return team if device.type == "cpu" else team.on_cores(1)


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


def uploaded(values: Array | Tensor, device: torch.device) -> Tensor:
    """Return a copy on a device of values on the host, which does not wait for a GPU to get it."""
    # The copy is in torch's aligned memory, on which BLAS gives the same result every time.
    copy = values.clone() if isinstance(values, Tensor) else torch.tensor(values, device="cpu")
    if device.type == "cuda":
        copy = copy.pin_memory()
    return copy.to(device, non_blocking=True)


def fetched(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return tensors of one type on the host, which waits only once for them all."""
    if all(tensor.is_cpu for tensor in tensors):
        return list(tensors)
    together = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
    parts = together.split_with_sizes([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
