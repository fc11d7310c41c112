"""The processes that work on one command.

The first leads: it runs the command as if it were alone, and is the only one to write its outputs.
The others wait until it calls them in. Whatever can use them takes the team as an argument.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Concatenate, ParamSpec, TypeVar

from nnetbuild.parallel.forking import CAN_FORK, attempt, map_in_forks
from nnetbuild.parallel.processes import core_count

Arguments = ParamSpec("Arguments")
Item = TypeVar("Item")
Result = TypeVar("Result")

_ITEMS_AT_ONCE = 8  # For each worker, between two exchanges of results.


class Team:
    """One worker's view of its team. This class is a team of one, and the base of larger ones."""

    size = 1
    rank = 0
    local_rank = 0  # Among the workers of its machine.
    cores = 1  # That a worker on its own maps items on.
    ranks_by_node: Sequence[Sequence[int]] = ((0,),)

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
        self.call_others(function, *args, **kwargs)
        return function(self, *args, **kwargs)

    def call_others(
        self,
        function: Callable[Concatenate["Team", Arguments], object],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> None:
        """As `together`, but the leader makes no call itself, and does not wait."""

    def collect_reads(self) -> None:
        """Count the files that the others have read as the leader's. Only the leader calls this."""

    def gather(self, value: Result) -> list[Result]:
        """Return each worker's value, by rank. Only the leader gets any."""
        return [value]

    def from_leader(self, value: Result) -> Result:
        """Return the leader's value on every worker."""
        return value

    def add_up(self, *numbers: float) -> Sequence[float]:
        """Return the sum of each number over the workers."""
        return numbers

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        """Yield the results of many small items in their order, using this worker's cores."""
        if min(self.cores, len(items)) > 1:
            return map_in_forks(function, items, self.cores)
        return map(function, items)

    def spread(
        self,
        make_function: Callable[["Team"], Callable[[Item], Result]],
        items: Sequence[Item],
        leaders_function: Callable[[Item], Result] | None = None,
    ) -> Iterator[Result]:
        """Deal large items out to the workers in turn, and yield the results in the items' order.

        Only the leader calls this, and gives `leaders_function` if it has made one already. Each
        other worker calls `make_function`, which must pickle. An error is raised in its turn.
        """
        # The leader makes its function first, so that a mistake is reported once.
        function = leaders_function or make_function(self)
        if min(self.cores, len(items)) > 1:
            return map_in_forks(function, items, self.cores, largest_block=1)
        if self.size == 1 or not items:
            return map(function, items)
        self.call_others(_help_to_map, make_function, items)
        return _map_in_team(self, function, items)


ALONE = Team()


def _map_in_team(
    team: Team, function: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Result]:
    """Compute this worker's share of the items. The leader gets all the results."""
    block_size = team.size * _ITEMS_AT_ONCE
    for start in range(0, len(items), block_size):
        block = items[start : start + block_size]
        outcomes = team.gather(attempt(function, block[team.rank :: team.size]))
        for index in range(len(block) if team.leads else 0):
            turn, rank = divmod(index, team.size)
            results, error = outcomes[rank]
            if error and turn == len(results):
                raise error
            yield results[turn]


def _help_to_map(
    team: Team, make_function: Callable[[Team], Callable[[Item], object]], items: Sequence[Item]
) -> None:
    list(_map_in_team(team, make_function(team), items))
