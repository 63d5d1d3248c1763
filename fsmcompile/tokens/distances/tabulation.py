"""Runs the distance search, and writes its bounds and obligation costs into a table."""

from typing import NamedTuple

import numpy as np

from fsmcompile.automata.dfa import BoolArray, Int32Array
from fsmcompile.automata.interning import FULL
from fsmcompile.errors import BudgetError
from fsmcompile.fragments import instructions as roles
from fsmcompile.fragments.fragment import COUNT_LIMIT
from fsmcompile.fragments.instructions import NO_OBLIGATION
from fsmcompile.fragments.link import LinkedAutomaton
from fsmcompile.fragments.records import Record, RecordArray
from fsmcompile.tokens.dense import DenseRows
from fsmcompile.tokens.distances.bounds import ANY_LEVEL, allocate_search_state
from fsmcompile.tokens.distances.predecessors import SLOT_RANGE, build_reverse_graph
from fsmcompile.tokens.distances.search import SearchGraph, search_distances
from fsmruntime.core import layout
from fsmruntime.core.layout import Int64Array, TableArrays
from fsmruntime.jit.buffers import generate_capacities
from fsmruntime.jit.decorators import kernel, kernel_helper

_MAX_DISTANCE_BOUNDS = 1 << 26


class DistanceResult(NamedTuple):
    """A complete table, and the reasons for which it may omit outputs.

    Attributes:
        exceeds_depth: whether some call was disabled because it needs too many recursion levels.
        has_disabled_calls: whether some call was disabled because only some of its continuations
            can complete the output.
    """

    arrays: TableArrays
    exceeds_depth: bool
    has_disabled_calls: bool


def add_distances(
    arrays: TableArrays,
    linked: LinkedAutomaton,
    dense: DenseRows,
    class_sizes: Int32Array,
    inherits_all: BoolArray,
) -> DistanceResult:
    """Complete `arrays` with distances, instructions and field widths.

    `arrays.nodes` and `arrays.targets` are modified in place. `class_sizes` and `inherits_all` are
    passed to `build_reverse_graph`.
    """
    nodes, instructions, edge_offsets = arrays.nodes, linked.instructions, linked.edge_offsets
    instruction_nodes = np.flatnonzero(nodes[:, layout.INSTRUCTION])
    # For calls and returns, skip the slots that the runtime branches to. A call's remaining slots
    # hold the procedure's start and its continuations.
    slot_ranges = np.zeros(len(instructions), SLOT_RANGE)
    slot_ranges["start"] = np.where(
        instructions[:, roles.ROLE] > roles.RESERVE, instructions[:, layout.SUCCESSOR_COUNT], 0
    )
    slot_ranges["end"][nodes[instruction_nodes, layout.INSTRUCTION]] = (
        edge_offsets[instruction_nodes + 1] - edge_offsets[instruction_nodes]
    )
    graph = SearchGraph(
        nodes, arrays.targets, linked.states, instructions, edge_offsets,
        dense.use_offsets, dense.uses, dense.steps,
        *build_reverse_graph(arrays, dense, class_sizes, inherits_all, slot_ranges),
    )  # fmt: skip
    for capacity in generate_capacities(2 * len(nodes), _MAX_DISTANCE_BOUNDS):
        state = allocate_search_state(len(nodes), capacity)
        if (bound_count := search_distances(graph, state)) != FULL:
            break
    else:
        raise BudgetError(
            f"the distance search over {len(nodes):,} nodes exceeded the limit of "
            f"{_MAX_DISTANCE_BOUNDS:,} distance bounds",
            remedy="simplify the source",
        )

    offsets = np.empty(len(nodes) + 1, np.int32)
    rows = np.empty((bound_count, layout.BOUND_WIDTH), np.int32)
    token_costs = state.obligations["token_cost"].copy()
    row_count = _export_bounds(nodes, state.node_results, state.bounds, token_costs, offsets, rows)
    rows = rows[:row_count]
    owners = np.arange(len(nodes)).repeat(offsets[1:] - offsets[:-1])
    order = np.argsort((owners << 32) + rows[1:, layout.BOUND_DISTANCE], kind="stable")
    rows[1:] = rows[1:].take(order, axis=0)
    instructions = instructions.copy()
    has_disabled_calls = _restrict_joins(
        nodes, arrays.targets, edge_offsets, state.node_results, state.bounds,
        instruction_nodes, instructions,
    )  # fmt: skip
    encoded, widths = _encode_instructions(linked, instructions, token_costs, rows[1:])
    arrays = arrays._replace(
        instructions=encoded, bound_offsets=offsets, distance_bounds=rows, widths=widths
    )
    return DistanceResult(arrays, bool(state.status["exceeds_depth"][0]), has_disabled_calls)


