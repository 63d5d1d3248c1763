"""The distance search: a multi-label Dijkstra search backwards from the accepting nodes.

At run time a state is a node, a count, a number of reserved tokens and a memory. There are too many
states to enumerate, so the search labels each *node* with a few conditional *distance bounds*. A
bound says: if the count is at most `max_count`, the recursion level is at most `max_level`, and the
tests of the *guard* pass on the memory, then `distance` tokens, plus the state's reserved tokens,
suffice to complete the output. That includes the stop token. It is an upper bound, not always the
minimum. A state's distance is its reserved tokens plus the lowest of its node's bounds that hold.

Inputs: the table's nodes and instructions, and its reversed transitions (`predecessors`).
Outputs: the settled bounds of each node, and the cost in tokens of each obligation (see
`fragments.instructions`). `tabulation` writes both into the table.

Invariant: every bound is derived from an actual transition and a settled bound of its target. So
if a bound holds in a state, some token leads to a state with a lower distance. The runtime enters
only states in which a bound holds, so it reaches no dead end, and can always meet a token budget
that covers the current distance.

The search starts with distance 1 at each accepting node and distance 0 at each return. It pops the
bound that needs the fewest recursion levels, and among those the one with the lowest distance. If
another bound of that node dominates it (`bounds.is_dominated`), it is discarded. Otherwise it is
*settled*, and is propagated along each incoming edge:

- A token adds 1 to the distance, and its count increment lowers `max_count`. If it resets the
  count, the bound's count conditions are evaluated at the reset count, and then replaced by the
  source node's limit. The edge to a fallback is treated the same way, but adds no distance.
- A length test lowers `max_count` on its first branch, and sets `min_count` on its second. A count
  below `min_count` does not invalidate the bound, but adds the tokens that make up the difference.
- A memory test becomes the bound's guard, and consecutive tests form one guard. A guarded bound
  does not propagate through any other instruction, which might modify the tested bits.
- A call or a RESERVE instruction is a *join node*. As in Knuth's generalization of Dijkstra's
  algorithm to AND/OR graphs, it gets its single bound once all of its inputs are known.

Guards end at *member boundaries*, the nodes between the members of an array or object. There the
search uses the guarantees of `fragment.MEMBER_BOUNDARY` to replace guarded bounds by an unguarded
one, in `_process_boundary_bound`.

Obligations keep the distance independent of which keys are missing and which calls are open:

- The cost of a required key or item is the length of the loop that leaves a member boundary,
  releases the obligation and returns. A RESERVE node waits for its successor's bound and for the
  costs of all its obligations. Its distance is its successor's, plus the cost times the
  multiplicity of each obligation that it does not itself release.
- Inside a procedure, a distance counts only the tokens up to the return. A call waits for the
  bounds of the procedure's start and of every continuation. The cost of its obligation is the
  maximum distance of the continuations, and its distance is that of the start plus that cost.

Example: an object has the required keys a and b, tracked in memory. Its `}` is followed by a test
that both bits are set, so the bound that reaches the member boundary through `}` is guarded. The
test can fail only while an obligation is open, and the reserved tokens cover that, so the boundary
gets an unguarded bound of the same distance, say 2. That bound propagates backwards around the loop
for `,"a":1` and arrives at the boundary again with, say, distance 6. So a costs 4 tokens. If b also
costs 4, the RESERVE node adds 8 reserved tokens, and each key subtracts 4 when it is generated.
"""

from typing import NamedTuple

from fsmcompile.automata.dfa import Int32Array
from fsmcompile.automata.interning import FULL
from fsmcompile.fragments import instructions as roles
from fsmcompile.fragments.fragment import ACCEPTING, MEMBER_BOUNDARY, SEARCH_HINT
from fsmcompile.fragments.instructions import NO_OBLIGATION, ROLE
from fsmcompile.fragments.records import Record, RecordArray
from fsmcompile.tokens.distances.bounds import (
    SearchState,
    add_distance,
    compute_distance,
    init_candidate,
    is_dominated,
    pop_bound,
    push_candidate,
    restrict_level,
)
from fsmcompile.tokens.distances.predecessors import FALLBACK_EDGE, INSTRUCTION_EDGE
from fsmcompile.tokens.lexemes import STEP_INCREMENT, STEP_TARGET, USE_STEP, USE_TOKEN_COUNT
from fsmruntime.core import layout
from fsmruntime.core.layout import Int64Array
from fsmruntime.jit.decorators import kernel, kernel_helper


