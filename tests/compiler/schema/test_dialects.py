"""Schemas in the dialects of OpenAPI, tool APIs and Pydantic."""

import json
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, TypeAdapter

from fsmcompile import CompileError, Options, SchemaWarning, compile_json_schema, schema_automaton
from tests.support.walks import accepts_tokens, sample_texts

DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
TEXT = {"type": "string"}
NULLABLE = TEXT | {"nullable": True}


def make_ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def make_pet_schema(tag=TEXT, inherited=False, union="oneOf", **discriminator):
    stated = {"discriminator": {"propertyName": "kind", **discriminator}}
    pet = {"type": "object", "properties": {"kind": tag}} | (stated if inherited else {})
    schemas = {
        "Pet": pet,
        "Cat": {"allOf": [make_ref("Pet"), {"properties": {"lives": {"type": "integer"}}}]},
        "Dog": {"allOf": [make_ref("Pet"), {"properties": {"bark": TEXT}}]},
    }
    root = {union: [make_ref("Cat"), make_ref("Dog")], "components": {"schemas": schemas}}
    return root if inherited else root | stated


PETS = (
    [{"kind": "Cat", "lives": 9}, {"kind": "Dog", "bark": "woof"}, {"kind": "Dog"}],
    [{"lives": 9}, {"kind": "Pet"}, {"kind": "Cat", "lives": "x"}, {"kind": "Dog", "bark": 1}],
)
# The schema, the options, accepted values and rejected values.
READINGS = {
    "nullable": (NULLABLE, {}, [None, ""], [1]),
    "nullable enum": (NULLABLE | {"enum": ["a"]}, {}, [None, "a"], ["b"]),
    "nullable reference": (
        {"allOf": [{"$ref": "#/$defs/a"}], "nullable": True, "$defs": {"a": TEXT}},
        {},
        [None, ""],
        [1],
    ),
    "nullable false": (TEXT | {"nullable": False}, {}, [""], [None]),
    "nullable switched off": (NULLABLE, {"nullable": False}, [""], [None]),
    "nullable in a stated draft": (DRAFT_7 | NULLABLE, {}, [""], [None]),
    "nullable switched on": (DRAFT_7 | NULLABLE, {"nullable": True}, ["", None], [1]),
    "capitals": ({"type": "ARRAY", "items": {"type": "NUMBER"}}, {}, [[1.5]], [["a"], {}]),
    "Python's names": ({"type": ["int", "str", "None"]}, {}, [1, "a", None], [1.5, True]),
    "YAML's null": ({"type": ["bool", None]}, {}, [True, None], [1]),
    "any type": ({"type": "any"}, {}, [1, [], {"a": None}], []),
    "required flags": (
        {
            "type": "dict",
            "properties": {"a": {"required": True}, "b": {"required": False}, "c": {}},
            "required": ["c"],
        },
        {},
        [{"a": 1, "c": 1}, {"a": 1, "b": 1, "c": 1}],
        [{"a": 1}, {"c": 1}],
    ),
    "null for unset": (
        {"type": "object", "properties": {"a": TEXT | {"enum": None}}, "required": None},
        {},
        [{}, {"a": "x"}],
        [{"a": None}],
    ),
    "const null": ({"const": None}, {}, [None], [1]),
    "uint8": ({"type": "integer", "format": "uint8"}, {}, [0, 255], [-1, 256, 300]),
    "int16": ({"type": "integer", "format": "int16"}, {}, [-32768, 32767], [-32769, 32768]),
    "implicit tags": (make_pet_schema(), {}, *PETS),
    "tags of anyOf": (make_pet_schema(union="anyOf"), {}, *PETS),
    "tags from a base": (make_pet_schema(inherited=True), {}, *PETS),
    "tags listed in a base": (make_pet_schema(tag={"enum": ["Cat", "Dog"]}), {}, *PETS),
    "mapped tags": (
        make_pet_schema(mapping={"cat": "#/components/schemas/Cat", "kitten": "Cat"}),
        {},
        [{"kind": "cat", "lives": 9}, {"kind": "kitten"}, {"kind": "Dog"}],
        [{"kind": "Cat"}, {"kind": "kitten", "lives": "x"}],
    ),
}


@pytest.mark.parametrize("name", READINGS)
def test_reading(name, byte_vocabulary):
    schema, options, accepted, rejected = READINGS[name]
    table = compile_json_schema(schema, byte_vocabulary, Options(**options))
    for values, expected in ((accepted, True), (rejected, False)):
        for value in values:
            assert accepts_tokens(table, json.dumps(value).encode()) == expected, value


@pytest.mark.parametrize("tags", [("card", "bank", "cash"), (1, 2, 3)])
def test_pydantic_accepts_whatever_its_tagged_union_generates(tags, byte_vocabulary):
    class Card(BaseModel):
        kind: Literal[tags[0], tags[2]] = tags[0]
        number: int

    class Bank(BaseModel):
        kind: Literal[tags[1]] = tags[1]
        iban: bool

    adapter = TypeAdapter(Annotated[Card | Bank, Field(discriminator="kind")])
    table = compile_json_schema(adapter.json_schema(), byte_vocabulary)
    assert not accepts_tokens(table, b'{"iban":true}')
    payments = [
        adapter.validate_json(text) for text in sample_texts(table, byte_vocabulary, 60, slack=15)
    ]
    assert {payment.kind for payment in payments} == set(tags)


def test_each_dialect_form_is_reported():
    schema = make_pet_schema(
        tag={"type": "STRING", "required": True, "nullable": True, "enum": None}
    )
    narrowings = schema_automaton(schema).source.narrowings
    reported = {
        narrowing.pointer.rpartition("/")[2]
        for narrowing in narrowings
        if narrowing.kind == "dialect"
    }
    assert reported == {"type", "required", "nullable", "enum", "discriminator"}


@pytest.mark.parametrize("schema", [DRAFT_7 | {"type": "STRING"}, {"type": None}, {"type": "text"}])
def test_an_unclear_type_is_refused(schema):
    with pytest.raises(CompileError, match="#/type: type must be one or a list of"):
        schema_automaton(schema)


def test_a_misspelt_keyword_warns():
    with pytest.warns(SchemaWarning, match=r"#/maxlength: .* did you mean maxLength"):
        schema_automaton(TEXT | {"maxlength": 3})


def test_a_misspelt_unenforced_keyword_is_refused():
    with pytest.raises(CompileError, match=r"'uniqueitems'.*did you mean uniqueItems"):
        Options(unenforced=["uniqueitems"])
