"""The processes that work on one command.

The first leads: it runs the command as if it were alone, and is the only one to write files.
The others wait until it calls them in. Whatever can use them takes the team as an argument.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from nnetbuild.errors import NnetbuildError
from nnetbuild.parallel.forking import CAN_FORK, map_in_forks
from nnetbuild.parallel.processes import core_count

Arguments = ParamSpec("Arguments")
Item = TypeVar("Item")
Result = TypeVar("Result")

_ITEMS_AT_ONCE = 16  # For each worker, between two exchanges of results.


class Team:
    """One worker's view of its team. This class is a team of one, and the base of larger ones."""

    size = 1
    rank = 0
    local_rank = 0  # Among the workers of its machine.
    cores = 1  # That a worker on its own maps items on.

    def on_cores(self, count: int | None) -> "Team":
        """Return the team, but if it is one worker, with so many cores. None means all."""
        if self.size > 1 or not CAN_FORK:
            return self
        limit = os.environ.get("OMP_NUM_THREADS", "")
        team = Team()
        team.cores = count or (int(limit) if limit.isdecimal() else 0) or core_count()
        return team

    @property
    def leads(self) -> bool:
        """Whether this worker is the leader."""
        return self.rank == 0

    def together(
        self,
        function: Callable[Concatenate["Team", Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Have every worker call `function` with its own view of the team and these arguments.

        Only the leader calls this. The function and the arguments must pickle.
        """
        return function(self, *args, **kwargs)

    def collect_reads(self) -> None:
        """Count the files that the others have read as the leader's. Only the leader calls this."""

    def gather(self, value: Result, *, everywhere: bool) -> list[Result]:
        """Return each worker's value, by rank. Unless `everywhere`, only the leader gets any."""
        return [value]

    def from_leader(self, value: Result) -> Result:
        """Return the leader's value on every worker."""
        return value

    def add_up(self, *numbers: float) -> Sequence[float]:
        """Return the sum of each number over the workers."""
        return numbers

    def map(
        self, function: Callable[[Item], Result], items: Sequence[Item], *, everywhere: bool = True
    ) -> Iterator[Result]:
        """Divide the items among the workers, and yield the results in the items' order.

        Every worker must call this. An error is raised in its item's turn. Unless `everywhere`,
        only the leader gets results.
        """
        if min(self.cores, len(items)) > 1:
            yield from map_in_forks(function, items, self.cores)
            return
        if self.size == 1:
            yield from map(function, items)
            return
        block_size = self.size * _ITEMS_AT_ONCE
        for start in range(0, len(items), block_size):
            block = items[start : start + block_size]
            outcomes = [_attempt(function, item) for item in block[self.rank :: self.size]]
            by_worker = self.gather(outcomes, everywhere=everywhere)
            if not by_worker:
                continue
            for index in range(len(block)):
                turn, rank = divmod(index, self.size)
                outcome = by_worker[rank][turn]
                if outcome.error:
                    raise outcome.error
                yield outcome.result

    def spread(
        self,
        make_function: Callable[["Team"], Callable[[Item], Result]],
        items: Sequence[Item],
        leaders_function: Callable[[Item], Result] | None = None,
    ) -> Iterator[Result]:
        """Call the others in to `map` the items, each with a function that it makes for itself.

        Only the leader calls this, and gives `leaders_function` if it has made one already.
        `make_function` must pickle.
        """
        # The leader makes its function first, so that a mistake is reported once.
        function = leaders_function or make_function(self)
        self.together(_help_to_map, make_function, items)
        return self.map(function, items, everywhere=False)


ALONE = Team()


class _Outcome(NamedTuple):
    result: Any = None
    error: Exception | None = None


def _attempt(function: Callable[[Item], object], item: Item) -> _Outcome:
    try:
        return _Outcome(result=function(item))
    except (NnetbuildError, OSError) as error:
        return _Outcome(error=error)


def _help_to_map(
    team: Team, make_function: Callable[[Team], Callable[[Item], object]], items: Sequence[Item]
) -> None:
    if not team.leads:
        list(team.map(make_function(team), items, everywhere=False))
