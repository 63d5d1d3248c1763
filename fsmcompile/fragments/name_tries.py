"""Persistent tries of JSON strings, such as property names or enum values, with a fallback.

Each name is inserted into an earlier version of the trie by path copying, so the new version shares
all other nodes. An object needs one version for each position, with the keys that may come next,
and together they take space proportional to the names. A string that leaves the trie continues in
the fallback, in the state that the fallback would have reached from its start.

The sparse rows of n versions would still have n * n entries. So if there is no fallback, versions
at regular intervals are *checkpoints*, and the nodes of later versions use a checkpoint's nodes as
their fallback. This requires that no name is replaced, so that such a node reads every byte that
its fallback reads.
"""

from collections.abc import Sequence
from itertools import accumulate
from math import isqrt
from typing import NamedTuple

import numpy as np

from fsmcompile.automata.dfa import Int32Array
from fsmcompile.automata.interning import FULL
from fsmcompile.fragments.flatten import find_edge
from fsmcompile.fragments.fragment import (
    ACTION,
    CALL_SHIFT,
    FALLBACK,
    HIGH,
    INCREMENT_COUNTER,
    INSIDE_MEMBER,
    KEEP_COUNTER,
    LOW,
    NO_STATE,
    SEARCH_HINT,
    TARGET,
    Fragment,
    FragmentCall,
    make_default_states,
)
from fsmcompile.fragments.records import RecordArray, make_record_type
from fsmcompile.work import make_limit_error
from fsmruntime.core.layout import Int64Array
from fsmruntime.jit.buffers import generate_capacities
from fsmruntime.jit.decorators import kernel, kernel_helper

EMPTY_VERSION = -1
_MIN_CHECKPOINT_INTERVAL = 32
_MAX_BRANCHES = 1 << 30
_BACKSLASH, _LETTER_U = b"\\u"

# A trie node is a linked list of branches, and is identified by the index of its first branch.
_BRANCH = make_record_type(
    np.int32,
    "byte",
    "child",  # a node if positive, otherwise the address of a name
    "next_branch",  # 0 at the end of the list
    "action",
)
# A node that becomes a state. A *delta state* has only the edges in which it differs from the
# corresponding node of a checkpoint. A *complete state* has all of its edges, and a
# `checkpoint_node` of at most 0.
_QUEUED_NODE = make_record_type(np.int32, "node", "checkpoint_node")
_DELTA, _COMPLETE = range(2)


class TrieName(NamedTuple):
    """A string to insert."""

    encoded: bytes  # the string's contents and its closing quote
    address: int  # a port, or NO_STATE to reject a string that the fallback would accept
    version: int  # the index of the name whose trie this name extends, or EMPTY_VERSION


class TrieFallback(NamedTuple):
    """The string body that reads all strings that are not in the trie."""

    call: FragmentCall  # its fragment consists of one lexeme
    count_limit: int  # 0 if the body does not count its characters


_NO_EDGES = np.zeros(2, np.int32), np.zeros((0, 4), np.int32)
_NO_STATES = make_default_states(0, 0)


