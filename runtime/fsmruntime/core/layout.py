"""The data layout of a token table, and the terms that the rest of the runtime uses.

A *state* is a bit string. From the least significant bit up, it holds:

- a *node* of the automaton;
- a *count*: the length so far of the current run of whitespace, digits or string characters;
- the *reserved tokens*: the number of tokens needed for output that the node does not determine,
  such as missing required keys and the continuations of open calls;
- the *memory*: the keys that were written, item counters, and the frames of open calls.

Tokens that have the same transition at every node form a *token class*. A token's class comes from
the *shared class map*, unless the table has a *class override* for that token. A class's transition
has a target node and a count increment. It either continues the current run, or starts a new run by
resetting the count. A node uses the first of these rows that has a transition for the class:

1. its own sparse row;
2. the sparse row of its fallback node, which is the node itself if it has no other;
3. the dense row of its fallback node.

A *sparse row* is a sorted list of *entries*, each of which is the transition of one class. A *dense
row* partitions all classes into *groups*, and gives each group a *step*, which is a transition that
never resets the count. Nodes share rows, so a row gives its targets relative to the node: a step
holds an offset, and an entry holds a *slot*, which is an index into the node's list of targets.

A fallback with a higher index than its node continues the node's run. A fallback with a lower index
reads what follows the node's text, such as the whitespace after a number. Its transitions start
from a count of 0, and the node has no transition for any of its classes.

An entry may lead to an *instruction*: a node that reads no text, but branches on a field of the
memory and updates that field. The token's remaining bytes are its *suffix*. The suffix has a class
of its own, which is looked up at the first ordinary node that the instructions reach.

A state's *distance* is a number of tokens that suffices to complete the output and stop. A node has
*distance bounds*, each of which applies under a condition on the count and the memory. The distance
is the smallest applicable bound plus the reserved tokens. A state with no applicable bound is a
dead end, and is never entered.
"""

from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fsmruntime.core.sharing import SharedClassMap

Int32Array = NDArray[np.int32]
Int64Array = NDArray[np.int64]

# A state is split into words of WORD_BITS bits, each in the low bits of an int64. On a device, the
# high bits of the first word hold the table's slot. In a Python integer, word n starts at bit 64n.
WORD_BITS: Final = 49
WORD_MASK: Final = (1 << WORD_BITS) - 1
MAX_WORDS: Final = 1 << 12
# The widest state that fits the fixed scratch memory of the Triton kernels and of vLLM's workers.
MAX_DEVICE_WORDS: Final = (1 << 10) - 1
# A *window* is WINDOW_BITS consecutive bits of a state. The reserved tokens fit in one window, and
# so does all that one instruction reads or writes.
WINDOW_BITS: Final = 30
WINDOW_MASK: Final = (1 << WINDOW_BITS) - 1

MAX_STATES: Final = (1 << 25) - 1
MAX_RUN_LENGTH: Final = (1 << 24) - 1

# The two absorbing states. Both allow only stop tokens.
DEAD: Final = 0
FINISHED: Final = 1

# The token classes that every table has.
NEVER_TEXT: Final = 0
STOP: Final = 1

# A distance that exceeds every budget, and a budget that exceeds every finite distance.
UNREACHABLE: Final = (1 << 31) - 1
NO_BUDGET: Final = 1 << 30

# Columns of `class_overrides`.
OVERRIDE_TOKEN: Final = 0
OVERRIDE_CLASS: Final = 1  # greater than every class of the shared class map
OVERRIDE_WIDTH: Final = 2

