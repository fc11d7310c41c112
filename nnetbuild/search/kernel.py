"""Viterbi beam search, compiled by numba.

A frame has a list of tokens, one for each active state, with the cost of the best path to it.
The search takes a frame in three steps: it prunes the tokens, moves the survivors along the arcs
that take a frame, and then follows epsilon arcs until no token gets cheaper.

`advance` allocates nothing, and keeps all that it knows in its arguments. When it lacks a state
of the graph or room for another frame, it returns. The next call goes on where it stopped.

Only `advance` calls the larger steps. In a step that called another, numba would count references
to every array that it is given, which on a small graph takes longer than the step.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import as_int64, compiled
from nnetbuild.search.arc_table import GraphArrays

PROGRESS = np.dtype(
    [
        ("frame", "i8"),  # How many frames have been taken.
        ("phase", "i8"),
        ("num_tokens", "u4"),
        ("first_entry", "i8"),  # Token i is entry `first_entry + i` of the trace.
        ("limit", "f8"),  # A new token must cost less than this.
        ("queue_head", "u4"),
        ("queue_length", "u4"),
        ("most_next", "i8"),  # At most this many arcs take the tokens to the next frame.
        ("num_recorded", "i8"),  # How many tokens the history holds.
    ],
    align=True,
)
# The phases of a frame: its tokens have arrived, are following epsilon arcs, or are complete.
ARRIVED, FOLLOWING_EPSILONS, COMPLETE = range(3)

TRACE_ENTRY = np.dtype([("previous", "i4"), ("arc", "i4")])
NO_ENTRY = -1  # Both fields of the entry that every path begins with.

_BISECTIONS = 20
_BEAM_MARGIN = 0.5  # Kaldi's beam-delta.


class Status(IntEnum):
    """Why `advance` returned."""

    DONE = 0
    NEEDS_STATES = 1  # The state of some token is not expanded.
    NEEDS_ROOM = 2  # The trace or the history might not hold another frame.
    NO_PATH = 3
    NEGATIVE_CYCLE = 4
    NEEDS_TOKENS = 5  # The arrays of the tokens might not hold the next step's.


class Pruning(NamedTuple):
    """How paths are weighed, and how many of them go on to the next frame."""

    acoustic_scale: float
    beam: float
    min_active: int
    max_active: int


class Tokens(NamedTuple):
    """The tokens of the latest frame. All the arrays have the same length."""

    states: Array
    costs: Array
    queue: Array  # A ring of the tokens whose epsilon arcs are still to be followed.
    queue_moves: Array  # How often a token has joined or left the queue: odd while it waits.
    survivor_states: Array
    survivor_costs: Array
    survivor_entries: Array


class History(NamedTuple):
    """The tokens of every frame, which a lattice is made from. It is empty if none is wanted."""

    states: Array
    costs: Array
    was_queued: Array  # True of every token that has epsilon arcs, and of few others.
    first_token: Array  # The tokens after f frames are `first_token[f]:first_token[f + 1]`.
    cutoffs: Array  # By frame, the highest cost of a token that could take it.


class _Frame(NamedTuple):
    """The frame that is being taken."""

    scores: Array  # Log likelihoods, (pdfs,).
    acoustic_scale: float
    beam: float  # As the limits on the number of tokens have left it.


@compiled
def advance(
    graph: GraphArrays,
    pruning: Pruning,
    scores: Array,
    first_frame: int,
    progress_cell: Array,
    tokens: Tokens,
    token_of: Array,
    trace: Array,
    history: History,
) -> Status:
    """Search to the end of `scores`, (frames, pdfs), whose first row is frame `first_frame`.

    `progress_cell` holds one `PROGRESS`. The trace holds a `TRACE_ENTRY` for each token: the
    entry of the token before it on its best path, and the arc between them.

    `token_of` gives a state's token while a frame is being taken. It is right only where
    `tokens.states[token_of[s]] == s`, and so is never cleared.
    """
    progress = progress_cell[0]
    keeps_history = len(history.states) > 0
    most_tokens = len(tokens.states)
    while progress["num_tokens"]:
        if progress["phase"] == ARRIVED:
            if not _fill_queue(graph, progress, tokens):
                return Status.NEEDS_STATES
            progress["phase"] = FOLLOWING_EPSILONS
        if progress["phase"] == FOLLOWING_EPSILONS:
            if progress["queue_length"]:
                status = _follow_epsilons(graph, progress, tokens, token_of, trace)
                if status != Status.DONE:
                    return status
            if keeps_history:
                _record(progress, tokens, history)
            progress["phase"] = COMPLETE

        row = progress["frame"] - first_frame
        if row == len(scores):
            return Status.DONE
        if min(progress["most_next"], len(graph.states)) > most_tokens:
            return Status.NEEDS_TOKENS
        if progress["first_entry"] + progress["num_tokens"] + most_tokens > len(trace):
            return Status.NEEDS_ROOM
        if keeps_history and progress["num_recorded"] + most_tokens > len(history.states):
            return Status.NEEDS_ROOM

        costs = tokens.costs[: progress["num_tokens"]]
        leader, cutoff, beam = _plan_pruning(costs, pruning)
        frame = _Frame(scores[row], pruning.acoustic_scale, beam)
        progress["limit"] = _first_limit(graph, frame, tokens.states[leader], costs[leader])
        num_survivors = _set_survivors_aside(progress, tokens, cutoff)
        _take_frame(graph, frame, progress, tokens, token_of, num_survivors, trace)
        if keeps_history:
            history.cutoffs[progress["frame"]] = cutoff
        progress["frame"] += 1
        progress["phase"] = ARRIVED
    return Status.NO_PATH


@compiled
def _fill_queue(graph: GraphArrays, progress: Array, tokens: Tokens) -> bool:
    """Queue the tokens that have epsilon arcs. Return False if a state must be expanded first."""
    length = most_next = 0
    for token in range(progress["num_tokens"]):
        state = graph.states[tokens.states[token]]
        if state["version"] > graph.version:
            return False
        has_epsilons = state["first_arc"] < state["first_emitting"]
        tokens.queue_moves[token] = has_epsilons
        tokens.queue[length] = token  # Without a branch, which could not be predicted.
        length += has_epsilons
        most_next += as_int64(state["end_arc"]) - as_int64(state["first_emitting"])
    progress["most_next"] = most_next
    progress["queue_head"] = 0
    progress["queue_length"] = length
    return True


@compiled
def _follow_epsilons(
    graph: GraphArrays, progress: Array, tokens: Tokens, token_of: Array, trace: Array
) -> Status:
    """Empty the queue, first in first out. A token that gets cheaper joins it again."""
    states = tokens.states
    costs = tokens.costs
    queue = tokens.queue
    moves = tokens.queue_moves
    num_tokens = int(progress["num_tokens"])
    first_entry = progress["first_entry"]
    entries = trace[first_entry:]
    limit = progress["limit"]
    head = int(progress["queue_head"])
    length = int(progress["queue_length"])

    status = Status.DONE
    while length:
        token = queue[head]
        state = graph.states[states[token]]
        if state["version"] > graph.version:
            status = Status.NEEDS_STATES
            break
        num_epsilons = as_int64(state["first_emitting"]) - as_int64(state["first_arc"])
        if min(num_tokens + num_epsilons, len(graph.states)) > len(states):
            status = Status.NEEDS_TOKENS
            break
        # As in Bellman-Ford, only a negative cycle gives a token more turns than there are tokens.
        if moves[token] > 2 * num_tokens + 1:
            status = Status.NEGATIVE_CYCLE
            break
        moves[token] += 1
        progress["most_next"] += as_int64(state["end_arc"]) - as_int64(state["first_emitting"])
        head = head + 1 if head + 1 < len(queue) else 0
        length -= 1

        for index in range(state["first_arc"], state["first_emitting"]):
            arc = graph.arcs[index]
            cost = costs[token] + arc["cost"]
            if cost >= limit:
                continue
            target = arc["target"]
            reached = token_of[target]
            if reached >= num_tokens or states[reached] != target:
                reached = num_tokens
                num_tokens += 1
                token_of[target] = reached
                states[reached] = target
                moves[reached] = 0
            elif cost >= costs[reached]:
                continue
            costs[reached] = cost
            entry = entries[reached]
            entry["previous"] = first_entry + token
            entry["arc"] = index
            if not moves[reached] & 1:
                queue[head + length - len(queue)] = reached  # A negative index wraps round.
                moves[reached] += 1
                length += 1

    progress["num_tokens"] = num_tokens
    progress["queue_head"] = head
    progress["queue_length"] = length
    return status


@compiled
def _record(progress: Array, tokens: Tokens, history: History) -> None:
    """Append the frame's tokens to the history."""
    first = progress["num_recorded"]
    states = history.states[first:]
    costs = history.costs[first:]
    was_queued = history.was_queued[first:]
    for token in range(progress["num_tokens"]):
        states[token] = tokens.states[token]
        costs[token] = tokens.costs[token]
        was_queued[token] = tokens.queue_moves[token] > 0
    progress["num_recorded"] += progress["num_tokens"]
    history.first_token[progress["frame"] + 1] = progress["num_recorded"]


