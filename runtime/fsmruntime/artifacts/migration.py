"""Converts the arrays of an earlier format to those of the current one."""

from typing import Final

import numpy as np

from fsmruntime.artifacts.validation import require_valid
from fsmruntime.core import layout
from fsmruntime.core.layout import Int32Array, TableArrays
from fsmruntime.core.sharing import SharedClassMap

# The members of a format 1 archive, in the order of the parameters of `convert_format_1`.
FORMAT_1_ARRAYS: Final = (
    *("nodes", "targets", "sparse_first", "entries"),
    *("partitions", "dense_rows", "group_steps", "steps"),
)
_NODE_COLUMNS, _ENTRY_WIDTH = 11, 4
# The node columns that are now COUNT_LIMIT to FIRST_TARGET. Packing recomputes columns 2 and 4.
_RETAINED_COLUMNS: Final = [0, 1, 3, 5, 6, 7, 8]
# The node columns of a second distance bound, which has no guard.
_SECOND_MAX_COUNT, _SECOND_DISTANCE = 9, 10


def convert_format_1(
    shared_map: SharedClassMap,
    nodes: Int32Array,
    targets: Int32Array,
    sparse_offsets: Int32Array,
    entries: Int32Array,
    partitions: Int32Array,
    dense_rows: Int32Array,
    group_steps: Int32Array,
    steps: Int32Array,
) -> TableArrays:
    """Return format 1 arrays in the current layout, with the same integer for each state.

    Format 1 has no memory. A node's second distance becomes a row of `distance_bounds`.
    """
    require_valid(
        nodes.shape[1:] == (_NODE_COLUMNS,) and entries.shape[1:] == (_ENTRY_WIDTH,),
        "the shape of nodes or entries",
    )
    has_bound = nodes[:, _SECOND_MAX_COUNT] >= 0
    bounds = np.zeros((1 + has_bound.sum(), layout.BOUND_WIDTH), np.int32)
    bounds[:, layout.BOUND_MAX_LEVEL], bounds[:, layout.COUNT_PER_TOKEN] = -1, 1
    bounds[1:, layout.BOUND_MAX_COUNT] = nodes[has_bound, _SECOND_MAX_COUNT]
    bounds[1:, layout.BOUND_DISTANCE] = nodes[has_bound, _SECOND_DISTANCE]
    return TableArrays(
        shared_map=shared_map,
        class_overrides=np.zeros((0, layout.OVERRIDE_WIDTH), np.int32),
        nodes=np.pad(nodes[:, _RETAINED_COLUMNS], ((0, 0), (0, 1))),
        targets=targets,
        sparse_offsets=sparse_offsets,
        entries=np.pad(entries, ((0, 0), (0, 1))),
        partitions=partitions,
        dense_rows=dense_rows,
        group_steps=group_steps,
        steps=steps,
        instructions=np.zeros((1, layout.INSTRUCTION_WIDTH), np.int32),
        bound_offsets=np.cumsum(np.append(1, has_bound), dtype=np.int32),
        distance_bounds=bounds,
        widths=np.array([25, 24, 0, 0, 0], np.int32),
    )
