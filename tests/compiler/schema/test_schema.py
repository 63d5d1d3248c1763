"""The language that schemas generate under each option and draft, and the narrowings reported."""

import itertools
import json
import random

import pytest
from referencing import Registry
from referencing.jsonschema import DRAFT202012

from fsmcompile import (
    Options,
    compile_json_schema,
)
from fsmcompile.sources import schema_automaton
from fsmruntime import load
from tests.oracles.validator import list_validation_errors
from tests.support.walks import accepts_bytes, check_steering_nearby

DRAFT4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
INT, TEXT = {"type": "integer"}, {"type": "string"}
AB = {"type": "object", "properties": {"a": INT, "b": INT}}
TREE = {"type": "array", "items": {"$ref": "#"}}
ONLY_A, ONLY_B = ({"properties": {key: INT}, "required": [key]} for key in "ab")


def make_nested_arrays(depth, inner=""):
    return "[" * depth + inner + "]" * depth


# Schema, options, texts that are generated, texts that are not.
LANGUAGES = {
    "what a cut reference evaluates is unknown": (
        {"properties": {"a": INT, "n": {"not": {"$ref": "#", "unevaluatedProperties": False}}}},
        {"max_depth": 0},
        ['{"a":1}'],
        ['{"n":{"a":1}}'],
    ),
    "and so are the items that it evaluates": (
        {"prefixItems": [{"not": {"$ref": "#", "unevaluatedItems": False}}]},
        {"max_depth": 0},
        ["[]"],
        ["[[[[]]]]"],
    ),
    "a property named id": (
        DRAFT4
        | {
            "properties": {
                "a": {"items": {"properties": {"id": INT}}},
                "b": {"$ref": "#/properties/a/items/properties/id"},
            }
        },
        {},
        ['{"b":1}'],
        ['{"b":""}'],
    ),
    "references among older spellings": (
        {
            "items": [INT | {"$anchor": "x"}, {"$ref": "#/items/0"}, {"$ref": "#x"}],
            "dependencies": {"a": ["b"]},
        },
        {},
        ["[1,2,3]"],
        ['[1,""]', '[1,2,""]'],
    ),
    "an excluded number costs no precision": (
        {"not": {"const": 0}},
        {},
        ["3.141592653589793"],
        ["-0.0"],
    ),
    "listed keys count": (
        {"minProperties": 2, "propertyNames": {"enum": [*"abc"]}},
        {},
        ['{"a":1,"c":1}'],
        ['{"a":1,"a":1}'],
    ),
    "whitespace": (
        AB,
        {},
        ['\n\n {\r\n\t"a" :\n' + " " * 63 + '1 , "b": 2\n}'],
        ["  {}", "\n\n\n{}", "{\n\n}", "{\r}", "{\t}", '{"a"\n:1}', '{"a":1\n,"b":2}', "{} "],
    ),
    "any whitespace": (
        AB,
        {"whitespace": "any"},
        [" " * 64 + '{ "a"\r\n:\t1\n\n,"b":2}'],
        [" " * 65 + "{}", "{} "],
    ),
    "optional keys come in any order": (AB, {}, ['{"b":1,"a":2}'], ['{"b":1,"a":2,"b":3}']),
    "a key follows the required keys before it": (
        {"properties": dict.fromkeys("abcd", INT), "required": ["b"]},
        {},
        ['{"b":1,"d":1,"a":1,"c":1}', '{"a":1,"b":1}'],
        ['{"c":1,"b":1}', '{"a":1}'],
    ),
    "dependent keys come in any order": (
        {"properties": dict.fromkeys("abc", INT), "dependentRequired": {"c": ["a"]}},
        {},
        ['{"c":1,"b":1,"a":1}', '{"a":1,"c":1}'],
        ['{"c":1,"b":1}', '{"a":1,"c":1,"a":1}'],
    ),
    "listed keys never repeat": (
        {"propertyNames": {"enum": [*"abc"]}},
        {},
        ['{"c":1,"a":1}'],
        ['{"a":1,"b":1,"a":1}'],
    ),
    "keys that are counted": (
        {"properties": dict.fromkeys("abcd", INT), "minProperties": 2, "maxProperties": 3},
        {},
        ['{"d":1,"a":1}', '{"d":1,"a":1,"c":1}'],
        ['{"d":1}', '{"d":1,"d":1}', '{"d":1,"a":1,"c":1,"b":1}'],
    ),
    "no properties are no limit": ({"properties": {}}, {}, ['{"a":[1]}'], ["{1}"]),
    "an integer has no fraction": (INT, {}, ["4"], ["4.0", "4e0"]),
    "but 1.0 is still an integer": ({"not": INT}, {}, ["1.5"], ["1.0", "1"]),
    "a bounded number may have an exponent": (
        {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        {},
        ["1e-05", "2.5E-7", "1e0", "1.0e+00", "5e-324"],
        ["1.1e0", "1e-400", "-1e-05", "1e1", "10e-3"],
    ),
    "and so may a listed one": ({"enum": [1e-05]}, {}, ["1e-05", "1e-5", "0.00001"], ["1e-04"]),
    "a length or a format": (
        TEXT | {"anyOf": [{"maxLength": 500}, {"format": "uri"}]},
        {},
        [json.dumps(text) for text in (" " * 500, "http://a/" + "b" * 600)],
        [json.dumps(text) for text in (" " * 501, "http://a/" + "b" * 600 + " ", "a" * 501)],
    ),
    "long lengths that decide oneOf": (
        TEXT | {"oneOf": [{"maxLength": 300}, {"minLength": 200}]},
        {},
        [json.dumps("é" * size) for size in (0, 199, 301)],
        [json.dumps("é" * size) for size in (200, 300)],
    ),
    "many items": (
        {"items": INT, "minItems": 1000, "maxItems": 1001},
        {},
        [json.dumps([1] * size) for size in (1000, 1001)],
        [json.dumps([1] * size) for size in (0, 999, 1002)],
    ),
    "counted items after a prefix": (
        {"prefixItems": [TEXT], "items": INT, "minItems": 5, "maxItems": 6},
        {},
        ['["",1,2,3,4]', '["",1,2,3,4,5]'],
        ['["",1,2,3]', '["",1,2,3,4,5,6]'],
    ),
    "compact": (AB, {"max_whitespace": 0}, ['{"a":1,"b":2}'], ['{"a": 1}', " {}"]),
    "digits": ({"type": "number"}, {"max_digits": 3}, ["-123.456"], ["1234", "1.2345"]),
    "declared order": (
        AB,
        {"property_order": "declared"},
        ['{"b":1}', '{"a":1,"b":2}'],
        ['{"b":1,"a":2}'],
    ),
    "any order": (AB, {"property_order": "any"}, ['{"b":1,"a":2}'], ['{"a":1,"b":1,"a":2}']),
    "required keys follow": (
        AB | {"required": ["z", "b"]},
        {},
        ['{"b":1,"z":[]}'],
        ['{"z":1,"b":1}'],
    ),
    "allOf merges orders": ({"allOf": [ONLY_B, ONLY_A]}, {}, ['{"b":1,"a":2}'], ['{"a":1,"b":2}']),
    "branches keep their orders": (
        {"anyOf": [{"properties": {"a": INT, "b": INT}}, {"properties": {"b": TEXT, "a": TEXT}}]},
        {"property_order": "declared"},
        ['{"a":1,"b":2}', '{"b":"","a":""}'],
        ['{"b":1,"a":2}'],
    ),
    "branches share their keys": (
        {"anyOf": [ONLY_A, ONLY_B]},
        {},
        ['{"a":1,"b":2}', '{"b":1,"a":2}'],
        ['{"a":1,"b":[]}'],
    ),
    "closed": (AB, {}, ["{}"], ['{"c":1}']),
    "extra": (AB, {"extra_properties": True}, ['{"a":1,"c":[{}]}', '{"c":1,"a":1}'], ['{"a":""}']),
    "extra keys follow required keys": (
        ONLY_A,
        {"extra_properties": True},
        ['{"a":1,"c":1}'],
        ['{"c":1,"a":1}'],
    ),
    "explicitly open": (AB | {"additionalProperties": True}, {}, ['{"c":1}'], ['{"a":null}']),
    "patterns open a closed object": (
        AB | {"patternProperties": {"^x": INT}},
        {},
        ['{"x1":1}'],
        ['{"c":1}', '{"x":""}'],
    ),
    "not never closes": ({"not": ONLY_A}, {}, ['{"c":1,"a":""}', '{"a":"","c":1}'], ['{"a":1}']),
    "if never closes": ({"if": ONLY_A, "then": {"required": ["b"]}}, {}, ['{"c":1}'], ['{"a":1}']),
    "dependents are declared": (
        AB | {"dependentRequired": {"a": ["c"]}},
        {},
        ['{"a":1,"c":1}'],
        ['{"a":1}'],
    ),
    "closing does not decide oneOf": (
        {"oneOf": [{"properties": {"a": INT}}, {"properties": {"b": INT}}], "required": ["a"]},
        {},
        ['{"b":1,"a":""}'],
        ['{"a":1}'],
    ),
    "a repeated key cannot be the witness": (
        {"not": {"additionalProperties": TEXT}},
        {},
        ['{"a":1}'],
        ['{"a":1,"a":"x"}'],
    ),
    "a repeated key does not count": (
        ONLY_A | {"additionalProperties": INT, "minProperties": 2},
        {},
        ['{"a":1,"x":1}'],
        ['{"a":1}'],
    ),
    "a key that only a failed branch has as optional is not counted": (
        {
            "minProperties": 2,
            "anyOf": [
                {"properties": {"a": TEXT, "x": INT}, "required": ["a"]},
                {"properties": {"a": INT, "y": INT}},
            ],
        },
        {},
        ['{"a":"s","x":1}', '{"a":1,"y":1}'],
        ['{"a":"s"}'],
    ),
    "json mode": (True, {}, [make_nested_arrays(16), '{"\\u00e9":1e5}'], [make_nested_arrays(17)]),
    "free-form": (
        {"items": {}, "type": "array", "minItems": 1},
        {},
        [make_nested_arrays(17)],
        [make_nested_arrays(18)],
    ),
    "depth": ({}, {"max_depth": 1}, ["[1]"], ["[[]]"]),
    "structure is not free-form": (
        {"anyOf": [{"type": "array"}, {"items": {"items": {"items": INT}}}]},
        {"max_depth": 1},
        [make_nested_arrays(3, "1")],
        [make_nested_arrays(6)],
    ),
    "recursion": (TREE, {}, [make_nested_arrays(17)], [make_nested_arrays(18)]),
    "depth does not decide not": (
        {"not": {"$ref": "#/$defs/t"}, "$defs": {"t": TREE | {"items": {"$ref": "#/$defs/t"}}}},
        {"max_depth": 1},
        ["[1]"],
        [make_nested_arrays(n) for n in range(1, 6)],
    ),
    "max_items": ({"items": INT, "maxItems": 10**9}, {"max_items": 2}, ["[1,2]"], ["[1,2,3]"]),
    "max_length": (TEXT, {"max_length": 2}, ['"\\n\\u00e9"'], ['"abc"']),
    "a length that decides oneOf": (
        {"type": "string", "oneOf": [{"maxLength": 3}, {"minLength": 2}]},
        {},
        ['"a"', '"abcd"'],
        ['"ab"', '"abc"'],
    ),
    "a name longer than the limit": (
        {"anyOf": [{"const": "abcdef"}, TEXT | {"maxLength": 2}]},
        {},
        ['"abcdef"', '"ab"'],
        ['"abc"'],
    ),
    "surrogates only in pairs": (TEXT, {}, ['"\\ud83c\\udf0a"'], ['"\\ud83c"', '"\\udf0a"']),
    "1.0 is 1": ({"oneOf": [INT, {"enum": [1, 1.5]}]}, {}, ["2", "1.50"], ["1", "1.0"]),
    "constant objects": ({"const": {"a": [1, {}]}}, {}, ['{"a": [1.0, {}]}'], ['{"a":[true,{}]}']),
    "unique constants": (
        {"items": {"enum": [[1], [1.0], 1, True]}, "uniqueItems": True},
        {},
        ["[true,[1],1]"],
        ["[[1],[1.0]]", "[1,1.0]"],
    ),
    "many unique values": (
        {"items": INT | {"minimum": 1, "maximum": 20}, "uniqueItems": True},
        {},
        ["[2,17]", "[17,2,1]"],
        ["[2,2]", "[1,10,1]"],
    ),
    "unique objects": (
        {"items": {"enum": [{"a": 1, "b": 2}, {"a": 1}, []]}, "uniqueItems": True, "minItems": 2},
        {"property_order": "any"},
        ['[{"a":1},[],{"a":1,"b":2}]'],
        ['[{"a":1},{"a":1}]', "[[]]"],
    ),
    "unique items beside other branches": (
        {"anyOf": [{"items": {"enum": [1, 2]}, "uniqueItems": True}, {"items": {"const": 1}}]},
        {},
        ["[2,1]", "[1,1]"],
        ["[2,2]", "[1,1,2]"],
    ),
    "unenforced": (
        {"uniqueItems": True, "items": {"pattern": r"(a)\1"}},
        {"unenforced": ["uniqueItems", "pattern"]},
        ['["b","b"]'],
        ["["],
    ),
    "int32": ({"format": "int32"}, {}, ["-2147483648", '""'], ["2147483648", "0.5"]),
    "formats decide oneOf": (
        {"oneOf": [{"format": "ipv4"}, {"format": "date"}]},
        {},
        ['"1.2.3.4"'],
        ['"x"', "1"],
    ),
    "draft 4": (
        DRAFT4 | INT | {"minimum": 1, "exclusiveMinimum": True, "const": 5},
        {},
        ["2"],
        ["1", "2.0"],
    ),
    "draft 7 ignores siblings": (
        DRAFT7 | {"$ref": "#/definitions/a", "maximum": 1, "definitions": {"a": INT}},
        {},
        ["2"],
        ['""'],
    ),
    "2020-12 reads siblings": (
        {"$ref": "#a", "maximum": 1, "$defs": {"a": INT | {"$anchor": "a"}}},
        {},
        ["1"],
        ["2"],
    ),
    "older spellings": (
        {"items": [INT], "additionalItems": False, "dependencies": {"a": ["b"]}},
        {},
        ["[1]", '{"a":1,"b":1}'],
        ["[1,2]", '{"a":1}'],
    ),
}


@pytest.mark.parametrize("name", LANGUAGES)
def test_language(byte_vocabulary, name):
    schema, options, generated, rejected = LANGUAGES[name]
    table = compile_json_schema(schema, byte_vocabulary, Options(**options))
    assert [text for text in generated + rejected if accepts_bytes(table, text)] == generated


def test_a_reference_resolves_through_the_callers_registry(byte_vocabulary):
    registry = Registry().with_resource("urn:x/unit.json", DRAFT202012.create_resource(INT))
    table = compile_json_schema({"$ref": "urn:x/unit.json"}, byte_vocabulary, registry=registry)
    assert (accepts_bytes(table, "1"), accepts_bytes(table, '""')) == (True, False)


def collect_narrowings(schema, **options):
    source = schema_automaton(schema, Options(**options)).source
    return {
        (narrowing.kind, narrowing.pointer, narrowing.option) for narrowing in source.narrowings
    }


@pytest.mark.filterwarnings("ignore::fsmcompile.SchemaWarning")
def test_each_narrowing_names_its_pointer_and_option():
    properties = {
        "n": INT,
        "same": INT,
        "a/b": {"type": "array"},
        "kids": {"type": "array", "items": {"$ref": "#"}},
        "when": TEXT | {"format": "phone", "maxlength": 3},
        "flag": {"type": "boolean"},
    }
    assert collect_narrowings({"type": "object", "properties": properties, "required": ["n"]}) == {
        ("whitespace", "", "max_whitespace"),
        ("whitespace", "", "whitespace"),
        ("order", "", "property_order"),
        ("closed", "", "extra_properties"),
        ("digits", "/properties/n", "max_digits"),
        ("digits", "/properties/same", "max_digits"),
        ("depth", "/properties/a~1b", "max_depth"),
        ("recursion", "/properties/kids/items", "max_depth"),
        ("ignored", "/properties/when/format", None),
        ("misspelt", "/properties/when/maxlength", None),
    }


def test_a_bound_beyond_max_digits_is_reported():
    assert ("magnitude", "", "max_digits") in collect_narrowings(
        INT | {"minimum": 0, "maximum": 1e40}
    )


@pytest.mark.parametrize("schema", [True, TREE])
def test_depth_costs_no_states(byte_vocabulary, schema):
    shallow, deep = (
        compile_json_schema(schema, byte_vocabulary, Options(max_depth=depth)) for depth in (2, 64)
    )
    assert shallow.state_count == deep.state_count
    assert accepts_bytes(deep, make_nested_arrays(64))


def test_a_depth_that_no_value_fits_is_named(byte_vocabulary):
    pair = {"type": "array", "items": {"$ref": "#"}, "minItems": 1}
    schema = {"type": "object", "properties": {"a": pair}}
    table = compile_json_schema(schema, byte_vocabulary, Options(max_depth=0))
    assert (accepts_bytes(table, "{}"), accepts_bytes(table, '{"a":[{}]}')) == (True, False)


@pytest.mark.parametrize("order", ["required", "any"])
def test_a_wide_form_takes_its_keys_in_any_order(byte_vocabulary, order):
    keys = [f"key{n}" for n in range(200)]
    required = keys[::3] if order == "any" else keys[:1]
    schema = {"properties": dict.fromkeys(keys, INT), "required": required}
    table = compile_json_schema(schema, byte_vocabulary, Options(property_order=order))
    shuffled = [keys[0], *random.Random(0).sample(keys[1:], 199)]

    def accepts_keys(keys):
        return accepts_bytes(table, "{" + ",".join(f'"{key}":1' for key in keys) + "}")

    assert accepts_keys(shuffled)
    assert not any(accepts_keys([*shuffled[:150], key, *shuffled[150:]]) for key in shuffled[::20])
    assert not any(
        accepts_keys([other for other in shuffled if other != key]) for key in required[::10]
    )


def test_only_keys_that_depend_on_too_many_others_are_ordered(byte_vocabulary):
    pairs = {f"k{n}": [f"k{n + 1}"] for n in range(0, 20, 2)}
    keys = ["a", *(f"k{n}" for n in range(20)), "z"]
    schema = {"properties": dict.fromkeys(keys, INT), "dependentRequired": pairs}
    assert ("sequence", "", None) in collect_narrowings(schema)
    table = compile_json_schema(schema, byte_vocabulary)
    assert accepts_bytes(table, '{"z":1,"k2":1,"a":1,"k3":1}')
    assert not accepts_bytes(table, '{"z":1,"k2":1,"a":1}')


def make_call_schema(keyword, count):
    def make_branch(index):
        properties = {
            "name": {"const": f"t{index}"},
            "arguments": {"properties": {f"q{index}": INT}, "type": "object"},
        }
        return {"type": "object", "properties": properties, "required": [*properties]}

    return {keyword: [make_branch(index) for index in range(count)]}


@pytest.mark.parametrize(
    "make_schema",
    [
        lambda n: {"properties": {f"key{i}": INT for i in range(n)}, "type": "object"},
        lambda n: {"enum": [f"value{i}" for i in range(n)]},
        lambda n: {"type": "array", "items": AB, "maxItems": n},
        lambda n: {
            "properties": {f"k{i}": INT for i in range(n)},
            "required": [f"k{i}" for i in range(0, n, 2)],
        },
        lambda n: {"enum": [{"id": i, "name": f"n{i}"} for i in range(n)]},
        lambda n: make_call_schema("anyOf", n),
        lambda n: make_call_schema("oneOf", n),
    ],
)
def test_states_grow_in_proportion(make_schema):
    options = Options(extra_properties=True, max_depth=1)
    small, large = (schema_automaton(make_schema(n), options).state_count for n in (100, 1000))
    assert large < 12 * small


def test_in_declared_order_each_of_many_keys_may_follow_only_earlier_ones(byte_vocabulary):
    keys = [f"{'abc'[n % 3] * (n % 4)}{n}" for n in range(80)]
    table = compile_json_schema(
        {"properties": dict.fromkeys(keys, INT)},
        byte_vocabulary,
        Options(property_order="declared"),
    )
    for (m, one), (n, other) in itertools.product(enumerate(keys), repeat=2):
        assert accepts_bytes(table, f'{{"{one}":1,"{other}":2}}') == (m < n)


def test_equal_numbers_of_two_types_do_not_share_a_cache(byte_vocabulary):
    tables = [
        compile_json_schema({"minimum": bound}, byte_vocabulary) for bound in (1e23, int(1e23))
    ]
    assert [accepts_bytes(table, str(int(1e23))) for table in tables] == [False, True]


@pytest.mark.parametrize("pattern", ["^x[ab]*$", "a", "^(ab)*$", "^[ab]*c$", "^abab[abc]+$"])
@pytest.mark.parametrize("max_length", [20, 21, 24])
@pytest.mark.parametrize("longer", [{"minLength": 20}, {"not": {"maxLength": 19}}])
def test_a_pattern_with_a_min_length(byte_vocabulary, pattern, max_length, longer):
    schema = TEXT | {
        "oneOf": [longer | {"pattern": pattern, "maxLength": max_length}, {"maxLength": 2}]
    }
    table = compile_json_schema(schema, byte_vocabulary)
    check_steering_nearby(table, 300)
    for head, pairs, tail in itertools.product(["", "x"], range(14), ["", "c"]):
        text = json.dumps(head + "ab" * pairs + tail)
        assert accepts_bytes(table, text) == (not list_validation_errors(schema, text)), text


def test_a_token_that_contains_a_whole_member_adds_no_distance_bounds(vocabulary_named):
    def count_distance_bounds(count):
        keys = [f"key{n}" for n in range(count)]
        schema = {"type": "object", "properties": dict.fromkeys(keys, TEXT), "required": keys}
        options = Options(property_order="any", extra_properties=True)
        return len(
            compile_json_schema(schema, vocabulary_named("llama3"), options).arrays.distance_bounds
        )

    assert count_distance_bounds(200) < 5 * count_distance_bounds(50)


def test_a_counter_of_no_bits_is_saved(byte_vocabulary, tmp_path):
    single = {"type": "array", "items": INT, "maxItems": 1}
    for schema in (single, {"type": "object", "properties": {"a": INT, "b": single}}):
        compile_json_schema(schema, byte_vocabulary).save(tmp_path / "single.npz")
        table = load(tmp_path / "single.npz")
    assert accepts_bytes(table, '{"b":[1]}') and not accepts_bytes(table, '{"b":[1,2]}')


def test_lost_precision_is_reported():
    assert ("precision", "", None) in collect_narrowings({"type": "number", "not": INT})
