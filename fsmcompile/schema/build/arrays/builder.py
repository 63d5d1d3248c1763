"""Builds the recognizers of JSON arrays.

A literal's index is relative to the next item, so branches with the same residual formulas are
equal, and a homogeneous list becomes a loop. A counter in the memory counts its iterations.
"""

from collections.abc import Sequence
from functools import partial

from fsmcompile.automata.graph import find_coreachable_nodes
from fsmcompile.errors import BudgetError
from fsmcompile.fragments.fragment import NO_STATE, PortMap
from fsmcompile.schema.build.arrays.repetition import ItemCounter, ItemRepetition, match_repetition
from fsmcompile.schema.build.arrays.unique import (
    DistinctItemsFrom,
    build_unique_array_recognizer,
    expand_unique_items,
)
from fsmcompile.schema.build.branches import (
    MAX_BRANCHES,
    Branch,
    ValueTransition,
    build_value_transition,
    compute_closing_outcome,
    make_conditional,
)
from fsmcompile.schema.build.context import BuildContext
from fsmcompile.schema.build.punctuation.delimiters import Punctuation
from fsmcompile.schema.build.queries import Outcome, Recognizer, TypedQuery
from fsmcompile.schema.logic.constraint import ANYTHING, ARRAY, Hint
from fsmcompile.schema.logic.formula import FALSE, TRUE, Formula, Literal, split_disjuncts
from fsmcompile.schema.logic.literals import (
    ItemSatisfies,
    MaxMismatches,
    MaxSize,
    MinMatches,
    MinSize,
    make_max_mismatches,
    make_max_size,
    make_min_matches,
    make_min_size,
)
from fsmruntime.core.layout import MAX_RUN_LENGTH

ArrayState = tuple[Branch[None], ...]

# A repetition of up to this many items is unrolled, which needs no memory.
_MAX_UNROLLED_ITEMS = 2


def build_array_recognizer(
    context: BuildContext, queries: Sequence[TypedQuery]
) -> Recognizer | None:
    """Build the recognizer for the text after an opening bracket; None if no array is valid."""
    disjuncts = [
        (query, required)
        for query in queries
        for required in split_disjuncts(query.required, MAX_BRANCHES)
    ]
    start = tuple(
        Branch(query.query_index, None, (required, *query.observed)).rewrite_formulas(_remove_hint)
        for query, required in disjuncts
    )
    repetition = match_repetition(start)
    can_use_memory = not (context.is_memoryless or context.style.is_markup)
    if repetition and repetition.unique_values is not None and can_use_memory:
        return build_unique_array_recognizer(context, repetition, _make_accepting_outcome(start))
    start = tuple(
        branch.rewrite_formulas(partial(expand_unique_items, context, branch.formulas[0]))
        for branch in start
    )
    transitions, repetitions = _explore_states(context, start)
    outcomes = {state: compute_closing_outcome(state, _evaluate_on_close) for state in transitions}
    successors = {
        state: transition.successors for state, transition in transitions.items() if transition
    }
    final_states = (
        state
        for state in transitions
        if outcomes[state] or (state in repetitions and transitions[state])
    )
    live = find_coreachable_nodes(final_states, successors)
    if start not in live:
        return None

    punctuation = Punctuation(context.options, context.style, ARRAY)
    builder, ports = punctuation.builder, PortMap[Outcome](())
    opening_state = punctuation.add_opening_state()
    target_states = dict.fromkeys(
        target for state in successors for target in successors[state] if target in live
    )
    after_item = {state: builder.add_whitespace_state() for state in target_states}
    entry, counter = opening_state, ItemCounter(punctuation)
    for state, address in [(start, opening_state), *after_item.items()]:
        transition, is_first = (
            transitions[state],
            address == opening_state and not punctuation.delimits_first_item,
        )
        if transition and (repetition := repetitions.get(state)):
            loop_entry = counter.add_loop(
                repetition,
                transition.fragment,
                address,
                is_first,
                ports[_make_accepting_outcome(state)],
            )
            entry = loop_entry if is_first else entry
            continue
        if outcomes[state]:
            punctuation.add_terminators(address, ports[outcomes[state]])
        if transition and not live.isdisjoint(transition.successors):
            exits = [after_item.get(successor, NO_STATE) for successor in transition.successors]
            if is_first:
                builder.splice_fragment(address, transition.fragment, exits)
            else:
                punctuation.add_separator(
                    address, builder.enter_fragment(transition.fragment, exits)
                )
    return Recognizer(builder.build_fragment(entry), ports.keys)


def _explore_states(
    context: BuildContext, start: ArrayState
) -> tuple[dict[ArrayState, ValueTransition[None] | None], dict[ArrayState, ItemRepetition]]:
    """Return the transition of each reachable state, and the repetition of each counted state.

    The search stops at a counted state, because a counter loop reads all of its remaining items.
    """
    transitions: dict[ArrayState, ValueTransition[None] | None] = {start: None}
    repetitions: dict[ArrayState, ItemRepetition] = {}
    pending = [start]
    for state in pending:
        context.charge_steps(len(state))
        transition = build_value_transition(
            context, ((ANYTHING, branch.rewrite_formulas(_derive_by_item)) for branch in state)
        )
        transitions[state] = transition
        repetition = (
            match_repetition(state) if transition and len(transition.successors) == 1 else None
        )
        if (
            transition
            and repetition
            and max(repetition.min_count, repetition.max_count or 0) > _MAX_UNROLLED_ITEMS
        ):
            if repetition.min_count > MAX_RUN_LENGTH:
                raise BudgetError(
                    f"minItems may be at most {MAX_RUN_LENGTH:,}",
                    pointer=context.pointer,
                    remedy="lower minItems",
                )
            repetitions[state] = repetition
            transitions[state] = (
                transition._replace(successors=[]) if repetition.is_satisfiable else None
            )
            continue
        for successor in transition.successors if transition else ():
            if successor not in transitions:
                transitions[successor] = None
                pending.append(successor)
    return transitions, repetitions


def _make_accepting_outcome(state: ArrayState) -> Outcome:
    return tuple(sorted({(branch.query_index, 0) for branch in state}))


def _remove_hint(literal: Literal) -> Formula:
    return TRUE if isinstance(literal, Hint) else literal


def _derive_by_item(literal: Literal) -> Formula:
    """Return the derivative of `literal` with respect to one item."""
    match literal:
        case MaxSize(size):
            return make_max_size(size - 1)
        case MinSize(size):
            return make_min_size(size - 1)
        case ItemSatisfies(index, value):
            return ItemSatisfies(index - 1, value) if index else make_conditional(value, TRUE)
        case MaxMismatches(0, value, count):
            return make_conditional(
                value, literal, make_max_mismatches(0, value, count - 1) if count else FALSE
            )
        case MinMatches(0, value, count):
            return make_conditional(value, make_min_matches(0, value, count - 1), literal)
        case MaxMismatches(index, value, count) | MinMatches(index, value, count):
            return type(literal)(index - 1, value, count)
    assert isinstance(literal, DistinctItemsFrom)
    return literal.derive_by_item()


def _evaluate_on_close(literal: Literal) -> bool:
    """Return the truth value of the residual `literal` if the array has no further items."""
    return not isinstance(literal, MinSize | MinMatches)
