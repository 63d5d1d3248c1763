"""Drafts, preemption and overlapped steps, with little memory for tables."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.hosts.servers.clients import PERSON, check_reply, make_schema_case
from tests.hosts.servers.load import run_load

SETTINGS = 'compile-seconds = 4\ntable-memory = "3MB"'


@pytest.fixture(scope="module")
def server(host, start_host, tiny_model):
    if host == "vllm":
        drafts = {"method": "draft_model", "model": str(tiny_model), "num_speculative_tokens": 3}
        arguments = ["--async-scheduling", "--speculative-config", json.dumps(drafts)]
        arguments += ["--max-model-len", 512, "--block-size", 32, "--num-gpu-blocks-override", 20]
    else:
        arguments = ["--max-total-tokens", 512, "--schedule-conservativeness", 0.05]
    with start_host(*arguments, settings=SETTINGS) as server:
        yield server


def test_preempted_requests_resume_from_their_state(server):
    long_case = make_schema_case({"type": "array", "items": PERSON, "minItems": 3})

    def send_request(number):
        """Only under greedy sampling are many drafts accepted."""
        check_reply(
            server, long_case, thinks=number % 2 == 0, temperature=number // 4, max_tokens=160
        )

    with ThreadPoolExecutor(8) as clients:
        list(clients.map(send_request, range(8)))
    if server.host == "vllm":
        assert server.get_metric("vllm:num_preemptions_total") > 0
        assert server.get_metric("vllm:spec_decode_num_accepted_tokens_total") > 50
    else:
        assert "Retract requests" in server.log.read_text()


def test_every_reply_is_valid_under_a_mixed_load(server):
    run_load(server, 60)
    assert 0 < server.get_metric("lmfe_table_bytes") <= 3_000_000
