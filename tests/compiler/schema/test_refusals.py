"""The schemas and options that are rejected, and their error messages."""

import json

import pytest

from fsmcompile import (
    BoundsError,
    BudgetError,
    CompileError,
    Options,
    UnsatisfiableError,
    UnsupportedError,
)
from fsmcompile.sources import schema_automaton
from tests.compiler.schema.test_schema import (
    AB,
    INT,
    TEXT,
    TREE,
)
from tests.support.walks import accepts_bytes

REFUSALS = [
    ({"$schema": "http://json-schema.org/draft-03/schema#"}, {}, UnsupportedError, "before 4"),
    ({"items": {"$id": "http://[x"}}, {}, CompileError, "#/items: the id .* is not a URI"),
    ({"multipleOf": 10**400 + 1}, {}, BudgetError, "multipleOf"),
    ({"maxProperties": 2**31}, {}, BudgetError, "maxProperties"),
    (INT | {"exclusiveMinimum": 99}, {"max_digits": 2}, BoundsError, "max_digits"),
    (INT | {"multipleOf": 1e40, "minimum": 1}, {}, BoundsError, "max_digits"),
    ({"type": "object", "required": ["\ud800"]}, {}, BoundsError, "surrogate"),
    (AB | {"minProperties": 4}, {}, BoundsError, "minProperties"),
    (
        AB | {"required": ["a", "c"], "patternProperties": {"a": False, "c": {"format": "email"}}},
        {},
        UnsatisfiableError,
        "no value satisfies",
    ),
    ('{"type": }', {}, CompileError, "line 1, column 10: the schema is not JSON"),
    ('{"type": "string", "type": "null"}', {}, CompileError, "'type' is repeated"),
    ('{"maximum": NaN}', {}, CompileError, "NaN is not a finite number"),
    ({"const": {1, 2}}, {}, CompileError, "not JSON"),
    ([INT], {}, CompileError, "must be an object"),
    ({"type": "text"}, {}, CompileError, "#/type: type must be one or a list of"),
    ({"items": {"minLength": -1}}, {}, CompileError, "#/items/minLength"),
    ({"required": "a"}, {}, CompileError, "array of strings"),
    ({"pattern": "a(b"}, {}, CompileError, r"#/pattern: .*column 2"),
    ({"$ref": "#/$defs/x"}, {}, CompileError, "points at nothing"),
    ({"pattern": r"(a)\1"}, {}, UnsupportedError, "#/pattern: .*backreference.*unenforced"),
    ({"uniqueItems": True}, {}, UnsupportedError, "#/uniqueItems.*unenforced"),
    (False, {}, UnsatisfiableError, "no value satisfies"),
    (INT | {"minimum": 1.2, "maximum": 1.8}, {}, UnsatisfiableError, "no value satisfies"),
    (TEXT | {"pattern": "^a{5}", "maxLength": 4}, {}, UnsatisfiableError, "no value satisfies"),
    (AB | {"required": ["a"], "not": {"required": ["a"]}}, {}, UnsatisfiableError, "no value"),
    (TREE | {"minItems": 2, "maxItems": 1}, {}, UnsatisfiableError, "no value satisfies"),
    (AB | {"minProperties": 3}, {}, BoundsError, "undeclared.*extra_properties"),
    (INT | {"minimum": 1e40}, {}, BoundsError, "32 digits.*max_digits"),
    (TEXT | {"minLength": 5}, {"max_length": 4}, BoundsError, "max_length"),
    (TREE | {"minItems": 1}, {}, BoundsError, "recursion"),
    ({"properties": {"a": {"minItems": 10**9}}}, {}, BudgetError, "#/properties/a.*minItems"),
    (TEXT | {"minLength": 10**9}, {}, BoundsError, "at most 16,777,215 characters"),
    ({"minLength": 10**6, "pattern": "^(ab)*$"}, {}, BudgetError, "max_states"),
    ({"multipleOf": 1234567}, {}, BudgetError, "multipleOf"),
    (
        {"properties": {key: {"enum": [key * 60]} for key in "xy"}, "type": "object"},
        {"max_states": 100},
        BudgetError,
        r"most of them for #/properties/. \(",
    ),
]


@pytest.mark.parametrize(("schema", "options", "error", "message"), REFUSALS)
def test_refusal(schema, options, error, message):
    with pytest.raises(error, match=message):
        schema_automaton(schema, Options(**options))


def test_every_problem_is_reported_at_once():
    with pytest.raises(CompileError) as caught:
        schema_automaton({"properties": {"a": {"type": 1}, "b": {"pattern": "("}}})
    pointers = [error.pointer for error in (caught.value, *caught.value.others)]
    assert pointers == ["/properties/a/type", "/properties/b/pattern"]


@pytest.mark.parametrize("keyword", ["items", "not", "additionalProperties"])
@pytest.mark.parametrize("depth", [300, 5000])
def test_deep_nesting_is_refused_cleanly(keyword, depth):
    with pytest.raises(BudgetError, match="nested"):
        schema_automaton(f'{{"{keyword}":' * depth + json.dumps(INT) + "}" * depth)


@pytest.mark.parametrize(
    "options",
    [{"max_whitespace": -1}, {"max_depth": 1.5}, {"property_order": "sorted"}, {"unenforced": "a"}],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(CompileError, match=next(iter(options))):
        Options(**options)


@pytest.mark.parametrize(
    "document",
    [
        {"openapi": "3.0.0", "components": {"schemas": {"Pet": {"type": "integer"}}}},
        {"tools": [{"name": "a"}]},
        {"name": "a", "inputSchema": {"type": "object"}},
    ],
)
def test_a_document_that_only_holds_schemas_is_not_taken_for_any_json(document):
    with pytest.raises(CompileError, match="not a schema"):
        schema_automaton(document)


def test_a_reference_selects_a_schema_of_an_openapi_document(byte_vocabulary):
    document = {"openapi": "3.0.0", "components": {"schemas": {"Pet": {"type": "integer"}}}}
    table = schema_automaton({"$ref": "#/components/schemas/Pet", **document}).table(
        byte_vocabulary
    )
    assert accepts_bytes(table, "1")
    assert not accepts_bytes(table, "[1]")
