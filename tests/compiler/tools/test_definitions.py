"""Tools in each published form, and the schema of one call."""

import itertools
import json

import pytest
from pydantic import BaseModel, Field

from fsmcompile import CompileError, compile_json_schema, read_tools, tools_schema
from fsmcompile.tools import Tool
from tests.support.walks import accepts_bytes

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL_FIELDS = {"name": "weather", "description": "Today's."}


class McpTool(BaseModel):
    """A tool as an SDK represents it."""

    name: str
    description: str
    title: str | None = None
    input_schema: dict = Field(alias="inputSchema")


@pytest.mark.parametrize(
    "published",
    [
        {"type": "function", "function": {**TOOL_FIELDS, "parameters": CITY, "strict": False}},
        {"type": "function", "function": TOOL_FIELDS, "parameters": CITY},
        {"type": "function", **TOOL_FIELDS, "parameters": CITY, "strict": True},
        {**TOOL_FIELDS, "parameters": CITY},
        {**TOOL_FIELDS, "input_schema": CITY, "cache_control": {"type": "ephemeral"}},
        {"type": "custom", **TOOL_FIELDS, "input_schema": CITY},
        {**TOOL_FIELDS, "inputSchema": CITY, "outputSchema": {"type": "object"}, "annotations": {}},
        McpTool(**TOOL_FIELDS, inputSchema=CITY),
        Tool("weather", CITY, "Today's."),
    ],
)
def test_every_form_is_the_same_tool(published):
    collections = [published, [published], (published,), {"tools": [published], "nextCursor": None}]
    if isinstance(published, dict):
        collections += map(json.dumps, collections.copy())
    for tools in collections:
        assert read_tools(tools) == [Tool("weather", CITY, "Today's.")]


def test_a_class_is_a_tool_or_its_parameters(byte_vocabulary):
    class Order(BaseModel):
        """Buy some."""

        count: int = Field(gt=0)

    tools = [Order, {"name": "buy", "parameters": Order}]
    assert read_tools(Order)[0].description == "Buy some."
    table = compile_json_schema(tools_schema(tools), byte_vocabulary)
    for name, count in itertools.product(["Order", "buy", "sell"], [0, 1]):
        call = json.dumps({"name": name, "arguments": {"count": count}})
        assert accepts_bytes(table, call) == (name != "sell" and count == 1)


def test_the_type_of_the_parameters_may_be_a_vendors(byte_vocabulary):
    schema = tools_schema({"name": "a", "parameters": CITY | {"type": "OBJECT"}})
    table = compile_json_schema(schema, byte_vocabulary)
    assert accepts_bytes(table, '{"name": "a", "arguments": {"city": ""}}')
    assert not accepts_bytes(table, '{"name": "a", "arguments": {}}')


def make_tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def make_referencing_parameters(value, **keywords):
    """Return parameters whose `x` is `value`, through a `$ref` that is the same in every tool."""
    x = {"properties": {"x": {"$ref": "#/definitions/X"}}, "required": ["x"]}
    return {"definitions": {"X": {"enum": [value]}, "Root": x}, **x, **keywords}


def test_each_tool_keeps_its_own_references(byte_vocabulary):
    draft = "http://json-schema.org/draft-0{}/schema#".format
    variants = [
        {"type": "object"},
        {"$id": "https://example.com/tool"},
        {"$schema": draft(4)},
        {"$schema": draft(7), "$ref": "#/definitions/Root", "maxProperties": 0},
    ]
    tools = [
        make_tool(f"t{index}", make_referencing_parameters(index, **keywords))
        for index, keywords in enumerate(variants)
    ]
    tools += [{"name": "ping"}, make_tool("chain", {"properties": {"next": {"$ref": "#"}}})]
    before = json.dumps(tools)
    table = compile_json_schema(tools_schema(tools), byte_vocabulary)
    assert json.dumps(tools) == before

    def is_call_accepted(name, arguments):
        return accepts_bytes(table, json.dumps({"name": name, "arguments": arguments}))

    for index, value in itertools.product(range(len(variants)), repeat=2):
        assert is_call_accepted(f"t{index}", {"x": value}) == (index == value)
    assert is_call_accepted("ping", {})
    assert is_call_accepted("chain", {"next": {"next": {}}})
    assert not any(
        [
            is_call_accepted("ping", {"x": 0}),
            is_call_accepted("chain", 1),
            is_call_accepted("other", {}),
        ]
    )


@pytest.mark.parametrize(
    ("tools", "pointer"),
    [
        ([], ""),
        ({"tools": [{"name": "a"}], "nextCursor": "2"}, "/nextCursor"),
        ({"tools": [{"name": "a"}], "tool_choice": "none"}, "/tool_choice"),
        ({"tools": [{"name": "a", "parameters": CITY, "required": []}]}, "/tools/0/required"),
        ([{**make_tool("a", CITY), "parameters": {}}], "/0/function/parameters"),
        ([{"name": "a", "parameters": CITY, "inputSchema": {}}], "/0/inputSchema"),
        ([{"type": "custom", "name": "a"}], "/0/type"),
        (["a"], "/0"),
        ([{"type": "web_search"}], "/0/type"),
        ([{"function": {"parameters": {}}}], "/0/function"),
        ([{"name": "a"}, make_tool("a", {})], "/1/function/name"),
        ([{"name": "a", "arguments": {}}], "/0"),
        ([make_tool("a", {"type": "string"})], "/0/function/parameters"),
        (
            [
                make_tool(str(index), make_referencing_parameters(index, **{"$id": "x"}))
                for index in (0, 1)
            ],
            "/1/function/parameters",
        ),
    ],
)
def test_a_bad_tool_is_rejected_with_its_pointer(tools, pointer):
    with pytest.raises(CompileError) as caught:
        tools_schema(tools)
    assert caught.value.pointer == pointer
