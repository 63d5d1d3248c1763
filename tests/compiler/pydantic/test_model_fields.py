"""Keys, defaults and tags: a table allows a document only if each field finds a valid value."""

import json
from collections.abc import Sequence
from typing import Literal, NamedTuple

import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, Field, TypeAdapter, create_model
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypeAliasType, TypedDict

from fsmcompile import compile_json_schema
from tests.compiler.pydantic.test_models import constrain_type, is_valid_in_pydantic
from tests.support.walks import accepts_bytes


def make_model(config=None, **fields):
    return create_model("Model", __config__=config, **fields)


def make_aliased_field(*paths, default=...):
    return Field(default, validation_alias=AliasChoices(*paths))


def make_tagged_union(tags, config=None, **field):
    one, other = (make_model(config, kind=(Literal[tag], Field(**field))) for tag in tags)
    return constrain_type(one | other, discriminator="kind")


class Extras(BaseModel, extra="allow"):
    __pydantic_extra__: dict[constrain_type(str, max_length=1), int]
    long: int


class Pair(NamedTuple):
    first: int
    second: int = Field("x", validate_default=True)


class Note(TypedDict):
    text: str


Tree = TypeAliasType("Tree", "str | list[Tree]")
SHORT = {"str_max_length": 1}
BY_NAME = {"populate_by_name": True, "extra": "allow"}
CHECKED = {"validate_default": True}

# For each type: documents that must be allowed, then documents that Pydantic rejects.
CASES = {
    "name among extras": (
        make_model(BY_NAME, user_id=(int, Field(0, alias="userId"))),
        [{"userId": 1, "other": "x"}, {}],
        [{"user_id": "x"}],
    ),
    "skipped field among extras": (
        make_model({"extra": "allow"}, hidden=(SkipJsonSchema[int], 0)),
        [{"other": "x"}],
        [{"hidden": "x"}],
    ),
    "fallback on another field": (
        make_model(a=(str | int, ...), b=(int, make_aliased_field("b", "a", default=0))),
        [{"a": "x", "b": 1}, {"a": 1}],
        [{"a": "x"}],
    ),
    "path into another field": (
        make_model(a=(list[str | int], ...), b=(int, make_aliased_field(AliasPath("a", 1), "b"))),
        [{"a": ["x"], "b": 1}, {"a": ["x", 2], "b": 1}],
        [{"a": [1, "x"], "b": 1}],
    ),
    "path that leaves an extra key": (
        make_model(
            {"extra": "forbid"},
            a=(list[int], ...),
            b=(int, make_aliased_field(AliasPath("a", 1), "b")),
        ),
        [{"a": [1], "b": 1}],
        [{"a": [1, 2], "b": 1}],
    ),
    "shared alias": (
        make_model(a=(int, Field(alias="x")), b=(float, Field(1, alias="x", gt=0))),
        [{"x": 1}],
        [{"x": 1.5}, {"x": 0}, {}],
    ),
    "keys of extras": (Extras, [{"long": 1, "a": 1}], [{"long": 1, "ab": 1}]),
    "invalid default": (make_model(CHECKED, a=(int, None)), [{"a": 1}], [{}]),
    "default invalid in JSON": (make_model(CHECKED, a=(Sequence, "x")), [{"a": []}], [{}]),
    "valid default": (make_model(CHECKED, a=(int, "1")), [{}], [{"a": None}]),
    "unchecked default": (make_model(a=(int, None)), [{}], [{"a": None}]),
    "invalid factory": (
        make_model(a=(list[int], Field(default_factory=list, min_length=1, validate_default=True))),
        [{"a": [1]}],
        [{}],
    ),
    "settings reach a shared type": (
        make_model(SHORT, a=(Tree, ...), b=(Tree, "")),
        [{"a": ["x", ["y"]]}],
        [{"a": ["x", ["yz"]]}],
    ),
    "settings reach a shared class": (
        make_model(SHORT, a=(Note, ...), b=(Note, None)),
        [{"a": {"text": "x"}}],
        [{"a": {"text": "xy"}}],
    ),
    "invalid last item": (Pair, [[1, 2]], [[1]]),
    "serialization mode": (
        make_model(
            {"json_schema_mode_override": "serialization"}, a=(int, Field(validation_alias="A"))
        ),
        [{"A": 1}],
        [{"a": 1}],
    ),
    "tag's name among extras": (
        make_tagged_union("ab", {"extra": "allow"}, alias="Kind"),
        [{"Kind": "a", "other": 1}],
        [{"Kind": "a", "kind": "b"}],
    ),
    "tag by name": (
        make_tagged_union(
            "ab", {"validate_by_name": True, "validate_by_alias": False}, alias="Kind"
        ),
        [{"kind": "b"}],
        [{"Kind": "b"}],
    ),
    "tags that print alike": (
        make_tagged_union([1, "1"]),
        [{"kind": 1}, {"kind": "1"}],
        [{"kind": 2}],
    ),
    "field named as a keyword": (
        make_model(type=(int, ...), schema_ref=(int, 0)) | dict[str, bool],
        [{"type": 1}],
        [{"type": "x"}],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_examples(byte_vocabulary, name):
    kind, valid, invalid = CASES[name]
    table, adapter = compile_json_schema(kind, byte_vocabulary), TypeAdapter(kind)
    assert [
        document for document in valid + invalid if accepts_bytes(table, json.dumps(document))
    ] == valid
    assert [
        document for document in valid + invalid if is_valid_in_pydantic(adapter, document)
    ] == valid


def test_a_model_without_fields_is_an_empty_object(byte_vocabulary):
    table = compile_json_schema(make_model(), byte_vocabulary)
    assert [text for text in ("{}", '{"a":1}') if accepts_bytes(table, text)] == ["{}"]
