"""The JSON Schema of one call to any of several tools.

Each tool's parameters become a separate schema resource. Its references and its draft therefore
keep their meaning, regardless of the names that other tools define.
"""

from typing import Any

from fsmcompile.errors import CompileError
from fsmcompile.schema.parse.resources import make_resource, register_identifiers
from fsmcompile.tools.definitions import Tool, read_tools


def tools_schema(tools: object) -> dict[str, Any]:
    """Return the schema of `{"name": ..., "arguments": {...}}` for any one of `tools`.

    `tools` is any input of `read_tools`. The `pointer` of a `CompileError` is relative to `tools`.
    """
    if not (definitions := read_tools(tools)):
        raise CompileError("tools must be a list of at least one tool", pointer="")
    calls = []
    resources: dict[str, Any] = {}
    for index, tool in enumerate(definitions):
        arguments = make_resource(tool.parameters, f"tool-{index}")
        register_identifiers(arguments, resources, tool.parameters_pointer)
        if arguments.get("type") != "object":
            arguments = {"type": "object", "allOf": [arguments]}
        call = {
            "type": "object",
            "properties": {"name": {"const": tool.name}, "arguments": arguments},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        calls.append(call)
    return {"anyOf": calls}


def map_call_pointers(tools: list[Tool]) -> dict[str, str]:
    """Return a map from pointers in `tools_schema(tools)` to pointers in the tool definitions."""
    pointers: dict[str, str] = {}
    for index, tool in enumerate(tools):
        call, arguments = f"/anyOf/{index}", f"/anyOf/{index}/properties/arguments"
        pointers |= {call: tool.pointer, arguments: tool.parameters_pointer}
        if tool.parameters.get("type") != "object":
            pointers[f"{arguments}/allOf/0"] = tool.parameters_pointer
    return pointers
