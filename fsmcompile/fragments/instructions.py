"""The instructions by which an automaton tests and updates a state's memory.

The first `INSTRUCTION_WIDTH` fields of an instruction are those that the runtime executes; see
`fsmruntime.core.layout`. The remaining fields describe the instruction to the distance search.
`field_bounds` defines which updates are valid.

An *obligation* is output that must still be generated: a required key, a missing array item, or the
continuation of an open call. A RESERVE or call instruction adds the obligation's cost in tokens to
the state's reserved tokens. The instruction whose `releases` field names the obligation subtracts
that cost. Costs depend on the vocabulary, so `tokens/distances/` computes them after linking.
"""

from collections.abc import Iterable
from typing import Final, NamedTuple

from fsmruntime.core.layout import COUNT_OPERAND, INSTRUCTION_WIDTH, WINDOW_BITS

# Values of `Instruction.role`. The distance search depends on their order.
UPDATE: Final = 0  # always takes successor 0
TEST: Final = 1  # the successor depends on what the model has generated
OBLIGATION_TEST: Final = 2  # fails only while an obligation is open
LENGTH_TEST: Final = 3  # takes successor 0 if the count is at most `base`, otherwise successor 1
RESERVE: Final = 4  # opens obligations, and reserves their tokens
CALL_OUT: Final = 5  # a call whose callee cannot call the caller again
CALL_WITHIN: Final = 6  # a call within a recursion that stays on the same level
CALL_DEEPER: Final = 7  # a call that increments the recursion level
RETURN: Final = 8  # the first instruction of a return
BOOKKEEPING: Final = 9  # any later instruction of a call or a return
STUB: Final = 10  # the placeholder for a call before linking

NO_OBLIGATION: Final = -1


class Instruction(NamedTuple):
    """One test and update of the memory.

    Until linking, bit offsets and obligation numbers are relative to the fragment. A fragment
    numbers its obligations from 0, and has fewer obligations than states.

    Attributes:
        releases: the obligation that the instruction fulfills, or NO_OBLIGATION.
        first_obligation: the first of the consecutive obligations that the instruction opens.
            Together they form a *reservation*.
        obligation_count: the number of obligations in the reservation.
        multiplicity: how many times each of those obligations must be fulfilled.
        reservation_bit: the offset of a memory bit that is in use while the reservation is open,
            and that no other open reservation uses.
        max_open_count: how many levels of a recursion can have the reservation open at once.
    """

    bit_offset: int = 0
    stride: int = 0
    level_bit_offset: int = 0
    read_mask: int = 0
    base: int = 0
    successor_count: int = 1
    clear_mask: int = 0
    addend: int = 0
    reserved_tokens_delta: int = 0
    level_limit: int = 0
    role: int = UPDATE
    releases: int = NO_OBLIGATION
    first_obligation: int = 0
    obligation_count: int = 0
    multiplicity: int = 1
    reservation_bit: int = 0
    max_open_count: int = 1


# The compiler's columns in an array of instructions. They follow the runtime's columns.
(
    ROLE,
    RELEASES,
    FIRST_OBLIGATION,
    OBLIGATION_COUNT,
    MULTIPLICITY,
    RESERVATION_BIT,
    MAX_OPEN_COUNT,
) = range(INSTRUCTION_WIDTH, len(Instruction._fields))


def make_test_and_set(bit: int, releases: int = NO_OBLIGATION) -> Instruction:
    """Return an instruction that sets `bit`, and takes successor 1 if it was already set."""
    return Instruction(
        bit, read_mask=1, successor_count=2, clear_mask=1, addend=1, role=TEST, releases=releases
    )


def make_all_bits_test(bit_offset: int, mask: int, clear_mask: int = 0) -> Instruction:
    """Return an instruction that takes successor 1 if all bits of `mask` are set.

    Each bit of `mask` must represent an obligation. Both masks are relative to `bit_offset`.
    """
    return Instruction(
        bit_offset,
        read_mask=mask,
        base=mask - 1,
        successor_count=2,
        clear_mask=clear_mask,
        role=OBLIGATION_TEST,
    )


def make_length_test(length: int) -> Instruction:
    """Return an instruction that takes successor 1 if the count exceeds `length`."""
    return Instruction(COUNT_OPERAND, base=length, successor_count=2, role=LENGTH_TEST)


def group_bits_by_window(bits: Iterable[int]) -> dict[int, int]:
    """Map the bit offset of each window that contains some of `bits` to the mask of those bits."""
    masks: dict[int, int] = {}
    for bit in bits:
        shift = bit % WINDOW_BITS
        masks[bit - shift] = masks.get(bit - shift, 0) | 1 << shift
    return masks
