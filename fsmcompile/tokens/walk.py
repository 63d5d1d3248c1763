"""The token walk: a breadth-first traversal of the product of a token trie and a byte automaton.

The inputs are a trie root and a start state. The output is the transition of every token below the
root that the automaton can read from that state, as a list of `TOKEN_TRANSITION` records.

Invariant: a queue entry is a range of trie nodes of one depth whose prefixes all lead to the same
state, with the same effect on the count. The trie is in level order, so the tokens and the children
of such a range are ranges too, and an entry costs about the same regardless of its size.

The walk does not execute instructions, because their result depends on the memory. If a token
reaches one, the transition's target is that instruction, and the transition records the token's
suffix, which the runtime looks up after executing the instruction. The walk still continues along
the instruction's successful branch, to omit the tokens whose suffix can never follow.
"""

from typing import Final, NamedTuple

import numpy as np

from fsmcompile.automata.dfa import BoolArray, Int32Array
from fsmcompile.automata.encoding import SYMBOL_COUNT
from fsmcompile.fragments.flatten import find_edge
from fsmcompile.fragments.fragment import (
    ACTION,
    COUNT_LIMIT,
    FALLBACK,
    HIGH,
    INCREMENT_COUNTER,
    KEEP_COUNTER,
    LOW,
    NO_STATE,
    ONCE_PER_TOKEN,
    TARGET,
)
from fsmcompile.fragments.link import DYNAMIC_TARGET
from fsmcompile.fragments.records import (
    Record,
    RecordArray,
    count_fields,
    make_record_type,
    view_as_records,
)
from fsmcompile.tokens.scratch import get_scratch_array
from fsmcompile.tokens.token_index import NO_SUFFIX, SPAN_END, TokenIndex
from fsmcompile.tokens.trie import CHILDREN, SYMBOL, TOKENS
from fsmcompile.work import charge_work, get_remaining_work
from fsmruntime.core.layout import NO_RESET, Int64Array
from fsmruntime.jit.decorators import kernel_helper

_STEP_WORK = 35
_ZERO, _NINE = b"09"

# Modes, which select the edges that a walk takes and the tokens that it reports.
ALL_EDGES: Final = 0
EXITS_ONLY: Final = 1  # on the first symbol, take only edges that end the run
SKIP_FALLBACK: Final = 2  # on the first symbol, ignore the edges of the fallback
OVERRIDING: Final = 3  # report only the differences from the walk of the state's fallback
# Within an OVERRIDING walk: follow the fallback's path that an edge of the state overrides, and
# report its tokens with the target NO_STATE, unless they are already reported.
_BLOCKING: Final = 4

# The transition of a range of tokens.
TOKEN_TRANSITION: Final = make_record_type(
    np.int32,
    "start",  # with `end`, a range of indices in the trie's `tokens`
    "end",
    "target",  # the state after the token, its first instruction, or NO_STATE if it is blocked
    "count_increment",  # the amount that the token adds to the count of the current run
    "reset_count",  # the count of the last run that the token starts, or NO_RESET
    "suffix",  # the id of the token's suffix after the instruction, or NO_SUFFIX
)
_QUEUE_ENTRY: Final = make_record_type(
    np.int32,
    "first_node",  # with `node_end`, a range of trie nodes
    "node_end",
    "state",  # DYNAMIC_TARGET - n means n symbols after a dynamic target
    "count_increment",
    "reset_count",
    "mode",
    "instruction",  # the state of the first instruction on the path, or 0
    "suffix_length",  # the number of symbols after that instruction
)


class WalkGraph(NamedTuple):
    """The fields of `LinkedAutomaton` that a walk reads."""

    edge_offsets: Int32Array
    edges: Int32Array
    states: Int32Array
    next_reading_state: Int32Array


class SuffixTable(NamedTuple):
    """The arrays with which a walk identifies the suffix of a token."""

    tokens: Int32Array  # of the trie that is walked
    spans: Int32Array  # `TokenIndex.spans`
    suffix_ids: Int32Array  # `TokenIndex.suffix_ids`
    is_viable: BoolArray  # [tokens and suffixes]; whether the suffix can follow a dynamic target


