"""Determines the keys and their order for each branch of an object's constraint.

A key is *named* if the branch's required or observed formulas mention it, and then it occurs at
most once. Every other key is *additional*. The branch's unconditional facts move from its formula
into its plan, so a plain object costs constant time per key.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

from fsmcompile.schema.build.branches import MAX_BRANCHES
from fsmcompile.schema.build.context import BuildContext
from fsmcompile.schema.build.objects.facts import BranchIndex, ObjectFacts
from fsmcompile.schema.build.queries import TypedQuery
from fsmcompile.schema.build.strings import encode_key, make_string_valuation
from fsmcompile.schema.logic.constraint import (
    ANYTHING,
    NOTHING,
    Constraint,
    ExcludesOtherBranches,
    Hint,
    NegatedConstraint,
    OneOfBranches,
    intersect_constraints,
    resolve_assumptions,
)
from fsmcompile.schema.logic.formula import (
    FALSE,
    TRUE,
    Disjunction,
    Formula,
    InSet,
    Junction,
    Literal,
    evaluate_formula,
    find_required_set,
    get_conjuncts,
    make_conjunction,
    make_constant,
    make_disjunction,
    make_set_test,
    rewrite_formula,
    split_disjuncts,
)
from fsmcompile.schema.logic.literals import (
    AdditionalKeys,
    AllProperties,
    DeclaredKeys,
    HasKey,
    MaxSize,
    MentionedKeys,
    MinSize,
    PropertySatisfies,
    SomeProperty,
)
from fsmcompile.work import charge_work

# Even in declared order, up to this many named but undeclared keys may occur in any order.
_MAX_UNORDERED_UNDECLARED_KEYS = 2
_IMPLICATION_WORK = 8000


class PlannedField(NamedTuple):
    """A named key and the constraint on its value."""

    key: str
    value: Constraint
    required: bool
    declared: bool  # if false, the key is among the additional keys in declared order


class AdditionalKeyRules(NamedTuple):
    """The constraints on the keys that a branch does not name.

    Attributes:
        named: the keys that are not additional.
        allowed: the formula that a generated additional key satisfies.
        rules: the literals that apply to all properties.
    """

    named: frozenset[str]
    allowed: Formula
    rules: tuple[AllProperties, ...]


class ObjectPlan(NamedTuple):
    """The named keys, the additional keys and the residual formulas of one branch."""

    fields: list[PlannedField]
    additional: AdditionalKeyRules
    formulas: tuple[Formula, ...]  # the residual required formula, then the observed ones


def build_plans(context: BuildContext, query: TypedQuery) -> list[ObjectPlan]:
    """Return a plan for each disjunct of `query.required` that is not evidently unsatisfiable."""
    disjuncts = split_disjuncts(query.required, MAX_BRANCHES)
    context.charge_steps(len(disjuncts))
    siblings = BranchIndex(disjuncts)
    get_one_of_index = cache(lambda one_of: BranchIndex(one_of.branches))
    plans = (
        _build_plan(context, query, siblings, branch_index, get_one_of_index)
        for branch_index in range(len(disjuncts))
    )
    return [plan for plan in plans if plan is not None]


def _build_plan(
    context: BuildContext,
    query: TypedQuery,
    siblings: BranchIndex,
    branch_index: int,
    get_one_of_index: Callable[[OneOfBranches], BranchIndex],
) -> ObjectPlan | None:
    required, facts = siblings.branches[branch_index]
    context.charge_steps(len(required.literals) // 4)

    def expand_literal(literal: Literal) -> Formula:
        if isinstance(literal, ExcludesOtherBranches):
            others = get_one_of_index(literal.one_of).find_compatible(facts, literal.branch_index)
            context.charge_steps(len(others))
            return make_conjunction(
                rewrite_formula(resolve_assumptions(branch.negation), expand_literal)
                for branch, _ in others
            )
        if isinstance(literal, AllProperties):
            return AllProperties(resolve_assumptions(literal.exempt), literal.value)
        if isinstance(literal, SomeProperty):
            return SomeProperty(resolve_assumptions(literal.keys), literal.value, False)
        if isinstance(literal, PropertySatisfies):
            constraint, tested = facts.get_value_constraint(literal.key), literal.value
            if _is_subsumed_by(constraint, tested):
                return TRUE
            if isinstance(tested, NegatedConstraint) and _is_subsumed_by(
                constraint, tested.operand
            ):
                return HasKey(literal.key, False)
        return TRUE if isinstance(literal, Hint) else literal

    formulas = [
        _remove_contradictions(rewrite_formula(formula, expand_literal), {})
        for formula in (make_conjunction(facts.residual), *query.observed)
    ]
    if formulas[0] is FALSE:
        return None
    required_hints = [literal for literal in required.literals if isinstance(literal, Hint)]
    observed_hints = [
        literal
        for formula in query.observed
        for literal in formula.literals
        if isinstance(literal, Hint)
    ]
    keys = dict.fromkeys(
        key for hint in required_hints if isinstance(hint, DeclaredKeys) for key in hint.keys
    )
    ordered = (keys | facts.required).keys()
    keys = dict.fromkeys([*ordered, *_collect_hinted_keys(required_hints + observed_hints)])
    rules = tuple(
        AllProperties(resolve_assumptions(rule.exempt), rule.value) for rule in facts.rules
    )
    allowed = make_conjunction(rule.exempt for rule in rules if rule.value is NOTHING)
    sibling_values: dict[str, Constraint] = {}

    if allowed is not FALSE and _is_closed(context, required_hints):
        generated = make_disjunction(
            resolve_assumptions(hint.keys)
            for hint in required_hints
            if isinstance(hint, AdditionalKeys)
        )
        if generated is not TRUE and evaluate_formula(
            allowed, lambda literal: _can_be_undeclared(literal, keys)
        ):
            option = "max_states" if context.options.extra_properties else "extra_properties"
            context.record_narrowing("closed", "undeclared keys are not generated", option)
            sibling_values = _collect_sibling_keys(
                context, keys, siblings.find_compatible(facts, branch_index)
            )
        allowed = make_conjunction([allowed, generated])

    mentioned = {
        literal.key: None
        for formula in (required, *formulas)
        for literal in formula.literals
        if isinstance(literal, HasKey | PropertySatisfies)
    }
    undeclared = [
        key
        for key in mentioned
        if key not in keys and evaluate_formula(allowed, make_string_valuation(key))
    ]
    if undeclared and context.bounds.prunes_branches:
        context.record_narrowing(
            "branches", "keys that only other branches name are left out", "max_states"
        )
    elif undeclared:
        keys.update(dict.fromkeys(undeclared))
    keys.update(dict.fromkeys(sibling_values))
    keys.update(dict.fromkeys(_enumerate_allowed_keys(allowed)))
    all_ordered = len(keys) - len(ordered) > _MAX_UNORDERED_UNDECLARED_KEYS
    fields = [
        PlannedField(
            key,
            intersect_constraints(
                [facts.get_value_constraint(key), sibling_values.get(key, ANYTHING)]
            ).resolved
            if encode_key(context, key)
            else NOTHING,
            key in facts.required,
            all_ordered or key in ordered,
        )
        for key in keys
    ]
    if any(field.required and field.value is NOTHING for field in fields):
        return None
    fields = [field for field in fields if field.value is not NOTHING]
    present = {field.key for field in fields}
    formulas = [
        rewrite_formula(
            formula, lambda literal: resolve_absent_keys(literal, lambda key: key not in present)
        )
        for formula in formulas
    ]
    named = frozenset(keys | mentioned)
    allowed = make_conjunction([allowed, make_set_test(named, False)])
    max_count = len(fields) if allowed is FALSE else None
    formulas = [
        rewrite_formula(formula, partial(_simplify_size_bound, len(facts.required), max_count))
        for formula in formulas
    ]
    additional = (
        AdditionalKeyRules(frozenset(), FALSE, ())
        if allowed is FALSE
        else AdditionalKeyRules(named, allowed, rules)
    )
    return ObjectPlan(fields, additional, tuple(formulas))


def _is_subsumed_by(value: Constraint, other: Constraint) -> bool:
    """Return True only if `value` implies `other`, by a syntactic test of their conjuncts."""
    charge_work(_IMPLICATION_WORK)
    return all(
        formula is FALSE or set(get_conjuncts(other_formula)) <= set(get_conjuncts(formula))
        for formula, other_formula in zip(
            value.decided_formulas, other.decided_formulas, strict=True
        )
    )


def _remove_contradictions(formula: Formula, memo: dict[Formula, Formula]) -> Formula:
    """Replace by FALSE each conjunction that requires a key to be both present and absent."""
    if not isinstance(formula, Junction):
        return formula
    if formula not in memo:
        operands = [_remove_contradictions(operand, memo) for operand in formula.operands]
        key_tests = {operand for operand in operands if isinstance(operand, HasKey)}
        if type(formula) is Disjunction:
            memo[formula] = make_disjunction(operands)
        else:
            memo[formula] = (
                FALSE
                if any(test.negation in key_tests for test in key_tests)
                else make_conjunction(operands)
            )
    return memo[formula]


def _enumerate_allowed_keys(allowed: Formula) -> list[str]:
    """Return the keys in `allowed` if it has a finite set. As named keys, they cannot repeat."""
    set_test = find_required_set(allowed)
    keys = sorted(set_test.values) if set_test else []
    return [key for key in keys if evaluate_formula(allowed, make_string_valuation(key))]


def _simplify_size_bound(min_count: int, max_count: int | None, literal: Literal) -> Formula:
    """Return TRUE for a size literal that holds for `min_count` to `max_count` keys."""
    if isinstance(literal, MinSize) and literal.size <= min_count:
        return TRUE
    if isinstance(literal, MaxSize) and max_count is not None and literal.size >= max_count:
        return TRUE
    return literal


def _collect_hinted_keys(hints: Sequence[Hint]) -> list[str]:
    return [
        key for hint in hints if isinstance(hint, DeclaredKeys | MentionedKeys) for key in hint.keys
    ]


def _is_closed(context: BuildContext, hints: Sequence[Hint]) -> bool:
    return not context.bounds.extra_properties and any(
        isinstance(hint, DeclaredKeys) and hint.is_closed for hint in hints
    )


def _can_be_undeclared(literal: Literal, keys: dict[str, None]) -> bool:
    return not (isinstance(literal, InSet) and literal.expected and literal.values <= keys.keys())


def _collect_sibling_keys(
    context: BuildContext, keys: dict[str, None], others: Sequence[tuple[Formula, ObjectFacts]]
) -> dict[str, Constraint]:
    """Return the keys of the compatible branches `others` not in `keys`, with their constraints."""
    sibling_values: dict[str, Constraint] = {}
    context.charge_steps(len(others) // 8)
    for required, other in others:
        for key in _collect_hinted_keys(
            [literal for literal in required.literals if isinstance(literal, Hint)]
        ):
            if key not in keys:
                sibling_values.setdefault(key, other.get_value_constraint(key))
    return sibling_values


def resolve_absent_keys(literal: Literal, is_absent: Callable[[str], bool]) -> Formula:
    """Replace `literal` by a constant if it tests a key for which `is_absent` is true."""
    if isinstance(literal, HasKey | PropertySatisfies) and is_absent(literal.key):
        return make_constant(not (isinstance(literal, HasKey) and literal.expected))
    return literal