class SearchGraph(NamedTuple):
    """The inputs of the search."""

    nodes: Int32Array  # of `TableArrays`
    targets: Int32Array
    states: Int32Array  # of `LinkedAutomaton`
    instructions: Int64Array
    edge_offsets: Int32Array
    use_offsets: Int32Array  # of `DenseRows`
    uses: Int32Array
    steps: Int32Array
    first_incoming: Int32Array  # from `build_reverse_graph`
    incoming_edges: RecordArray


@kernel
def search_distances(graph: SearchGraph, state: SearchState) -> int:
    """Run the search, and return the number of `state.bounds` used, or FULL."""
    bounds, status = state.bounds, state.status[0]
    candidate = bounds[0]
    _initialize_search(graph, state)
    while status.heap_size and status.bound_count <= len(bounds):
        index = pop_bound(state.heap, status)
        if is_dominated(bounds, state.buckets, index):
            continue
        bound = bounds[index]
        bound.is_settled = 1
        target, result = bound.node, state.node_results[bound.node]
        if bound.guard_start:
            if graph.states[target, SEARCH_HINT] >= MEMBER_BOUNDARY:
                _process_boundary_bound(graph, state, index)
                continue
        elif bound.releases == NO_OBLIGATION and not result.unguarded_bound:
            result.unguarded_bound = index
        edge_index = graph.first_incoming[target]
        while edge_index:
            edge = graph.incoming_edges[edge_index]
            node, edge_index = edge.source, edge.next_edge
            if graph.instructions[graph.nodes[node, layout.INSTRUCTION], ROLE] >= roles.RESERVE:
                _try_resolve_join(graph, state, node)
                continue
            bounds[0] = bound
            candidate.node = node
            if edge.reset_count == INSTRUCTION_EDGE:
                is_valid = _propagate_through_instruction(graph, candidate, target)
            else:
                is_valid = _propagate_through_token(graph, candidate, edge, target)
            if is_valid:
                push_candidate(state)
    return int(status.bound_count) if status.bound_count <= len(bounds) else FULL


@kernel_helper
def _initialize_search(graph: SearchGraph, state: SearchState) -> None:
    """List the RESERVE nodes of each reservation, and push the initial bounds."""
    nodes, obligations = graph.nodes, state.obligations
    for node in range(len(nodes)):
        instruction = graph.instructions[nodes[node, layout.INSTRUCTION]]
        if instruction[ROLE] == roles.RESERVE:
            first, count = instruction[roles.FIRST_OBLIGATION], instruction[roles.OBLIGATION_COUNT]
            reservation = obligations[first]
            if not reservation.first_join:
                reservation.unknown_cost_count = count
                for obligation in range(first, first + count):
                    obligations[obligation].reservation = first
            state.node_results[node].next_join = reservation.first_join
            reservation.first_join = node
        is_accepting = graph.states[node, ACCEPTING]
        if is_accepting or instruction[ROLE] == roles.RETURN:
            distance = 1 if is_accepting else 0
            init_candidate(state.bounds[0], node, distance, nodes[node, layout.COUNT_LIMIT])
            push_candidate(state)


@kernel_helper
def _propagate_through_token(
    graph: SearchGraph, candidate: Record, edge: Record, target: int
) -> bool:
    """Convert `candidate` from a bound of `target` to a bound of the source of `edge`.

    `edge` is a token or a fallback edge. Return False if the bound cannot propagate along it.
    """
    nodes, node = graph.nodes, edge.source
    increment, reset_count = edge.count_increment, edge.reset_count
    is_target_instruction = nodes[target, layout.INSTRUCTION] != 0
    if candidate.releases != NO_OBLIGATION:
        # A path that releases an obligation must stay within that member. A token such as `":"","`
        # does not: it ends an undeclared key in a name trie, and crosses the member boundary.
        skips_member = (
            nodes[node, layout.FALLBACK] > 0 and reset_count >= 0 and not is_target_instruction
        )
        if skips_member or not graph.states[node, SEARCH_HINT]:
            return False
    add_distance(candidate, reset_count != FALLBACK_EDGE)
    # If this token reaches the length test, any missing count must come before it, from self-loops
    # of `node`.
    needs_min_count = candidate.min_count > 0 and is_target_instruction
    count_limit = nodes[node, layout.COUNT_LIMIT]
    if reset_count != layout.NO_RESET:
        if needs_min_count and reset_count < candidate.min_count:
            return False
        _propagate_through_reset(candidate, max(reset_count, 0), count_limit - increment)
        return True
    max_count = min(candidate.max_count, count_limit) - increment
    candidate.max_count = max_count
    if needs_min_count:
        max_increment = max_count - candidate.min_count + 1
        candidate.count_per_token = _find_count_per_token(graph, node, max_increment)
    return bool(candidate.count_per_token != 0)


