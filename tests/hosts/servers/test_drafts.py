"""Drafts from tables, as a speculative method of vLLM."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.hosts.servers.clients import (
    PERSON,
    get_reasoning,
    make_cases,
    make_schema_case,
    send_chat,
)

DRAFTS = json.dumps({"method": "lmfe-compile", "num_speculative_tokens": 4})
SMALL_KV_CACHE = ["--max-model-len", 256, "--block-size", 32, "--num-gpu-blocks-override", 10]
# A model with random weights accepts drafts only where the constraint leaves little choice.
FIXED = make_schema_case({"const": "the rest of this is for the table to say"}).arguments


@pytest.fixture(scope="module", params=["vllm"])
def host(request):
    return request.param


def generate_greedily(server, request):
    message = send_chat(server, temperature=0, **request).message
    return (
        get_reasoning(message),
        message.content,
        [call.function for call in message.tool_calls or ()],
    )


def count_steps(server, request):
    before = server.get_metric("vllm:iteration_tokens_total_count")
    generate_greedily(server, request)
    return server.get_metric("vllm:iteration_tokens_total_count") - before


def test_drafts_give_the_same_text_in_fewer_steps(start_host):
    kinds = [make_cases("vllm")[name].arguments for name in ("tool_required", "regex")]
    # The tiny model's tokenizer has a token for this text, and the model has no logit for it.
    kinds += [make_schema_case(schema).arguments for schema in (PERSON, {"const": "<beyond>"})]
    requests = [
        request | {"thinks": thinks} for request in [*kinds, FIXED, {}] for thinks in (False, True)
    ]
    requests = [request | {"max_tokens": 80} for request in requests]
    texts, counts = [], []
    for arguments in [], ["--speculative-config", DRAFTS]:
        with start_host("--async-scheduling", *SMALL_KV_CACHE, *arguments) as server:
            with ThreadPoolExecutor(8) as clients:
                texts.append(
                    list(clients.map(generate_greedily, [server] * len(requests), requests))
                )
            assert server.get_metric("vllm:num_preemptions_total") > 0
            counts.append(
                [count_steps(server, FIXED | {"thinks": thinks}) for thinks in (False, True)]
            )
    assert texts[0] == texts[1]
    assert all(drafted < plain for plain, drafted in zip(*counts, strict=True))