def build_name_tries(
    names: Sequence[TrieName], versions: Sequence[int], fallback: TrieFallback | None
) -> tuple[Fragment, list[int]]:
    """Return a fragment, and its state for the root of each of `versions`.

    Version i is the trie that results from inserting `names[i]`.
    """
    encoded, addresses, parents = zip(*names, strict=True)
    data = np.frombuffer(bytearray().join(encoded), np.uint8)
    offsets = np.fromiter(accumulate(map(len, encoded), initial=0), np.int32)
    arguments = data, offsets, np.array(addresses, np.int32), np.array(parents, np.int32)
    count_limit = fallback.count_limit if fallback else 0
    all_roots = np.empty(len(names), np.int32)
    for capacity in generate_capacities(2 * len(data) + 512, _MAX_BRANCHES):
        branches = np.empty(capacity, _BRANCH)
        size = _insert_names(
            *arguments, INCREMENT_COUNTER if count_limit else 0, branches, all_roots
        )
        if size != FULL:
            break
    else:
        raise make_limit_error(f"needs a trie of more than {_MAX_BRANCHES:,} edges for its names")

    body = fallback.call.fragment.lexeme if fallback else None
    roots = all_roots.take(versions)
    checkpoints = np.zeros(len(roots), np.int32)
    if not fallback and _MIN_CHECKPOINT_INTERVAL < len(versions) <= len(set(encoded)) == len(names):
        padded_roots = np.append(all_roots, 0).astype(np.int32)  # EMPTY_VERSION maps to node 0.
        checkpoints = padded_roots.take(_choose_checkpoints(parents)).take(versions)
    body_edges = (body.edge_offsets, body.edges) if body else _NO_EDGES
    inputs = branches, roots, checkpoints, *body_edges
    buffers = (
        np.zeros(size, np.int32),
        np.zeros((2, size), np.int32),
        np.empty((2, size), _QUEUED_NODE),
        np.zeros(2, np.int32),
    )
    # The first pass numbers the states and counts the edges. The second pass writes them.
    state_count, edge_count = _emit_states(*inputs, *buffers, *_NO_EDGES, _NO_STATES)
    edge_offsets, edges = np.zeros(state_count + 1, np.int32), np.empty((edge_count, 4), np.int32)
    states = make_default_states(state_count, count_limit)
    _emit_states(*inputs, *buffers, edge_offsets, edges, states)
    calls = [fallback.call] if fallback else []
    return Fragment(edge_offsets, edges, states, calls=calls), roots.tolist()


def _choose_checkpoints(parents: Sequence[int]) -> list[int]:
    """Return each version's checkpoint or EMPTY_VERSION, given the version that each extends."""
    interval = max(_MIN_CHECKPOINT_INTERVAL, isqrt(len(parents)))
    depths: list[int] = []
    checkpoints: list[int] = []
    for parent in parents:
        depths.append(1 if parent == EMPTY_VERSION else depths[parent] + 1)
        if depths[-1] % interval == 0 or parent == EMPTY_VERSION:
            checkpoints.append(EMPTY_VERSION)
        else:
            checkpoints.append(parent if depths[parent] % interval == 0 else checkpoints[parent])
    return checkpoints


@kernel_helper
def _find_branch(branches: RecordArray, node: int, byte: int) -> int:
    """Return the branch of `node` on `byte`, or 0."""
    while node and branches[node].byte != byte:
        node = branches[node].next_branch
    return node


@kernel
def _insert_names(
    data: np.ndarray,
    offsets: Int32Array,
    addresses: Int32Array,
    parents: Int32Array,
    character_flags: int,
    branches: RecordArray,
    roots: Int32Array,
) -> int:
    """Insert each name by path copying, and return the number of `branches` used, or FULL.

    Name i is `data[offsets[i]:offsets[i + 1]]`, and `roots[i]` receives the root of its version.
    `character_flags` is added to the action of the first byte of each character.
    """
    size = 1
    for name in range(len(addresses)):
        node = 0 if parents[name] == EMPTY_VERSION else roots[parents[name]]
        roots[name] = size
        escape_length = 0  # the number of remaining bytes in the current escape
        for position in range(offsets[name], offsets[name + 1]):
            if size + 257 > len(branches):
                return FULL
            byte, is_last = data[position], position + 1 == offsets[name + 1]
            action = KEEP_COUNTER
            if escape_length:
                escape_length = 4 if byte == _LETTER_U else escape_length - 1
            elif byte & 0xC0 != 0x80:
                action = KEEP_COUNTER | character_flags
                escape_length = 1 if byte == _BACKSLASH else 0

            # The new list has a branch for `byte`, then copies of the branches before the old
            # branch for `byte`, and then shares the branches after that one.
            old_branch = _find_branch(branches, node, byte)
            head = branches[size]
            head.byte, head.action = byte, 0 if is_last else action
            while old_branch and node != old_branch:
                branches[size].next_branch = size + 1
                size += 1
                branches[size] = branches[node]
                node = branches[node].next_branch
            branches[size].next_branch = branches[old_branch].next_branch if old_branch else node
            size += 1
            head.child = addresses[name] if is_last else size
            node = branches[old_branch].child if old_branch else 0
    return size


