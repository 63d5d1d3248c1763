"""`uniqueItems` over a finite set of values.

Normally the memory has one bit for each value. If more than the array's own validity depends on
uniqueness, as under `not` or alongside other branches, the set of remaining values is part of the
formula instead. The same applies in a markup style: inside a tag, liveness would depend on two
memory tests, and a distance bound can express only one.
"""

import math
from collections.abc import Sequence

from fsmcompile.errors import BudgetError, UnsupportedError
from fsmcompile.fragments.fragment import MEMBER_BOUNDARY, NO_STATE, PortMap
from fsmcompile.fragments.instructions import Instruction, group_bits_by_window, make_test_and_set
from fsmcompile.schema.build.arrays.repetition import ItemRepetition, make_bounded_increment
from fsmcompile.schema.build.branches import make_conditional
from fsmcompile.schema.build.context import BuildContext
from fsmcompile.schema.build.punctuation.delimiters import Punctuation
from fsmcompile.schema.build.queries import Outcome, Query, Recognizer
from fsmcompile.schema.logic.constants import enumerate_values, make_enum_constraint
from fsmcompile.schema.logic.constraint import ARRAY, Constraint, intersect_constraints
from fsmcompile.schema.logic.formula import (
    TRUE,
    Formula,
    Literal,
    get_conjuncts,
    make_constant,
    make_disjunction,
)
from fsmcompile.schema.logic.literals import (
    ItemSatisfies,
    MaxMismatches,
    MaxSize,
    UniqueItems,
    make_min_matches,
)

_MAX_EXPANDED_VALUES = 100
_MAX_EXPANDED_SUBSETS = 1024


def build_unique_array_recognizer(
    context: BuildContext, repetition: ItemRepetition, outcome: Outcome
) -> Recognizer | None:
    """Build the recognizer for distinct items, with one memory bit for each value.

    The items that `minItems` requires are unrolled, so each copy knows how many values remain.
    """
    item, min_count, max_count, values = repetition
    queries = tuple(
        Query(intersect_constraints([item, make_enum_constraint([value])]), ())
        for value in values or ()
    )
    with context.disable_memory():
        recognizer = context.get_recognizer(queries) if queries and max_count != 0 else None
    # A text encodes exactly one value, so each outcome has at most one query.
    query_indices = (
        [item_outcome[0][0] if item_outcome else None for item_outcome in recognizer.outcomes]
        if recognizer
        else []
    )
    bits = {query_index: bit for bit, query_index in enumerate(sorted({*query_indices} - {None}))}  # type: ignore[type-var]
    if min_count > len(bits) or not repetition.is_satisfiable:
        return None
    punctuation = Punctuation(context.options, context.style, ARRAY)
    builder, ports = punctuation.builder, PortMap[Outcome](())
    opening_state, end = (
        punctuation.add_opening_state(MEMBER_BOUNDARY if min_count else 0),
        ports[outcome],
    )
    if not min_count:
        punctuation.add_terminators(opening_state, end)
    if recognizer is None:
        return Recognizer(builder.build_fragment(opening_state), ports.keys)

    copies = max(min_count, 1)
    context.check_state_limit(copies * (recognizer.fragment.size + 8 * len(bits)), "lower minItems")
    max_commas = None if max_count is None or max_count >= len(bits) else max_count - copies
    builder.bit_count = len(bits) + (max_commas or 0).bit_length()
    for bit_offset, mask in group_bits_by_window(range(builder.bit_count)).items():
        end = builder.add_instruction(Instruction(bit_offset, clear_mask=mask), end)
    source_states = [opening_state]
    for item_count in range(1, copies + 1):
        next_state = builder.add_whitespace_state(
            MEMBER_BOUNDARY + item_count if item_count < min_count else 0
        )
        after_comma = next_state
        if item_count == copies and max_commas is not None:
            after_comma = builder.add_instruction(
                make_bounded_increment(len(bits), max_commas), next_state, NO_STATE
            )
        after_item: dict[int | None, int] = {None: NO_STATE}
        for query_index, bit in bits.items():
            state = after_item[query_index] = builder.add_whitespace_state()
            punctuation.add_separator(
                state, builder.add_instruction(make_test_and_set(bit), after_comma, NO_STATE)
            )
            if item_count == copies:
                punctuation.add_terminators(
                    state, builder.add_instruction(make_test_and_set(bit), end, NO_STATE)
                )
        for state in source_states + [next_state] * (item_count == copies):
            builder.splice_fragment(
                state,
                recognizer.fragment,
                [after_item[query_index] for query_index in query_indices],
            )
        source_states = [next_state]
    return Recognizer(builder.build_fragment(opening_state), ports.keys)


class DistinctItemsFrom(Literal):
    """The items are distinct elements of `values`, and a subsequence of it if `ordered`."""

    values: tuple[Constraint, ...]
    ordered: bool

    def derive_by_item(self) -> Formula:
        values, ordered = self.values, self.ordered
        return make_disjunction(
            make_conditional(
                value,
                DistinctItemsFrom(
                    (() if ordered else values[:index]) + values[index + 1 :], ordered
                ),
            )
            for index, value in enumerate(values)
        )


def expand_unique_items(context: BuildContext, required: Formula, literal: Literal) -> Formula:
    """Expand a `UniqueItems` literal over the item values that `required` allows.

    Any other literal is returned unchanged.
    """
    if not isinstance(literal, UniqueItems):
        return literal
    conjuncts = get_conjuncts(required)
    max_size = min(
        (conjunct.size for conjunct in conjuncts if isinstance(conjunct, MaxSize)), default=math.inf
    )
    if max_size <= 1:
        return make_constant(literal.expected)
    values = enumerate_values(_collect_item_constraints(conjuncts, max_size))
    if values is None or len(values) > _MAX_EXPANDED_VALUES:
        cause = "uniqueItems needs the items to be among a list of known values"
        if values is not None:
            cause += f", and here among at most {_MAX_EXPANDED_VALUES}"
        error_type = UnsupportedError if values is None else BudgetError
        error = error_type(cause, pointer=literal.pointer)
        context.report.record_unenforceable("uniqueItems", error, context.options.unenforced)
        return TRUE
    choices = tuple(~~make_enum_constraint([value]) for value in values)
    if not literal.expected:
        return make_disjunction(make_min_matches(0, choice, 2) for choice in choices)
    subset_count = sum(
        math.comb(len(values), size) for size in range(int(min(max_size, len(values))) + 1)
    )
    if ordered := subset_count > _MAX_EXPANDED_SUBSETS:
        context.record_narrowing("unique", "unique items come in ascending order", "max_items")
    return DistinctItemsFrom(choices, ordered)


def _collect_item_constraints(conjuncts: Sequence[Formula], max_size: float) -> list[Constraint]:
    """Return the constraint of each prefix item, followed by that of all later items."""
    leading = [literal for literal in conjuncts if isinstance(literal, ItemSatisfies)]
    trailing = [
        literal
        for literal in conjuncts
        if isinstance(literal, MaxMismatches) and literal.count == 0
    ]
    end = max(
        (literal.index + isinstance(literal, ItemSatisfies) for literal in (*leading, *trailing)),
        default=0,
    )
    return [
        intersect_constraints(
            [literal.value for literal in leading if literal.index == index]
            + [literal.value for literal in trailing if literal.index <= index]
        )
        for index in range(int(min(end + 1, max_size)))
    ]
