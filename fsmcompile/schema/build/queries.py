"""Queries, which a container makes about a member's value, and outcomes, which answer them."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from fsmcompile.fragments.fragment import Fragment
from fsmcompile.schema.logic.constraint import Constraint
from fsmcompile.schema.logic.formula import (
    FALSE,
    Formula,
    InSet,
    evaluate_formula,
    find_required_set,
)


class Query(NamedTuple):
    """The constraints that one branch of a container applies to a value.

    Attributes:
        required: the constraint that the value must satisfy. Only this restricts generation.
        observed: constraints that are only evaluated, and whose results the container needs.
    """

    required: Constraint
    observed: tuple[Constraint, ...]


# For each query that a value satisfies: its index, and a bit for each true observed constraint.
Outcome = tuple[tuple[int, int], ...]


class Recognizer(NamedTuple):
    """A fragment that reads a value, and exits through port n if the outcome is `outcomes[n]`."""

    fragment: Fragment
    outcomes: Sequence[Outcome]


class TypedQuery(NamedTuple):
    """A query projected onto one JSON type."""

    query_index: int
    required: Formula
    observed: tuple[Formula, ...]


class ValueAlternatives(NamedTuple):
    """The alternatives for one value, by JSON type.

    Attributes:
        keywords: the outcomes of `null`, `false` and `true`, for those that are allowed.
        containers: by JSON type, the recognizer for the text after the opening bracket.
    """

    keywords: dict[str, Outcome]
    number: Recognizer | None
    strings: tuple[TypedQuery, ...]
    containers: dict[int, Recognizer]


def compute_outcome(queries: Sequence[TypedQuery], valuation: Callable[[Any], bool]) -> Outcome:
    """Return the outcome of `queries` for a value whose literals `valuation` evaluates."""
    satisfied = (query for query in queries if evaluate_formula(query.required, valuation))
    return tuple(
        [(query.query_index, evaluate_formulas(query.observed, valuation)) for query in satisfied]
    )


class QueryIndex:
    """An inverted index from strings or numbers to the queries that they may satisfy."""

    def __init__(
        self, queries: Sequence[TypedQuery], get_keys: Callable[[InSet], Iterable[Hashable]]
    ) -> None:
        """Index each query that requires an `InSet` literal under `get_keys(literal)`."""
        self._unindexed: list[TypedQuery] = []
        self._by_key: dict[Hashable, list[TypedQuery]] = {}
        for query in queries:
            if set_test := find_required_set(query.required):
                for key in get_keys(set_test):
                    self._by_key.setdefault(key, []).append(query)
            else:
                self._unindexed.append(query)

    def find_candidates(self, keys: Iterable[Hashable]) -> list[TypedQuery]:
        """Return the queries indexed under `keys` and all unindexed ones, by `query_index`."""
        indexed = [query for key in keys for query in self._by_key.get(key, ())]
        return sorted(indexed + self._unindexed, key=lambda query: query.query_index)


def evaluate_formulas(formulas: Sequence[Formula], valuation: Callable[[Any], bool]) -> int:
    """Return a bitset in which bit n is set if `formulas[n]` is true under `valuation`."""
    bits = 0
    for index, formula in enumerate(formulas):
        if formula is not FALSE and evaluate_formula(formula, valuation):
            bits |= 1 << index
    return bits