@kernel_helper
def _visit_node(
    numbers: Int32Array, queues: RecordArray, counts: Int32Array, node: int, checkpoint_node: int
) -> int:
    """Enqueue `node` if it is new. Return n for delta state n, and -1 - n for complete state n."""
    kind = _COMPLETE if checkpoint_node <= 0 else _DELTA
    if not numbers[kind, node]:
        queued = queues[kind, counts[kind]]
        queued.node, queued.checkpoint_node = node, checkpoint_node
        counts[kind] += 1
        numbers[kind, node] = counts[kind]
    return int(numbers[kind, node] - 1 if kind == _DELTA else -numbers[kind, node])


@kernel
def _emit_states(
    branches: RecordArray,
    roots: Int32Array,
    checkpoints: Int32Array,
    body_edge_offsets: Int32Array,
    body_edges: Int32Array,
    body_states: Int32Array,
    numbers: Int32Array,
    queues: RecordArray,
    counts: Int32Array,
    edge_offsets: Int32Array,
    edges: Int32Array,
    states: Int64Array,
) -> tuple[int, int]:
    """Convert the nodes that `roots` reach to states, and return the state and edge counts.

    If `states` is not empty, write the last three arguments and replace `roots` by their states.
    The fallback of a complete state is the state of the string body after the same prefix, which
    `body_states` records for each node. The fallback of a delta state is a complete state. Delta
    states are numbered first, so a fallback is always a later state.

    `numbers`, `queues` and `counts` have one row per kind of state, and persist between passes.
    """
    is_writing = len(states) > 0
    for root in range(len(roots)):
        number = _visit_node(numbers, queues, counts, roots[root], checkpoints[root])
        if is_writing:
            roots[root] = number if number >= 0 else counts[_DELTA] - 1 - number
    state, edge = 0, 0
    for kind in range(2):
        index = 0
        while index < counts[kind]:
            node, checkpoint_node = queues[kind, index].node, queues[kind, index].checkpoint_node
            has_body_state = len(body_edges) > 0 and body_states[node] >= 0
            fallback = (1 << CALL_SHIFT) + body_states[node] if has_body_state else NO_STATE
            if kind == _DELTA:
                number = _visit_node(numbers, queues, counts, checkpoint_node, 0)
                fallback = counts[_DELTA] - 1 - number
            branch = node
            while branch:
                byte, child = branches[branch].byte, branches[branch].child
                old_branch = _find_branch(branches, checkpoint_node, byte) if kind == _DELTA else 0
                if not old_branch or branches[old_branch].child != child:
                    target = child
                    if child > 0:
                        body_state = body_states[node]
                        body_edge = find_edge(
                            body_edge_offsets, body_edges, max(body_state, 0), byte
                        )
                        is_rejected = body_edge < 0 or body_state < 0
                        body_states[child] = (
                            NO_STATE if is_rejected else body_edges[body_edge, TARGET]
                        )
                        old_child = branches[old_branch].child if old_branch else 0
                        target = _visit_node(numbers, queues, counts, child, old_child)
                        target = target if target >= 0 else counts[_DELTA] - 1 - target
                    if is_writing:
                        edges[edge, LOW] = edges[edge, HIGH] = byte
                        edges[edge, TARGET], edges[edge, ACTION] = target, branches[branch].action
                    edge += 1
                branch = branches[branch].next_branch
            if is_writing:
                edge_offsets[state + 1] = edge
                states[state, FALLBACK], states[state, SEARCH_HINT] = fallback, INSIDE_MEMBER
            state, index = state + 1, index + 1
    return state, edge
