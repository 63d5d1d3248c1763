"""With default settings, every API reports a reply that the token limit cut off or changed."""

import json
import re

import openai
import pytest
from pydantic import BaseModel, Field, ValidationError

from tests.hosts.servers.clients import (
    MESSAGES,
    NO_THINKING,
    ON_TOKEN_LIMIT,
    PERSON,
    expect_rejection,
    get_reasoning,
    is_valid_json,
    make_cases,
    make_override,
    make_schema_case,
    make_schema_format,
    make_text_case,
    send_chat,
)

streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Payment(BaseModel):
    payee: str = Field(min_length=30)
    amount: int


@pytest.fixture(scope="module")
def server(start_host):
    with start_host(on_token_limit=None) as server:
        yield server


def find_min_tokens(server, **arguments):
    with pytest.raises(openai.BadRequestError, match="max_tokens") as rejection:
        send_chat(server, **arguments | {"max_tokens": 1, "extra_body": make_override(server)})
    return int(re.search(r"takes (\d+)", rejection.value.message)[1])


def test_parse_raises_for_a_reply_that_is_cut_off(server):
    arguments = {"model": "model", "messages": MESSAGES, "response_format": Payment}
    for max_tokens in 1, 12:
        with pytest.raises(openai.LengthFinishReasonError):
            server.client.chat.completions.parse(
                **arguments, max_tokens=max_tokens, extra_body=NO_THINKING
            )
    with (
        pytest.raises(openai.LengthFinishReasonError),
        server.client.chat.completions.stream(**arguments, max_tokens=12) as stream,
    ):
        stream.until_done()
    with pytest.raises(ValidationError, match="json_invalid"):
        server.client.responses.parse(
            model="model",
            input="Go.",
            text_format=Payment,
            max_output_tokens=12,
            extra_body=NO_THINKING,
        )


def test_parse_raises_for_a_reply_that_is_closed_early(server):
    with pytest.raises(openai.LengthFinishReasonError) as raised:
        server.client.chat.completions.parse(
            model="model",
            messages=MESSAGES,
            response_format=Payment,
            max_tokens=40,
            temperature=0,
            extra_body=NO_THINKING | make_override(server),
        )
    Payment.model_validate_json(raised.value.completion.choices[0].message.content)


@streamed_or_not
def test_a_truncated_reply_is_a_prefix_of_the_unlimited_one(server, stream):
    arguments = make_schema_case(PERSON).arguments | {"temperature": 0, "stream": stream}
    short, long = (send_chat(server, **arguments, max_tokens=limit) for limit in (6, 60))
    assert short.finish_reason == "length"
    assert short.message.content and long.message.content.startswith(short.message.content)


@streamed_or_not
def test_a_tool_call_that_the_limit_changed_ends_with_length(server, stream, subtests):
    for name in "tool_required", "tool_named":
        with subtests.test(name):
            case = make_cases(server.host)[name]
            arguments = case.arguments | {"temperature": 0, "stream": stream}
            arguments["max_tokens"] = find_min_tokens(server, **arguments)
            assert send_chat(server, **arguments).finish_reason == "length"
            choice = send_chat(server, **arguments, extra_body=make_override(server))
            assert choice.finish_reason == "length" and case.is_valid(choice.message)


@streamed_or_not
def test_a_plain_completion_reaches_its_default_limit(server, stream, get_token_id):
    body = make_text_case(server.host, "regex", "[a-z]+!", None).arguments["extra_body"]
    for override, is_valid in ({}, False), (make_override(server), True):
        reply = server.client.completions.create(
            model="model",
            prompt="Go.",
            temperature=0,
            logit_bias={get_token_id("!"): -100},
            stream=stream,
            extra_body=body | override | {"skip_special_tokens": False},
        )
        choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
        assert choices[-1].finish_reason == "length"
        assert "".join(choice.text for choice in choices).endswith("!") == is_valid


@streamed_or_not
@pytest.mark.parametrize("on_token_limit", ["truncate", "complete"])
def test_a_response_is_incomplete(server, stream, on_token_limit):
    override = {
        "vllm_xargs" if server.host == "vllm" else "metadata": {ON_TOKEN_LIMIT: on_token_limit}
    }
    schema = Payment.model_json_schema()
    response = server.client.responses.create(
        model="model",
        input="Go.",
        text={"format": {"type": "json_schema", "name": "payment", "schema": schema}},
        max_output_tokens=40 if on_token_limit == "complete" else 12,
        temperature=0,
        stream=stream,
        extra_body=NO_THINKING | override,
    )
    if stream:
        *_, last_event = response
        assert last_event.type == "response.incomplete"
        response = last_event.response
    assert response.status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"
    if on_token_limit == "complete":
        assert is_valid_json(response.output_text, schema)


@streamed_or_not
def test_a_reply_is_marked_only_if_the_limit_changed_it(server, stream):
    schema = {"type": "array", "items": {"type": "string", "maxLength": 9}, "maxItems": 2}
    arguments = {"response_format": make_schema_format(schema | {"minItems": 2}), "temperature": 0}
    unlimited = server.client.chat.completions.create(
        model="model", messages=MESSAGES, max_tokens=400, extra_body=NO_THINKING, **arguments
    )
    assert unlimited.choices[0].finish_reason == "stop"
    token_count, reasons = unlimited.usage.completion_tokens, set()
    for max_tokens in range(token_count - 2, token_count + 4):
        choice = send_chat(
            server,
            **arguments,
            max_tokens=max_tokens,
            stream=stream,
            extra_body=make_override(server),
        )
        is_changed = choice.message.content != unlimited.choices[0].message.content
        assert is_valid_json(choice.message.content, schema)
        assert choice.finish_reason == ("length" if is_changed else "stop"), max_tokens
        reasons.add(choice.finish_reason)
    assert reasons == {"length", "stop"}


def test_each_sampled_choice_is_marked_by_itself(server):
    body = make_text_case(server.host, "regex", "[ab]+", None).arguments["extra_body"]
    choices = server.client.completions.create(
        model="model", prompt="Go.", n=40, max_tokens=4, extra_body=body | make_override(server)
    ).choices
    assert {choice.finish_reason for choice in choices} == {"length", "stop"}
    assert all(len(choice.text) >= 3 for choice in choices if choice.finish_reason == "length")


def test_reasoning_is_cut_off_unless_the_client_gives_a_thinking_budget(server, get_token_id):
    arguments = make_schema_case({"enum": ["done"]}).arguments | {"thinks": True, "temperature": 0}
    arguments["logit_bias"] = {get_token_id("</think>"): -100}
    choice = send_chat(server, **arguments, max_tokens=30)
    assert choice.finish_reason == "length"
    assert get_reasoning(choice.message) and not choice.message.content

    choice = send_chat(server, **arguments, max_tokens=60, extra_body=make_override(server))
    assert (choice.finish_reason, json.loads(choice.message.content)) == ("length", "done")

    for on_token_limit in "truncate", "complete":
        body = make_override(server, on_token_limit)
        if server.host == "vllm":
            body["thinking_token_budget"] = 5
        else:
            body["custom_params"]["thinking_budget"] = 5
        choice = send_chat(server, **arguments, max_tokens=400, extra_body=body)
        assert (choice.finish_reason, json.loads(choice.message.content)) == ("stop", "done")


def test_an_unknown_value_is_rejected(server):
    with expect_rejection(f"{ON_TOKEN_LIMIT} must be"):
        send_chat(
            server, **make_schema_case(PERSON).arguments, extra_body=make_override(server, "close")
        )