# Columns of `nodes`. MAX_COUNT and DISTANCE form the node's *unconditional bound*: a distance bound
# that does not depend on the memory.
COUNT_LIMIT: Final = 0  # the maximum length of the node's run
MAX_COUNT: Final = 1  # the maximum count at which DISTANCE applies; -1 if it never applies
DISTANCE: Final = 2  # tokens that suffice to stop, excluding the reserved tokens
FALLBACK: Final = 3  # the fallback node minus this node
DENSE_ROW: Final = 4  # -1 for none
SPARSE_ROW: Final = 5
FIRST_TARGET: Final = 6  # the index in `targets` of slot 0, or of an instruction's successor 0
INSTRUCTION: Final = 7  # 0 for an ordinary node
NODE_COLUMNS: Final = 8
# A packed table has three more columns, which only the CPU's mask fill reads. They are computed in
# `kernels.transition_groups` and `kernels.guarded_transitions`.
SAFE_COUNT: Final = 8  # the count forbids no transition if count + increment is at most this
MAX_TARGET_DISTANCE: Final = 9  # the maximum distance of a target that is not an instruction
FIRST_CHECK: Final = 10  # the index of the node's first check in the CHECKS section
NODE_WIDTH: Final = 11

# Columns of `entries`.
CLASS: Final = 0
SLOT: Final = 1  # an index into the node's targets, or BLOCKED
COUNT_INCREMENT: Final = 2
RESET_COUNT: Final = 3  # the count in the target's new run, or NO_RESET
SUFFIX_CLASS: Final = 4  # the class of the token's bytes after an instruction; 0 for none
ENTRY_WIDTH: Final = 5
BLOCKED: Final = -1  # forbids a class that the fallback node allows
NO_RESET: Final = -1

# Columns of `dense_rows`.
ROW_PARTITION: Final = 0
ROW_START: Final = 1  # the index in `group_steps` of the row's group 0
DENSE_ROW_WIDTH: Final = 2

# Columns of `steps`.
STEP_TARGET: Final = 0  # the target minus the node
STEP_INCREMENT: Final = 1  # added to the count
STEP_WIDTH: Final = 2

# Columns of `instructions`, whose row 0 is a no-op. An instruction reads the window at bit
# `BIT_OFFSET + STRIDE * level`, continues at successor
# `clamp((window & READ_MASK) - BRANCH_BASE, 0, SUCCESSOR_COUNT - 1)`, and writes back
# `(window & ~CLEAR_MASK) + ADDEND`. The *level* is the index of a recursion's top frame.
BIT_OFFSET: Final = 0  # COUNT_OPERAND reads the count instead of a window
STRIDE: Final = 1
LEVEL_BIT_OFFSET: Final = 2  # the position of the level in the state
READ_MASK: Final = 3
BRANCH_BASE: Final = 4
SUCCESSOR_COUNT: Final = 5
CLEAR_MASK: Final = 6
ADDEND: Final = 7
RESERVED_TOKENS_DELTA: Final = 8  # added to the reserved tokens
LEVEL_LIMIT: Final = 9  # if this is not 0, a level of at least this leads to DEAD
INSTRUCTION_WIDTH: Final = 10
COUNT_OPERAND: Final = -1

# Columns of `distance_bounds`. A node's bounds are sorted by distance. A bound applies if the count
# is at most BOUND_MAX_COUNT, the level is at most BOUND_MAX_LEVEL, and its *guard* passes: the
# instructions from GUARD_START on, evaluated without their updates, lead to GUARD_END.
BOUND_DISTANCE: Final = 0
BOUND_MAX_COUNT: Final = 1  # at most the node's COUNT_LIMIT
GUARD_START: Final = 2  # a node; equal to GUARD_END if there is no guard
GUARD_END: Final = 3
BOUND_LEVEL_BIT_OFFSET: Final = 4
BOUND_MAX_LEVEL: Final = 5  # -1 for any level
BOUND_MIN_COUNT: Final = 6  # a lower count adds ceil((this - count) / COUNT_PER_TOKEN) tokens
COUNT_PER_TOKEN: Final = 7
BOUND_WIDTH: Final = 8

# Elements of `widths`, in bits.
NODE_BITS, COUNT_BITS, RESERVED_TOKENS_BITS, MEMORY_BITS, LEVEL_BITS = range(5)


