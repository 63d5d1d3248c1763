"""Builds the recognizers of raw strings, which have no escapes and end at a closing tag.

If no label gives the type, `12` is ambiguous between a string and a number. It is read as the
number if that satisfies a query, so the texts of the other scalar types are string classes here.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from fsmcompile.automata.dfa import Dfa
from fsmcompile.errors import BudgetError
from fsmcompile.fragments.fragment import FALLBACK, NO_STATE, Fragment, FragmentCall
from fsmcompile.regex import build_choice_dfa
from fsmcompile.schema.build.context import BuildContext
from fsmcompile.schema.build.queries import Outcome, TypedQuery, ValueAlternatives, compute_outcome
from fsmcompile.schema.build.strings import StringClasses
from fsmcompile.schema.logic.formula import (
    Formula,
    InSet,
    Literal,
    evaluate_formula,
    make_conjunction,
    make_disjunction,
    rewrite_formula,
)
from fsmcompile.schema.logic.literals import Matches, MaxSize, MinSize, can_exceed_size
from fsmcompile.work import cache_with_work

# A table can test the counter only at a single-token terminator, such as a quote. In a raw string,
# each character up to `minLength` is unrolled into about 30 states that each read most tokens.
_MIN_LENGTH_LIMIT = 2048


def build_raw_string(
    context: BuildContext,
    alternatives: ValueAlternatives,
    get_exit: Callable[[Outcome], int],
    prefix_exits: Sequence[tuple[str, int]] = (),
) -> FragmentCall | None:
    """Return a call that reads a string, keyword or number of `alternatives`, and its terminator.

    `get_exit` maps an outcome to an address. `prefix_exits` has (prefix, address) pairs: a text
    that starts with the prefix jumps to the address directly after it.
    """
    queries = [
        TypedQuery(
            query.query_index,
            _convert_sets_to_dfas(query.required),
            tuple(map(_convert_sets_to_dfas, query.observed)),
        )
        for query in alternatives.strings
    ]
    required_formulas = [query.required for query in queries]
    scalars: list[tuple[Formula, Outcome]] = []
    for keyword, outcome in alternatives.keywords.items():
        scalars.append((Matches(_build_string_set_dfa(frozenset([keyword])), True), outcome))
        required_formulas.append(make_conjunction([scalars[-1][0], MaxSize(len(keyword))]))
    if number := alternatives.number:
        length_limit = MaxSize(context.options.max_digits)
        for label, outcome in enumerate(number.outcomes, 1):
            required_formulas.append(
                make_conjunction(
                    [Matches(_extract_number_dfa(number.fragment, label), True), length_limit]
                )
            )
            scalars.append((required_formulas[-1], outcome))

    formulas = [formula for query in queries for formula in (query.required, *query.observed)]
    _check_min_length(context, required := make_disjunction(required_formulas), formulas)
    classes = StringClasses(context, required, formulas + [formula for formula, _ in scalars])
    context.charge_steps(len(classes.valuations) * len(queries) // 16)
    outcomes = [
        next(
            (
                scalar_outcome
                for formula, scalar_outcome in scalars
                if evaluate_formula(formula, valuation)
            ),
            (),
        )
        or compute_outcome(queries, valuation)
        for valuation in classes.valuations
    ]
    syntax = context.style.string_syntax
    if not formulas[0].literals and len(outcomes) == 1 and not prefix_exits:
        # Every string is valid, so padding need not be distinguished from content.
        syntax = syntax._replace(padding="")
    body = classes.build_body([get_exit(outcome) for outcome in outcomes], syntax, prefix_exits)
    return body.call if body else None


def _check_min_length(context: BuildContext, required: Formula, formulas: list[Formula]) -> None:
    sizes = (
        literal.size
        for formula in formulas
        for literal in formula.literals
        if isinstance(literal, MinSize)
    )
    for size in sizes:
        if size > _MIN_LENGTH_LIMIT and can_exceed_size(required, size - 1):
            raise BudgetError(
                f"in this style, a string's minimum length can be at most {_MIN_LENGTH_LIMIT:,}; "
                f"got {size:,}",
                pointer=context.pointer,
                remedy="lower minLength, or check it after generation",
            )


def _convert_sets_to_dfas(formula: Formula) -> Formula:
    def convert_literal(literal: Literal) -> Formula:
        if isinstance(literal, InSet):
            return Matches(_build_string_set_dfa(literal.values), literal.expected)
        return literal

    return rewrite_formula(formula, convert_literal)


_build_string_set_dfa = lru_cache(maxsize=256)(build_choice_dfa)


@cache_with_work(maxsize=256)
def _extract_number_dfa(fragment: Fragment, label: int) -> Dfa:
    """Return a DFA for the texts on which the number `fragment` exits through port `label - 1`."""
    dfa = Dfa(
        fragment.edge_offsets, fragment.edges[:, :3].astype(np.int32), fragment.edge_offsets[1:]
    )
    return dfa.replace_labels(NO_STATE - fragment.states[:, FALLBACK] == label)
