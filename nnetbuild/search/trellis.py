"""The state of one search: the arrays that the kernel works in, and the loop that serves it."""

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError
from nnetbuild.search import kernel
from nnetbuild.search.agreement import shares_in_agreement
from nnetbuild.search.arc_table import ArcTable
from nnetbuild.search.buffers import with_room
from nnetbuild.search.kernel import History, Pruning, Status, Tokens

# A graph that is composed on demand is renewed beyond this many states, of about 100 bytes each.
KEPT_STATES = 1 << 18

_FIRST_TOKENS = 1 << 13
_SPARE_TOKENS = 1 << 16  # Room in the trace and the history beyond what one frame calls for.


class Trellis:
    """The tokens of a search, and the paths that lead to them.

    Its arrays grow with the number of tokens, and not with the graph.
    """

    def __init__(self, table: ArcTable, pruning: Pruning, *, keeps_history: bool) -> None:
        self.graph = table.arrays
        self.table = table
        self._pruning = pruning
        self._keeps_history = keeps_history

        most_tokens = min(len(self.graph.states), _FIRST_TOKENS)
        trace_size = _SPARE_TOKENS + 2 * most_tokens
        self._tokens = _empty_tokens(most_tokens)
        self._trace = np.empty(trace_size, kernel.TRACE_ENTRY)
        self._history = _empty_history(trace_size) if keeps_history else _NO_HISTORY
        self._progress_cell = np.zeros(1, kernel.PROGRESS)
        self._progress = self._progress_cell[0]  # A view, which sees what the kernel writes.
        self._put_first_token(table.start)

    @property
    def num_frames(self) -> int:
        """How many frames have been taken."""
        return int(self._progress["frame"])

    @property
    def costs(self) -> Array:
        """The cost of each token, (tokens,). It is empty if no path fits the frames."""
        return self._tokens.costs[: self._progress["num_tokens"]]

    @property
    def final_costs(self) -> Array:
        """The final cost of each token's state, (tokens,)."""
        final_costs: Array = self.graph.states["final_cost"][self._states]
        return final_costs

    @property
    def history(self) -> History:
        """The tokens of every frame so far, if they are kept."""
        num_recorded = self._progress["num_recorded"]
        return History(
            states=self._history.states[:num_recorded],
            costs=self._history.costs[:num_recorded],
            was_queued=self._history.was_queued[:num_recorded],
            first_token=self._history.first_token[: self.num_frames + 2],
            cutoffs=self._history.cutoffs[: self.num_frames],
        )

    @property
    def _states(self) -> Array:
        return self._tokens.states[: self._progress["num_tokens"]]

    def path_to(self, token: int) -> Array:
        """Return the records of the arcs on the best path to a token."""
        entry = int(self._progress["first_entry"]) + token
        return self.graph.arcs.take(kernel.arcs_leading_to(self._trace, entry))

    def agreement(self) -> Array:
        """Return for each word on the cheapest token's path how many paths have it, as a share."""
        first_entry = int(self._progress["first_entry"])
        return shares_in_agreement(self._trace, self.graph.arcs["output"], first_entry, self.costs)

    def advance(self, scores: Array) -> None:
        """Take frames of log likelihoods, as contiguous float32 of shape (frames, pdfs)."""
        first_frame = self.num_frames
        if self._keeps_history:
            self._make_room_for_frames(len(scores))
        token_of = self.table.borrow_index()
        if not first_frame:  # The start's epsilon arcs may lead back to it.
            token_of[self._states] = np.arange(len(self._states))
        while True:
            status = kernel.advance(
                self.graph,
                self._pruning,
                scores,
                first_frame,
                self._progress_cell,
                self._tokens,
                token_of,
                self._trace,
                self._history,
            )
            if status in (Status.DONE, Status.NO_PATH):
                self.table.return_index(token_of)
                return
            if status == Status.NEGATIVE_CYCLE:
                raise InputError("the graph has a cycle of epsilon arcs whose cost is negative")
            if status == Status.NEEDS_STATES:
                token_of = self._expand(token_of)
                continue
            if status == Status.NEEDS_TOKENS:
                self._enlarge_tokens()
            self._make_room_for_tokens()

    def _expand(self, token_of: Array) -> Array:
        """Expand the tokens' states, and return an index of the tokens that suits the new table."""
        # A history holds the numbers of all its states, so a search for a lattice cannot move.
        if not self._keeps_history and self.table.has_outgrown(2 * KEPT_STATES):
            self._move_to_new_table()
            token_of = token_of[:0]
        self.graph = self.table.expand(self._states)
        if len(token_of) < len(self.graph.states):
            token_of = np.empty(len(self.graph.states), np.uint32)
            token_of[self._states] = np.arange(len(self._states))
        return token_of

    def _move_to_new_table(self) -> None:
        """Go on in a table of this search's own, with only the states and arcs that it needs."""
        num_tokens = len(self._states)
        first_entry = kernel.compact_trace(
            self._trace, int(self._progress["first_entry"]), num_tokens
        )
        self._progress["first_entry"] = first_entry
        arcs = self._trace["arc"][: first_entry + num_tokens]
        has_arc = arcs != kernel.NO_ENTRY
        self.table = self.table.renewed(self._states, arcs[has_arc])
        arcs[has_arc] = np.arange(np.count_nonzero(has_arc))
        self._states[:] = np.arange(num_tokens)

    def _put_first_token(self, start: int) -> None:
        self._tokens.states[0] = start
        self._tokens.costs[0] = 0
        self._trace[0] = (kernel.NO_ENTRY, kernel.NO_ENTRY)
        self._progress["num_tokens"] = 1
        self._progress["phase"] = kernel.ARRIVED
        self._progress["limit"] = np.inf

    def _make_room_for_frames(self, num_new: int) -> None:
        done = self.num_frames
        total = done + num_new
        self._history = self._history._replace(
            first_token=with_room(self._history.first_token, total + 2, used=done + 2),
            cutoffs=with_room(self._history.cutoffs, total, used=done),
        )

    def _make_room_for_tokens(self) -> None:
        """Make sure that the trace and the history can hold as many more tokens as a frame can."""
        most_tokens = len(self._tokens.states)
        first_entry = int(self._progress["first_entry"])
        num_tokens = int(self._progress["num_tokens"])
        if first_entry + num_tokens + most_tokens > len(self._trace):
            first_entry = kernel.compact_trace(self._trace, first_entry, num_tokens)
            self._progress["first_entry"] = first_entry
            used = first_entry + num_tokens
            # Twice what is needed, or the trace would soon have to be compacted again.
            self._trace = with_room(self._trace, 2 * (used + most_tokens), used)

        if self._keeps_history:
            used = int(self._progress["num_recorded"])
            self._history = self._history._replace(
                states=with_room(self._history.states, used + most_tokens, used),
                costs=with_room(self._history.costs, used + most_tokens, used),
                was_queued=with_room(self._history.was_queued, used + most_tokens, used),
            )

    def _enlarge_tokens(self) -> None:
        # A longer ring would wrap round elsewhere, so it is turned to begin at its head.
        queue = np.roll(self._tokens.queue, -int(self._progress["queue_head"]))
        self._progress["queue_head"] = 0
        arrays = self._tokens._replace(queue=queue)
        self._tokens = Tokens._make(
            with_room(array, len(array) + 1, len(array)) for array in arrays
        )


def _empty_tokens(size: int) -> Tokens:
    return Tokens(
        states=np.empty(size, np.uint32),
        costs=np.empty(size, np.float64),
        queue=np.empty(size, np.uint32),
        queue_moves=np.empty(size, np.int32),
        survivor_states=np.empty(size, np.uint32),
        survivor_costs=np.empty(size, np.float64),
        survivor_entries=np.empty(size, np.int32),
    )


def _empty_history(size: int) -> History:
    return History(
        states=np.empty(size, np.uint32),
        costs=np.empty(size, np.float64),
        was_queued=np.empty(size, bool),
        first_token=np.zeros(2, np.int64),
        cutoffs=np.empty(0, np.float64),
    )


_NO_HISTORY = _empty_history(0)  # The kernel writes nothing to it.