class TableArrays(NamedTuple):
    """The arrays of a table that an artifact stores."""

    shared_map: SharedClassMap
    class_overrides: Int32Array  # [overrides, OVERRIDE_WIDTH]; sorted by token
    nodes: Int32Array  # [nodes, NODE_COLUMNS]
    targets: Int32Array  # [slots]; the target minus the node
    sparse_offsets: Int32Array  # [sparse rows + 1]; CSR offsets into `entries`
    entries: Int32Array  # [entries, ENTRY_WIDTH]; sorted by class within a row
    partitions: Int32Array  # [partitions, classes]; the group of each class
    dense_rows: Int32Array  # [dense rows, DENSE_ROW_WIDTH]
    group_steps: Int32Array  # [groups of all dense rows]; an index into `steps`, or 0 if forbidden
    steps: Int32Array  # [steps, STEP_WIDTH]
    instructions: Int32Array  # [instructions, INSTRUCTION_WIDTH]
    bound_offsets: Int32Array  # [nodes + 1]; CSR offsets into `distance_bounds`
    distance_bounds: Int32Array  # [bounds, BOUND_WIDTH]
    widths: Int32Array  # [5]

    @property
    def token_class(self) -> Int32Array:
        """The class of each token, with the overrides applied, as a new array."""
        classes = self.shared_map.classes.astype(np.int32)
        classes[self.class_overrides[:, OVERRIDE_TOKEN]] = self.class_overrides[:, OVERRIDE_CLASS]
        return classes


# The `.npz` member of each field of `TableArrays`. The format fixes these names and their order.
MEMBER_NAMES: Final = {field: field for field in TableArrays._fields} | {
    "shared_map": "base",
    "class_overrides": "exceptions",
    "sparse_offsets": "sparse_first",
    "bound_offsets": "case_first",
    "distance_bounds": "cases",
}

# A loaded table is *packed* into one int32 buffer, so that a kernel takes it as one argument. The
# buffer starts with a header of the following fields, which is followed by *sections*.
TOKEN_COUNT: Final = 0
BITMASK_WORDS: Final = 1
NODE_COUNT: Final = 2
CLASS_COUNT: Final = 3
SHARED_CLASS_COUNT: Final = 4  # classes below this belong to the shared class map
SHARED_CLASS_BITS: Final = 5  # the element width of the shared class map: 8, 16 or 32
STATE_WORDS: Final = 6
FIRST_WORD_BITS: Final = 7  # the number of bits in use in a state's first word
NODE_MASK: Final = 8  # each mask applies after its field is shifted down to bit 0
COUNT_BIT_OFFSET: Final = 9
COUNT_MASK: Final = 10
RESERVED_TOKENS_BIT_OFFSET: Final = 11
RESERVED_TOKENS_MASK: Final = 12
LEVEL_MASK: Final = 13
NONBINDING_BUDGET: Final = 14  # a budget that exceeds the distance of every live state
# The maximum iteration count of each loop in `transitions`.
MAX_SEARCH_PROBES: Final = 15  # of a binary search
MAX_LOOKUPS_PER_TOKEN: Final = 16  # over a token and its suffixes
MAX_INSTRUCTION_CHAIN: Final = 17  # over consecutive instructions
MAX_BOUNDS_PER_NODE: Final = 18  # over a node's distance bounds
# Field X_OFFSET holds the index in the buffer at which section X starts. A *_STARTS section holds
# CSR offsets.
BUCKET_STARTS_OFFSET: Final = 19  # [buckets + 1]; offsets into OVERRIDES
OVERRIDES_OFFSET: Final = 20  # from here to WIDTHS: the fields of `TableArrays`, flattened
NODES_OFFSET: Final = 21
TARGETS_OFFSET: Final = 22
SPARSE_STARTS_OFFSET: Final = 23
ENTRIES_OFFSET: Final = 24
PARTITIONS_OFFSET: Final = 25
DENSE_ROWS_OFFSET: Final = 26
GROUP_STEPS_OFFSET: Final = 27
STEPS_OFFSET: Final = 28
INSTRUCTIONS_OFFSET: Final = 29
BOUND_STARTS_OFFSET: Final = 30
BOUNDS_OFFSET: Final = 31
WIDTHS_OFFSET: Final = 32
# Only the CPU's mask fill reads the remaining sections; see `kernels.masks`.
# int64 addresses: of `SharedClassMap.token_lists`, and then of each precomputed mask. A *mask
# index* is an index into this section.
ADDRESSES_OFFSET: Final = 33
CLASS_LISTS_OFFSET: Final = 34  # like `SharedClassMap.token_lists`, for the override classes
CLASS_MASKS_OFFSET: Final = 35  # [classes]; the mask index of a large class, else 0
PARTITION_STARTS_OFFSET: Final = 36  # [partitions + 1]; offsets into GROUP_STARTS
GROUP_STARTS_OFFSET: Final = 37  # [groups of all partitions + 1]; offsets into GROUP_CLASSES
GROUP_CLASSES_OFFSET: Final = 38  # each group's classes; a shared class includes its overrides
DENSE_MASKS_OFFSET: Final = 39  # [dense rows, DENSE_MASKS_WIDTH]
SLOT_ENTRIES_OFFSET: Final = 40  # [entries]; each sparse row's entry indices, grouped by slot
SLOT_TOKENS_OFFSET: Final = 41  # [entries]; in that order, the entry's only token, or else ~class
MAX_INCREMENTS_OFFSET: Final = 42  # 0, then the maximum increment of each dense and each sparse row
ROW_DELTAS_OFFSET: Final = 43  # [sparse rows]; the index of the row's delta in DELTAS, or -1
DELTAS_OFFSET: Final = 44  # see `kernels.bitmask_ops`
CHECKS_OFFSET: Final = 45  # see `kernels.guarded_transitions`
# The shared class map is outside the buffer, at `SHARED_MAP_LOW + (SHARED_MAP_HIGH << LOW_BITS)`.
SHARED_MAP_LOW: Final = 46
SHARED_MAP_HIGH: Final = 47
# 1 if the INT16_SECTIONS hold int16s, which suffices for most tables. Always 0 outside the CPU.
USES_INT16: Final = 48
HEADER_SIZE: Final = 49
LOW_BITS: Final = 31
INT16_SECTIONS: Final = (
    *(BUCKET_STARTS_OFFSET, TARGETS_OFFSET, ENTRIES_OFFSET, PARTITIONS_OFFSET, GROUP_STEPS_OFFSET),
    *(BOUND_STARTS_OFFSET, CLASS_MASKS_OFFSET, GROUP_CLASSES_OFFSET, SLOT_ENTRIES_OFFSET),
)

