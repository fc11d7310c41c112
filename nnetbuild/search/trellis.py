"""The state of one search: the arrays that the kernel works in, and the loop that serves it."""

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError
from nnetbuild.search import kernel
from nnetbuild.search.arc_table import ArcTable
from nnetbuild.search.buffers import with_room
from nnetbuild.search.kernel import History, Pruning, Status, Tokens

# Room in the trace and the history beyond what the size of the graph calls for.
_SPARE_TOKENS = 1 << 16


class Trellis:
    """The tokens of a search, and the paths that lead to them.

    Its arrays are allocated once. They are replaced only if the graph or the paths outgrow them.
    """

    def __init__(self, table: ArcTable, pruning: Pruning, *, keeps_history: bool) -> None:
        self.graph = table.arrays
        self._table = table
        self._pruning = pruning
        self._keeps_history = keeps_history

        num_states = len(self.graph.states)
        trace_size = _SPARE_TOKENS + 2 * num_states
        self._tokens = _empty_tokens(num_states)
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

    def advance(self, scores: Array) -> None:
        """Take frames of log likelihoods, as contiguous float32 of shape (frames, pdfs)."""
        first_frame = self.num_frames
        if self._keeps_history:
            self._make_room_for_frames(len(scores))
        while True:
            status = kernel.advance(
                self.graph,
                self._pruning,
                scores,
                first_frame,
                self._progress_cell,
                self._tokens,
                self._trace,
                self._history,
            )
            if status in (Status.DONE, Status.NO_PATH):
                return
            if status == Status.NEGATIVE_CYCLE:
                raise InputError("the graph has a cycle of epsilon arcs whose cost is negative")
            if status == Status.NEEDS_STATES:
                self.graph = self._table.expand(self._states)
            self._make_room_for_tokens()

    def _put_first_token(self, start: int) -> None:
        self._tokens.states[0] = start
        self._tokens.costs[0] = 0
        self._tokens.token_of[start] = 0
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
        """Make sure that a token in every state of the graph would fit into all arrays."""
        num_states = len(self.graph.states)
        if num_states > len(self._tokens.states):
            self._enlarge_tokens(num_states)

        first_entry = int(self._progress["first_entry"])
        num_tokens = int(self._progress["num_tokens"])
        if first_entry + num_tokens + num_states > len(self._trace):
            first_entry = kernel.compact_trace(self._trace, first_entry, num_tokens)
            self._progress["first_entry"] = first_entry
            used = first_entry + num_tokens
            # Twice what is needed, or the trace would soon have to be compacted again.
            self._trace = with_room(self._trace, 2 * (used + num_states), used)

        if self._keeps_history:
            used = int(self._progress["num_recorded"])
            self._history = self._history._replace(
                states=with_room(self._history.states, used + num_states, used),
                costs=with_room(self._history.costs, used + num_states, used),
                was_queued=with_room(self._history.was_queued, used + num_states, used),
            )

    def _enlarge_tokens(self, num_states: int) -> None:
        # A longer ring would wrap round elsewhere, so it is turned to begin at its head.
        queue = np.roll(self._tokens.queue, -int(self._progress["queue_head"]))
        self._progress["queue_head"] = 0
        arrays = self._tokens._replace(queue=queue)
        self._tokens = Tokens._make(with_room(array, num_states, len(array)) for array in arrays)


def _empty_tokens(size: int) -> Tokens:
    return Tokens(
        states=np.empty(size, np.uint32),
        costs=np.empty(size, np.float64),
        token_of=np.empty(size, np.uint32),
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