@kernel_helper
def _propagate_through_reset(candidate: Record, reset_count: int, max_count: int) -> None:
    """Evaluate the count conditions at `reset_count`, and replace them by `max_count`."""
    if candidate.min_count:
        add_distance(candidate, compute_distance(candidate, reset_count) - candidate.distance)
    candidate.max_count = max_count if reset_count <= candidate.max_count else -1
    candidate.min_count, candidate.count_per_token = 0, 1


@kernel_helper
def _find_count_per_token(graph: SearchGraph, node: int, max_increment: int) -> int:
    """Return the largest count increment, up to `max_increment`, of a self-loop of `node`, or 0."""
    row, result = graph.nodes[node, layout.DENSE_ROW], 0
    if row >= 0:
        for use in range(graph.use_offsets[row], graph.use_offsets[row + 1]):
            step = graph.uses[use, USE_STEP]
            increment = graph.steps[step, STEP_INCREMENT]
            is_self_loop = graph.steps[step, STEP_TARGET] == 0
            if graph.uses[use, USE_TOKEN_COUNT] and is_self_loop and increment <= max_increment:
                result = max(result, increment)
    return result


@kernel_helper
def _get_successor(graph: SearchGraph, node: int, slot: int) -> int:
    return int(node + graph.targets[graph.nodes[node, layout.FIRST_TARGET] + slot])


@kernel_helper
def _propagate_through_instruction(graph: SearchGraph, candidate: Record, target: int) -> bool:
    """Convert `candidate` from a bound of `target` to a bound of the instruction `candidate.node`.

    Return False if the bound's guard cannot propagate through the instruction.
    """
    node = candidate.node
    instruction = graph.instructions[graph.nodes[node, layout.INSTRUCTION]]
    role = instruction[ROLE]
    if not graph.nodes[target, layout.INSTRUCTION]:  # The count is 0 after the last instruction.
        _propagate_through_reset(candidate, 0, layout.MAX_RUN_LENGTH)
    if role == roles.TEST or role == roles.OBLIGATION_TEST:
        if candidate.guard_start == 0:
            candidate.guard_end, candidate.has_only_obligation_tests = target, 1
        elif candidate.guard_start != target:
            return False
        candidate.guard_start = node
        candidate.has_only_obligation_tests &= role == roles.OBLIGATION_TEST
    elif candidate.guard_start:
        return False
    elif role == roles.LENGTH_TEST and _get_successor(graph, node, 0) == target:
        candidate.max_count = min(candidate.max_count, instruction[layout.BRANCH_BASE])
    elif role == roles.LENGTH_TEST:
        candidate.min_count = max(candidate.min_count, instruction[layout.BRANCH_BASE] + 1)
    if instruction[roles.RELEASES] != NO_OBLIGATION:
        candidate.releases = instruction[roles.RELEASES]
    return True


