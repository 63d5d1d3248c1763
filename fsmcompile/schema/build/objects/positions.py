"""The position of one branch within an object, and its derivative with respect to a key.

In declared order, a position has the list of keys that may still follow. Otherwise it records only
which required keys are missing. The state's memory prevents other keys from repeating.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import NamedTuple

from fsmcompile.schema.build.branches import Branch, make_conditional
from fsmcompile.schema.build.objects.plans import (
    AdditionalKeyRules,
    PlannedField,
    resolve_absent_keys,
)
from fsmcompile.schema.build.strings import Valuation, make_string_valuation
from fsmcompile.schema.logic.constraint import ANYTHING, Constraint
from fsmcompile.schema.logic.formula import (
    FALSE,
    TRUE,
    Formula,
    Literal,
    evaluate_formula,
    make_constant,
    rewrite_formula,
)
from fsmcompile.schema.logic.literals import (
    AllProperties,
    HasKey,
    MaxSize,
    MinSize,
    PropertySatisfies,
    SomeProperty,
    make_max_size,
    make_min_size,
)


class KeyOrder(IntEnum):
    """Key orders, from least to most strict. All but SEQUENCED are values of `property_order`."""

    ANY = 0
    REQUIRED = 1
    SEQUENCED = 2  # REQUIRED, and the optional keys that a formula tests are in declared order
    DECLARED = 3


class MinNamedKeys(Literal):
    """At least `size` more named keys follow.

    Additional keys may repeat, so only the first of them counts towards `minProperties`.
    """

    size: int


@dataclass(eq=False, slots=True)
class OrderedFields:
    """A linked list, shared between branches, of the fields that may follow in declared order."""

    field: PlannedField
    tail: "OrderedFields | None"
    has_required: bool  # whether any field in the list is required


class UnorderedFields:
    """The fields whose order the model chooses. In a bitset, bit n stands for `required[n]`.

    Attributes:
        has_prerequisites: whether a key must follow the required keys that are declared before it.
        ranks: for each key, the number of required keys that are declared before it.
        sequence: the optional keys that keep their relative order.
    """

    def __init__(
        self, fields: Sequence[PlannedField], order: KeyOrder, sequenced_keys: Container[str]
    ) -> None:
        self.has_prerequisites = order in (KeyOrder.REQUIRED, KeyOrder.SEQUENCED)
        self.sequence = [
            field for field in fields if field.key in sequenced_keys and not field.required
        ]
        self.fields = {field.key: field for field in fields}
        self.required: list[str] = []
        self.optional: list[str] = []
        self.ranks: dict[str, int] = {}
        for field in fields:
            self.ranks[field.key] = len(self.required)
            (self.required if field.required else self.optional).append(field.key)

    def decode_required_keys(self, bitset: int) -> list[str]:
        return [
            key for key, bit in zip(self.required, bin(bitset)[:1:-1], strict=False) if bit == "1"
        ]


class ObjectPosition(NamedTuple):
    """The keys that one branch may still read.

    Attributes:
        missing_required: a bitset of the required keys that are neither read nor tracked in memory.
        seen: the optional keys that cannot occur again, among those that a formula may depend on.
    """

    ordered: OrderedFields | None
    unordered: UnorderedFields
    missing_required: int
    seen: frozenset[str]
    additional: AdditionalKeyRules

    @property
    def can_close(self) -> bool:
        return not self.missing_required and not (self.ordered and self.ordered.has_required)

    @property
    def accepts_additional_keys(self) -> bool:
        return self.additional.allowed is not FALSE and not (
            self.missing_required and self.unordered.has_prerequisites
        )

    def are_prerequisites_met(self, key: str) -> bool:
        """Return whether no prerequisite of the unordered `key` is in `missing_required`."""
        return not (
            self.unordered.has_prerequisites
            and self.missing_required & (1 << self.unordered.ranks[key]) - 1
        )

    def iter_optional_keys(self) -> Iterator[str]:
        """Yield the optional unordered keys that may be read next."""
        for key in self.unordered.optional:
            if not self.are_prerequisites_met(key):
                return
            yield key

    def get_next_required_keys(self) -> list[str]:
        """Return the keys in `missing_required` that may be read next."""
        if self.unordered.has_prerequisites and self.missing_required:
            lowest_bit = (self.missing_required & -self.missing_required).bit_length() - 1
            return [self.unordered.required[lowest_bit]]
        return self.unordered.decode_required_keys(self.missing_required)


ObjectBranch = Branch[ObjectPosition]


class KeyMatch(NamedTuple):
    """A branch after a named key and before its value.

    Attributes:
        is_new: whether the position alone proves that the key is not a duplicate.
    """

    value: Constraint
    branch: ObjectBranch
    is_new: bool


def match_key(branch: ObjectBranch, key: str) -> KeyMatch | None:
    """Advance `branch` over `key`; return None unless it accepts `key` as a named key now."""
    position, skipped = branch.position, []
    node, unordered = position.ordered, position.unordered
    while node and node.field.key != key:
        if node.field.required:
            return None
        skipped.append(node.field)
        node = node.tail
    field, missing_required = (
        node.field if node else unordered.fields.get(key),
        position.missing_required,
    )
    if field is None or key in position.seen or not (node or position.are_prerequisites_met(key)):
        return None
    if field.required and not node:
        if not missing_required >> unordered.ranks[key] & 1:
            return None
        missing_required ^= 1 << unordered.ranks[key]

    is_ordered, seen = node is not None or field in unordered.sequence, position.seen
    if is_ordered and not node:
        preceding = unordered.sequence[: unordered.sequence.index(field)]
        skipped = [other for other in preceding if other.key not in seen]
        seen |= {key, *(other.key for other in skipped)}
    is_new = field.required or is_ordered
    if branch.formulas != (TRUE,):
        branch = advance_branch(branch, position, skipped)
        for literal in iter_affected_literals(branch, key):
            is_new |= isinstance(literal, HasKey | SomeProperty)
            if (
                isinstance(literal, SomeProperty)
                and literal.value is not ANYTHING
                and not (node or field.required)
            ):
                seen |= {key}
        formulas = (_derive_formula_by_key(formula, key, is_ordered) for formula in branch.formulas)
        branch = branch._replace(formulas=tuple(formulas))
    position = ObjectPosition(
        node and node.tail, unordered, missing_required, seen, position.additional
    )
    return KeyMatch(field.value, Branch(branch.query_index, position, branch.formulas), is_new)


def _derive_formula_by_key(formula: Formula, key: str, is_ordered: bool) -> Formula:
    """Return the derivative of `formula` with respect to the named `key`.

    If `key` is unordered and its value satisfies a `PropertySatisfies` literal, the literal may be
    kept. The key cannot repeat, so the literal is true at the end, and the state need not record
    the key.
    """
    valuation = make_string_valuation(key)
    keeps_literal = not is_ordered and HasKey(key, True) not in formula.literals

    def derive_literal(literal: Literal) -> Formula:
        if keeps_literal and isinstance(literal, PropertySatisfies) and literal.key == key:
            return make_conditional(literal.value, literal)
        return derive_by_key(key, valuation, literal)

    return rewrite_formula(formula, derive_literal)


def iter_affected_literals(branch: ObjectBranch, key: str) -> Iterator[Literal]:
    """Yield the literals of `branch` that the named `key` changes."""
    valuation = make_string_valuation(key)
    for formula in branch.formulas:
        yield from (
            literal
            for literal in formula.literals
            if derive_by_key(key, valuation, literal) is not literal
        )


def advance_branch(
    branch: ObjectBranch, position: ObjectPosition, skipped: Sequence[PlannedField]
) -> ObjectBranch:
    """Return `branch` at `position`, with the keys of `skipped` known to be absent."""
    branch = Branch(branch.query_index, position, branch.formulas)
    if skipped and branch.formulas != (TRUE,):
        return branch.rewrite_formulas(
            partial(resolve_absent_keys, is_absent={field.key for field in skipped}.__contains__)
        )
    return branch


def derive_by_key(key: str | None, valuation: Valuation, literal: Literal) -> Formula:
    """Return the derivative of `literal` by one property. `key` is None for an additional key."""
    if type(literal) is HasKey:
        return make_constant(literal.expected) if literal.key == key else literal
    if type(literal) is PropertySatisfies:
        return make_conditional(literal.value, TRUE) if literal.key == key else literal
    match literal:
        case AllProperties(exempt, value) if not evaluate_formula(exempt, valuation):
            return make_conditional(value, literal)
        case SomeProperty(keys, value, _) if evaluate_formula(keys, valuation):
            if key is not None or value is ANYTHING:
                return make_conditional(value, TRUE, literal)
            return make_conditional(
                value, SomeProperty(keys, value, True), SomeProperty(keys, value, False)
            )
        case MaxSize(size):
            return make_max_size(size - 1)
        case MinSize(size) if key is not None or size == 1:
            return make_min_size(size - 1)
        case MinSize(size):
            return MinNamedKeys(size - 1)
        case MinNamedKeys(size) if key is not None:
            return MinNamedKeys(size - 1) if size > 1 else TRUE
    return literal


def evaluate_on_close(literal: Literal) -> bool:
    """Return the truth value of the residual `literal` if the object has no further keys."""
    if isinstance(literal, HasKey):
        return not literal.expected
    if isinstance(literal, SomeProperty):
        return literal.seen
    return not isinstance(literal, MinSize | MinNamedKeys)
