"""A hash table that assigns consecutive indices to sequences of integers, for use in kernels.

A table is three arrays: `slots`, `offsets` and `items`. Sequence i is
`items[offsets[i]:offsets[i + 1]]`. `slots` is an open-addressing index that is never more than half
full. A slot holds a sequence's index plus one, or 0 if it is empty. The last element of `slots` is
not a slot: it holds the number of sequences.
"""

import numpy as np

from fsmcompile.automata.dfa import Int32Array
from fsmruntime.jit.decorators import kernel_helper

InternTable = tuple[Int32Array, Int32Array, Int32Array]

FULL = -1


def make_intern_table(max_sequences: int, max_items: int) -> InternTable:
    """Return an empty table for `max_sequences` sequences with `max_items` integers in total."""
    slots = np.zeros((2 << max_sequences.bit_length()) + 1, np.int32)
    return slots, np.zeros(max_sequences + 1, np.int32), np.empty(max_items, np.int32)


def get_interned_sequences(table: InternTable) -> tuple[Int32Array, Int32Array]:
    """Return views of the `offsets` and `items` of `table` that are in use."""
    slots, offsets, items = table
    sequence_count = slots[-1]
    return offsets[: sequence_count + 1], items[: offsets[sequence_count]]


@kernel_helper
def intern_sequence(table: InternTable, sequence: Int32Array, deduplicate: bool) -> int:
    """Return the index of `sequence` in `table`, adding it if it is new, or FULL if it cannot fit.

    Without `deduplicate`, the sequence always gets a new index, and later lookups do not find it.
    """
    slots, offsets, items = table
    length, sequence_count, slot_mask = len(sequence), slots[-1], len(slots) - 2
    # The hash is a sum of independent terms, which the compiler vectorizes.
    total = np.uint32(length)
    for index in range(length):
        term = np.uint32(np.uint32(sequence[index] + index * 40503) * np.uint32(2654435761))
        term = np.uint32(np.uint32(term ^ term >> np.uint32(15)) * np.uint32(2246822519))
        total = np.uint32(total + (term ^ term >> np.uint32(13)))
    digest = np.int64(total)
    slot = digest & slot_mask
    while deduplicate and slots[slot]:
        candidate = slots[slot] - 1
        if offsets[candidate + 1] - offsets[candidate] == length:
            stored, difference = items[offsets[candidate] : offsets[candidate + 1]], 0
            for index in range(length):
                difference |= stored[index] ^ sequence[index]
            if difference == 0:
                return int(candidate)
        slot = (slot + 1) & slot_mask
    item_count = offsets[sequence_count]
    if sequence_count + 1 == len(offsets) or item_count + length > len(items):
        return FULL
    for index in range(length):
        items[item_count + index] = sequence[index]
    offsets[sequence_count + 1] = item_count + length
    slots[-1] = sequence_count + 1
    if deduplicate:
        slots[slot] = sequence_count + 1
    return int(sequence_count)
