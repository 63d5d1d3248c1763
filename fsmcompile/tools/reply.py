"""Build the structural tag of a complete reply: the model's reasoning, text and tool calls."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any, Literal, get_args

from fsmcompile.errors import CompileError
from fsmcompile.schema.parse.resources import wrap_root_reference
from fsmcompile.tools.choice import ToolChoice, read_tool_choice
from fsmcompile.tools.definitions import Tool, read_tools
from fsmcompile.tools.families import (
    FAMILIES,
    INDEX_PLACEHOLDER,
    NAME_PLACEHOLDER,
    BlockFamily,
    CallSyntax,
    InlineFamily,
    MessageFamily,
    ReasoningSyntax,
    SectionSyntax,
)

ReasoningMode = Literal["auto", "enabled", "disabled"]
Format = dict[str, Any]

# A tool name is emitted unescaped, in quotes or inside a marker, so these characters would
# terminate it early.
_FORBIDDEN_IN_NAME = re.compile(r'["\\<>\x00-\x1f]')


def reply_tag(
    tools: object,
    *,
    family: str,
    tool_choice: object = "auto",
    reasoning: ReasoningMode | bool = "auto",
    parallel_calls: bool = True,
) -> dict[str, Any]:
    """Return the structural tag of a reply that may call `tools`, in XGrammar's format.

    Args:
        tools: any input of `read_tools`.
        family: a key of `FAMILIES`, such as "qwen_3".
        tool_choice: "auto", "required", "none", a tool's name, or the equivalent API object.
        reasoning: "enabled" or True if the reply starts with a reasoning block, which in most
            families the prompt has opened. "disabled" or False if it has none. "auto" lets the
            model open one.
        parallel_calls: whether a reply may contain more than one call.
    """
    if family not in FAMILIES:
        suggestions = get_close_matches(str(family).lower(), FAMILIES, n=1)
        remedy = (
            f"did you mean {suggestions[0]}?"
            if suggestions
            else f"the families are {', '.join(FAMILIES)}"
        )
        raise CompileError(f"{family!r} is not a known model family", remedy=remedy)
    if isinstance(reasoning, bool):
        reasoning = "enabled" if reasoning else "disabled"
    if reasoning not in get_args(ReasoningMode):
        raise CompileError(f'reasoning must be "auto", "enabled" or "disabled", not {reasoning!r}')
    choice = read_tool_choice(tool_choice, read_tools(tools), parallel_calls)
    layout = FAMILIES[family]
    calls = [
        _build_call(tool, begin, layout.call)
        for tool in choice.tools
        for begin in layout.call.begins
    ]
    match layout:
        case InlineFamily():
            parts = [
                *_build_reasoning(layout.reasoning, reasoning),
                *_build_inline_reply(layout, calls, choice),
            ]
        case BlockFamily():
            parts = _build_block_reply(layout, calls, choice, reasoning)
        case MessageFamily():
            parts = _build_message_reply(layout, calls, choice, reasoning)
    return {"type": "structural_tag", "format": _make_sequence(parts)}


def map_reply_pointers(tag: dict[str, Any], tools: Sequence[Tool], family: str) -> dict[str, str]:
    """Return a map from the pointer of each schema in `tag` to its pointer in the definitions.

    `tag` is the result of `reply_tag` for `tools` and `family`.
    """
    call = FAMILIES[family].call
    tools_by_prefix = {
        template.replace(NAME_PLACEHOLDER, tool.name): tool
        for tool in tools
        for template in call.begins
    }
    pointers = {}
    pending: list[tuple[str, Any]] = [("", tag)]
    for pointer, part in pending:
        match part:
            case {"begin": begin, "content": {"json_schema": _}}:
                pointers[f"{pointer}/content/json_schema"] = tools_by_prefix[
                    begin
                ].parameters_pointer
            case {
                "begin": begin,
                "content": {"elements": [_, {"value": suffix}, {"json_schema": _}]},
            }:
                tool = tools_by_prefix[begin + INDEX_PLACEHOLDER + suffix]
                pointers[f"{pointer}/content/elements/2/json_schema"] = tool.parameters_pointer
            case dict() | list():
                members = part.items() if isinstance(part, dict) else enumerate(part)
                pending += ((f"{pointer}/{key}", child) for key, child in members)
    return pointers


def _build_call(tool: Tool, begin: str, call: CallSyntax) -> Format:
    """Return the tag of one call to `tool` that starts with the template `begin`."""
    if forbidden := _FORBIDDEN_IN_NAME.search(tool.name):
        cause = f"the tool name {tool.name!r} contains {forbidden[0]!r}, which is not allowed"
        raise CompileError(cause, pointer=f"{tool.pointer}/name", remedy="rename the tool")
    schema = {**wrap_root_reference(tool.parameters), "type": "object"}
    content: Format = {"type": "json_schema", "json_schema": schema, "style": call.style}
    if call.excludes:
        content["excludes"] = list(call.excludes)
    prefix, *suffixes = (
        part.replace(NAME_PLACEHOLDER, tool.name) for part in begin.split(INDEX_PLACEHOLDER)
    )
    if suffixes:
        content = _make_sequence(
            [{"type": "regex", "pattern": r"\d+"}, *_make_literals(suffixes[0]), content]
        )
    return _make_tag(prefix, content, call.end)


def _build_reasoning(block: ReasoningSyntax | None, mode: ReasoningMode) -> list[Format]:
    if block is None:
        return []
    if mode == "disabled":
        return _make_literals(block.disabled)
    is_open = mode == "enabled" and block.in_prompt
    text = _make_any_text(() if is_open and block.lenient else block.excludes)
    parts = [
        _make_tag("" if is_open else block.begin, text, block.end),
        *_make_literals(block.after),
    ]
    if mode == "enabled":
        return parts
    return [
        _make_optional(
            _make_union(
                [_make_sequence(parts), *_make_literals(block.end if block.bare_end else "")]
            )
        )
    ]


def _build_inline_reply(
    family: InlineFamily, calls: list[Format], choice: ToolChoice
) -> list[Format]:
    section = family.section
    if not calls:
        return [
            _make_any_text(family.excludes + (() if family.trigger_is_text else (family.trigger,)))
        ]
    tags = [_build_section(section, calls, choice)] if section else calls
    text_follows = section is None or section.text_follows
    if choice.mode == "named" or (choice.mode == "required" and not text_follows):
        return [*_make_literals(section.lead if section else ""), *tags]
    triggered = {
        "type": "triggered_tags",
        "triggers": [family.trigger],
        "tags": tags,
        "at_least_one": choice.mode == "required",
        "stop_after_first": not choice.parallel or (section is not None and section.last),
        "excludes": list(family.excludes),
    }
    return [triggered]


def _build_block_reply(
    family: BlockFamily, calls: list[Format], choice: ToolChoice, reasoning: ReasoningMode
) -> list[Format]:
    begin, end = family.text
    text = _make_tag(
        "" if reasoning == "disabled" else begin, _make_any_text(family.reasoning.excludes), end
    )
    parts = [*_build_reasoning(family.reasoning, reasoning), text]
    if calls:
        section = _build_section(family.section, calls, choice)
        parts.append(_make_optional(section) if choice.mode == "auto" else section)
    return [*parts, *_make_literals(family.end)]


def _build_message_reply(
    family: MessageFamily, calls: list[Format], choice: ToolChoice, reasoning: ReasoningMode
) -> list[Format]:
    begins = [family.text] if choice.mode == "auto" else []
    begins += [] if reasoning == "disabled" else [family.reasoning]
    messages = [_make_tag(begin, _make_any_text(()), list(family.ends)) for begin in begins]
    if choice.mode == "auto" and (choice.parallel or not calls):
        return [_make_separated_tags([*calls, *messages], family.separator, at_least_one=False)]
    parts = [_make_separated_tags(calls, family.separator, allow_multiple=choice.parallel)]
    if messages:
        message = _make_sequence([_make_union(messages), *_make_literals(family.separator)])
        parts.insert(0, {"type": "star", "content": message})
    if choice.mode == "auto":
        no_call = _make_separated_tags(messages, family.separator, at_least_one=False)
        return [_make_union([no_call, _make_sequence(parts)])]
    return parts


def _build_section(section: SectionSyntax, calls: list[Format], choice: ToolChoice) -> Format:
    content = _make_separated_tags(calls, section.separator, allow_multiple=choice.parallel)
    return _make_tag(section.begin, content, section.end)


def _make_separated_tags(
    tags: list[Format], separator: str, at_least_one: bool = True, allow_multiple: bool = True
) -> Format:
    return {
        "type": "tags_with_separator",
        "tags": tags,
        "separator": separator,
        "at_least_one": at_least_one,
        "stop_after_first": not allow_multiple,
    }


def _make_tag(begin: str, content: Format, end: str | list[str]) -> Format:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def _make_any_text(excludes: Iterable[str]) -> Format:
    return {"type": "any_text", "excludes": list(excludes)}


def _make_literals(text: str) -> list[Format]:
    """Return a list with the format for the literal `text`, or [] if `text` is empty."""
    return [{"type": "const_string", "value": text}] if text else []


def _make_optional(content: Format) -> Format:
    return {"type": "optional", "content": content}


def _make_sequence(parts: list[Format]) -> Format:
    return parts[0] if len(parts) == 1 else {"type": "sequence", "elements": parts}


def _make_union(choices: list[Format]) -> Format:
    return choices[0] if len(choices) == 1 else {"type": "or", "elements": choices}