# Columns of the DENSE_MASKS section. For n < LENGTH_MASK_COUNT, mask FIRST_MASK + n has the row's
# steps whose increment is at most n. Mask FIRST_MASK + LENGTH_MASK_COUNT has all of its steps.
FIRST_MASK: Final = 0
LENGTH_MASK_COUNT: Final = 1
DENSE_MASKS_WIDTH: Final = 2

# A *bucket* is a set of tokens whose ids differ only in the low BUCKET_BITS. A packed class
# override is one int32: `(token & BUCKET_MASK) << CLASS_BITS | class`.
BUCKET_BITS: Final = 7
BUCKET_MASK: Final = (1 << BUCKET_BITS) - 1
CLASS_BITS: Final = 24
MAX_CLASS: Final = (1 << CLASS_BITS) - 1

# On a device other than the CPU, a paged class map replaces the buckets and the overrides, and
# reuses their header fields. See `device_layout`.
PAGE_INDEX_OFFSET: Final = BUCKET_STARTS_OFFSET
PAGES_OFFSET: Final = OVERRIDES_OFFSET
PAGE_COUNT: Final = BITMASK_WORDS
PAGE_ELEMENTS: Final = SHARED_CLASS_BITS  # the size in int32s of each of the table's private pages
MAPPED_CLASS_COUNT: Final = SHARED_CLASS_COUNT  # exceeds the class of every token
PAGE_TOKENS: Final = 8
SHARED_PAGE_ELEMENTS: Final = PAGE_TOKENS // 2
# Tables, shared class maps and pages start at multiples of this many int32s, for 16-byte loads.
ALIGNMENT_ELEMENTS: Final = 4
