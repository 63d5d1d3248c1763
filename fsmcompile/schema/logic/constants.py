"""Converts the values of `enum` and `const` to constraints, and finite constraints to values."""

import json
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

from fsmcompile.schema.logic.constraint import (
    ARRAY,
    IS_FALSE,
    IS_NULL,
    IS_TRUE,
    NOTHING,
    NUMBER,
    OBJECT,
    STRING,
    TYPES,
    Constraint,
    ExplicitConstraint,
)
from fsmcompile.schema.logic.formula import (
    FALSE,
    TRUE,
    Disjunction,
    Formula,
    InSet,
    get_conjuncts,
    make_conjunction,
    make_disjunction,
    make_set_test,
)
from fsmcompile.schema.logic.literals import (
    INTEGRAL,
    AllProperties,
    ConstantValue,
    DeclaredKeys,
    HasKey,
    MaxSize,
    NoFraction,
    NumberBound,
    make_item_test,
    make_min_size,
    make_property_test,
)
from fsmcompile.work import charge_work

_SINGLETON_VALUES = {IS_NULL: None, IS_FALSE: False, IS_TRUE: True}
_MAX_ENUMERATED_RANGE = 1000
_SCALAR_WORK, _CONTAINER_WORK = 1000, 100_000


def make_enum_constraint(values: Iterable[Any]) -> Constraint:
    """Return the constraint that a value equals one of `values`."""
    by_type: list[list[Any]] = [[] for _ in TYPES]
    for value in values:
        charge_work(_SCALAR_WORK if not isinstance(value, list | dict) else _CONTAINER_WORK)
        if isinstance(value, str):
            by_type[STRING].append(value)
        elif value is None or isinstance(value, bool):
            by_type[IS_NULL if value is None else IS_TRUE if value else IS_FALSE].append(TRUE)
        elif isinstance(value, list):
            by_type[ARRAY].append(_make_array_formula(value))
        elif isinstance(value, dict):
            by_type[OBJECT].append(_make_object_formula(value))
        else:
            by_type[NUMBER].append(_normalize_number(value))
    return ExplicitConstraint(
        tuple(
            make_set_test(by_type[json_type])
            if json_type in (NUMBER, STRING)
            else make_disjunction(by_type[json_type])
            for json_type in TYPES
        )
    )


def _make_array_formula(values: list[Any]) -> Formula:
    items = (
        make_item_test(index, make_enum_constraint([value])) for index, value in enumerate(values)
    )
    return make_conjunction(
        [
            ConstantValue(_dump_canonical_json(values)),
            make_min_size(len(values)),
            MaxSize(len(values)),
            *items,
        ]
    )


def _make_object_formula(values: dict[str, Any]) -> Formula:
    return make_conjunction(
        [
            ConstantValue(_dump_canonical_json(values)),
            DeclaredKeys(tuple(values), False),
            AllProperties(make_set_test(values), NOTHING),
            *(HasKey(key, True) for key in values),
            *(
                make_property_test(key, make_enum_constraint([value]))
                for key, value in values.items()
            ),
        ]
    )


def _dump_canonical_json(value: Any) -> str:
    """Serialize `value` so that values that are equal in JSON Schema have the same text."""
    normalized = json.loads(
        json.dumps(value), parse_float=lambda text: _normalize_number(float(text))
    )
    return json.dumps(normalized, sort_keys=True)


def _normalize_number(number: float) -> float:
    """Convert an integral float to int, since equal numbers are one key in sets and caches."""
    return int(number) if number % 1 == 0 else number


def enumerate_values(constraints: Iterable[Constraint]) -> list[Any] | None:
    """Return distinct values that include every value that satisfies any of `constraints`.

    Return None if no finite superset is known.
    """
    texts: dict[str, None] = {}
    for constraint in constraints:
        for json_type, formula in enumerate(constraint.decided_formulas):
            values = (
                [_SINGLETON_VALUES[json_type]]
                if formula is not FALSE and json_type in _SINGLETON_VALUES
                else _enumerate_formula_values(formula)
            )
            if values is None:
                return None
            texts.update(dict.fromkeys(map(_dump_canonical_json, values)))
    return [json.loads(text) for text in texts]


def _enumerate_formula_values(formula: Formula) -> list[Any] | None:
    if type(formula) is Disjunction:
        lists = [_enumerate_formula_values(operand) for operand in formula.operands]
        return None if None in lists else [value for values in lists for value in values or ()]
    return min(_iter_candidate_lists(get_conjuncts(formula)), key=len, default=None)


def _iter_candidate_lists(conjuncts: tuple[Formula, ...]) -> Iterator[list[Any]]:
    """Yield lists that each contain every value that satisfies all of `conjuncts`."""
    bounds: dict[int, Fraction] = {}
    for conjunct in conjuncts:
        if type(conjunct) is InSet and conjunct.expected:
            yield sorted(conjunct.values)
        elif type(conjunct) is ConstantValue:
            yield [json.loads(conjunct.text)]
        elif type(conjunct) is NumberBound:
            bounds[conjunct.sign] = max(bounds.get(conjunct.sign, conjunct.parsed), conjunct.parsed)
        elif (
            type(conjunct) is Disjunction
            and (values := _enumerate_formula_values(conjunct)) is not None
        ):
            yield values
    is_integral = INTEGRAL in conjuncts or NoFraction(True) in conjuncts
    if is_integral and len(bounds) == 2 and -bounds[-1] <= bounds[1] + _MAX_ENUMERATED_RANGE:
        yield list(range(math.ceil(bounds[1]), math.floor(-bounds[-1]) + 1))