@compiled
def _first_limit(graph: GraphArrays, frame: _Frame, best_state: int, best_cost: float) -> float:
    """Return a limit for the frame's new tokens, from the arcs of the best old one."""
    scores, scale, beam = frame
    state = graph.states[best_state]
    limit = np.inf
    for index in range(state["first_emitting"], state["end_arc"]):
        arc = graph.arcs[index]
        limit = min(limit, best_cost + arc["cost"] - scale * scores[arc["pdf"]] + beam)
    return limit


@compiled
def _take_frame(
    graph: GraphArrays,
    frame: _Frame,
    progress: Array,
    tokens: Tokens,
    token_of: Array,
    num_survivors: int,
    trace: Array,
) -> None:
    """Replace the tokens by those that the survivors' arcs lead to in one frame."""
    scores, scale, beam = frame
    states = tokens.states
    costs = tokens.costs
    limit = progress["limit"]
    first_entry = progress["first_entry"] + progress["num_tokens"]
    entries = trace[first_entry:]
    num_tokens = 0
    for survivor in range(num_survivors):
        state = graph.states[tokens.survivor_states[survivor]]
        cost_so_far = tokens.survivor_costs[survivor]
        for index in range(state["first_emitting"], state["end_arc"]):
            arc = graph.arcs[index]
            cost = cost_so_far + arc["cost"] - scale * scores[arc["pdf"]]
            if not cost < limit:  # This drops NaN too.
                continue
            limit = min(limit, cost + beam)
            target = arc["target"]
            reached = token_of[target]
            if reached >= num_tokens or states[reached] != target:
                reached = num_tokens
                num_tokens += 1
                token_of[target] = reached
                states[reached] = target
            elif cost >= costs[reached]:
                continue
            costs[reached] = cost
            entry = entries[reached]
            entry["previous"] = tokens.survivor_entries[survivor]
            entry["arc"] = index

    progress["num_tokens"] = num_tokens
    progress["first_entry"] = first_entry
    progress["limit"] = limit