class WalkBuffers(NamedTuple):
    """The outputs and scratch arrays of walks."""

    queue: RecordArray
    transitions: RecordArray  # [tokens of the trie] of TOKEN_TRANSITION
    state_range: Int32Array  # [2]; the minimum and maximum of the states that walks depended on
    is_reported: BoolArray  # [tokens of the trie]; used during an OVERRIDING walk
    step_count: Int64Array  # [1]; the number of edge lookups and transitions, for the work limit


def allocate_walk_buffers(index: TokenIndex, *other_tries: Int32Array) -> WalkBuffers:
    """Return buffers for walks over the tries of `index` and the node arrays `other_tries`."""
    node_count = max(nodes.shape[1] for nodes in (index.trie.nodes, *other_tries))
    token_count = len(index.trie.tokens)
    # An OVERRIDING walk can visit each node twice.
    queue = get_scratch_array("queue", 2 * node_count * count_fields(_QUEUE_ENTRY))
    transitions = get_scratch_array("transitions", token_count * count_fields(TOKEN_TRANSITION))
    return WalkBuffers(
        view_as_records(queue, _QUEUE_ENTRY),
        view_as_records(transitions, TOKEN_TRANSITION),
        np.zeros(2, np.int32),
        np.zeros(token_count, np.bool_),
        np.zeros(1, np.int64),
    )


def get_max_steps() -> int:
    """Return the `step_count` above which walks exceed the work limit."""
    return get_remaining_work() // _STEP_WORK


def charge_walks(buffers: WalkBuffers) -> None:
    """Charge and reset `buffers.step_count`. This raises if it exceeds `get_max_steps()`."""
    step_count, buffers.step_count[0] = int(buffers.step_count[0]), 0
    charge_work(_STEP_WORK * step_count)


@kernel_helper
def _enqueue_range(
    queue: RecordArray,
    tail: int,
    first_node: int,
    node_end: int,
    state: int,
    count_increment: int,
    reset_count: int,
    mode: int,
    instruction: int,
    suffix_length: int,
) -> int:
    """Write a `_QUEUE_ENTRY` at index `tail`, and return the new tail."""
    entry = queue[tail]
    entry.first_node, entry.node_end, entry.state, entry.mode = first_node, node_end, state, mode
    entry.count_increment, entry.reset_count = count_increment, reset_count
    entry.instruction, entry.suffix_length = instruction, suffix_length
    return tail + 1


@kernel_helper
def _can_merge_entries(previous: Record, entry: Record) -> bool:
    """Return whether two queue entries have adjacent node ranges and are otherwise equal."""
    difference = (entry.first_node ^ previous.node_end) | (entry.state ^ previous.state)
    difference |= entry.count_increment ^ previous.count_increment
    difference |= (entry.reset_count ^ previous.reset_count) | (entry.mode ^ previous.mode)
    difference |= entry.instruction ^ previous.instruction
    difference |= entry.suffix_length ^ previous.suffix_length
    return bool(difference == 0)


@kernel_helper
def _apply_action(action: int, increment: int, reset_count: int) -> tuple[int, int]:
    """Return a token's count increment and reset count after one more edge with `action`."""
    step = 1 if action & INCREMENT_COUNTER else 0
    if not action & KEEP_COUNTER:
        return increment, step
    if action & ONCE_PER_TOKEN and (increment if reset_count == NO_RESET else reset_count):
        return increment, reset_count
    if reset_count == NO_RESET:
        return increment + step, reset_count
    return increment, reset_count + step


@kernel_helper
def _append_transition(
    transitions: RecordArray,
    count: int,
    start: int,
    end: int,
    target: int,
    increment: int,
    reset_count: int,
    suffix: int,
) -> int:
    """Append to the first `count` transitions, or extend the last one. Return the new count."""
    if count:
        last = transitions[count - 1]
        if (
            last.end == start
            and last.target == target
            and last.count_increment == increment
            and last.reset_count == reset_count
            and last.suffix == suffix
        ):
            last.end = end
            return count
    transition = transitions[count]
    transition.start, transition.end, transition.target = start, end, target
    transition.count_increment, transition.reset_count = increment, reset_count
    transition.suffix = suffix
    return count + 1


