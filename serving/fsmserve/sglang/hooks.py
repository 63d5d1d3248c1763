"""Hooks for SGLang's front end."""

from collections.abc import Callable
from functools import cache
from typing import Any

from sglang.srt.entrypoints.openai.protocol import LegacyStructuralTagResponseFormat, ToolChoice

from fsmruntime.patching import wrap_method
from fsmserve.admission import ON_TOKEN_LIMIT_ARGUMENT


@cache
def install_hooks() -> None:
    """Wrap the methods of the front end, once per process."""
    wrap_method(
        "sglang.srt.managers.tokenizer_manager:TokenizerManager",
        "_handle_abort_finish_reason",
        _handle_abort_finish_reason,
    )
    wrap_method(
        "sglang.srt.function_call.function_call_parser:FunctionCallParser",
        "get_structure_constraint",
        _get_structure_constraint,
    )
    wrap_method(
        "sglang.srt.entrypoints.openai.protocol:ResponsesRequest",
        "to_sampling_params",
        _make_sampling_params,
    )


def _make_sampling_params(
    original: Callable[..., Any], request: Any, *args: Any, **kwargs: Any
) -> Any:
    """Copy `on_token_limit` from the `metadata` of a Responses request to `custom_params`."""
    params = original(request, *args, **kwargs)
    if ON_TOKEN_LIMIT_ARGUMENT in (request.metadata or {}):
        override = {ON_TOKEN_LIMIT_ARGUMENT: request.metadata[ON_TOKEN_LIMIT_ARGUMENT]}
        params["custom_params"] = (params.get("custom_params") or {}) | override
    return params


def _handle_abort_finish_reason(
    original: Callable[..., Any], manager: object, out: Any, state: object, is_stream: bool
) -> Any:
    """Report a rejected stream with status 400, instead of an error event with status 200."""
    message = out["meta_info"]["finish_reason"].get("message") or ""
    return original(manager, out, state, is_stream and not message.startswith("Failed to compile"))


class _RestrictedLegacyTag(LegacyStructuralTagResponseFormat):
    """A legacy structural tag that can limit the reply to one tool call."""

    stop_after_first: bool


def _get_structure_constraint(
    original: Callable[..., Any],
    parser: Any,
    tool_choice: Any,
    parallel_tool_calls: bool = True,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Restrict a legacy structural tag according to `tool_choice` and `parallel_tool_calls`.

    SGLang's own tag allows any number of calls of any tool, whatever the request specifies.
    """
    match constraint := original(parser, tool_choice, parallel_tool_calls, *args, **kwargs):
        case kind, LegacyStructuralTagResponseFormat() as tag:
            structures = [
                structure
                for tool, structure in zip(parser.tools, tag.structures, strict=True)
                if not isinstance(tool_choice, ToolChoice)
                or tool.function.name == tool_choice.function.name
            ]
            changes = {"structures": structures, "stop_after_first": parallel_tool_calls is False}
            return kind, _RestrictedLegacyTag(**dict(tag) | changes)
    return constraint
