"""DFA minimization by Hopcroft's partition refinement, over ranges of symbols.

Input: a `Dfa`. Output: the minimal `Dfa` that gives every text the same label. It is canonical:
two inputs that give every text the same label produce equal arrays.

Invariant: states in different blocks of the partition are distinguished by some text. The first
partition groups the live states by label. A block on the worklist is a *splitter*: it separates
the states that enter it on some symbol from those that do not. When the worklist is empty, no
block can be split, so each block is one state of the result.

The symbols that lead from a state into a splitter are a union of ranges, and such a union is
determined by its *endpoints*, the symbols at which membership changes. So a splitter is applied
once for each endpoint of its incoming edges, however wide the ranges are. The total time is
O(E log n) for E edges and n states.
"""

from typing import NamedTuple

import numpy as np

from fsmcompile.automata.dfa import HIGH, LOW, TARGET, BoolArray, Dfa, Int32Array
from fsmcompile.work import charge_work
from fsmruntime.jit.decorators import kernel

_NONE = -1
_CALL_WORK, _STATE_WORK, _EDGE_WORK, _VISIT_WORK = 55_000, 100, 30, 85


class ReverseGraph(NamedTuple):
    """The incoming edges of each state of a DFA, as linked lists, and its live states.

    Attributes:
        sources: [edges]; the source state of each edge.
        last_incoming: [states]; the head of each state's list of incoming edges, or -1.
        previous_incoming: [edges]; the next edge in that list, or -1.
        is_live: [states]; whether the state can reach an accepting state.
        live_states: the indices of the live states.
    """

    sources: Int32Array
    last_incoming: Int32Array
    previous_incoming: Int32Array
    is_live: BoolArray
    live_states: Int32Array


def build_reverse_graph(dfa: Dfa) -> ReverseGraph:
    """Return the incoming edges and the live states of `dfa`."""
    sources, last_incoming = dfa.compute_edge_sources(), np.full(len(dfa), _NONE, np.int32)
    previous_incoming, is_live = np.empty_like(sources), dfa.labels != 0
    live_states = np.empty(len(dfa), np.int32)
    live_count = _find_live_states(
        dfa.edges, sources, last_incoming, previous_incoming, is_live, live_states
    )
    return ReverseGraph(
        sources, last_incoming, previous_incoming, is_live, live_states[:live_count]
    )


def minimize_dfa(dfa: Dfa) -> Dfa:
    """Return the smallest DFA that gives every text the same label as `dfa`.

    Adjacent ranges with one target are merged, and states are numbered breadth-first in symbol
    order. The empty language has one state, with no edge.
    """
    charge_work(_CALL_WORK + _STATE_WORK * len(dfa) + _EDGE_WORK * len(dfa.edges))
    graph = build_reverse_graph(dfa)
    if not graph.is_live[0]:
        return Dfa.from_lists([[]], [0])

    members = graph.live_states[dfa.labels[graph.live_states].argsort(kind="stable")]
    state_blocks = np.full(len(dfa), _NONE, np.int32)
    first_endpoint = np.empty(dfa.edges[:, HIGH].max(initial=0) + 2, np.int32)
    state_arrays = np.empty((6, 2 * len(dfa)), np.int32)
    endpoint_arrays = np.empty((2, 2 * len(dfa.edges)), np.int32)
    block_count, visit_count = _refine_partition(
        dfa.edges, dfa.labels, graph.sources, graph.last_incoming, graph.previous_incoming,
        members, state_blocks, first_endpoint, state_arrays, endpoint_arrays,
    )  # fmt: skip
    charge_work(_VISIT_WORK * visit_count)

    edge_offsets, edges = np.zeros(block_count + 1, np.int32), np.empty_like(dfa.edges)
    block_states = np.full(block_count, _NONE, np.int32)
    representatives = members  # The partition no longer needs this array.
    state_count = _build_quotient(
        dfa.edge_offsets,
        dfa.edges,
        state_blocks,
        block_states,
        representatives,
        edge_offsets,
        edges,
    )
    return Dfa(
        edge_offsets[: state_count + 1],
        edges[: edge_offsets[state_count]].copy(),
        dfa.labels[representatives[:state_count]],
    )


@kernel
def _find_live_states(
    edges: Int32Array,
    sources: Int32Array,
    last_incoming: Int32Array,
    previous_incoming: Int32Array,
    is_live: BoolArray,
    live_states: Int32Array,
) -> int:
    """Link each state's incoming edges, and propagate `is_live` backwards along them.

    On entry `is_live` flags the accepting states. Fills `live_states`, and returns their number.
    """
    for edge in range(len(edges)):
        previous_incoming[edge] = last_incoming[edges[edge, TARGET]]
        last_incoming[edges[edge, TARGET]] = edge
    live_count = head = 0
    for state in range(len(is_live)):
        live_states[live_count] = state
        live_count += is_live[state]
    while head < live_count:
        edge = last_incoming[live_states[head]]
        head += 1
        while edge != _NONE:
            if not is_live[sources[edge]]:
                is_live[sources[edge]] = True
                live_states[live_count] = sources[edge]
                live_count += 1
            edge = previous_incoming[edge]
    return live_count