@kernel_helper
def _find_edge_range(
    graph: WalkGraph, state: int, symbol: int, low: int, high: int
) -> tuple[int, int, int]:
    """Return the edge of `state` on `symbol` or -1, and a range of symbols with the same result.

    The range is inclusive, contains `symbol`, and is within the range from `low` to `high`.
    """
    for edge in range(graph.edge_offsets[state], graph.edge_offsets[state + 1]):
        edge_low, edge_high = graph.edges[np.uint64(edge), LOW], graph.edges[np.uint64(edge), HIGH]
        if edge_low <= symbol <= edge_high:
            return edge, max(low, edge_low), min(high, edge_high)
        low = max(low, edge_high + 1 if edge_high < symbol else 0)
        high = min(high, edge_low - 1 if edge_low > symbol else high)
    return -1, low, high


@kernel_helper
def _find_range_end(
    nodes: Int32Array, node: int, end: int, low: int, high: int, is_sorted: bool
) -> int:
    """Return the first node after `node` whose symbol is outside [`low`, `high`], at most `end`.

    `is_sorted` means that the nodes are siblings, which allows a binary search.
    """
    if not is_sorted:
        node += 1
        while node < end and low <= nodes[SYMBOL, np.uint64(node)] <= high:
            node += 1
        return node
    if nodes[SYMBOL, end - 1] <= high:
        return end
    span = min(end - node, high - nodes[SYMBOL, node] + 1)
    while span > 1:
        probe = node + (span >> 1)
        node = probe if nodes[SYMBOL, np.uint64(probe)] <= high else node
        span -= span >> 1
    return node + 1


@kernel_helper
def _include_state(state_range: Int32Array, state: int) -> None:
    state_range[0], state_range[1] = min(state_range[0], state), max(state_range[1], state)


@kernel_helper
def _get_suffix(suffixes: SuffixTable, position: int, length: int) -> int:
    """Return the id of the last `length` symbols of the token at `position` in the trie."""
    if not length:
        return NO_SUFFIX
    return int(suffixes.suffix_ids[suffixes.spans[suffixes.tokens[position], SPAN_END] - length])


