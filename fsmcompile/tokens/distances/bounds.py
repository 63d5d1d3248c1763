"""The data structures of the distance search: bounds, their priority queue and their dominance.

`search` defines the terms. Bound 0 is the *candidate*: the search builds each new bound there, and
`push_candidate` copies it to a new index. As a reference to a bound, 0 means none.
"""

from typing import Final, NamedTuple

import numpy as np

from fsmcompile.automata.dfa import Int32Array
from fsmcompile.fragments.instructions import NO_OBLIGATION
from fsmcompile.fragments.records import Record, RecordArray, make_record_type
from fsmruntime.core.layout import NO_BUDGET, Int64Array
from fsmruntime.jit.decorators import kernel_helper

ANY_LEVEL: Final = 255

# The fields up to `count_per_token` become the columns of `TableArrays.distance_bounds`.
_BOUND = make_record_type(
    np.int32,
    "distance",
    "max_count",  # negative if the bound never holds
    "guard_start",  # the node of the guard's first test, or 0 if there is no guard
    "guard_end",  # the node that the guard's tests must lead to
    "level_bit_offset",  # of the level counter that `max_level` applies to
    "max_level",  # or ANY_LEVEL
    "min_count",  # a lower count adds one token to the distance per `count_per_token`, rounded up
    "count_per_token",
    "releases",  # the obligation that the path releases; `distance` still includes its cost
    "has_only_obligation_tests",  # in its guard
    "node",
    "next_of_node",  # the previous bound that was pushed for the same node
    "next_in_bucket",  # the previous bound that was pushed into the same hash bucket
    "is_settled",  # whether it has been popped without being dominated
)
_NODE_RESULT = make_record_type(
    np.int32,
    "last_bound",  # the head of the list of the node's bounds
    "unguarded_bound",  # the first settled bound with no guard that releases no obligation
    "guard_count",  # at a member boundary, the number of distinct bits that settled guards test
    "next_join",  # at a RESERVE node, the next one that opens the same reservation
)
# A reservation is identified by its first obligation, whose record also has the last two fields.
_OBLIGATION = make_record_type(
    np.int32,
    "token_cost",  # 0 until it is known
    "cost_bound",  # the bound that determined the cost
    "reservation",
    "unknown_cost_count",  # the number of the reservation's obligations without a cost
    "first_join",  # the head of the list of RESERVE nodes that open the reservation
)
_STATUS = make_record_type(
    np.int64,
    "bound_count",  # including the candidate, and bounds that did not fit
    "heap_size",
    "exceeds_depth",  # whether some call has no bound because it needs too many levels
)

# A heap key has, from the highest bits down, the levels needed, the distance and the bound's index.
_DISTANCE_BITS, _INDEX_BITS = 27, 28


class SearchState(NamedTuple):
    """The mutable state of a distance search, and its result."""

    bounds: RecordArray
    node_results: RecordArray  # [nodes]
    obligations: RecordArray  # [nodes]; an obligation's number is less than the number of nodes
    buckets: Int32Array  # a chained hash table of the bounds, keyed by node and `guard_start`
    heap: Int64Array  # a binary min-heap of the keys of the bounds that have not been popped
    status: RecordArray  # [1]


def allocate_search_state(node_count: int, max_bounds: int) -> SearchState:
    """Return the initial state of a search over `node_count` nodes."""
    status = np.zeros(1, _STATUS)
    status["bound_count"] = 1
    return SearchState(
        np.zeros(max_bounds, _BOUND),
        np.zeros(node_count, _NODE_RESULT),
        np.zeros(node_count, _OBLIGATION),
        np.zeros(2 << node_count.bit_length(), np.int32),
        np.empty(max_bounds, np.int64),
        status,
    )


@kernel_helper
def init_candidate(candidate: Record, node: int, distance: int, max_count: int) -> None:
    """Make `candidate` a bound of `node` whose only condition is `max_count`."""
    candidate.node, candidate.distance, candidate.max_count = node, distance, max_count
    candidate.guard_start, candidate.guard_end, candidate.has_only_obligation_tests = 0, 0, 0
    candidate.level_bit_offset, candidate.max_level = 0, ANY_LEVEL
    candidate.min_count, candidate.count_per_token, candidate.releases = 0, 1, NO_OBLIGATION


