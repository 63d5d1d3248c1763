"""The literals that keywords are translated to, and their negations.

A literal with an `expected` field is true if its predicate evaluates to `expected`.
"""

from fractions import Fraction
from typing import ClassVar, Final

from fsmcompile.automata.dfa import Dfa
from fsmcompile.schema.logic.constraint import (
    ANYTHING,
    NOTHING,
    Constraint,
    Hint,
    NegatedConstraint,
)
from fsmcompile.schema.logic.formula import (
    FALSE,
    TRUE,
    Formula,
    Literal,
    evaluate_formula,
    make_conjunction,
)

# Sizes: characters of a string, items of an array, properties of an object.


class MinSize(Literal):
    size: int

    def compute_negation(self) -> Formula:
        return MaxSize(self.size - 1)


class MaxSize(Literal):
    size: int

    def compute_negation(self) -> Formula:
        return MinSize(self.size + 1)


def make_min_size(size: int) -> Formula:
    return MinSize(size) if size > 0 else TRUE


def make_max_size(size: int) -> Formula:
    return MaxSize(size) if size >= 0 else FALSE


def can_exceed_size(formula: Formula, size: int) -> bool:
    """Return False if the `MaxSize` literals of `formula` exclude every size above `size`."""
    return evaluate_formula(
        formula, lambda literal: not isinstance(literal, MaxSize) or literal.size > size
    )


class Matches(Literal):
    """`dfa` accepts the string, or the text of the number."""

    dfa: Dfa
    expected: bool

    def compute_negation(self) -> Formula:
        return Matches(self.dfa, not self.expected)


# Numbers.


def to_decimal_fraction(number: float) -> Fraction:
    """Return the exact value of the shortest decimal representation of `number`."""
    return Fraction(repr(number))


class NumberBound(Literal):
    """`sign * number` is greater than a bound, or equal to it unless `strict`.

    Attributes:
        exact: the bound as the decimal in the schema.
        parsed: the bound as a JSON parser reads it, which may be rounded to binary64.
    """

    sign: int
    exact: Fraction
    parsed: Fraction
    strict: bool

    def compute_negation(self) -> Formula:
        return NumberBound(-self.sign, -self.exact, -self.parsed, not self.strict)


def make_number_bound(sign: int, bound: float, strict: bool) -> Formula:
    """Return the literal for a lower `bound` if `sign` is 1, or an upper `bound` if it is -1."""
    return NumberBound(sign, to_decimal_fraction(sign * bound), Fraction(sign * bound), strict)


class MultipleOf(Literal):
    divisor: Fraction
    expected: bool

    def compute_negation(self) -> Formula:
        return MultipleOf(self.divisor, not self.expected)


INTEGRAL: Final = MultipleOf(Fraction(1), True)


class NoFraction(Literal):
    """The number's text has no fraction, which is how draft 4 defines an integer."""

    expected: bool

    def compute_negation(self) -> Formula:
        return NoFraction(not self.expected)


# Arrays.


class _ItemLiteral(Literal):
    index: int
    value: Constraint

    @property
    def affects_generation(self) -> bool:  # type: ignore[override]
        return not isinstance(self.value, NegatedConstraint) and self.value is not NOTHING


class ItemSatisfies(_ItemLiteral):
    """The item at `index`, if there is one, satisfies `value`."""

    def compute_negation(self) -> Formula:
        return make_conjunction([MinSize(self.index + 1), make_item_test(self.index, ~self.value)])


class MaxMismatches(_ItemLiteral):
    """At most `count` of the items from `index` onward fail to satisfy `value`."""

    count: int

    def compute_negation(self) -> Formula:
        return make_min_matches(self.index, ~self.value, self.count + 1)


class MinMatches(_ItemLiteral):
    """At least `count` of the items from `index` onward satisfy `value`."""

    count: int

    def compute_negation(self) -> Formula:
        return make_max_mismatches(self.index, ~self.value, self.count - 1)


def make_item_test(index: int, value: Constraint) -> Formula:
    return TRUE if value is ANYTHING else ItemSatisfies(index, value)


def make_max_mismatches(index: int, value: Constraint, count: int) -> Formula:
    if value is NOTHING:
        return MaxSize(index + count)
    return TRUE if value is ANYTHING else MaxMismatches(index, value, count)


def make_min_matches(index: int, value: Constraint, count: int) -> Formula:
    if count == 0:
        return TRUE
    return FALSE if value is NOTHING else MinMatches(index, value, count)


class UniqueItems(Literal):
    expected: bool
    pointer: str

    def compute_negation(self) -> Formula:
        return UniqueItems(not self.expected, self.pointer)


# Objects. A formula over keys consists of string literals.


class HasKey(Literal):
    key: str
    expected: bool

    def compute_negation(self) -> Formula:
        return HasKey(self.key, not self.expected)


class PropertySatisfies(Literal):
    """The value of `key`, if the key is present, satisfies `value`."""

    key: str
    value: Constraint

    def compute_negation(self) -> Formula:
        return make_conjunction([HasKey(self.key, True), make_property_test(self.key, ~self.value)])


class AllProperties(Literal):
    """For each property, the key satisfies `exempt` or the value satisfies `value`."""

    exempt: Formula
    value: Constraint

    def compute_negation(self) -> Formula:
        return SomeProperty(self.exempt.negation, ~self.value, False)


class SomeProperty(Literal):
    """For some property, the key satisfies `keys` and the value satisfies `value`.

    `seen` is true while the only witness is an additional key, which a later duplicate can
    overwrite.
    """

    keys: Formula
    value: Constraint
    seen: bool

    def compute_negation(self) -> Formula:
        return make_all_properties_test(self.keys.negation, ~self.value)


def make_property_test(key: str, value: Constraint) -> Formula:
    if value is NOTHING:
        return HasKey(key, False)
    return TRUE if value is ANYTHING else PropertySatisfies(key, value)


def make_all_properties_test(exempt: Formula, value: Constraint) -> Formula:
    return TRUE if exempt is TRUE or value is ANYTHING else AllProperties(exempt, value)


class DeclaredKeys(Hint):
    """Generate `keys` in this order. If `is_closed`, other keys are omitted by default."""

    affects_generation: ClassVar[bool] = True
    keys: tuple[str, ...]
    is_closed: bool


class MentionedKeys(Hint):
    """Generate `keys` after all declared keys."""

    keys: tuple[str, ...]


class AdditionalKeys(Hint):
    """Generate the keys that satisfy `keys`, even if the object is closed."""

    keys: Formula


class ConstantValue(Hint):
    """The array or object equals `text`, which is canonical JSON."""

    text: str
