"""Dividing a task on a corpus into pieces, each of which one worker computes and writes.

The pieces do not depend on the workers, so a run may go on with others. With a shard set, each
node takes the pieces of its own shards.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, islice, zip_longest
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from nnetbuild.data.ownership import owners_of
from nnetbuild.data.shards.fetching import fetched_ahead
from nnetbuild.data.shards.sets import Member
from nnetbuild.data.utterances import Utterance
from nnetbuild.io.reads import note_reads_of_another
from nnetbuild.parallel.team import Team
from nnetbuild.piecework.files import is_current, read_values, reads_of, write_values
from nnetbuild.piecework.kept import KeptWork, digest_of
from nnetbuild.progress import tracked

log = logging.getLogger(__name__)

Item = TypeVar("Item", bound=Utterance | Sequence[Utterance])
Result = TypeVar("Result")

_FEWEST_PIECES = 128  # So that many workers end at about the same time.
_LARGEST_PIECE = 256  # Utterances. A killed worker loses no more.


@dataclass(frozen=True, kw_only=True)
class Task(Generic[Item, Result]):
    """A function of an utterance, or of a group of them, that any worker can make for itself."""

    name: str  # For the progress bar and the names of files.
    settings: object = None  # What the results depend on, beside the items and any files.
    make_function: Callable[[Team], Callable[[Item], Result]]  # It must pickle.
    result_type: Any  # Of numbers, text, bytes, arrays, tuples and lists.
    reads_data: bool = True  # Whether the function reads the utterances' audio or features.


def any_workers(function: Callable[[Item], Result]) -> Callable[[Team], Callable[[Item], Result]]:
    """Return the `make_function` of a function that pickles, and so is simply sent."""
    return partial(_as_sent, function)


def _as_sent(function: Callable[[Item], Result], team: Team) -> Callable[[Item], Result]:
    return function


class _Piece(NamedTuple):
    file: Path
    items: Sequence[Any]


class _Turn(NamedTuple):
    """A piece, with the items that its worker is likely to need next, or None to fetch nothing."""

    piece: _Piece
    upcoming: Sequence[Any] | None


@dataclass(frozen=True)
class Results(Generic[Result]):
    """The results of a task in the items' order. They are read from their files on each pass."""

    files: Sequence[Path]
    result_type: Any

    def __iter__(self) -> Iterator[Result]:
        return chain.from_iterable(read_values(file, self.result_type) for file in self.files)


def results_of(
    task: Task[Item, Result],
    items: Sequence[Item],
    team: Team,
    kept: KeptWork,
    leaders_function: Callable[[Item], Result] | None = None,
) -> Results[Result]:
    """Have the team compute the results that `kept` lacks, and return all of them.

    Only the leader calls this, and gives `leaders_function` if it has made one already.
    """
    # The leader makes its function first: a mistake is reported once, and what it reads counts.
    function = leaders_function or task.make_function(team)
    fingerprint = kept.fingerprint(task.settings)
    pieces = [
        _Piece(kept.root / f"{task.name}-{digest_of([fingerprint, *run])}.zip", run)
        for run in _runs_of(items)
    ]
    # By a listing, since NFS would go on saying that a file is missing after another node made it.
    finished = set(kept.root.iterdir()) & {piece.file for piece in pieces}
    # A worker reads some files only once, so that one stale piece casts doubt on the others.
    if not all(map(is_current, finished)):
        finished = set()
    if finished:
        log.info("%s: %d of %d pieces are done already", task.name, len(finished), len(pieces))
    kept.discard(task.name, spared=finished)

    turns = _turns(pieces, finished, team, fetches=task.reads_data)
    writers_of = partial(_writer_of_worker, task.make_function)
    written = team.spread(writers_of, turns, partial(_write_piece, function))
    for _ in tracked(written, task.name, len(turns)):
        pass
    for piece in pieces:
        note_reads_of_another(reads_of(piece.file))
    return Results([piece.file for piece in pieces], task.result_type)


def _utterances_of(item: Utterance | Sequence[Utterance]) -> Sequence[Utterance]:
    return [item] if isinstance(item, Utterance) else item


def _members_of(item: Utterance | Sequence[Utterance]) -> list[Member]:
    return [member for utterance in _utterances_of(item) if (member := utterance.shard_member)]


def _runs_of(items: Sequence[Item]) -> Iterator[list[Item]]:
    """Cut the items into runs of about equal numbers of utterances, each within a shard."""
    total = sum(len(_utterances_of(item)) for item in items)
    # A power of two, so that the cuts stay where they are when a few utterances are removed.
    size = min(1 << (total // (2 * _FEWEST_PIECES)).bit_length(), _LARGEST_PIECE)
    for _, in_shard in groupby(items, key=lambda item: _utterances_of(item)[0].shard):
        run: list[Item] = []
        count = 0
        for item in in_shard:
            run.append(item)
            count += len(_utterances_of(item))
            if count >= size:
                yield run
                run, count = [], 0
        if run:
            yield run


def _turns(
    pieces: Sequence[_Piece], finished: set[Path], team: Team, *, fetches: bool
) -> list[_Turn | None]:
    """Return the unfinished pieces so that, dealt out in turn, each goes to its own node."""
    members = [[member for item in p.items for member in _members_of(item)] for p in pieces]
    owners = [0] * len(pieces)
    ranks_by_node: Sequence[Sequence[int]] = [range(team.size)]
    if len(team.ranks_by_node) > 1 and members and all(members):
        ranks_by_node = team.ranks_by_node
        shards = [held[0].shard for held in members]
        sizes = [sum(member.size for member in held) for held in members]
        owners = owners_of(shards, sizes, list(map(len, ranks_by_node))).tolist()

    queues: list[list[_Turn]] = [[] for _ in range(team.size)]
    for node, ranks in enumerate(ranks_by_node):
        own = [piece for piece, owner in zip(pieces, owners, strict=True) if owner == node]
        waiting = [piece for piece in own if piece.file not in finished]
        later = waiting[len(ranks) * team.cores :]
        for number, (piece, following) in enumerate(zip_longest(waiting, later)):
            upcoming = following.items if following else ()
            queues[ranks[number % len(ranks)]].append(_Turn(piece, upcoming if fetches else None))
    return list(chain.from_iterable(zip_longest(*queues)))


def _writer_of_worker(
    make_function: Callable[[Team], Callable[[Any], object]], team: Team
) -> Callable[[_Turn | None], None]:
    return partial(_write_piece, make_function(team))


def _write_piece(function: Callable[[Any], object], turn: _Turn | None) -> None:
    if not turn:
        return
    (file, items), upcoming = turn
    if upcoming is None:
        write_values(file, map(function, items))
        return
    with closing(fetched_ahead(chain(items, upcoming), _members_of)) as ready:
        write_values(file, map(function, islice(ready, len(items))))
