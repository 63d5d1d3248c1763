"""Checks that every index in a table's arrays is in bounds, before any other kernel reads them.

Importing this module loads numba. In each function, `nodes` is the transposed node array, so that
`nodes[column]` is that column of every node.
"""

import numpy as np

from fsmruntime.core import layout
from fsmruntime.core.layout import Int32Array, TableArrays
from fsmruntime.core.sharing import check_table_size
from fsmruntime.errors import ArtifactError
from fsmruntime.kernels.range_checks import (
    OFFSET_RANGE_WIDTH,
    are_in_range,
    are_slot_targets_valid,
    are_step_targets_valid,
)

# The shape of a row of each two-dimensional array; None stands for any size.
_ROW_SHAPES: dict[str, tuple[int | None, ...]] = {
    "class_overrides": (layout.OVERRIDE_WIDTH,),
    "nodes": (layout.NODE_COLUMNS,),
    "entries": (layout.ENTRY_WIDTH,),
    "partitions": (None,),
    "dense_rows": (layout.DENSE_ROW_WIDTH,),
    "steps": (layout.STEP_WIDTH,),
    "instructions": (layout.INSTRUCTION_WIDTH,),
    "distance_bounds": (layout.BOUND_WIDTH,),
}


def check_shared_map(classes: np.ndarray) -> None:
    """Raise `ArtifactError` unless `classes` is a valid argument for a `SharedClassMap`."""
    require_valid(classes.ndim == 1 and len(classes) > 0, "the shape of the shared class map")
    check_table_size(4 * len(classes))
    max_class = min(len(classes) + 1, layout.MAX_CLASS)
    _require_range(classes.astype(np.int32), 0, max_class, "a token's class")


def check_arrays(arrays: TableArrays, start: int) -> None:
    """Raise `ArtifactError` unless the int32 `arrays` and the `start` state are in bounds.

    The order matters: each check relies on those before it.
    """
    for field, array in zip(TableArrays._fields[1:], arrays[1:], strict=True):
        row_shape = _ROW_SHAPES.get(field, ())
        matches = (
            expected in (None, size)
            for expected, size in zip(row_shape, array.shape[1:], strict=True)
        )
        require_valid(
            array.ndim == 1 + len(row_shape) and all(matches),
            f"the shape of {layout.MEMBER_NAMES[field]}",
        )
    nodes = arrays.nodes.T
    node_count, class_count = len(arrays.nodes), arrays.partitions.shape[1]
    require_valid(layout.FINISHED < start < node_count <= layout.MAX_STATES + 1, "the start state")
    require_valid(
        len(arrays.shared_map.class_sizes) <= class_count <= layout.MAX_CLASS,
        "the number of classes",
    )
    _require_range(nodes[layout.COUNT_LIMIT], 0, layout.MAX_RUN_LENGTH, "a node's count limit")
    _require_range(nodes[layout.MAX_COUNT], -1, layout.MAX_RUN_LENGTH, "a node's maximum count")
    _require_range(nodes[layout.DISTANCE], 0, layout.UNREACHABLE, "a node's distance")
    _check_memory(arrays, nodes)
    is_dead_node_live, is_start_live = (
        nodes[layout.MAX_COUNT, node] >= 0
        or arrays.bound_offsets[node] < arrays.bound_offsets[node + 1]
        for node in (layout.DEAD, start)
    )
    require_valid(is_start_live and not is_dead_node_live, "the start state")

    # A sum that overflows is negative, so it fails the range check.
    fallbacks = np.arange(node_count, dtype=np.int32) + nodes[layout.FALLBACK]
    _require_range(fallbacks, 0, node_count - 1, "a fallback node")
    _check_sparse_rows(arrays, nodes)
    _check_dense_rows(arrays, nodes)
    if len(arrays.class_overrides):
        _check_class_overrides(arrays)


