"""The reverse graph of a table's transitions: a linked list of incoming edges for each node.

It has only the transitions of real tokens without a suffix. So in the distance search, a token ends
at each instruction. That loses no path if the byte before the instruction is a token by itself.
"""

from typing import Final, NamedTuple

import numpy as np

from fsmcompile.automata.dfa import BoolArray, Int32Array
from fsmcompile.fragments.records import Record, RecordArray, make_record_type
from fsmcompile.tokens.dense import ROW_OFFSET, ROW_PARTITION, DenseRows
from fsmcompile.tokens.lexemes import STEP_INCREMENT, STEP_TARGET, USE_STEP, USE_TOKEN_COUNT
from fsmcompile.work import make_limit_error
from fsmruntime.core import layout
from fsmruntime.core.layout import TableArrays
from fsmruntime.jit.buffers import generate_capacities
from fsmruntime.jit.decorators import kernel, kernel_helper

_MAX_EDGES = 1 << 30

# An incoming edge. It represents several transitions from `source`, and has the effect on the count
# of one that dominates the others.
_REVERSE_EDGE = make_record_type(
    np.int32,
    "source",
    "count_increment",
    "reset_count",  # a count, NO_RESET, FALLBACK_EDGE or INSTRUCTION_EDGE
    "next_edge",  # the next edge into the same node, or 0
)
# The edge from a node to its fallback, which represents all of the fallback's transitions.
FALLBACK_EDGE: Final = -2
# The edge from an instruction to a successor. Neither of these two kinds consumes a token.
INSTRUCTION_EDGE: Final = -3

# The slots of an instruction that get an edge.
SLOT_RANGE: Final = make_record_type(np.int32, "start", "end")
_FORWARD_EDGE = make_record_type(np.int32, "target", "count_increment", "reset_count")


class _ForwardGraph(NamedTuple):
    """The arrays that `_list_transitions` reads, followed by its scratch arrays."""

    nodes: Int32Array
    targets: Int32Array
    sparse_offsets: Int32Array
    entries: Int32Array
    partitions: Int32Array
    dense_rows: Int32Array
    group_steps: Int32Array
    steps: Int32Array
    use_offsets: Int32Array
    uses: Int32Array
    class_sizes: Int32Array
    inherits_all: BoolArray
    slot_ranges: RecordArray
    overriding_nodes: Int32Array  # [classes]; the last node whose sparse row overrode the class
    overridden_counts: Int32Array  # [steps]; how many of the step's tokens the node overrides
    transitions: RecordArray  # of `_FORWARD_EDGE`


def build_reverse_graph(
    arrays: TableArrays,
    dense: DenseRows,
    class_sizes: Int32Array,
    inherits_all: BoolArray,
    slot_ranges: RecordArray,
) -> tuple[Int32Array, RecordArray]:
    """Return the index of each node's first incoming edge, or 0, and the edges.

    Args:
        arrays: the table, whose rows must be complete.
        dense: its dense rows.
        class_sizes: the number of tokens in each class that occurs in a sparse row.
        inherits_all: for each node, whether it has a fallback and all of that node's transitions.
        slot_ranges: a SLOT_RANGE for each instruction.
    """
    max_transitions = len(class_sizes) + len(arrays.steps) + int(slot_ranges["end"].max()) + 1
    graph = _ForwardGraph(
        *arrays[2:10],
        dense.use_offsets,
        dense.uses,
        class_sizes,
        inherits_all,
        slot_ranges,
        np.zeros_like(class_sizes),
        np.zeros(len(arrays.steps), np.int32),
        np.empty(max_transitions, _FORWARD_EDGE),
    )
    first_edges, edges = np.zeros(len(inherits_all), np.int32), np.zeros(1, _REVERSE_EDGE)
    node, edge_count = layout.FINISHED + 1, 1
    for capacity in generate_capacities(4 * len(first_edges), _MAX_EDGES):
        larger = np.empty(capacity + max_transitions, _REVERSE_EDGE)
        larger[:edge_count], edges = edges[:edge_count], larger
        node, edge_count = _reverse_transitions(graph, node, first_edges, edges, edge_count)
        if node == len(first_edges):
            return first_edges, edges
    raise make_limit_error(f"needs a table with more than {_MAX_EDGES:,} edges between its nodes")


@kernel_helper
def _set_transition(transition: Record, target: int, increment: int, reset_count: int) -> None:
    transition.target, transition.count_increment = target, increment
    transition.reset_count = reset_count