@compiled
def _set_survivors_aside(progress: Array, tokens: Tokens, cutoff: float) -> int:
    """Copy the tokens that cost at most `cutoff` out of the way, and return their number."""
    first_entry = progress["first_entry"]
    count = 0
    for token in range(progress["num_tokens"]):
        cost = tokens.costs[token]
        tokens.survivor_states[count] = tokens.states[token]
        tokens.survivor_costs[count] = cost
        tokens.survivor_entries[count] = first_entry + token
        count += not cost > cutoff  # Without a branch, which could not be predicted.
    return count


@compiled
def _plan_pruning(costs: Array, pruning: Pruning) -> tuple[int, float, float]:
    """Return the cheapest token, the highest cost that survives, and the beam that this makes."""
    leader = 0
    best = worst = costs[0]
    for token in range(len(costs)):
        worst = max(worst, costs[token])
        if costs[token] < best:
            leader = token
            best = costs[token]
    if len(costs) <= pruning.min_active:
        return leader, np.inf, np.inf
    within_beam = _count_up_to(costs, best + pruning.beam)
    if pruning.min_active <= within_beam <= pruning.max_active:
        return leader, best + pruning.beam, pruning.beam

    wanted = pruning.max_active if within_beam > pruning.max_active else pruning.min_active
    low = best
    high = worst
    for _ in range(_BISECTIONS):  # Bisection compiles several times faster than np.partition.
        middle = (low + high) / 2
        if _count_up_to(costs, middle) >= wanted:
            high = middle
        else:
            low = middle
    return leader, high, high - best + _BEAM_MARGIN


@compiled
def _count_up_to(costs: Array, highest: float) -> int:
    count = 0
    for index in range(len(costs)):  # By index, so that it becomes vector instructions.
        count += costs[index] <= highest
    return count


@compiled
def compact_trace(trace: Array, first_entry: int, num_tokens: int) -> int:
    """Drop the entries that lead to no token, and return where the tokens' entries then begin.

    This bounds the memory of a long recording.
    """
    end = first_entry + num_tokens
    is_live = np.zeros(end, np.bool_)
    for entry in range(first_entry, end):
        while entry != NO_ENTRY and not is_live[entry]:
            is_live[entry] = True
            entry = trace[entry]["previous"]

    # An epsilon arc may come from a later entry, so all are numbered before any is moved.
    new_place = np.empty(end, np.int32)
    num_live = 0
    for entry in range(end):
        new_place[entry] = num_live
        num_live += is_live[entry]
    for entry in range(end):
        if is_live[entry]:
            previous = trace[entry]["previous"]
            moved = trace[new_place[entry]]
            moved["previous"] = NO_ENTRY if previous == NO_ENTRY else new_place[previous]
            moved["arc"] = trace[entry]["arc"]
    return num_live - num_tokens


@compiled
def arcs_leading_to(trace: Array, last_entry: int) -> Array:
    """Return the indexes of the arcs on the path from the start to an entry of the trace."""
    length = 0
    entry = last_entry
    # Rounding can close a cycle of epsilon arcs whose costs sum to zero, so the length is bounded.
    while trace[entry]["arc"] != NO_ENTRY and length < len(trace):
        length += 1
        entry = trace[entry]["previous"]

    arcs = np.empty(length, np.int64)
    entry = last_entry
    for position in range(length - 1, -1, -1):
        arcs[position] = trace[entry]["arc"]
        entry = trace[entry]["previous"]
    return arcs
