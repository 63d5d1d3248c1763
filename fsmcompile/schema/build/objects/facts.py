"""The facts that one branch of an object's constraint implies, and the branches they refute."""

from collections.abc import Collection, Hashable, Iterable, Sequence

from fsmcompile.schema.build.strings import make_string_valuation
from fsmcompile.schema.logic.constraint import (
    NOTHING,
    Constraint,
    Hint,
    intersect_constraints,
    resolve_assumptions,
)
from fsmcompile.schema.logic.formula import (
    FALSE,
    Formula,
    Literal,
    evaluate_formula,
    find_required_set,
    get_conjuncts,
)
from fsmcompile.schema.logic.literals import AllProperties, HasKey, PropertySatisfies

_MAX_LINEAR_SCAN_BRANCHES = 8


class ObjectFacts:
    """The top-level conjuncts of an object's formula, grouped by kind.

    Attributes:
        required: the required keys, as an ordered set.
        rules: the literals that apply to all properties.
        residual: the conjuncts that are not facts about one key, rules or hints.
    """

    def __init__(self, formula: Formula) -> None:
        self.required: dict[str, None] = {}
        self.rules: list[AllProperties] = []
        self.residual: list[Formula] = []
        self._values: dict[str, list[Constraint]] = {}
        self._intersections: dict[str, Constraint] = {}
        for conjunct in get_conjuncts(formula):
            if type(conjunct) is PropertySatisfies:
                self._values.setdefault(conjunct.key, []).append(conjunct.value)
            elif type(conjunct) is HasKey and conjunct.expected:
                self.required[conjunct.key] = None
            elif type(conjunct) is HasKey:
                self._values.setdefault(conjunct.key, []).append(NOTHING)
            elif type(conjunct) is AllProperties:
                self.rules.append(conjunct)
            elif not isinstance(conjunct, Hint):
                self.residual.append(conjunct)

    def get_value_constraint(self, key: str) -> Constraint:
        if key not in self._intersections:
            self._intersections[key] = intersect_constraints(
                [*self._values.get(key, ()), *get_applicable_constraints(self.rules, key)]
            )
        return self._intersections[key]

    def can_refute(self, formula: Formula) -> bool:
        """Return True only if no object with these facts satisfies `formula`. It is incomplete."""
        return not evaluate_formula(formula, self._can_hold)

    def _can_hold(self, literal: Literal) -> bool:
        if type(literal) is HasKey:
            if literal.expected:
                return self.get_value_constraint(literal.key) is not NOTHING
            return literal.key not in self.required
        if type(literal) is PropertySatisfies:
            return literal.key not in self.required or self._is_value_satisfiable(
                literal.key, [literal.value]
            )
        if type(literal) is AllProperties:
            return all(
                self._is_value_satisfiable(key, get_applicable_constraints([literal], key))
                for key in self.required
            )
        return True

    def _is_value_satisfiable(self, key: str, values: Iterable[Constraint]) -> bool:
        constraint = intersect_constraints([self.get_value_constraint(key), *values])
        return any(formula is not FALSE for formula in constraint.formulas_by_type)


def get_applicable_constraints(rules: Iterable[AllProperties], key: str) -> list[Constraint]:
    return [
        rule.value
        for rule in rules
        if not evaluate_formula(resolve_assumptions(rule.exempt), make_string_valuation(key))
    ]


class BranchIndex:
    """Alternative branches, indexed by the values of a key that discriminates between them."""

    def __init__(self, branches: Sequence[Formula]) -> None:
        self.branches = [(branch, ObjectFacts(branch)) for branch in branches]
        self._tag_indices: dict[str, dict[Hashable, list[int]]] = {}

    def find_compatible(
        self, facts: ObjectFacts, excluded_index: int
    ) -> list[tuple[Formula, ObjectFacts]]:
        """Return the branches, except that at `excluded_index`, that `facts` do not refute."""
        candidates: Collection[int] = range(len(self.branches))
        for key in facts.required if len(candidates) > _MAX_LINEAR_SCAN_BRANCHES else ():
            if (tags := _get_tag_values(facts.get_value_constraint(key))) is not None:
                tag_index = self._get_tag_index(key)
                candidates = min(
                    candidates,
                    {index for tag in (*tags, None) for index in tag_index.get(tag, ())},
                    key=len,
                )
                if len(candidates) <= _MAX_LINEAR_SCAN_BRANCHES:
                    break
        others = (self.branches[index] for index in sorted(candidates) if index != excluded_index)
        return [
            (branch, branch_facts)
            for branch, branch_facts in others
            if not facts.can_refute(branch)
        ]

    def _get_tag_index(self, key: str) -> dict[Hashable, list[int]]:
        if key not in self._tag_indices:
            tag_index = self._tag_indices[key] = {}
            for index, (_, facts) in enumerate(self.branches):
                for tag in _get_tag_values(facts.get_value_constraint(key)) or [None]:
                    tag_index.setdefault(tag, []).append(index)
        return self._tag_indices[key]


def _get_tag_values(value: Constraint) -> frozenset[Hashable] | None:
    """Return a finite set of strings and numbers that contains `value`'s instances, or None."""
    tags: frozenset[Hashable] = frozenset()
    for formula in value.decided_formulas:
        if set_test := find_required_set(formula):
            tags |= set_test.values
        elif formula is not FALSE:
            return None
    return tags
