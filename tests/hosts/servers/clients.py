"""Client requests, and validation of their replies with jsonschema, `re` and Pydantic."""

import json
import re
from collections.abc import Callable
from contextlib import contextmanager
from typing import Literal, NamedTuple

import jsonschema
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from pydantic import BaseModel, Field

from fsmcache import Cache, build, get_vocabulary
from fsmcompile.inputs import Origin

MESSAGES = [{"role": "user", "content": "Go."}]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
ON_TOKEN_LIMIT = "lmfe_on_token_limit"
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 150, "multipleOf": 3},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
PARAMETERS = {
    name: {
        "type": "object",
        "properties": {key: schema},
        "required": [key],
        "additionalProperties": False,
    }
    for name, key, schema in [
        ("weather", "city", {"enum": ["Oslo", "Lima"]}),
        ("wait", "days", {"type": "integer", "minimum": 1, "maximum": 7}),
    ]
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}
    for name, schema in PARAMETERS.items()
]


class Address(BaseModel):
    city: str = Field(description="Where it is.", max_length=8)


class Order(BaseModel):
    """An order."""

    size: Literal["S", "L"]
    count: int = Field(ge=1, le=9)
    address: Address | None


class RequestCase(NamedTuple):
    """The arguments of a request, and a predicate that validates the reply's message."""

    arguments: dict
    is_valid: Callable


def send_chat(server, *, thinks=False, stream=False, max_tokens=48, extra_body=(), **arguments):
    """Send a chat request and return its only choice. The SDK assembles a streamed one."""
    extra_body = {"chat_template_kwargs": {"enable_thinking": thinks}, **dict(extra_body)}
    arguments |= {"model": "model", "messages": MESSAGES, "max_tokens": max_tokens}
    reply = server.client.chat.completions.create(stream=stream, extra_body=extra_body, **arguments)
    if stream:
        state = ChatCompletionStreamState()
        for chunk in reply:
            state.handle_chunk(chunk)
        reply = state.current_completion_snapshot
    [choice] = reply.choices
    return choice


def parse_order(server):
    """Request and parse an `Order`. It bounds every value, so the reply ends by itself."""
    reply = server.client.chat.completions.parse(
        model="model",
        messages=MESSAGES,
        response_format=Order,
        max_tokens=600,
        extra_body=NO_THINKING,
    )
    return reply.choices[0].message.parsed


def make_override(server, value="complete"):
    """Return the part of a request's body that overrides the setting `on-token-limit`."""
    return {"vllm_xargs" if server.host == "vllm" else "custom_params": {ON_TOKEN_LIMIT: value}}


def get_reasoning(message):
    return getattr(message, "reasoning", None) or getattr(message, "reasoning_content", None)


def check_reply(server, case, **arguments):
    """Send `case` and return the message, which must be valid even if it ends with "length"."""
    choice = send_chat(server, **case.arguments | arguments)
    assert choice.finish_reason in ("stop", "tool_calls", "length"), choice
    assert case.is_valid(choice.message), choice
    return choice.message


@contextmanager
def expect_rejection(cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        yield


def make_schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def is_valid_json(text, schema):
    return jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))


def make_schema_case(schema):
    return RequestCase(
        {"response_format": make_schema_format(schema)},
        lambda message: is_valid_json(message.content, schema),
    )


def make_text_case(host, kind, source, regex):
    """Return a case for a `source` of `kind` whose replies must match `regex`.

    vLLM reads it from `structured_outputs`, and SGLang from the top level of the body.
    """
    body = {"structured_outputs": {kind: source}}
    if host == "sglang":
        body = {"ebnf" if kind == "grammar" else kind: source}
    return RequestCase({"extra_body": body}, lambda message: re.fullmatch(regex, message.content))


def make_tools_case(choice, names, counts, **arguments):
    def is_valid(message):
        calls = [call.function for call in message.tool_calls or ()]
        return len(calls) in counts and all(
            call.name in names and is_valid_json(call.arguments, PARAMETERS[call.name])
            for call in calls
        )

    return RequestCase(
        {"tools": TOOLS, "tool_choice": choice, "max_tokens": 96, **arguments}, is_valid
    )


def make_cases(host):
    """Return one request of every kind that `host` supports, by name."""
    named = {"type": "function", "function": {"name": "wait"}}
    structure = {"begin": "<n>", "schema": {"type": "boolean"}, "end": "</n>"}
    older_tag = {"type": "structural_tag", "structures": [structure], "triggers": ["<n>"]}
    content = {"type": "json_schema", "json_schema": {"type": "boolean"}}
    tag = {"type": "tag", "begin": "<n>", "content": content, "end": "</n>"}
    tag = {"type": "structural_tag", "format": tag}
    any_object = RequestCase(
        {"response_format": {"type": "json_object"}},
        lambda message: type(json.loads(message.content)) is dict,
    )
    cases = {
        "json_schema": make_schema_case(PERSON),
        "json_object": any_object,
        "regex": make_text_case(host, "regex", r"[a-z]{3,}-\d+!", r"[a-z]{3,}-[0-9]+!"),
        "gbnf": make_text_case(host, "grammar", 'root ::= "(" [a-c]+ ")"', r"\([a-c]+\)"),
        "lark": make_text_case(
            host, "grammar", 'start: "(" WORD ")"\nWORD: /[a-c]+/', r"\([a-c]+\)"
        ),
        "tag": RequestCase(
            {"response_format": tag},
            lambda message: re.fullmatch(r"<n>\s*(true|false)\s*</n>", message.content),
        ),
        "older_tag": RequestCase(
            {"response_format": older_tag},
            lambda message: (
                "<n>" not in re.sub(r"<n>\s*(true|false)\s*</n>", "", message.content or "")
            ),
        ),
        "tool_auto": make_tools_case("auto", PARAMETERS, range(9)),
        "tool_required": make_tools_case("required", PARAMETERS, range(1, 9)),
        "tool_single": make_tools_case("required", PARAMETERS, [1], parallel_tool_calls=False),
        "tool_named": make_tools_case(named, ["wait"], range(1, 9)),
    }
    if host == "vllm":
        body = {"structured_outputs": {"json": json.dumps(PERSON)}}
        cases |= {
            "json": make_schema_case(PERSON)._replace(arguments={"extra_body": body}),
            "choice": make_text_case(host, "choice", ["a.b", "(c)", "é"], r"a\.b|\(c\)|é"),
            "structured_tag": cases["tag"]._replace(
                arguments={
                    "extra_body": {"structured_outputs": {"structural_tag": json.dumps(tag)}}
                }
            ),
        }
    return cases


def build_artifacts(model, output_directory, **sources):
    """Build `sources`, schemas and Pydantic models by name, into `output_directory`."""
    origins = [Origin(name, name, value=source) for name, source in sources.items()]
    cache = Cache(output_directory.with_name("build-cache"))
    outcomes = build(
        origins, get_vocabulary(model, cache=cache), output_directory, cache=cache, jobs=1
    )
    assert all(outcome.entry for outcome in outcomes), outcomes
