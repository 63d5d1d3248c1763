"""Numbers, checked against exact arithmetic and against the results of `json.loads`."""

import itertools
import json
import math
import operator
from fractions import Fraction

import pytest

from fsmcompile import compile_json_schema
from tests.oracles.validator import list_validation_errors
from tests.support.walks import accepts_bytes, sample_texts

SHORT = [
    sign + integer + fraction
    for sign, integer, fraction in itertools.product(
        ["", "-"],
        [*map(str, range(22)), "99", "100", "101", "120", "1000", "1200", "3000", "10000"],
        ["", ".0", ".00", ".01", ".05", ".1", ".25", ".250", ".5", ".75", ".99", ".001"],
    )
]
SCIENTIFIC = [
    "".join(parts)
    for parts in itertools.product(
        ["", "-"],
        ["1", "1.0", "1.01", "1.25", "1.3", "2.4", "2.5", "2.50", "5", "9.9"],
        ["e0", "e-0", "E+1", "e02", "e-01", "e-2", "e-05", "e10", "e307", "e-300"],
    )
]
COMPARISONS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}


@pytest.mark.parametrize("keyword", COMPARISONS)
@pytest.mark.parametrize(
    "bound", [0, 1, -1, 0.25, -0.05, 12.5, 100, -101, 1e-05, -2.5e10, 1e308, -1e308, 5e-324]
)
def test_bounds(byte_vocabulary, keyword, bound):
    table = compile_json_schema({keyword: bound}, byte_vocabulary)
    for text in SHORT + SCIENTIFIC:
        assert accepts_bytes(table, text) == COMPARISONS[keyword](float(text), bound), text


@pytest.mark.parametrize("divisor", [1, 3, 10, 0.01, 0.25, 1.5, 120, 1000, 10**9])
@pytest.mark.parametrize("negated", [False, True])
def test_multiples(byte_vocabulary, divisor, negated):
    schema = {"multipleOf": divisor}
    table = compile_json_schema({"not": schema} if negated else schema, byte_vocabulary)
    for text in SHORT:
        assert accepts_bytes(table, text) != (
            negated == (Fraction(text) % Fraction(str(divisor)) == 0)
        )


@pytest.mark.parametrize(
    "schema",
    [
        {"exclusiveMaximum": 1},
        {"exclusiveMinimum": 0.1},
        {"maximum": 2**63 - 1},
        {"exclusiveMinimum": 2**53},
        {"maximum": 1e23},
        {"minimum": 1e23},
        {"minimum": 1e23, "maximum": 1e23},
        {"minimum": 6.022e23, "maximum": 6.022e23},
        {"exclusiveMinimum": 10**23},
        {"exclusiveMaximum": 10**23},
        {"const": 2**63 - 1},
        {"const": 1e23},
        {"not": {"enum": [1, 0.1, 1e23, 2**63]}},
        {"not": {"type": "integer"}},
        {"multipleOf": 0.3},
    ],
)
def test_rounding_never_makes_an_output_invalid(byte_vocabulary, schema):
    table = compile_json_schema(schema, byte_vocabulary)
    integers = [0, 1, 2**53, 2**53 + 1, 2**63 - 1, 2**63, 10**23, int(1e23), 3 * 10**20 + 3]
    integers += [10**23 + 1, 6022 * 10**20, int(6.022e23)]
    fractions = ["", ".0", ".5", "." + "9" * 20, "." + "0" * 20 + "1", ".1" + "0" * 20 + "1"]
    texts = [f"{integer}{fraction}" for integer in integers for fraction in fractions]
    texts += [f"{integer:e}" for integer in integers[1:]] + [
        "9." + "9" * 20 + "e-1",
        "1e23",
        "1e-999",
        "1e-1",
    ]
    accepted = [text for text in texts if accepts_bytes(table, text)]
    assert accepted
    assert [text for text in accepted if list_validation_errors(schema, text)] == []


@pytest.mark.parametrize("bound", [0.1, 1, -2.5, 123456.789])
def test_the_next_float_passes_an_exclusive_bound(byte_vocabulary, bound):
    table = compile_json_schema({"exclusiveMinimum": bound}, byte_vocabulary)
    assert accepts_bytes(table, repr(math.nextafter(bound, math.inf)))


def test_any_number_is_finite(byte_vocabulary):
    table = compile_json_schema({"type": "number"}, byte_vocabulary)
    assert all(
        accepts_bytes(table, text) for text in ("1e-05", "-1.5E+16", "2e276", "1e-999", "0e007")
    )
    assert not any(
        accepts_bytes(table, text) for text in ("1e999", "9" * 33, "1e", "1.", ".5", "NaN")
    )
    assert all(
        math.isfinite(json.loads(text)) for text in sample_texts(table, byte_vocabulary, 200)
    )
