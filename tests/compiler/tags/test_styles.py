"""Test each argument style with an independent serializer and parser, and with jsonschema."""

import json
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsmcompile import (
    BoundsError,
    BudgetError,
    Options,
    UnsatisfiableError,
    UnsupportedError,
    Vocabulary,
    compile_structural_tag,
)
from fsmcompile.schema.build.punctuation.styles import STYLES
from tests.compiler.schema.test_schema_properties import KEYS, OPTIONS, SCHEMAS
from tests.compiler.test_memory import SCHEMAS as WITH_MEMORY
from tests.compiler.test_memory import an_array, an_object
from tests.oracles.styles import STYLE_NAMES, format_arguments, parse_arguments
from tests.oracles.validator import list_validation_errors
from tests.support.walks import accepts_bytes, check_steering_nearby, sample_texts

END = "\n</call>"
TEXT, INT = {"type": "string"}, {"type": "integer"}


def make_call_tag(style, schema, end=END):
    content = {"type": "json_schema", "json_schema": schema, "style": style}
    return {"format": {"type": "tag", "begin": "", "content": content, "end": end}}


def check_random_outputs(style, schema, table, vocabulary, count, end=END):
    check_steering_nearby(table, 150)
    for slack in (0, 150):
        for text in sample_texts(table, vocabulary, count, slack=slack):
            values = parse_arguments(style, text.removesuffix(end))
            assert any(not list_validation_errors(schema, json.dumps(value)) for value in values), (
                text
            )


@pytest.mark.parametrize("style", STYLE_NAMES)
def test_a_key_whose_pattern_and_length_conflict_is_excluded(style, byte_vocabulary):
    impossible = {"type": "string", "maxLength": 1, "pattern": "^a[0-9]"}
    schema = {"type": "object", "properties": {"a": impossible, "b": INT}}
    table = compile_structural_tag(make_call_tag(style, schema), byte_vocabulary)
    assert accepts_bytes(table, format_arguments(style, {"b": 1}) + END)
    assert not accepts_bytes(table, format_arguments(style, {"a": "a1"}) + END)


def test_every_style_has_an_oracle():
    assert {"json", *STYLE_NAMES} == STYLES.keys()


# A value's schema, values that satisfy it, and values that do not.
CASES = [
    (TEXT, ["", "a <b> é\n\nc", '{"', "</call", "</"], ["a</call>"]),
    (TEXT | {"minLength": 2, "maxLength": 2}, ["ab", "é<"], ["a", "abc"]),
    (TEXT | {"maxLength": 40}, ["x" * 40, "\n<" * 20], ["x" * 41, "\n<" * 21]),
    (TEXT | {"pattern": "^[a-z]+$"}, ["abc"], ["", "a b"]),
    ({"enum": ["none", "new", None, 3]}, ["none", "new", None, 3], ["nil", 4]),
    ({"anyOf": [TEXT | {"format": "date"}, INT]}, ["2024-02-29", 2024], ["2023-02-29", 1.5]),
    ({"type": ["string", "null"], "maxLength": 3}, ["abc", None], ["abcd", "nulls"]),
    ({"type": "number", "maximum": 2}, [1.5, -3, 1e-05], [2.5, True]),
    (an_array(INT, minItems=3, maxItems=4), [[1, 2, 3], [1] * 4], [[1, 2], [1] * 5, [1, 2, None]]),
    (WITH_MEMORY["unique"], [["b", "a"], [None, True, "ab"]], [["a"], ["a", "b", "a"]]),
    ({"anyOf": [{"enum": ["all"]}, an_array(TEXT, minItems=1)]}, ["all", ["x", "y"]], ["some", []]),
    (an_object("b", a=INT, b=TEXT), [{"b": "x", "a": 1}, {"b": ""}], [{"a": 1}, {"b": "</call>"}]),
    ({"anyOf": [{"type": "null"}, {"$ref": "#"}]}, [None, {"v": {"v": None}}], [{"v": 1}]),
]