@kernel
def _refine_partition(
    edges: Int32Array,
    labels: Int32Array,
    sources: Int32Array,
    last_incoming: Int32Array,
    previous_incoming: Int32Array,
    members: Int32Array,
    state_blocks: Int32Array,
    first_endpoint: Int32Array,
    state_arrays: Int32Array,
    endpoint_arrays: Int32Array,
) -> tuple[int, int]:
    """Partition `members`, the live states sorted by label, into blocks of equivalent states.

    Each block is a splitter once, newest first. The smaller half of a split becomes the new block.
    Writes each state's block to `state_blocks`. Returns the numbers of blocks and of edge visits.

    The last three arguments are scratch space, which is used as these arrays:
        begin, end: block b is `members[begin[b]:end[b]]`.
        marked_counts: for each block, the number of marked states, which are at its front.
        positions: the index of each state in `members`.
        worklist: a stack of the blocks that have not yet been a splitter.
        touched_blocks: a stack of the blocks that have marked states.
        symbols: a stack of the symbols at which the splitter has endpoints.
        first_endpoint: for each symbol, the head of a linked list of its endpoints. Endpoint 2e is
            the lowest symbol of edge e, and endpoint 2e + 1 is the symbol after its highest.
        next_endpoint: for each endpoint, the next one in that list.
    """
    begin, end, marked_counts = state_arrays[0], state_arrays[1], state_arrays[2]
    positions, worklist, touched_blocks = state_arrays[3], state_arrays[4], state_arrays[5]
    next_endpoint, symbols = endpoint_arrays[0], endpoint_arrays[1]
    for edge in range(len(edges)):
        first_endpoint[edges[edge, LOW]] = first_endpoint[edges[edge, HIGH] + 1] = _NONE

    block_count = 0
    for index in range(len(members)):
        state = members[index]
        if index == 0 or labels[state] != labels[members[index - 1]]:
            begin[block_count], marked_counts[block_count] = index, 0
            worklist[block_count] = block_count
            block_count += 1
        end[block_count - 1] = index + 1
        state_blocks[state], positions[state] = block_count - 1, index

    worklist_size, visit_count = block_count, 0
    while worklist_size:
        # Group the endpoints of the splitter's incoming edges by symbol.
        worklist_size -= 1
        splitter, symbol_count = worklist[worklist_size], 0
        for index in range(begin[splitter], end[splitter]):
            edge = last_incoming[members[index]]
            while edge != _NONE:
                visit_count += 1
                for side in range(2):  # LOW, then HIGH + 1
                    symbol = edges[edge, LOW + side] + side
                    if first_endpoint[symbol] == _NONE:
                        symbols[symbol_count] = symbol
                        symbol_count += 1
                    next_endpoint[2 * edge + side] = first_endpoint[symbol]
                    first_endpoint[symbol] = 2 * edge + side
                edge = previous_incoming[edge]

        while symbol_count:
            # Mark the states that have an endpoint at this symbol.
            symbol_count -= 1
            endpoint = first_endpoint[symbols[symbol_count]]
            first_endpoint[symbols[symbol_count]] = _NONE
            touched_count = 0
            while endpoint != _NONE:
                state = sources[endpoint >> 1]
                block = state_blocks[state]
                boundary = begin[block] + marked_counts[block]
                if positions[state] < boundary:  # Two ranges are adjacent: their endpoints cancel.
                    boundary -= 1
                    marked_counts[block] -= 1
                else:
                    touched_blocks[touched_count] = block
                    touched_count += marked_counts[block] == 0
                    marked_counts[block] += 1
                displaced = members[boundary]
                members[positions[state]], positions[displaced] = displaced, positions[state]
                members[boundary], positions[state] = state, boundary
                endpoint = next_endpoint[endpoint]

            # Split each block that has both marked and unmarked states.
            while touched_count:
                touched_count -= 1
                block = touched_blocks[touched_count]
                middle = begin[block] + marked_counts[block]
                marked_counts[block] = 0
                if middle == begin[block] or middle == end[block]:
                    continue
                if middle - begin[block] < end[block] - middle:
                    begin[block_count], end[block_count] = begin[block], middle
                    begin[block] = middle
                else:
                    begin[block_count], end[block_count] = middle, end[block]
                    end[block] = middle
                marked_counts[block_count], worklist[worklist_size] = 0, block_count
                worklist_size += 1
                for index in range(begin[block_count], end[block_count]):
                    state_blocks[members[index]] = block_count
                block_count += 1
    return block_count, visit_count


@kernel
def _build_quotient(
    edge_offsets: Int32Array,
    edges: Int32Array,
    state_blocks: Int32Array,
    block_states: Int32Array,
    representatives: Int32Array,
    new_edge_offsets: Int32Array,
    new_edges: Int32Array,
) -> int:
    """Write the quotient DFA, whose states are the reachable blocks, and return its state count.

    `block_states` receives the new state of each block, and `representatives` an input state for
    each new state.
    """
    block_states[state_blocks[0]] = representatives[0] = 0
    state_count, current, edge_count = 1, 0, 0
    while current < state_count:
        for edge in range(
            edge_offsets[representatives[current]], edge_offsets[representatives[current] + 1]
        ):
            block = state_blocks[edges[edge, TARGET]]
            if block == _NONE:
                continue
            if block_states[block] == _NONE:
                block_states[block], representatives[state_count] = state_count, edges[edge, TARGET]
                state_count += 1
            if (
                edge_count == new_edge_offsets[current]
                or new_edges[edge_count - 1, TARGET] != block_states[block]
                or new_edges[edge_count - 1, HIGH] + 1 != edges[edge, LOW]
            ):
                new_edges[edge_count, LOW] = edges[edge, LOW]
                new_edges[edge_count, TARGET] = block_states[block]
                edge_count += 1
            new_edges[edge_count - 1, HIGH] = edges[edge, HIGH]
        current += 1
        new_edge_offsets[current] = edge_count
    return state_count
