"""Every kind of request, and every kind of rejection, through the `openai` package."""

import json
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.hosts.servers.clients import (
    MESSAGES,
    PERSON,
    Order,
    check_reply,
    expect_rejection,
    get_reasoning,
    make_cases,
    make_override,
    make_schema_case,
    make_schema_format,
    parse_order,
    send_chat,
)
from tests.hosts.servers.load import run_load
from tests.support.real_servers import HEAVY_SCHEMA

SETTINGS = 'compile-seconds = 8\nsource-size = "100kB"\nunenforced = ["uniqueItems"]'


@pytest.fixture(scope="module")
def server(start_host):
    with start_host(settings=SETTINGS) as server:
        yield server


def test_it_listens_on_loopback_only(server):
    pids = subprocess.check_output(["pgrep", "--session", str(server.pid)], text=True).split()
    sockets = subprocess.check_output(["ss", "-Hltunp"], text=True).splitlines()
    addresses = [line.split()[4] for line in sockets if any(f"pid={pid}," in line for pid in pids)]
    assert addresses and all(address.startswith(("127.0.0.1:", "[::1]:")) for address in addresses)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("thinks", [False, True], ids=["plain", "reasoning"])
def test_every_kind_of_request_gets_a_valid_reply(server, thinks, stream, subtests):
    for name, case in make_cases(server.host).items():
        with subtests.test(name):
            assert (
                bool(get_reasoning(check_reply(server, case, thinks=thinks, stream=stream)))
                == thinks
            )


def test_parse_gives_a_model(server):
    assert isinstance(parse_order(server), Order)


def test_the_responses_api_is_served(server):
    reply = server.client.responses.parse(
        model="model", input="Go.", text_format=Order, max_output_tokens=60
    )
    assert isinstance(reply.output_parsed, Order)


def test_a_stream_of_anthropics_api_is_served(server):
    output_config = {"format": {"type": "json_schema", "schema": {"enum": ["served"]}}}
    body = {
        "model": "model",
        "messages": MESSAGES,
        "max_tokens": 30,
        "output_config": output_config,
    }
    events = server.client.post("/messages", body=body | {"stream": True}, cast_to=str)
    deltas = [json.loads(event).get("delta", {}) for event in re.findall(r"data: (\{.*)", events)]
    assert json.loads("".join(delta.get("text", "") for delta in deltas)) == "served"


def test_each_of_several_choices_of_a_plain_completion_is_valid(server):
    body = make_cases(server.host)["regex"].arguments["extra_body"]
    reply = server.client.completions.create(
        model="model", prompt="Go.", n=3, max_tokens=12, extra_body=body
    )
    assert [bool(re.fullmatch(r"[a-z]{3,}-\d+!", choice.text)) for choice in reply.choices] == [
        True
    ] * 3


def test_a_model_biased_toward_tools_makes_parallel_calls(server, get_token_id):
    case, bias = make_cases(server.host)["tool_auto"], {get_token_id("<tool_call>"): 100}
    assert len(check_reply(server, case, logit_bias=bias, max_tokens=160).tool_calls) > 1


def test_a_model_biased_toward_tools_makes_one_call_if_so_asked(server, get_token_id):
    check_reply(
        server,
        make_cases(server.host)["tool_single"],
        logit_bias={get_token_id("<tool_call>"): 100},
    )


def test_reasoning_ends_when_the_model_ends_it_and_never_in_a_stop(server, get_token_id):
    case = make_schema_case(PERSON)
    assert not get_reasoning(
        check_reply(server, case, thinks=True, logit_bias={get_token_id("</think>"): 100})
    )
    assert get_reasoning(
        check_reply(server, case, thinks=True, logit_bias={get_token_id("<|im_end|>"): 100})
    )


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_marker_inside_a_string_does_not_split_the_answer(server, get_token_id, stream):
    for marker in "<think>", "</think>", "<tool_call>":
        message = check_reply(
            server, make_schema_case(PERSON), logit_bias={get_token_id(marker): 100}, stream=stream
        )
        assert marker not in message.content


def test_an_unconstrained_request_is_left_alone(server):
    before = server.get_metric("lmfe_outputs_total")
    assert (
        send_chat(server, max_tokens=8, extra_body={"ignore_eos": True}).finish_reason == "length"
    )
    assert server.get_metric("lmfe_outputs_total") == before


