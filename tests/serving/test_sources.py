"""Sources with the same canonical digest must compile to the same language."""

import json
import random
import re
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from openai.lib._pydantic import to_strict_json_schema
from pydantic import BaseModel, Field

from fsmcompile import CompileError, compile_json_schema, compile_regex, schema_automaton
from fsmcompile.inspection import BYTE_VOCABULARY
from fsmserve.sources import RequestSource

A, B = ({"properties": {key: {"type": "null"}}, "required": [key]} for key in "ab")
BOTH = {"properties": A["properties"] | B["properties"], "required": ["a", "b"]}


def compute_schema_digest(schema):
    return RequestSource("json_schema", json.dumps(schema)).compute_canonical_digest()


def make_tag(format):
    return {"type": "structural_tag", "format": format}


def close_schema(schema):
    return json.loads(RequestSource("json_schema", json.dumps(schema)).close_objects().text)


def test_spacing_prose_and_the_order_of_keywords_do_not_count():
    text = (Path(__file__).parents[2] / "examples" / "invoice.json").read_text()
    schema = json.loads(text)
    reworded = {"description": "Another.", **dict(reversed(schema.items())), "title": "Bill"}
    assert (
        RequestSource("json_schema", text).compute_canonical_digest()
        == compute_schema_digest(schema)
        == compute_schema_digest(reworded)
    )


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (BOTH, BOTH | {"properties": B["properties"] | A["properties"]}),
        ({**A, "allOf": [B]}, {"allOf": [B], **A}),
        ({"required": ["a", "b"]}, {"required": ["b", "a"]}),
        ({"properties": {"title": {}}}, {"properties": {}}),
        ({"const": {"title": "a"}}, {"const": {"title": "b"}}),
        ({"enum": [{"a": 1, "b": 2}]}, {"enum": [{"b": 2, "a": 1}]}),
        ({"const": 1}, {"const": True}),
        ({"enum": ["a", 1]}, {"enum": ["a", 1], "type": "string"}),
        ({"$ref": "#/default", "default": A}, {"$ref": "#/default", "default": B}),
        (A, A | {"additionalProperties": False}),
    ],
)
def test_what_may_change_the_language_counts(one, other):
    assert compute_schema_digest(one) != compute_schema_digest(other)
    tags = (
        json.dumps(make_tag({"type": "json_schema", "json_schema": schema}))
        for schema in (one, other)
    )
    assert (
        len({RequestSource("structural_tag", tag).compute_canonical_digest() for tag in tags}) == 2
    )


def test_an_envelope_and_the_form_of_a_tag_do_not_count():
    assert compute_schema_digest(
        {"type": "json_schema", "json_schema": {"name": "a", "schema": A}}
    ) == compute_schema_digest(A)
    call = {"begin": "<a>", "end": "</a>"}
    legacy_tag = {"type": "structural_tag", "triggers": ["<"], "structures": [call | {"schema": A}]}
    content = {"type": "json_schema", "json_schema": A | {"title": "A"}, "style": "json"}
    tags = [{"type": "tag", "content": content, **call}]
    current_tag = make_tag({"type": "triggered_tags", "tags": tags, "triggers": ["<"]})
    assert (
        len(
            {
                RequestSource("structural_tag", json.dumps(tag)).compute_canonical_digest()
                for tag in (legacy_tag, current_tag)
            }
        )
        == 1
    )


def test_kinds_differ():
    assert (
        len(
            {
                RequestSource(kind, "true").compute_canonical_digest()
                for kind in ("regex", "json_schema", "artifact")
            }
        )
        == 3
    )


class City(BaseModel):
    name: str = Field(description="Where it is.")


class Trip(BaseModel):
    """A trip."""

    days: int = Field(ge=1)
    pace: Literal["slow", "fast"]
    stops: list[City]
    home: City | None


def test_a_built_model_serves_what_the_sdk_sends_for_it():
    built = RequestSource("json_schema", schema_automaton(Trip).source.text)
    assert built.close_objects().compute_canonical_digest() == compute_schema_digest(
        to_strict_json_schema(Trip)
    )


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [A, B]},
        {"anyOf": [A, B]},
        {"not": A},
        A | {"required": ["a", "b"]},
        A | {"minProperties": 2},
        A | {"$ref": "#/$defs/b", "$defs": {"b": B}},
        {"$ref": "#/$defs/a", "required": ["b"], "$defs": {"a": A}},
        {"properties": {}},
    ],
)
def test_an_object_is_not_closed_where_that_would_change_the_language(schema):
    assert close_schema(schema) == schema


def make_random_schema(rng, depth):
    if not depth:
        return rng.choice([{"type": "null"}, {"const": 1}, {"$ref": "#/$defs/a"}])
    keys = rng.sample("abc", 2)
    makers = {
        "properties": lambda: {key: make_random_schema(rng, depth - 1) for key in keys},
        "required": lambda: rng.sample(rng.choice([keys, "abc"]), rng.randint(1, 2)),
        "additionalProperties": lambda: False,
        "maxProperties": lambda: 2,
        "allOf": lambda: [make_random_schema(rng, depth - 1)],
        "anyOf": lambda: [make_random_schema(rng, depth - 1), make_random_schema(rng, 0)],
    }
    chosen = {"properties", "required", *rng.sample(list(makers), rng.randint(0, 1))}
    return {"type": "object", **{keyword: makers[keyword]() for keyword in sorted(chosen)}}


def shuffle_keywords(rng, schema):
    def shuffle_pairs(pairs):
        return dict(rng.sample(pairs, len(pairs)) if "type" in dict(pairs) else pairs)

    return json.loads(json.dumps(schema), object_pairs_hook=shuffle_pairs)


def test_schemas_with_the_same_digest_have_the_same_language():
    rng, compared_count = random.Random(0), 0
    for _ in range(60):
        schema = make_random_schema(rng, rng.randint(1, 2)) | {
            "$defs": {"a": A | {"type": "object"}}
        }
        others = [
            other
            for other in [shuffle_keywords(rng, schema)]
            if compute_schema_digest(other) == compute_schema_digest(schema)
        ]
        try:
            table = compile_json_schema(schema, BYTE_VOCABULARY)
        except CompileError:
            continue
        for other in [*others, close_schema(schema)]:
            assert has_same_masks(table, compile_json_schema(other, BYTE_VOCABULARY), rng), (
                schema,
                other,
            )
            compared_count += json.dumps(other) != json.dumps(schema)
    assert compared_count > 30


def has_same_masks(table, other, rng):
    """Return whether two tables have the same masks along eight random outputs."""
    for _ in range(8):
        states = table.start, other.start
        for budget in range(table.min_tokens + 40, 0, -1):
            if not np.array_equal(table.allowed_tokens(states[0]), other.allowed_tokens(states[1])):
                return False
            tokens = table.allowed_tokens(states[0], budget)
            token = rng.choice([token for token in tokens if token > ord(" ")] or tokens)
            states = table.advance(states[0], token), other.advance(states[1], token)
    return True


def test_choices_are_literal():
    choices = ["a.b", "", "x|y", "é (1)\n", "\\d"]
    regex = RequestSource.from_choices(choices).text
    assert all(re.fullmatch(regex, choice) for choice in choices) and not re.fullmatch(regex, "axb")
    assert compile_regex(regex, BYTE_VOCABULARY).min_tokens == 1
    with pytest.raises(CompileError):
        compile_regex(RequestSource.from_choices([]).text, BYTE_VOCABULARY)