@kernel_helper
def add_distance(bound: Record, token_count: int) -> None:
    """Add `token_count` to the distance of `bound`, saturating at NO_BUDGET."""
    bound.distance = min(bound.distance + token_count, NO_BUDGET)


@kernel_helper
def restrict_level(bound: Record, other: Record) -> None:
    """Give `bound` the level condition of `other`, if that is stricter."""
    if other.max_level < bound.max_level:
        bound.max_level, bound.level_bit_offset = other.max_level, other.level_bit_offset


@kernel_helper
def compute_distance(bound: Record, count: int) -> int:
    """Return the distance of `bound` at `count`, including the tokens to reach `min_count`."""
    shortfall = max(bound.min_count - count, 0)
    return int(bound.distance + (shortfall + bound.count_per_token - 1) // bound.count_per_token)


@kernel_helper
def _compute_bucket(buckets: Int32Array, node: int, guard_start: int) -> int:
    return (node + guard_start * 0x9E3779B1) & (len(buckets) - 1)


@kernel_helper
def _has_dominator(bounds: RecordArray, buckets: Int32Array, index: int, guard_start: int) -> bool:
    """Return whether another bound with `guard_start` dominates the bound at `index`."""
    bound = bounds[index]
    other_index = buckets[_compute_bucket(buckets, bound.node, guard_start)]
    while other_index:
        other = bounds[other_index]
        if (
            other.node == bound.node
            and other_index != index
            and other.max_count >= bound.max_count
            and other.guard_start == guard_start
            and (guard_start == 0 or other.guard_end == bound.guard_end)
            and other.min_count <= bound.min_count
            and (
                other.max_level > bound.max_level
                or (other.max_level == bound.max_level and other.distance <= bound.distance)
            )
        ):
            return True
        other_index = other.next_in_bucket
    return False


@kernel_helper
def is_dominated(bounds: RecordArray, buckets: Int32Array, index: int) -> bool:
    """Return whether another bound of the same node makes the bound at `index` redundant.

    The other bound must hold whenever this one does, and have either a higher `max_level`, or an
    equal one and no greater distance. Preferring the level to the distance keeps the number of
    bounds small. A guarded bound that releases an obligation is needed to compute that obligation's
    cost, so only a bound with the same guard can dominate it.
    """
    bound = bounds[index]
    if (
        bound.guard_start
        and bound.releases == NO_OBLIGATION
        and _has_dominator(bounds, buckets, index, 0)
    ):
        return True
    return _has_dominator(bounds, buckets, index, bound.guard_start)


@kernel_helper
def push_candidate(state: SearchState) -> None:
    """Store and enqueue a copy of the candidate, unless it never holds or is dominated.

    If `state.bounds` is full, only increment `bound_count`.
    """
    bounds, buckets, heap, status = state.bounds, state.buckets, state.heap, state.status[0]
    if bounds[0].max_count < 0 or is_dominated(bounds, buckets, 0):
        return
    index = status.bound_count
    status.bound_count += 1
    if index >= len(bounds):
        return
    bounds[index] = bounds[0]
    bound = bounds[index]
    result = state.node_results[bound.node]
    bucket = _compute_bucket(buckets, bound.node, bound.guard_start)
    bound.next_of_node, bound.next_in_bucket = result.last_bound, buckets[bucket]
    result.last_bound, buckets[bucket], bound.is_settled = index, index, 0

    distance = min(bound.distance, (1 << _DISTANCE_BITS) - 1)
    key = ((ANY_LEVEL - bound.max_level) << _DISTANCE_BITS | distance) << _INDEX_BITS | index
    hole = status.heap_size
    status.heap_size += 1
    while hole and heap[(hole - 1) >> 1] > key:
        heap[hole], hole = heap[(hole - 1) >> 1], (hole - 1) >> 1
    heap[hole] = key


@kernel_helper
def pop_bound(heap: Int64Array, status: Record) -> int:
    """Pop the bound with the highest `max_level`, then lowest distance, and return its index."""
    status.heap_size -= 1
    size = status.heap_size
    min_key, key, hole = heap[0], heap[size], 0
    while 2 * hole + 1 < size:
        child = 2 * hole + 1
        child += child + 1 < size and heap[child + 1] < heap[child]
        if heap[child] >= key:
            break
        heap[hole], hole = heap[child], child
    heap[hole] = key
    return int(min_key & (1 << _INDEX_BITS) - 1)