@pytest.mark.parametrize("thinks", [False, True])
def test_the_minimum_accepted_max_tokens_gives_a_valid_reply(server, thinks):
    case = make_schema_case(PERSON)
    with pytest.raises(openai.BadRequestError, match="max_tokens") as rejection:
        send_chat(server, **case.arguments, thinks=thinks, max_tokens=2)
    min_tokens = int(re.search(r"takes (\d+)", rejection.value.message)[1])
    with expect_rejection("max_tokens"):
        send_chat(server, **case.arguments, thinks=thinks, max_tokens=min_tokens - 1)
    before = server.get_metric("lmfe_closed_early_total", stage="answer")
    choice = send_chat(server, **case.arguments, thinks=thinks, max_tokens=min_tokens)
    assert choice.finish_reason == "length" and case.is_valid(choice.message)
    assert server.get_metric("lmfe_closed_early_total", stage="answer") == before + 1


def test_a_request_may_override_the_setting_on_token_limit(server):
    body = make_override(server, "truncate")
    choice = send_chat(server, **make_schema_case(PERSON).arguments, max_tokens=2, extra_body=body)
    assert choice.finish_reason == "length"


def test_without_max_tokens_the_context_is_the_budget(server):
    reply = server.client.chat.completions.create(
        model="model",
        messages=[{"role": "user", "content": "a " * 960}],
        response_format=make_schema_format(
            {"type": "array", "items": {"type": "string"}, "minItems": 2}
        ),
    )
    assert len(json.loads(reply.choices[0].message.content)) >= 2


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_bad_source_gets_a_400_that_names_the_cause(server, stream, tmp_path, subtests):
    (file := tmp_path / "other.json").write_text('{"type": "integer"}')
    for schema, cause in [
        ({"properties": {"a": {"minimum": "x"}}}, "/properties/a"),
        ({"type": "string", "pattern": r"(a)\1"}, "backreference"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no "),
        ({"$ref": str(file)}, "nothing is fetched"),
        ({"$ref": file.as_uri()}, "nothing is fetched"),
        ({"$ref": f"{server.url}/other.json"}, "nothing is fetched"),
        ({"properties": {"é\x00": {"minimum": "x"}}}, "minimum"),
        ({"const": "x" * 100_000}, "source-size"),
    ]:
        with subtests.test(cause), expect_rejection(cause):
            send_chat(server, response_format=make_schema_format(schema), stream=stream)
    assert "GET /other.json" not in server.log.read_text()


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_parameter_that_could_violate_the_constraint_is_rejected(
    server, stream, get_token_id, subtests
):
    conflicts = {
        "stop": [","],
        "stop_token_ids": [get_token_id(",")],
        "min_tokens": 3,
        "ignore_eos": True,
    }
    if server.host == "vllm":
        conflicts |= {"use_beam_search": True, "allowed_token_ids": [50], "bad_words": ["a"]}
        conflicts["repetition_detection"] = {"max_pattern_size": 2, "min_count": 2}
    else:
        conflicts["stop_regex"] = ","
    for name, value in conflicts.items():
        with subtests.test(name), expect_rejection(name):
            send_chat(
                server,
                **make_schema_case(PERSON).arguments,
                stream=stream,
                extra_body={name: value},
            )


def test_a_stop_that_no_output_contains_is_accepted(server, get_token_id):
    body = {"stop": ["<|im_end|>"], "stop_token_ids": [get_token_id("<|im_start|>")]}
    check_reply(server, make_schema_case(PERSON), extra_body=body)


def test_the_operators_options_apply(server):
    schema = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    assert isinstance(
        json.loads(send_chat(server, **make_schema_case(schema).arguments).message.content), list
    )
    assert "uniqueItems" in server.log.read_text()


def test_concurrent_requests_share_one_compile(server):
    before = server.get_metric("lmfe_compile_seconds_count")
    case = make_schema_case({"enum": [f"shared {number}" for number in range(3000)]})
    with ThreadPoolExecutor(6) as clients:
        list(clients.map(lambda _: check_reply(server, case), range(6)))
    assert server.get_metric("lmfe_compile_seconds_count") == before + 1


def test_others_are_served_while_a_heavy_schema_runs_out_of_time(server):
    with ThreadPoolExecutor(1) as client:
        heavy = client.submit(send_chat, server, response_format=make_schema_format(HEAVY_SCHEMA))
        time.sleep(0.5)
        check_reply(server, make_schema_case({"enum": ["meanwhile"]}))
        assert not heavy.done()
        with expect_rejection("compile-seconds"):
            heavy.result()
    check_reply(server, make_schema_case({"enum": ["afterwards"]}))


def test_every_reply_is_valid_under_a_mixed_load(server):
    run_load(server, 200)