@kernel_helper
def walk_tokens(
    graph: WalkGraph,
    nodes: Int32Array,
    suffixes: SuffixTable,
    buffers: WalkBuffers,
    root: int,
    start_state: int,
    start_increment: int,
    start_mode: int,
    count: int,
    max_visited_nodes: int,
) -> int:
    """Append the transitions from `start_state` of the tokens below `root` in the trie `nodes`.

    `start_increment` is the count increment of the tokens' prefix before `root`, and `count` the
    number of `buffers.transitions` already in use. Return the new number, or -1 if the walk
    exceeds `max_visited_nodes`.
    """
    edge_offsets, edges, states, next_reading_state = graph
    (queue, transitions, state_range, is_reported, step_count), initial_count = buffers, count
    head, lookup_count = 0, 1
    tail = _enqueue_range(
        queue, 0, root, root + 1, start_state, start_increment, NO_RESET, start_mode, 0, 0
    )
    while head < tail:
        entry = queue[head]
        first_node, state, mode = entry.first_node, entry.state, entry.mode
        increment, reset_count = entry.count_increment, entry.reset_count
        instruction, suffix_length = entry.instruction, entry.suffix_length
        head += 1
        while head < tail and _can_merge_entries(queue[head - 1], queue[head]):
            head += 1
        node_end = queue[head - 1].node_end
        max_visited_nodes -= node_end - first_node
        if max_visited_nodes < 0:
            step_count[0] += lookup_count
            return -1

        # Report the tokens that end at these nodes.
        first_token, token_end = nodes[TOKENS, first_node], nodes[TOKENS, node_end]
        token_target = NO_STATE if mode == _BLOCKING else instruction if instruction else state
        if suffix_length or start_mode == OVERRIDING:
            for token in range(first_token, token_end):
                if mode == _BLOCKING and is_reported[token]:
                    continue
                if (
                    state >= DYNAMIC_TARGET
                    or suffixes.is_viable[_get_suffix(suffixes, token, DYNAMIC_TARGET - state)]
                ):
                    if start_mode == OVERRIDING:
                        is_reported[token] = True
                    suffix = _get_suffix(suffixes, token, 0 if mode == _BLOCKING else suffix_length)
                    count = _append_transition(
                        transitions, count, token, token + 1,
                        token_target, increment, reset_count, suffix,
                    )  # fmt: skip
        elif first_token < token_end:
            count = _append_transition(
                transitions, count, first_token, token_end,
                token_target, increment, reset_count, NO_SUFFIX,
            )  # fmt: skip

        # Enqueue their children, split into ranges that take the same edge.
        child, child_end = nodes[CHILDREN, first_node], nodes[CHILDREN, node_end]
        suffix_length += instruction != 0
        if state < 0:
            if child < child_end:
                tail = _enqueue_range(
                    queue, tail, child, child_end, state - 1,
                    increment, reset_count, mode, instruction, suffix_length,
                )  # fmt: skip
            continue
        fallback = states[state, FALLBACK]
        uses_fallback = fallback != NO_STATE and mode != OVERRIDING and mode != SKIP_FALLBACK
        while child < child_end:
            lookup_count += 1
            first_child, symbol, action_mask = child, nodes[SYMBOL, child], -1
            edge, low, high = _find_edge_range(graph, state, symbol, 0, SYMBOL_COUNT)
            if edge < 0 and uses_fallback:
                # An earlier fallback follows a number: it reads no digit, and starts a new run.
                if fallback < state and _ZERO <= symbol <= _NINE:
                    low, high = max(low, _ZERO), min(high, _NINE)
                else:
                    _include_state(state_range, fallback)
                    edge, low, high = _find_edge_range(graph, fallback, symbol, low, high)
                    action_mask = ~KEEP_COUNTER if fallback < state else -1
            child = _find_range_end(nodes, child, child_end, low, high, node_end - first_node == 1)
            if edge < 0 or (mode == EXITS_ONLY and edges[edge, ACTION] & KEEP_COUNTER):
                continue
            target = edges[edge, TARGET]
            _include_state(state_range, target)
            new_mode = _BLOCKING if mode == _BLOCKING else ALL_EDGES
            if mode == OVERRIDING and target >= 0 and states[target, FALLBACK] > target:
                new_mode = OVERRIDING

            if target >= 0 and next_reading_state[target] != NO_STATE:
                new_increment, new_reset_count = increment, reset_count
                new_instruction = instruction
                if next_reading_state[target] != target:
                    new_instruction = instruction if instruction else target
                    target = next_reading_state[target]
                    _include_state(state_range, target)
                elif not instruction:
                    new_increment, new_reset_count = _apply_action(
                        edges[edge, ACTION] & action_mask, increment, reset_count
                    )
                if new_instruction or new_reset_count <= states[target, COUNT_LIMIT]:
                    tail = _enqueue_range(
                        queue, tail, first_child, child, target,
                        new_increment, new_reset_count, new_mode, new_instruction, suffix_length,
                    )  # fmt: skip
            if mode == OVERRIDING and new_mode == ALL_EDGES:
                # The paths of the state and of its fallback diverge here.
                fallback_edge = find_edge(edge_offsets, edges, fallback, symbol)
                overridden = edges[fallback_edge, TARGET] if fallback_edge >= 0 else state
                _include_state(state_range, overridden)
                if overridden >= 0 and overridden != state:
                    overridden = next_reading_state[overridden]
                    if overridden != NO_STATE:
                        _include_state(state_range, overridden)
                        tail = _enqueue_range(
                            queue, tail, first_child, child, overridden, 0, 0, _BLOCKING, 0, 0
                        )
    for index in range(initial_count, count if start_mode == OVERRIDING else 0):
        for token in range(transitions[index].start, transitions[index].end):
            is_reported[token] = False
    step_count[0] += lookup_count + count - initial_count
    return count