@pytest.mark.parametrize("style", STYLE_NAMES)
def test_values_of_every_kind(byte_vocabulary, style):
    for value_schema, valid, invalid in CASES:
        schema = an_object("v", v=value_schema)
        table = compile_structural_tag(make_call_tag(style, schema), byte_vocabulary)
        for value in valid + invalid:
            text = format_arguments(style, {"v": value})
            assert accepts_bytes(table, text + END) == any(
                value is valid_value for valid_value in valid
            ), text
        check_random_outputs(style, schema, table, byte_vocabulary, 3)


@pytest.mark.parametrize("style", ["qwen_xml", "gemma"])
def test_min_length_is_exact_up_to_its_limit_and_rejected_beyond(byte_vocabulary, style):
    def compile_with_min_length(min_length, **options):
        schema = an_object("", v=TEXT | {"minLength": min_length})
        return compile_structural_tag(
            make_call_tag(style, schema), byte_vocabulary, Options(**options)
        )

    table, texts = (
        compile_with_min_length(100),
        [format_arguments(style, {"v": "<é" * 49 + text}) for text in ("a", "ab")],
    )
    assert [accepts_bytes(table, text + END) for text in texts] == [False, True]
    with pytest.raises(BudgetError, match="at most 2,048") as caught:
        compile_with_min_length(2049)
    assert caught.value.pointer.endswith("/properties/v")
    assert accepts_bytes(
        compile_with_min_length(2049, max_length=50), format_arguments(style, {}) + END
    )


@pytest.mark.parametrize("end", [END, ""])
@pytest.mark.parametrize("style", STYLE_NAMES)
def test_key_order(byte_vocabulary, style, end):
    schema = an_object("b d", a=INT, b=INT, c=INT, d=INT)
    orders = {"bd": "rda", "abcd": "rda", "bdca": "ra", "dcb": "a", "ab": "", "": "", "bdb": ""}
    for order in ("required", "declared", "any"):
        options = Options(property_order=order)
        table = compile_structural_tag(make_call_tag(style, schema, end), byte_vocabulary, options)
        for keys, allowed in orders.items():
            members = [format_arguments(style, {key: 1}) for key in keys]
            text = "".join(members).replace("}{", ",") + end
            assert accepts_bytes(table, text) == (order[0] in allowed), (order, text)


def build_spanning_vocabulary(style, seed):
    """Return a vocabulary whose random tokens span the boundaries of tags, keys and values."""
    rng = random.Random(seed)
    value = {"a": 1, "ab": "n", "name": [None, {"b": True}], "n": {"x": 1}, "z": ""}
    data = ((format_arguments(style, value) + END) * 2).encode()
    starts = rng.choices(range(len(data) // 2), k=400)
    tokens = {data[start : start + rng.randint(2, 40)] for start in starts}
    tokens = [*sorted(tokens), *(bytes([byte]) for byte in range(256))]
    return Vocabulary([*tokens, None], [len(tokens)])


@pytest.mark.parametrize("style", STYLE_NAMES)
def test_the_memory_works_in_tokens_that_span_tags(style):
    vocabulary = build_spanning_vocabulary(style, 0)
    for index, inner in enumerate(WITH_MEMORY.values()):
        schema = inner if inner.get("type") == "object" else an_object("n", n=inner, a=INT)
        if "$ref" in json.dumps(inner) and schema is not inner:
            continue
        options = Options(property_order=["required", "any"][index % 2], max_depth=2)
        table = compile_structural_tag(make_call_tag(style, schema), vocabulary, options)
        check_random_outputs(style, schema, table, vocabulary, 2)


def test_random_outputs_of_random_schemas_are_valid(byte_vocabulary):
    counts = Counter()

    @settings(max_examples=2 * settings().max_examples)
    @given(SCHEMAS, KEYS, st.booleans(), OPTIONS, st.sampled_from(STYLE_NAMES))
    def check_schema(inner, key, is_member, options, style):
        schema = (
            an_object(key, **{key: inner}) if is_member else {"type": "object", "allOf": [inner]}
        )
        try:
            table = compile_structural_tag(make_call_tag(style, schema), byte_vocabulary, options)
        except (UnsatisfiableError, BoundsError, UnsupportedError, BudgetError):
            return
        counts["compiled"] += 1
        check_random_outputs(style, schema, table, byte_vocabulary, 2)

    check_schema()
    assert counts["compiled"] >= 100