def _check_class_overrides(arrays: TableArrays) -> None:
    """Check the overrides, and that a mask can set a shared class together with its overrides."""
    shared_map, (tokens, classes) = arrays.shared_map, arrays.class_overrides.T
    is_sorted = bool((tokens[1:] > tokens[:-1]).all())
    require_valid(
        is_sorted and tokens[0] >= 0 and tokens[-1] < len(shared_map.classes), "an override's token"
    )
    max_class_count = min(arrays.partitions.shape[1], len(shared_map.class_sizes) + len(tokens))
    _require_range(classes, len(shared_map.class_sizes), max_class_count - 1, "an override's class")
    _require_range(
        arrays.entries[:, layout.CLASS],
        len(shared_map.class_sizes),
        layout.MAX_CLASS,
        "an entry's class",
    )

    parent_classes, shared_classes = (
        np.arange(arrays.partitions.shape[1]),
        shared_map.classes.take(tokens),
    )
    parent_classes[classes] = shared_classes
    require_valid(
        shared_classes.min() > layout.STOP and (parent_classes[classes] == shared_classes).all(),
        "an override's class",
    )
    parent_groups = arrays.partitions.take(parent_classes, axis=1)
    require_valid(
        ((parent_groups == 0) | (parent_groups == arrays.partitions)).all(), "a class's group"
    )
    require_valid(
        not arrays.group_steps[arrays.dense_rows[:, layout.ROW_START]].any(), "a group's step"
    )


def _check_memory(arrays: TableArrays, nodes: np.ndarray) -> None:
    """Check the widths of a state's fields, the instructions and the distance bounds."""
    require_valid(arrays.widths.shape == (5,), "the shape of widths")
    _require_range(arrays.widths[: layout.MEMORY_BITS], 0, layout.WINDOW_BITS, "a field's width")
    _require_range(
        arrays.widths[layout.MEMORY_BITS :],
        0,
        layout.MAX_WORDS * layout.WORD_BITS,
        "a field's width",
    )
    node_bits, count_bits, _, _, level_bits = arrays.widths.tolist()
    state_bits = int(arrays.widths[: layout.LEVEL_BITS].sum())
    require_valid(
        state_bits <= layout.MAX_WORDS * layout.WORD_BITS and level_bits <= 8, "a field's width"
    )
    require_valid(node_bits + count_bits <= layout.WORD_BITS, "a field's width")
    require_valid(len(arrays.nodes) <= 1 << node_bits, "a field's width")

    instructions, bounds = arrays.instructions.T, arrays.distance_bounds.T
    require_valid(
        len(arrays.instructions) > 0 and not arrays.instructions[0].any(), "instruction 0"
    )
    _require_range(
        nodes[layout.INSTRUCTION], 0, len(arrays.instructions) - 1, "a node's instruction"
    )
    require_valid(
        not nodes[layout.INSTRUCTION, : layout.FINISHED + 1].any(), "a node's instruction"
    )
    _require_range(
        instructions[layout.BIT_OFFSET],
        layout.COUNT_OPERAND,
        state_bits - 1,
        "an instruction's bit offset",
    )
    for column in (layout.STRIDE, layout.LEVEL_BIT_OFFSET):
        _require_range(
            instructions[column], 0, state_bits - 1, "an instruction's stride or level bit offset"
        )
    _require_range(
        instructions[layout.SUCCESSOR_COUNT, 1:],
        1,
        len(arrays.targets),
        "an instruction's successor count",
    )

    offsets = arrays.bound_offsets
    require_valid(
        len(offsets) == len(arrays.nodes) + 1 and len(arrays.distance_bounds) > 0,
        "the number of distance bounds",
    )
    _require_range(offsets, 0, len(arrays.distance_bounds), "a node's first distance bound")
    _require_range(
        bound_counts := offsets[1:] - offsets[:-1],
        0,
        len(arrays.distance_bounds),
        "a node's number of distance bounds",
    )
    for column in (layout.GUARD_START, layout.GUARD_END):
        _require_range(bounds[column], 0, len(arrays.nodes) - 1, "a bound's guard")
    _require_range(
        bounds[layout.BOUND_LEVEL_BIT_OFFSET], 0, state_bits - 1, "a bound's level bit offset"
    )
    _require_range(
        bounds[layout.COUNT_PER_TOKEN], 1, layout.MAX_RUN_LENGTH, "a bound's count per token"
    )
    bound_nodes, used_bounds = (
        np.arange(len(arrays.nodes)).repeat(bound_counts),
        slice(offsets[0], offsets[-1]),
    )
    sort_keys = (bound_nodes << 32) + bounds[layout.BOUND_DISTANCE, used_bounds]
    require_valid((sort_keys[1:] >= sort_keys[:-1]).all(), "a bound's distance")
    require_valid(
        (
            bounds[layout.BOUND_MAX_COUNT, used_bounds] <= nodes[layout.COUNT_LIMIT, bound_nodes]
        ).all(),
        "a bound's maximum count",
    )


