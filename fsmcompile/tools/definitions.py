"""Parse tool definitions: the formats of both OpenAI APIs, Anthropic and MCP, and Python classes.

Every key that could constrain a call is either applied or rejected; none is silently ignored.
"""

from dataclasses import dataclass, field
from typing import Any

from fsmcompile.errors import CompileError, UnsupportedError
from fsmcompile.schema.parse.dialects import KEYWORDS
from fsmcompile.schema.parse.document import join_pointer, read_document
from fsmcompile.schema.parse.vendors import standardize_schema
from fsmcompile.schema.pydantic.models import build_model_schema
from fsmcompile.schema.report import Report

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
# Keys that do not constrain a call. In a tool without a schema, any other key may be a misnamed
# schema.
_DESCRIPTIVE_KEYS = {
    *("type", "name", "title", "description", "strict", "annotations", "icons", "_meta"),
    *("outputSchema", "output_schema", "cache_control", "defer_loading"),
}
# Sibling keys of "tools" that constrain the reply, or indicate that the list is incomplete.
_LIST_MODIFIERS = ("tool_choice", "parallel_tool_calls", "response_format", "nextCursor")
# If a schema has only these keywords and `properties` is empty, the tool takes no arguments.
_NO_ARGUMENT_KEYWORDS = {"type", "properties", "required"}


@dataclass(frozen=True)
class Tool:
    """A function that a model may call.

    Attributes:
        parameters: the JSON Schema of its arguments.
        pointer: the JSON pointer of the tool in the input of `read_tools`.
        parameters_pointer: the JSON pointer of its schema in that input.
    """

    name: str
    parameters: dict[str, Any]
    description: str = ""
    pointer: str = field(default="", compare=False)
    parameters_pointer: str = field(default="", compare=False)


def has_tools(value: object) -> bool:
    """Return whether the JSON `value` is one or more tool definitions rather than a schema."""
    if not isinstance(value, dict):
        return isinstance(value, list | tuple)
    if value.get("type") in ("function", "custom"):
        return True
    is_tool = "function" in value or ("name" in value and not value.keys().isdisjoint(_SCHEMA_KEYS))
    is_schema = not value.keys().isdisjoint(("type", "properties", "$ref"))
    return not is_schema and (is_tool or isinstance(value.get("tools"), list))


def read_tools(tools: object) -> list[Tool]:
    """Parse `tools`: a list, `{"tools": [...]}` or a single tool, as a value or as JSON text.

    A tool is a dict, an SDK object that has `model_dump`, a `Tool`, or a class that Pydantic can
    validate, whose fields are the arguments. The `pointer` of a `CompileError` is relative to
    `tools`.
    """
    definitions = read_document(tools)[1] if isinstance(tools, str) else _dump_sdk_object(tools)
    pointer = ""
    if isinstance(definitions, dict) and "tools" in definitions:
        for key in _LIST_MODIFIERS:
            if definitions.get(key) is not None:
                cause = f"{key} is a sibling of the tools list, where it has no effect"
                raise CompileError(cause, pointer=f"/{key}", remedy="pass only the list, #/tools")
        definitions, pointer = definitions["tools"], "/tools"
    if isinstance(definitions, list | tuple):
        items = {f"{pointer}/{index}": item for index, item in enumerate(definitions)}
    else:
        items = {pointer: definitions}

    tools_by_name: dict[str, Tool] = {}
    report = Report()
    for pointer, item in items.items():
        try:
            tool = _read_tool(_dump_sdk_object(item), pointer)
        except CompileError as error:
            report.record_error(error.replace(pointer=error.pointer or pointer))
            continue
        if tools_by_name.setdefault(tool.name, tool) is not tool:
            cause = f"two tools are named {tool.name!r}"
            report.record_error(CompileError(cause, pointer=f"{tool.pointer}/name"))
    report.raise_errors()
    return list(tools_by_name.values())


def _dump_sdk_object(value: Any) -> Any:
    is_sdk_object = hasattr(value, "model_dump") and not isinstance(value, type)
    return value.model_dump(by_alias=True, exclude_none=True) if is_sdk_object else value


def _read_tool(item: object, pointer: str) -> Tool:
    if isinstance(item, Tool):
        return item
    if isinstance(item, type):
        schema = build_model_schema(item)
        description = schema.get("description", "")
        return Tool(item.__name__, _read_parameters(schema, pointer), description, pointer, pointer)
    if not isinstance(item, dict):
        raise CompileError("a tool must be an object with a name", pointer=pointer)
    # Anthropic calls a function "custom". OpenAI's custom tools take free text, and have no schema.
    kind = item.get("type") or "function"
    if kind != "function" and not (kind == "custom" and "input_schema" in item):
        cause = f"only function tools have a schema, not {kind!r}"
        raise UnsupportedError(cause, pointer=f"{pointer}/type")

    # (key, value, pointer) triples. Members of `function` and its siblings are equivalent.
    members = [(key, value, join_pointer(pointer, key)) for key, value in item.items()]
    if isinstance(item.get("function"), dict):
        pointer += "/function"
        members = [member for member in members if member[0] != "function"]
        members += [
            (key, value, join_pointer(pointer, key)) for key, value in item["function"].items()
        ]
    members = [member for member in members if member[1] is not None]
    name, _ = _get_unique_member(members, ("name",))
    if not isinstance(name, str) or not name:
        raise CompileError("a tool must be an object with a name", pointer=pointer)
    schema, schema_pointer = _get_unique_member(members, _SCHEMA_KEYS)
    for key, _, key_pointer in members:
        if key in KEYWORDS and key != "type":
            cause = f"{key} is outside the tool's parameters, where it has no effect"
            raise CompileError(
                cause, pointer=key_pointer, remedy="move it into the parameters schema"
            )
        if schema is None and key not in _DESCRIPTIVE_KEYS:
            remedy = 'give the schema of its arguments as "parameters"'
            cause = f"the tool has {key!r}, but no parameters"
            raise CompileError(cause, pointer=pointer, remedy=remedy)
    if isinstance(schema, type):
        schema = build_model_schema(schema)
    description = next((str(value) for key, value, _ in members if key == "description"), "")
    parameters = _read_parameters(schema, schema_pointer)
    return Tool(name, parameters, description, pointer, schema_pointer or pointer)


def _get_unique_member(
    members: list[tuple[str, Any, str]], keys: tuple[str, ...]
) -> tuple[Any, str]:
    """Return the value and pointer of the first of `members` with a key in `keys`, or (None, "").

    Raises:
        CompileError: two such members have different values.
    """
    matches = [(value, pointer) for key, value, pointer in members if key in keys]
    for value, pointer in matches[1:]:
        if value != matches[0][0]:
            cause = f"this value conflicts with the tool's {matches[0][1].rpartition('/')[2]}"
            raise CompileError(cause, pointer=pointer, remedy="keep one of them")
    return matches[0] if matches else (None, "")


def _read_parameters(schema: object, pointer: str) -> dict[str, Any]:
    if schema is None:
        return {"type": "object", "additionalProperties": False}
    types = None
    if isinstance(schema, dict):
        types = standardize_schema(schema, pointer, Report()).get("type", "object")
    if "object" not in (types if isinstance(types, list) else [types]):
        raise CompileError("parameters must be the schema of an object", pointer=pointer)
    parameters: dict[str, Any] = read_document(schema)[1]
    if (
        parameters.keys() & KEYWORDS.keys() <= _NO_ARGUMENT_KEYWORDS
        and parameters.get("properties") == {}
        and not parameters.get("required")
    ):
        parameters["additionalProperties"] = False
    return parameters
