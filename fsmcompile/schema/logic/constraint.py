"""The meaning of a subschema, as one Boolean formula for each JSON type."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Final

from fsmcompile.schema.logic.formula import (
    FALSE,
    TRUE,
    Formula,
    Interned,
    Literal,
    lazy_property,
    make_conjunction,
    make_constant,
    make_disjunction,
    rewrite_formula,
)
from fsmcompile.work import use_meter

# The two booleans count as types, so that their formulas need no literals.
IS_NULL, IS_FALSE, IS_TRUE, NUMBER, STRING, ARRAY, OBJECT = range(7)
TYPES: Final = range(7)


class Assumption(Literal):
    """A result that cannot be computed. It evaluates to `value` whether or not it is negated."""

    value: bool

    def compute_negation(self) -> Formula:
        return self


UNCERTAIN: Final = Assumption(False)
WAIVED: Final = Assumption(True)


class Hint(Literal):
    """A literal that is always true and only guides generation. Negation removes it."""

    def compute_negation(self) -> Formula:
        return FALSE


class OneOfBranches(Interned):
    """The branches of a `oneOf`."""

    branches: tuple[Formula, ...]


class ExcludesOtherBranches(Literal):
    """No branch of `one_of` is true, except the one at `branch_index`.

    The literal is expanded late, when the facts of its context can refute most other branches.
    """

    one_of: OneOfBranches
    branch_index: int

    def compute_negation(self) -> Formula:
        others = (
            branch
            for index, branch in enumerate(self.one_of.branches)
            if index != self.branch_index
        )
        return make_disjunction(branch.negation.negation for branch in others)


class Constraint(Interned):
    """A set of JSON values, defined by one formula for each JSON type."""

    def compute_formulas(self) -> tuple[Formula, ...]:
        raise NotImplementedError

    @lazy_property
    def formulas_by_type(self) -> tuple[Formula, ...]:
        """The formula for each of `TYPES`."""
        return self.compute_formulas()

    @lazy_property
    def decided_formulas(self) -> tuple[Formula, ...]:
        """`formulas_by_type` with assumptions replaced by constants. They must not be negated."""
        formulas = self.formulas_by_type
        with use_meter(None):  # The result may outlive the compile, so its work is not counted.
            return tuple(map(resolve_assumptions, formulas))

    @property
    def resolved(self) -> "Constraint":
        """The constraint with deferral removed, so that equal constraints are the same object."""
        return self

    def __invert__(self) -> "Constraint":
        if self is ANYTHING or self is NOTHING:
            return NOTHING if self is ANYTHING else ANYTHING
        if isinstance(self, NegatedConstraint) and isinstance(self.operand, NegatedConstraint):
            return self.operand
        return NegatedConstraint(self)


class ExplicitConstraint(Constraint):
    """A constraint whose formulas are already computed."""

    by_type: tuple[Formula, ...]

    def compute_formulas(self) -> tuple[Formula, ...]:
        return self.by_type


class NegatedConstraint(Constraint):
    """The negation of `operand`, computed lazily, one nesting level at a time.

    Double negation preserves the truth value and removes the hints.
    """

    operand: Constraint

    def compute_formulas(self) -> tuple[Formula, ...]:
        return tuple(formula.negation for formula in self.operand.formulas_by_type)


class DeferredConstraint(Constraint):
    """`compute(argument)`, evaluated on first use so that a constraint can be recursive."""

    compute: Callable[[Any], Constraint]
    argument: Hashable

    @lazy_property
    def resolved(self) -> Constraint:
        return self.compute(self.argument).resolved

    def compute_formulas(self) -> tuple[Formula, ...]:
        return self.resolved.formulas_by_type


def make_uniform_constraint(formula: Formula) -> Constraint:
    return ExplicitConstraint((formula,) * len(TYPES))


ANYTHING: Final = make_uniform_constraint(TRUE)
NOTHING: Final = make_uniform_constraint(FALSE)


def resolve_assumptions(formula: Formula) -> Formula:
    """Replace each `Assumption` in `formula` by its constant value."""
    return rewrite_formula(
        formula,
        lambda literal: make_constant(literal.value) if type(literal) is Assumption else literal,
    )


def intersect_constraints(constraints: Iterable[Constraint]) -> Constraint:
    """Return the constraint that all of `constraints` are satisfied."""
    operands = [*{constraint: None for constraint in constraints if constraint is not ANYTHING}]
    if len(operands) < 2:
        return operands[0] if operands else ANYTHING
    return ExplicitConstraint(
        tuple(
            map(
                make_conjunction,
                zip(*(constraint.formulas_by_type for constraint in operands), strict=True),
            )
        )
    )


def unite_constraints(constraints: Sequence[Constraint]) -> Constraint:
    """Return the constraint that at least one of `constraints` is satisfied."""
    return ExplicitConstraint(
        tuple(
            _make_union_formula(
                json_type, [constraint.formulas_by_type[json_type] for constraint in constraints]
            )
            for json_type in TYPES
        )
    )


def _make_union_formula(json_type: int, formulas: list[Formula]) -> Formula:
    """Return the disjunction of `formulas`, which apply to values of `json_type`.

    A free-form container has a depth limit, so TRUE must not absorb a branch that has structure.
    """
    if (
        json_type >= ARRAY
        and TRUE in formulas
        and any(literal.affects_generation for formula in formulas for literal in formula.literals)
    ):
        formulas = [Hint() if formula is TRUE else formula for formula in formulas]
    return make_disjunction(formulas)


def make_one_of_constraint(constraints: Sequence[Constraint]) -> Constraint:
    """Return the constraint that exactly one of `constraints` is satisfied."""
    by_type = []
    for json_type in TYPES:
        formulas = [
            constraint.formulas_by_type[json_type]
            for constraint in constraints
            if constraint.formulas_by_type[json_type] is not FALSE
        ]
        if json_type == OBJECT and len(formulas) > 1:
            one_of = OneOfBranches(tuple(formulas))
            by_type.append(
                make_disjunction(
                    make_conjunction([formula, ExcludesOtherBranches(one_of, index)])
                    for index, formula in enumerate(formulas)
                )
            )
        else:
            by_type.append(_make_one_and_none_formulas(formulas)[0] if formulas else FALSE)
    return ExplicitConstraint(tuple(by_type))


def _make_one_and_none_formulas(formulas: list[Formula]) -> tuple[Formula, Formula]:
    """Return the formulas "exactly one of `formulas` is true" and "none of `formulas` is true".

    Divide and conquer keeps both formulas small.
    """
    if len(formulas) == 1:
        return formulas[0], formulas[0].negation
    left_one, left_none = _make_one_and_none_formulas(formulas[: len(formulas) // 2])
    right_one, right_none = _make_one_and_none_formulas(formulas[len(formulas) // 2 :])
    exactly_one = make_disjunction(
        [make_conjunction([left_one, right_none]), make_conjunction([left_none, right_one])]
    )
    return exactly_one, make_conjunction([left_none, right_none])
