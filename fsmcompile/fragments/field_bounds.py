"""Verifies that no instruction of a linked automaton can write outside its field.

An instruction's *field* is the bits of `read_mask | clear_mask`, relative to its `bit_offset`. The
runtime writes back `(window & ~clear_mask) + addend`, and that sum can carry into the next field.
So an instruction with a nonzero `addend` must have one of two forms, each of which is safe for
every value of the memory:

- An *assignment* clears every bit that it adds.
- A *bounded increment* reads a whole counter, and fails on each value for which the sum would
  leave the counter's range. The state after a failure is DEAD, and its memory is discarded.
"""

import numpy as np

from fsmcompile.automata.dfa import Int32Array
from fsmcompile.fragments.fragment import NO_STATE
from fsmcompile.fragments.instructions import Instruction
from fsmruntime.core import layout
from fsmruntime.core.layout import Int64Array


class FieldOverflowError(RuntimeError):
    """An instruction can write outside its field. This is a bug in the compiler, not the source."""


def check_field_bounds(
    instructions: Int64Array,
    available_bits: Int64Array,
    first_targets: Int32Array,
    last_targets: Int32Array,
) -> None:
    """Raise `FieldOverflowError` unless every instruction stays within its field.

    Args:
        instructions: [instructions, fields of `Instruction`].
        available_bits: for each instruction, the number of bits from its `bit_offset` to the end
            of the memory that its fragment owns.
        first_targets: each instruction's first successor, or NO_STATE if that branch fails.
        last_targets: the same for its last successor.
    """
    bit_offset, _, level_offset, read_mask, base, successors, clear_mask, addend, _, level_limit = (
        instructions.T[: layout.INSTRUCTION_WIDTH]
    )
    is_owned = (read_mask | clear_mask) >> np.clip(available_bits, 0, layout.WINDOW_BITS) == 0
    is_assignment = addend & ~clear_mask == 0

    # The range of field values with which the instruction succeeds.
    minimum = np.where(first_targets == NO_STATE, base + 1, 0)
    maximum = np.where(last_targets == NO_STATE, base + successors - 2, read_mask)
    maximum = np.where((level_limit > 0) & (level_offset == bit_offset), level_limit - 1, maximum)
    is_counter = (clear_mask == 0) & (read_mask & (read_mask + 1) == 0)
    is_bounded = is_counter & (minimum + addend >= 0) & (maximum + addend <= read_mask)

    is_safe = is_owned & (is_assignment | is_bounded)
    if not is_safe.all():
        index = int(is_safe.argmin())
        raise FieldOverflowError(
            f"{Instruction(*instructions[index].tolist())} can write outside its field "
            f"(available_bits={available_bits[index]})"
        )
