"""Subset construction over formula derivatives, shared by arrays and objects.

The input is a container's queries. A branch holds the residual formulas of one disjunct of one
query, and a state of the container is a set of branches. Before a member's value is read, each
literal is replaced by its derivative (as in Brzozowski's construction), which may depend on whether
the value satisfies a constraint (`IfValue`). Those constraints become the queries of the value's
recognizer, and each outcome of that recognizer leads to a successor state.

Invariant: if the remaining members satisfy a branch's required formula, the whole container
satisfies that branch's query.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from fsmcompile.fragments.fragment import Fragment
from fsmcompile.schema.build.context import BuildContext
from fsmcompile.schema.build.queries import Outcome, Query, evaluate_formulas
from fsmcompile.schema.logic.constraint import (
    ANYTHING,
    NOTHING,
    Constraint,
    intersect_constraints,
    unite_constraints,
)
from fsmcompile.schema.logic.formula import (
    FALSE,
    Conjunction,
    Formula,
    Junction,
    Literal,
    evaluate_formula,
    get_conjuncts,
    rewrite_formula,
)

PositionT = TypeVar("PositionT", bound=Hashable)

# Disjunctions that would multiply to more branches than this are evaluated within one branch.
MAX_BRANCHES = 16


class IfValue(Literal):
    """`then` if the next value certainly satisfies `value`, and `otherwise` if not.

    `otherwise` must imply `then`, so that an uncertain result is safe.
    """

    value: Constraint
    then: Formula
    otherwise: Formula


def make_conditional(value: Constraint, then: Formula, otherwise: Formula = FALSE) -> Formula:
    if value is ANYTHING or then is otherwise:
        return then
    return otherwise if value is NOTHING else IfValue(value, then, otherwise)


class Branch(NamedTuple, Generic[PositionT]):
    """One disjunct of a query, after some members of the container have been read."""

    query_index: int
    position: PositionT  # additional state that is specific to the container's type
    formulas: tuple[Formula, ...]  # the required formula, then the observed formulas

    def rewrite_formulas(self, replace: Callable[[Literal], Formula]) -> "Branch[PositionT]":
        formulas = tuple([rewrite_formula(formula, replace) for formula in self.formulas])
        return Branch(self.query_index, self.position, formulas)


class ValueTransition(NamedTuple, Generic[PositionT]):
    """The fragment that reads a member's value, and the surviving branches at each port."""

    fragment: Fragment
    successors: list[tuple[Branch[PositionT], ...]]


def build_value_transition(
    context: BuildContext, pending: Iterable[tuple[Constraint, Branch[PositionT]]]
) -> ValueTransition[PositionT] | None:
    """Build the transition on one value; return None if no branch can accept any value.

    `pending` pairs each branch with a constraint that the value must satisfy in addition to the
    branch's `IfValue` literals.
    """
    by_query: dict[Query, list[Branch[PositionT]]] = {}
    for required, branch in pending:
        if branch.formulas[0] is not FALSE:
            query, branch = _make_query(required, branch)
            if query.required is not NOTHING:
                by_query.setdefault(query, []).append(branch)
    recognizer = context.get_recognizer(tuple(by_query)) if by_query else None
    if recognizer is None:
        return None
    query_branches = list(by_query.items())
    successors = []
    for outcome in recognizer.outcomes:
        survivors: dict[Branch[PositionT], None] = {}
        for query_index, bits in outcome:
            query, branches = query_branches[query_index]
            context.charge_steps(len(branches) * (1 + len(query.observed) // 8))
            for branch in branches:
                successor = _apply_observed_results(branch, query.observed, bits)
                if successor.formulas[0] is not FALSE:
                    survivors[successor] = None
        successors.append(tuple(survivors))
    return ValueTransition(recognizer.fragment, successors)


def _make_query(required: Constraint, branch: Branch[PositionT]) -> tuple[Query, Branch[PositionT]]:
    """Return the query of `branch`, and `branch` without the conditions that the query implies."""
    observed: tuple[Constraint, ...] = ()
    if any(type(literal) is IfValue for formula in branch.formulas for literal in formula.literals):
        required_formula = branch.formulas[0]
        implied = {required.resolved}
        implied.update(
            literal.value.resolved
            for literal in get_conjuncts(required_formula)
            if type(literal) is IfValue and literal.otherwise is FALSE
        )
        required = intersect_constraints(
            [required, _get_necessary_constraint(required_formula, {})]
        )
        branch = branch.rewrite_formulas(
            lambda literal: (
                literal.then
                if type(literal) is IfValue and literal.value.resolved in implied
                else literal
            )
        )
        observed = tuple(
            {
                literal.value: None
                for formula in branch.formulas
                for literal in formula.literals
                if type(literal) is IfValue
            }
        )
    return Query(required.resolved, observed), branch


def _get_necessary_constraint(formula: Formula, memo: dict[Formula, Constraint]) -> Constraint:
    """Return a constraint that the next value must satisfy for `formula` to be true."""
    if not isinstance(formula, Junction):
        return (
            formula.value if type(formula) is IfValue and formula.otherwise is FALSE else ANYTHING
        )
    if formula not in memo:
        constraints = list(
            {_get_necessary_constraint(operand, memo): None for operand in formula.operands}
        )
        if type(formula) is Conjunction:
            memo[formula] = intersect_constraints(constraints)
        else:
            memo[formula] = ANYTHING if ANYTHING in constraints else unite_constraints(constraints)
    return memo[formula]


def _apply_observed_results(
    branch: Branch[PositionT], observed: Sequence[Constraint], bits: int
) -> Branch[PositionT]:
    """Resolve the `IfValue` literals of `branch`, given bit n of `bits` for `observed[n]`."""
    if not observed:
        return branch
    satisfied = {constraint for index, constraint in enumerate(observed) if bits >> index & 1}
    return branch.rewrite_formulas(
        lambda literal: (
            (literal.then if literal.value in satisfied else literal.otherwise)
            if type(literal) is IfValue
            else literal
        )
    )


def compute_closing_outcome(
    branches: Iterable[Branch[PositionT]], valuation: Callable[[Literal], bool]
) -> Outcome:
    """Return the container's outcome if it ends now; `valuation` evaluates literals at the end."""
    bits_by_query: dict[int, int] = {}
    for branch in branches:
        if evaluate_formula(branch.formulas[0], valuation):
            bits = evaluate_formulas(branch.formulas[1:], valuation)
            bits_by_query[branch.query_index] = bits_by_query.get(branch.query_index, 0) | bits
    return tuple(sorted(bits_by_query.items()))
