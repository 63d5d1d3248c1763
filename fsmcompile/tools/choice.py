"""Parse a `tool_choice` in the format of either OpenAI API or of the Anthropic API."""

from difflib import get_close_matches
from typing import Literal, NamedTuple

from fsmcompile.errors import CompileError
from fsmcompile.tools.definitions import Tool

ToolChoiceMode = Literal["auto", "required", "named"]


class ToolChoice(NamedTuple):
    """A normalized `tool_choice`.

    Attributes:
        mode: whether calls are optional ("auto"), "required", or one call of a "named" tool.
        tools: the tools that may be called. If it is empty, `mode` is "auto".
        parallel: whether a reply may contain more than one call.
    """

    mode: ToolChoiceMode
    tools: list[Tool]
    parallel: bool


def read_tool_choice(choice: object, tools: list[Tool], parallel: bool) -> ToolChoice:
    """Normalize `choice` for `tools`. It can override `parallel` to allow only one call."""
    match choice:
        case {"disable_parallel_tool_use": True}:
            parallel = False
    mode: ToolChoiceMode
    match choice:
        case None | "auto" | {"type": "auto"}:
            mode = "auto"
        case "required" | "any" | {"type": "required" | "any"}:
            mode = "required"
        case "none" | {"type": "none"}:
            mode, tools = "auto", []
        case {
            "allowed_tools": {"mode": "auto" | "required" as declared_mode, "tools": list(allowed)}
        } | {
            "mode": "auto" | "required" as declared_mode,
            "tools": list(allowed),
        }:
            names = {_find_named_tool(entry, tools).name for entry in allowed}
            mode, tools = declared_mode, [tool for tool in tools if tool.name in names]
        case _:
            mode, tools, parallel = "named", [_find_named_tool(choice, tools)], False
    if mode == "required" and not tools:
        raise CompileError("tool_choice requires a call, but there is no tool to call")
    return ToolChoice(mode, tools, parallel)


def _find_named_tool(choice: object, tools: list[Tool]) -> Tool:
    remedy = 'use "auto", "required", "none" or the name of a tool'
    match choice:
        case str(name) | {"function": {"name": str(name)}} | {"name": str(name)}:
            by_name = {tool.name: tool for tool in tools}
            if name in by_name:
                return by_name[name]
            if suggestions := get_close_matches(name, [*by_name, "auto", "required", "none"], n=1):
                remedy = f"did you mean {suggestions[0]}?"
            raise CompileError(f"tool_choice names {name!r}, which is not a tool", remedy=remedy)
    raise CompileError(f"{choice!r} is not a tool_choice", remedy=remedy)
