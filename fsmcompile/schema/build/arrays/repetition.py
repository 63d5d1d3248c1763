"""Counted repetition of array items, with a counter in the state's memory.

The counter holds the number of commas read. Each comma that `minItems` still requires is an
obligation, and the tokens for all of them are reserved before the first item.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fsmcompile.fragments import instructions as roles
from fsmcompile.fragments.fragment import MEMBER_BOUNDARY, NO_STATE, UNLIMITED_SET_BITS, Fragment
from fsmcompile.fragments.instructions import Instruction
from fsmcompile.schema.build.branches import Branch
from fsmcompile.schema.build.punctuation.delimiters import Punctuation
from fsmcompile.schema.logic.constants import enumerate_values
from fsmcompile.schema.logic.constraint import Constraint, intersect_constraints
from fsmcompile.schema.logic.formula import get_conjuncts
from fsmcompile.schema.logic.literals import MaxMismatches, MaxSize, MinSize, UniqueItems
from fsmruntime.core.layout import NO_BUDGET


class ItemRepetition(NamedTuple):
    """From `min_count` to `max_count` items that satisfy `item`.

    If the items must be distinct, `unique_values` lists their possible values. Otherwise it is
    None.
    """

    item: Constraint
    min_count: int
    max_count: int | None
    unique_values: list[object] | None

    @property
    def is_satisfiable(self) -> bool:
        return self.max_count is None or self.min_count <= self.max_count


def match_repetition(branches: Sequence[Branch[None]]) -> ItemRepetition | None:
    """Return the repetition that all `branches` require of the remaining items, or None."""
    if len({branch.formulas for branch in branches}) != 1 or branches[0].formulas[1:]:
        return None
    items, min_count, max_counts, is_unique = [], 0, [], False
    for conjunct in get_conjuncts(branches[0].formulas[0]):
        match conjunct:
            case MinSize(size):
                min_count = max(min_count, size)
            case MaxSize(size):
                max_counts.append(size)
            case MaxMismatches(0, value, 0):
                items.append(value)
            case UniqueItems(True):
                is_unique = True
            case _:
                return None
    item = intersect_constraints(items)
    values = enumerate_values([item]) if is_unique else None
    return (
        None
        if is_unique and values is None
        else ItemRepetition(item, min_count, min(max_counts, default=None), values)
    )


def make_bounded_increment(bit_offset: int, max_count: int) -> Instruction:
    """Return an instruction that increments a counter, or takes successor 1 at `max_count`."""
    read_mask = (1 << max_count.bit_length()) - 1
    return Instruction(
        bit_offset,
        read_mask=read_mask,
        base=max_count - 1,
        successor_count=2,
        addend=read_mask & 1,
        role=roles.TEST,
    )


class ItemCounter:
    """Builds the counter loops of one array. An array enters only one, so they share their bits."""

    def __init__(self, punctuation: Punctuation) -> None:
        self._punctuation = punctuation
        self._obligation_count = 0

    def add_loop(
        self, repetition: ItemRepetition, item: Fragment, state: int, is_first: bool, end: int
    ) -> int:
        """Add the items of `repetition` after the whitespace state `state`, exiting to `end`.

        `item` is the fragment of one item, and `is_first` means that no separator precedes the next
        one. Return the entry address, which is `state` or the RESERVE instruction before it.
        """
        punctuation, min_commas = self._punctuation, max(repetition.min_count - 1, 0)
        builder = punctuation.builder
        # No output is long enough to reach a larger bound.
        max_commas = (
            None if repetition.max_count is None else min(repetition.max_count - 1, NO_BUDGET - 1)
        )
        bit_count = max(min_commas, max_commas or 0).bit_length()
        builder.bit_count, mask = max(builder.bit_count, bit_count), (1 << bit_count) - 1
        obligation, self._obligation_count = self._obligation_count, self._obligation_count + 1

        boundary = builder.add_whitespace_state(
            MEMBER_BOUNDARY + UNLIMITED_SET_BITS if min_commas else 0
        )
        next_item = after_comma = builder.enter_fragment(item, [boundary])
        if max_commas is not None:
            after_comma = builder.add_instruction(
                make_bounded_increment(0, max_commas), next_item, NO_STATE
            )
        min_test = Instruction(
            read_mask=mask, base=min_commas - 1, successor_count=2, role=roles.TEST
        )
        if min_commas:
            # `min_test` has checked the counter, so the increment's bound cannot fail.
            increment = min_test._replace(addend=1, role=roles.UPDATE, releases=obligation)
            release = builder.add_instruction(increment, next_item, NO_STATE)
            after_comma = builder.add_instruction(min_test, release, after_comma)
        punctuation.add_separator(boundary, after_comma)
        if min_commas:
            closing = builder.add_instruction(
                min_test._replace(clear_mask=mask, role=roles.OBLIGATION_TEST), NO_STATE, end
            )
        else:
            closing = builder.add_instruction(Instruction(clear_mask=mask), end)
        punctuation.add_terminators(boundary, closing)

        def add_reservation(target: int) -> int:
            reservation = Instruction(
                role=roles.RESERVE,
                first_obligation=obligation,
                obligation_count=1,
                multiplicity=min_commas,
            )
            return builder.add_instruction(reservation, target) if min_commas else target

        if not repetition.min_count:
            punctuation.add_terminators(state, end)
        if not is_first:
            punctuation.add_separator(state, add_reservation(next_item))
            return state
        builder.splice_fragment(state, item, [boundary])
        return add_reservation(state)