def _encode_instructions(
    linked: LinkedAutomaton, instructions: Int64Array, token_costs: Int32Array, bounds: Int32Array
) -> tuple[Int32Array, Int32Array]:
    """Return the `instructions` and `widths` of `TableArrays`, given each obligation's cost.

    The widths determine where the memory starts in a state. That offset is added to the bit offsets
    of the returned instructions, and in place to those of the exported `bounds`.
    """
    max_reserved_tokens = 0
    encoded = instructions[:, : layout.INSTRUCTION_WIDTH].copy()
    counts = instructions[:, roles.OBLIGATION_COUNT]
    if counts.any():
        sums = np.append(0, token_costs.cumsum(dtype=np.int64))
        first, releases = instructions[:, roles.FIRST_OBLIGATION], instructions[:, roles.RELEASES]
        reserved = (sums[first + counts] - sums[first]) * instructions[:, roles.MULTIPLICITY]
        released = np.where(releases == NO_OBLIGATION, 0, token_costs[releases])
        encoded[1:, layout.RESERVED_TOKENS_DELTA] = (reserved - released)[1:]
        # Reservations with the same `reservation_bit` are never open at the same time.
        reservation_bits = instructions[:, roles.RESERVATION_BIT]
        totals = np.minimum(reserved, layout.NO_BUDGET) * instructions[:, roles.MAX_OPEN_COUNT]
        max_per_bit = np.zeros(reservation_bits.max() + 1, np.int64)
        np.maximum.at(max_per_bit, reservation_bits, totals)
        max_reserved_tokens = int(max_per_bit.sum())
    if max_reserved_tokens >= layout.NO_BUDGET >> 1:
        raise BudgetError(
            f"the shortest output may need {max_reserved_tokens:,} tokens",
            remedy="lower the largest minItems",
        )

    is_reading = linked.next_reading_state == np.arange(len(linked.states))
    max_count = int(linked.states[is_reading, COUNT_LIMIT].max())
    max_values = len(linked.states) - 1, max_count, max_reserved_tokens
    widths = [*(value.bit_length() for value in max_values), linked.memory_bits, linked.level_bits]
    if sum(widths[: layout.LEVEL_BITS]) > layout.MAX_WORDS * layout.WORD_BITS:
        raise BudgetError(
            f"a state would need {linked.memory_bits:,} bits of memory",
            remedy="lower max_depth, or split the widest objects",
        )
    memory_offset = sum(widths[: layout.MEMORY_BITS])
    reads_count = instructions[1:, layout.BIT_OFFSET] == layout.COUNT_OPERAND
    encoded[1:, layout.BIT_OFFSET] += np.where(reads_count, 0, memory_offset)
    reads_level = instructions[:, layout.STRIDE] | instructions[:, layout.LEVEL_LIMIT]
    encoded[:, layout.LEVEL_BIT_OFFSET] += np.where(reads_level, memory_offset, 0)
    bounds[:, layout.BOUND_LEVEL_BIT_OFFSET] += np.where(
        bounds[:, layout.BOUND_MAX_LEVEL] >= 0, np.int32(memory_offset), 0
    )
    return encoded.astype(np.int32), np.array(widths, np.int32)