def _check_sparse_rows(arrays: TableArrays, nodes: np.ndarray) -> None:
    offsets, entries = arrays.sparse_offsets, arrays.entries.T
    require_valid(
        len(offsets) > 1 and offsets[0] == 0 and offsets[-1] == len(arrays.entries),
        "a sparse row's offset",
    )
    _require_range(offsets, 0, len(arrays.entries), "a sparse row's offset")
    _require_range(
        offsets[1:] - offsets[:-1], 0, arrays.partitions.shape[1], "a sparse row's length"
    )
    _require_range(
        entries[layout.CLASS], layout.STOP + 1, arrays.partitions.shape[1] - 1, "an entry's class"
    )
    _require_range(entries[layout.SLOT], layout.BLOCKED, len(arrays.targets) - 1, "an entry's slot")
    _require_range(
        entries[layout.COUNT_INCREMENT], 0, layout.MAX_RUN_LENGTH, "an entry's count increment"
    )
    _require_range(
        entries[layout.RESET_COUNT],
        layout.NO_RESET,
        layout.MAX_RUN_LENGTH,
        "an entry's reset count",
    )
    _require_range(
        entries[layout.SUFFIX_CLASS], 0, arrays.partitions.shape[1] - 1, "an entry's suffix class"
    )
    _require_range(nodes[layout.SPARSE_ROW], 0, len(offsets) - 2, "a node's sparse row")
    _require_range(nodes[layout.FIRST_TARGET], 0, len(arrays.targets), "a node's first target")
    row_arrays = arrays.nodes, arrays.targets, offsets, arrays.entries
    successor_counts, scratch = (
        arrays.instructions[:, layout.SUCCESSOR_COUNT],
        np.zeros(len(offsets) - 1, np.int32),
    )
    require_valid(are_slot_targets_valid(*row_arrays, successor_counts, scratch), "a slot's target")


def _check_dense_rows(arrays: TableArrays, nodes: np.ndarray) -> None:
    partitions, starts = arrays.dense_rows.T
    _require_range(arrays.partitions.ravel(), 0, arrays.partitions.shape[1] - 1, "a class's group")
    _require_range(partitions, 0, len(arrays.partitions) - 1, "a dense row's partition")
    offsets = np.zeros(len(partitions) + 1, np.int64)
    np.cumsum(arrays.partitions.max(axis=1).take(partitions) + 1, out=offsets[1:])
    require_valid(
        (offsets[:-1] == starts).all() and offsets[-1] == len(arrays.group_steps),
        "a dense row's start",
    )
    _require_range(arrays.group_steps, 0, len(arrays.steps) - 1, "a group's step")
    _require_range(
        arrays.steps[:, layout.STEP_INCREMENT], 0, layout.MAX_RUN_LENGTH, "a step's count increment"
    )
    _require_range(nodes[layout.DENSE_ROW], -1, len(partitions) - 1, "a node's dense row")
    row_arrays = (
        nodes[layout.DENSE_ROW],
        offsets,
        arrays.group_steps,
        arrays.steps[:, layout.STEP_TARGET],
    )
    require_valid(
        are_step_targets_valid(
            *row_arrays, np.zeros((len(partitions), OFFSET_RANGE_WIDTH), np.int32)
        ),
        "a step's target",
    )


def _require_range(values: Int32Array, minimum: int, maximum: int, subject: str) -> None:
    """Raise `ArtifactError` about `subject` unless all `values` are from `minimum` to `maximum`."""
    if not are_in_range(values, minimum, maximum):
        value = values[(values < minimum) | (values > maximum)][0]
        raise ArtifactError(
            f"the artifact is damaged: {subject} is {value}, which is out of range "
            f"[{minimum}, {maximum}]"
        )


def require_valid(is_valid: bool | np.bool_, subject: str) -> None:
    """Raise `ArtifactError` about `subject` unless `is_valid`."""
    if not is_valid:
        raise ArtifactError(f"the artifact is damaged: {subject} is out of range")
