"""Hash-consed Boolean formulas over literals, in negation normal form.

The logic is three-valued: where a result is unknown, both a literal and its negation evaluate to
false. Formulas are monotone in their literals, so a formula that evaluates to true is certainly
true.

Equal formulas are the same object, so they are hashed and compared by identity.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar, dataclass_transform, overload
from weakref import WeakValueDictionary

from fsmcompile.work import charge_work

T = TypeVar("T")

_EVALUATION_WORK, _LITERAL_WORK, _JUNCTION_WORK = 100, 500, 3000

_instances: WeakValueDictionary[tuple[object, ...], object] = WeakValueDictionary()


class _InterningMeta(type):
    def __call__(cls, *fields: object) -> Any:
        key = cls, *fields
        instance = _instances.get(key)
        if instance is None:
            instance = _instances[key] = super().__call__(*fields)
        return instance


@dataclass_transform(eq_default=False)
class Interned(metaclass=_InterningMeta):
    """An immutable, hash-consed record: equal positional fields yield the same instance."""

    def __init_subclass__(cls) -> None:
        dataclass(eq=False)(cls)


class lazy_property(Generic[T]):
    """`functools.cached_property` without the lock that Python 3.11 takes on each first access."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    @overload
    def __get__(self, instance: None, owner: type) -> "lazy_property[T]": ...
    @overload
    def __get__(self, instance: object, owner: type) -> T: ...
    def __get__(self, instance: object, owner: type) -> "T | lazy_property[T]":
        if instance is None:
            return self
        value = instance.__dict__[self._compute.__name__] = self._compute(instance)
        return value


class Formula(Interned):
    def compute_negation(self) -> "Formula":
        raise NotImplementedError

    @lazy_property
    def negation(self) -> "Formula":
        return self.compute_negation()

    @lazy_property
    def literals(self) -> tuple["Literal", ...]:
        """The distinct literals of the formula, in order of first appearance."""
        if isinstance(self, Junction):
            return tuple(
                {literal: None for operand in self.operands for literal in operand.literals}
            )
        assert isinstance(self, Literal)
        return (self,)


class Junction(Formula):
    operands: tuple[Formula, ...]


class Conjunction(Junction):
    def compute_negation(self) -> Formula:
        return make_disjunction([operand.negation for operand in self.operands])


class Disjunction(Junction):
    def compute_negation(self) -> Formula:
        return make_conjunction([operand.negation for operand in self.operands])


TRUE = Conjunction(())
FALSE = Disjunction(())


class Literal(Formula):
    """An atomic predicate on a value of one JSON type."""

    # If true, `split_disjuncts` makes a separate branch of each disjunct that has this literal.
    affects_generation: ClassVar[bool] = False


class InSet(Literal):
    """The string or number is in `values` or, if `expected` is false, is not."""

    values: frozenset[Any]
    expected: bool

    def compute_negation(self) -> Formula:
        return InSet(self.values, not self.expected)


def make_set_test(values: Iterable[Any], expected: bool = True) -> Formula:
    values = frozenset(values)
    return InSet(values, expected) if values else make_constant(not expected)


def make_constant(value: bool) -> Formula:
    return TRUE if value else FALSE


def make_conjunction(operands: Iterable[Formula]) -> Formula:
    return _make_junction(Conjunction, FALSE, operands)


def make_disjunction(operands: Iterable[Formula]) -> Formula:
    return _make_junction(Disjunction, TRUE, operands)


def _make_junction(
    junction_type: type[Junction], absorbing: Formula, operands: Iterable[Formula]
) -> Formula:
    """Combine `operands`, flattening nested junctions, removing duplicates and merging set tests.

    `absorbing` is the constant that determines the result: FALSE for a conjunction, TRUE for a
    disjunction.
    """
    flattened: dict[Formula, None] = {}
    for operand in operands:
        if operand is absorbing:
            return absorbing
        if type(operand) is junction_type:
            for nested_operand in operand.operands:
                flattened[nested_operand] = None
        else:
            flattened[operand] = None
    if len(flattened) < 2:
        return (
            next(iter(flattened)) if flattened else TRUE if junction_type is Conjunction else FALSE
        )
    set_tests = [operand for operand in flattened if type(operand) is InSet]
    if len(set_tests) > 1:
        others = [operand for operand in flattened if type(operand) is not InSet]
        return _make_junction(
            junction_type,
            absorbing,
            [_merge_set_tests(set_tests, junction_type is Conjunction), *others],
        )
    return junction_type(tuple(flattened))