@kernel
def _restrict_joins(
    nodes: Int32Array,
    targets: Int32Array,
    edge_offsets: Int32Array,
    node_results: RecordArray,
    bounds: RecordArray,
    instruction_nodes: Int64Array,
    instructions: Int64Array,
) -> bool:
    """Make each join node fail unless its bound holds, by modifying `targets` and `instructions`.

    The bounds of later nodes assume that the reserved tokens suffice, so they do not repeat the
    join's conditions. Return `DistanceResult.has_disabled_calls`.
    """
    has_disabled_calls = False
    for node in instruction_nodes:
        instruction = instructions[nodes[node, layout.INSTRUCTION]]
        if not roles.RESERVE <= instruction[roles.ROLE] < roles.RETURN:
            continue
        first_target, index = nodes[node, layout.FIRST_TARGET], node_results[node].last_bound
        if index == 0:
            targets[first_target] = layout.DEAD - node
        elif bounds[index].max_level != ANY_LEVEL:
            instruction[layout.LEVEL_LIMIT] = bounds[index].max_level + 1
            instruction[layout.LEVEL_BIT_OFFSET] = bounds[index].level_bit_offset
        has_live, has_dead = False, False
        for slot in range(2, edge_offsets[node + 1] - edge_offsets[node]):
            continuation = node + targets[first_target + slot]
            is_live = node_results[continuation].unguarded_bound != 0
            has_live |= is_live
            has_dead |= not is_live and continuation != layout.DEAD
        has_disabled_calls |= has_live and has_dead
    return has_disabled_calls


@kernel_helper
def _write_bound(row: Int32Array, bound: Record) -> None:
    """Write `bound` as a row of `TableArrays.distance_bounds`."""
    row[layout.BOUND_DISTANCE], row[layout.BOUND_MAX_COUNT] = bound.distance, bound.max_count
    row[layout.GUARD_START], row[layout.GUARD_END] = bound.guard_start, bound.guard_end
    row[layout.BOUND_LEVEL_BIT_OFFSET] = bound.level_bit_offset
    row[layout.BOUND_MAX_LEVEL] = -1 if bound.max_level == ANY_LEVEL else bound.max_level
    row[layout.BOUND_MIN_COUNT] = bound.min_count
    row[layout.COUNT_PER_TOKEN] = bound.count_per_token


@kernel
def _export_bounds(
    nodes: Int32Array,
    node_results: RecordArray,
    bounds: RecordArray,
    token_costs: Int32Array,
    offsets: Int32Array,
    rows: Int32Array,
) -> int:
    """Write the settled `bounds` to the table, and return the number of `rows` used.

    Among a node's bounds whose only condition is `max_count`, the one with the highest is stored in
    `nodes`. The bounds that it does not dominate go to `rows`, at the node's element of `offsets`.
    Row 0 is a sentinel. A bound that releases an obligation has that cost subtracted, because the
    state's reserved tokens already include it.
    """
    for column in range(layout.BOUND_WIDTH):
        rows[0, column] = 0
    rows[0, layout.BOUND_MAX_LEVEL], rows[0, layout.COUNT_PER_TOKEN] = -1, 1
    row_count = 1
    for node in range(len(nodes)):
        max_count, distance = -1, layout.UNREACHABLE
        last_bound = 0 if nodes[node, layout.INSTRUCTION] else node_results[node].last_bound
        index = last_bound
        while index:
            bound = bounds[index]
            is_conditional = bound.guard_start or bound.min_count or bound.max_level != ANY_LEVEL
            if bound.is_settled and not is_conditional and bound.max_count > max_count:
                max_count, distance = bound.max_count, bound.distance
            index = bound.next_of_node
        if node <= layout.FINISHED:
            max_count, distance = node - 1, 0
        nodes[node, layout.MAX_COUNT], nodes[node, layout.DISTANCE] = max_count, distance

        offsets[node], index = row_count, last_bound
        while index:
            bound = bounds[index]
            is_usable = bound.is_settled != 0
            if bound.releases != NO_OBLIGATION:
                bound.distance -= token_costs[bound.releases]
                is_usable &= token_costs[bound.releases] != 0
            if is_usable and (bound.max_count > max_count or bound.distance < distance):
                _write_bound(rows[row_count], bound)
                row_count += 1
            index = bound.next_of_node
    offsets[len(nodes)] = row_count
    return row_count