@kernel_helper
def _try_resolve_join(graph: SearchGraph, state: SearchState, node: int) -> None:
    """Push the bound of the call or RESERVE `node`, if it has none and all its inputs are known."""
    bounds, results, obligations = state.bounds, state.node_results, state.obligations
    instruction = graph.instructions[graph.nodes[node, layout.INSTRUCTION]]
    role, first = instruction[ROLE], instruction[roles.FIRST_OBLIGATION]
    # Slot 1 of a call is the procedure's start, and the later slots are the continuations.
    is_call = role != roles.RESERVE
    start = results[_get_successor(graph, node, 1 if is_call else 0)].unguarded_bound
    if results[node].last_bound or not start or obligations[first].unknown_cost_count:
        return
    candidate = bounds[0]
    init_candidate(candidate, node, compute_distance(bounds[start], 0), layout.MAX_RUN_LENGTH)
    if role != roles.CALL_OUT:  # The callee of CALL_OUT has another level counter, starting at 0.
        restrict_level(candidate, bounds[start])
    if role == roles.CALL_DEEPER:
        candidate.max_level = min(candidate.max_level - 1, instruction[layout.LEVEL_LIMIT] - 1)
        candidate.level_bit_offset = instruction[layout.BIT_OFFSET]
        if candidate.max_level < 0:
            state.status[0].exceeds_depth = 1
            return
    if is_call:
        max_distance = 0
        for slot in range(2, graph.edge_offsets[node + 1] - graph.edge_offsets[node]):
            continuation = _get_successor(graph, node, slot)
            if continuation != layout.DEAD:
                index = results[continuation].unguarded_bound
                if not index:
                    return
                max_distance = max(max_distance, compute_distance(bounds[index], 0))
                restrict_level(candidate, bounds[index])
        if not max_distance:
            return
        obligations[first].token_cost = max_distance
    for number in range(first, first + instruction[roles.OBLIGATION_COUNT]):
        obligation = obligations[number]
        if number != instruction[roles.RELEASES]:
            add_distance(candidate, obligation.token_cost * instruction[roles.MULTIPLICITY])
        if not is_call:
            restrict_level(candidate, bounds[obligation.cost_bound])
    push_candidate(state)


@kernel_helper
def _process_boundary_bound(graph: SearchGraph, state: SearchState, index: int) -> None:
    """Process the settled, guarded bound at `index`, whose node is a member boundary.

    If the bound releases an obligation, it determines that obligation's cost. Otherwise, push an
    unguarded bound in two cases:

    - The guard has only obligation tests. The reserved tokens cover whatever makes them fail.
    - The node's guards test more distinct bits than can be set, so one of them must pass. The
      distance is then the maximum over those guards.
    """
    bounds = state.bounds
    bound, candidate = bounds[index], bounds[0]
    if bound.releases != NO_OBLIGATION:
        _set_obligation_cost(graph, state, index)
        return

    node, result = bound.node, state.node_results[bound.node]
    init_candidate(candidate, node, bound.distance, graph.nodes[node, layout.COUNT_LIMIT])
    restrict_level(candidate, bound)
    if not bound.has_only_obligation_tests:
        max_set_bits = graph.states[node, SEARCH_HINT] - MEMBER_BOUNDARY
        is_unlimited = max_set_bits >= len(graph.nodes)
        if result.unguarded_bound or result.guard_count > max_set_bits or is_unlimited:
            return
        tested_bit, other_index = _get_tested_bit(graph, bound), result.last_bound
        while other_index:
            other = bounds[other_index]
            if other_index != index and other.is_settled:
                if _get_tested_bit(graph, other) == tested_bit:
                    return
                candidate.distance = max(candidate.distance, other.distance)
                restrict_level(candidate, other)
            other_index = other.next_of_node
        result.guard_count += 1
        if result.guard_count <= max_set_bits:
            return
    push_candidate(state)


@kernel_helper
def _get_tested_bit(graph: SearchGraph, bound: Record) -> int:
    """Return the bit offset of the first test in the guard of `bound`."""
    instruction = graph.nodes[bound.guard_start, layout.INSTRUCTION]
    return int(graph.instructions[instruction, layout.BIT_OFFSET])


@kernel_helper
def _set_obligation_cost(graph: SearchGraph, state: SearchState, index: int) -> None:
    """Set the cost of the obligation that the bound at `index` releases, unless it is known.

    The cost is the bound's distance minus its node's unguarded distance, and at least 1. If it
    is the last unknown cost of a reservation, try to resolve that reservation's RESERVE nodes.
    """
    bound = state.bounds[index]
    obligation = state.obligations[bound.releases]
    unguarded = state.node_results[bound.node].unguarded_bound
    if not unguarded or obligation.token_cost:
        return
    obligation.token_cost = max(bound.distance - state.bounds[unguarded].distance, 1)
    obligation.cost_bound = index
    reservation = state.obligations[obligation.reservation]
    reservation.unknown_cost_count -= 1
    join = reservation.first_join if reservation.unknown_cost_count == 0 else 0
    while join:
        _try_resolve_join(graph, state, join)
        join = state.node_results[join].next_join
