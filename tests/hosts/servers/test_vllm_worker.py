"""Where and how vLLM's worker masks logits."""

import math

import pytest

from tests.hosts.servers.clients import MESSAGES, expect_rejection, make_schema_case
from tests.runtime.torch.device_cases import make_wide_schema


@pytest.fixture(scope="module", params=["vllm"])
def host(request):
    return request.param


def get_top_logprobs(server):
    """Return the finite log-probabilities of each step of a greedy choice, by token."""
    reply = server.client.chat.completions.create(
        model="model",
        messages=MESSAGES,
        temperature=0,
        logprobs=True,
        top_logprobs=10,
        extra_body={
            "structured_outputs": {"choice": ["yes", "no", "maybe", "1", "2"]},
            "chat_template_kwargs": {"enable_thinking": False},
        },
    )
    # vLLM reports minus infinity as -9999.
    return [
        {entry.token: entry.logprob for entry in step.top_logprobs if entry.logprob > -9999}
        for step in reply.choices[0].logprobs.content
    ]


def test_top_logprobs_equal_those_of_vllms_own_backend(start_host):
    with start_host(LMFE_COMPILE_SERVE="off") as server:
        expected = get_top_logprobs(server)
    with start_host() as server:
        actual = get_top_logprobs(server)
        assert server.get_metric("lmfe_outputs_total") == 1
        with expect_rejection("words, over this server's limit of 1,023"):
            server.client.chat.completions.create(
                model="model",
                messages=MESSAGES,
                **make_schema_case(make_wide_schema(3100)).arguments,
            )
    assert len(actual[0]) >= 5
    assert sum(map(math.exp, actual[0].values())) == pytest.approx(1)
    assert actual == [pytest.approx(step, abs=1e-5) for step in expected]