def _merge_set_tests(set_tests: list[InSet], is_conjunction: bool) -> Formula:
    """Merge the conjunction or disjunction of `set_tests` into one test.

    The sets of the tests whose `expected` equals `is_conjunction` are intersected, and the others
    are united.
    """
    intersected = [test.values for test in set_tests if test.expected == is_conjunction]
    subtracted = frozenset().union(
        *(test.values for test in set_tests if test.expected != is_conjunction)
    )
    if intersected:
        return make_set_test(frozenset.intersection(*intersected) - subtracted, is_conjunction)
    return make_set_test(subtracted, not is_conjunction)


def get_conjuncts(formula: Formula) -> tuple[Formula, ...]:
    return formula.operands if type(formula) is Conjunction else (formula,)


def find_required_set(formula: Formula) -> InSet | None:
    """Return the conjunct of `formula` that restricts the value to a finite set, or None."""
    for conjunct in get_conjuncts(formula):
        if type(conjunct) is InSet and conjunct.expected:
            return conjunct
    return None


def evaluate_formula(formula: Formula, valuation: Callable[[Any], bool]) -> bool:
    """Evaluate `formula`, where `valuation` returns the truth value of each literal."""
    return (
        _evaluate_junction(formula, valuation, {})
        if isinstance(formula, Junction)
        else valuation(formula)
    )


def _evaluate_junction(
    junction: Junction, valuation: Callable[[Any], bool], memo: dict[Formula, bool]
) -> bool:
    charge_work(_EVALUATION_WORK * len(junction.operands))
    absorbing = type(junction) is Disjunction
    for operand in junction.operands:
        if isinstance(operand, Junction):
            if operand not in memo:
                memo[operand] = _evaluate_junction(operand, valuation, memo)
            if memo[operand] == absorbing:
                return absorbing
        elif valuation(operand) == absorbing:
            return absorbing
    return not absorbing


def rewrite_formula(formula: Formula, replace: Callable[[Any], Formula]) -> Formula:
    """Return `formula`, simplified, with each literal replaced by `replace(literal)`."""
    if not isinstance(formula, Junction):
        return replace(formula)
    charge_work(_LITERAL_WORK * len(formula.literals))
    changes: dict[Formula, Formula] = {
        old: new for old in formula.literals if (new := replace(old)) is not old
    }
    return _substitute_literals(formula, set(changes), changes) if changes else formula


def _substitute_literals(
    junction: Junction, changed: set[Formula], memo: dict[Formula, Formula]
) -> Formula:
    charge_work(_JUNCTION_WORK + _LITERAL_WORK * len(junction.operands))
    operands = []
    for operand in junction.operands:
        if isinstance(operand, Junction) and operand not in memo:
            is_unchanged = changed.isdisjoint(operand.literals)
            memo[operand] = (
                operand if is_unchanged else _substitute_literals(operand, changed, memo)
            )
        operands.append(memo.get(operand, operand))
    return (
        make_conjunction(operands) if type(junction) is Conjunction else make_disjunction(operands)
    )


def split_disjuncts(formula: Formula, max_branches: int) -> list[Formula]:
    """Return formulas whose disjunction is `formula` (a partial disjunctive normal form).

    A disjunction is split only if one of its literals has `affects_generation`. A conjunction is
    distributed over several disjunctions only while that yields at most `max_branches` terms.
    """
    if not isinstance(formula, Junction):
        return [formula]
    if type(formula) is Disjunction:
        if formula is not FALSE and not any(
            literal.affects_generation for literal in formula.literals
        ):
            return [formula]
        return [
            branch
            for operand in formula.operands
            for branch in split_disjuncts(operand, max_branches)
        ]
    terms: list[list[Formula]] = [[]]
    for operand in formula.operands:
        choices = (
            split_disjuncts(operand, max_branches) if type(operand) is Disjunction else (operand,)
        )
        if len(choices) > 1 and (len(terms) == 1 or len(terms) * len(choices) <= max_branches):
            terms = [[*term, choice] for term in terms for choice in choices]
        else:
            for term in terms:
                term.append(operand)
    return [formula] if len(terms) == 1 else [make_conjunction(term) for term in terms]
