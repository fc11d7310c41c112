"""The processes that work on one command.

The first leads: it runs the command as if it were alone, and is the only one to write files.
The others wait until it calls them in. This class is a team of one.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

from nnetbuild.errors import NnetbuildError

P = ParamSpec("P")
Item = TypeVar("Item")
Result = TypeVar("Result")

_ITEMS_AT_ONCE = 16


class Team:
    rank, size = 0, 1
    local_rank = 0  # Among the workers of its machine.

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def together(self, function: Callable[P, Result], *args: P.args, **kwargs: P.kwargs) -> Result:
        """For the leader: make the same call on every worker. It must be one that pickles."""
        return function(*args, **kwargs)

    def gather(self, value: Result, *, everywhere: bool) -> list[Result]:
        """Each worker's value. Unless `everywhere`, the others get an empty list."""
        return [value]

    def from_leader(self, value: Result) -> Result:
        return value

    def add_up(self, *numbers: float) -> Sequence[float]:
        return numbers


_teams = [Team()]


def team() -> Team:
    return _teams[-1]


@contextmanager
def working_as(own: Team) -> Iterator[None]:
    _teams.append(own)
    try:
        yield
    finally:
        _teams.pop()


def shared_map(
    function: Callable[[Item], Result], items: Sequence[Item], *, everywhere: bool = True
) -> Iterator[Result]:
    """For all workers at once: each does a part. Results and errors come in the items' order."""
    own = team()
    if own.size == 1:
        yield from map(function, items)
        return
    for start in range(0, len(items), own.size * _ITEMS_AT_ONCE):
        block = items[start : start + own.size * _ITEMS_AT_ONCE]
        outcomes = [_outcome(function, item) for item in block[own.rank :: own.size]]
        gathered = own.gather(outcomes, everywhere=everywhere)
        for index in range(len(block) if gathered else 0):
            result, error = gathered[index % own.size][index // own.size]
            if error:
                raise error
            yield result


def spread(
    make: Callable[[], Callable[[Item], Result]],
    items: Sequence[Item],
    made: Callable[[Item], Result] | None = None,
) -> Iterator[Result]:
    """For the leader: as `shared_map`, with a function that each worker makes for itself.

    `make` must pickle. `made` is the leader's function, if it has one already.
    """
    function = made or make()  # First, so that a mistake is reported once.
    team().together(_follow, make, items)
    return shared_map(function, items, everywhere=False)


def _follow(make: Callable[[], Callable[[Item], object]], items: Sequence[Item]) -> None:
    if not team().leads:
        list(shared_map(make(), items, everywhere=False))


def _outcome(function: Callable[[Item], object], item: Item) -> tuple[Any, Exception | None]:
    try:
        return function(item), None
    except (NnetbuildError, OSError) as error:
        return None, error