@kernel_helper
def _list_transitions(graph: _ForwardGraph, node: int) -> int:
    """Write the transitions of `node` to `graph.transitions`, and return their number."""
    nodes, entries, transitions = graph.nodes, graph.entries, graph.transitions
    fallback = node + nodes[node, layout.FALLBACK]
    count, owner = 0, node
    slot_range = graph.slot_ranges[nodes[node, layout.INSTRUCTION]]
    for slot in range(slot_range.start, slot_range.end):
        successor = node + graph.targets[nodes[node, layout.FIRST_TARGET] + slot]
        _set_transition(transitions[count], successor, 0, INSTRUCTION_EDGE)
        count += successor != layout.DEAD
    if graph.inherits_all[node]:
        _set_transition(transitions[0], fallback, 0, FALLBACK_EDGE)
        count, fallback = 1, node
    dense_row = nodes[fallback, layout.DENSE_ROW]
    while True:  # over the sparse rows of the node and then of its fallback
        row = nodes[owner, layout.SPARSE_ROW]
        for entry in range(graph.sparse_offsets[row], graph.sparse_offsets[row + 1]):
            token_class = entries[entry, layout.CLASS]
            if owner != fallback:
                graph.overriding_nodes[token_class] = node
                if dense_row >= 0:
                    partition = graph.dense_rows[dense_row, ROW_PARTITION]
                    group = graph.partitions[partition, token_class]
                    step = graph.group_steps[graph.dense_rows[dense_row, ROW_OFFSET] + group]
                    graph.overridden_counts[step] += graph.class_sizes[token_class] if step else 0
            elif graph.overriding_nodes[token_class] == node:
                continue
            if (
                entries[entry, layout.SLOT] != layout.BLOCKED
                and graph.class_sizes[token_class] > 0
                and entries[entry, layout.SUFFIX_CLASS] == 0
            ):
                target_index = nodes[owner, layout.FIRST_TARGET] + entries[entry, layout.SLOT]
                _set_transition(
                    transitions[count],
                    owner + graph.targets[target_index],
                    entries[entry, layout.COUNT_INCREMENT],
                    entries[entry, layout.RESET_COUNT],
                )
                count += 1
        if owner == fallback:
            break
        owner = fallback
    if dense_row >= 0:
        for use in range(graph.use_offsets[dense_row], graph.use_offsets[dense_row + 1]):
            step = graph.uses[use, USE_STEP]
            if graph.overridden_counts[step] < graph.uses[use, USE_TOKEN_COUNT]:
                _set_transition(
                    transitions[count],
                    fallback + graph.steps[step, STEP_TARGET],
                    graph.steps[step, STEP_INCREMENT],
                    layout.NO_RESET,
                )
                count += 1
            graph.overridden_counts[step] = 0
    return count


@kernel_helper
def _is_comparable(edge: Record, increment: int, reset_count: int) -> bool:
    """Return whether `edge` and a parallel transition are of one kind, and one dominates the other.

    A transition dominates if neither its count increment nor its reset count is greater.
    """
    if min(reset_count, 0) != min(edge.reset_count, 0):
        return False
    return bool((increment - edge.count_increment) * (reset_count - edge.reset_count) >= 0)


@kernel
def _reverse_transitions(
    graph: _ForwardGraph,
    first_node: int,
    first_edges: Int32Array,
    edges: RecordArray,
    edge_count: int,
) -> tuple[int, int]:
    """Add the transitions of the nodes from `first_node` on to the lists of their targets.

    Stop early if `edges` is full. Return the first unprocessed node and the new `edge_count`.
    """
    for node in range(first_node, len(first_edges)):
        count = _list_transitions(graph, node)
        if edge_count + count > len(edges):
            return node, edge_count
        for index in range(count):
            transition = graph.transitions[index]
            target = transition.target
            increment, reset_count = transition.count_increment, transition.reset_count
            # The edges from `node` are the newest, so they are at the head of the list.
            edge = edges[first_edges[target]]
            while edge.source == node and not _is_comparable(edge, increment, reset_count):
                edge = edges[edge.next_edge]
            if edge.source != node:
                edge = edges[edge_count]
                edge.source, edge.next_edge = node, first_edges[target]
                edge.count_increment, edge.reset_count = increment, reset_count
                first_edges[target] = edge_count
                edge_count += 1
            edge.count_increment = min(edge.count_increment, increment)
            edge.reset_count = min(edge.reset_count, reset_count)
    return len(first_edges), edge_count
