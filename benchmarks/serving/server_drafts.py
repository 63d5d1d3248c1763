"""Counts the forward passes of requests in the real vLLM, with and without table drafts.

    python -m benchmarks server_drafts [--tokens 8] [--kinds extraction ...] [--each N]

The requests are the held-out ones of `requests.jsonl`, sent greedily with a `response_format`.
"""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tests.support.real_servers import start_server
from tests.support.real_tokenizers import HUB_NAMES

MAX_TOKENS = 200


def fetch_answer(server, request):
    schema = {"name": "reply", "schema": request["schema"]}
    reply = server.client.chat.completions.create(
        model="model",
        messages=request["chat"],
        response_format={"type": "json_schema", "json_schema": schema},
        temperature=0,
        max_tokens=MAX_TOKENS,
    )
    return reply.choices[0].message.content


def measure_requests(server, requests, counter):
    """Return the answers to `requests`, and the increase of vLLM's metric `counter`."""
    before = server.get_metric(counter)
    with ThreadPoolExecutor(8) as clients:
        texts = list(clients.map(partial(fetch_answer, server), requests))
    return texts, server.get_metric(counter) - before


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=8, help="the length of a draft")
    parser.add_argument("--kinds", nargs="+", help="take only these kinds of request")
    parser.add_argument("--each", type=int, help="take only the first requests of each kind")
    arguments = parser.parse_args()

    requests_by_kind = {}
    lines = (Path(__file__).parents[1] / "requests.jsonl").read_text(encoding="utf-8").splitlines()
    for request in map(json.loads, lines):
        if request["split"] == "held out" and request["kind"] in (
            arguments.kinds or [request["kind"]]
        ):
            requests_by_kind.setdefault(request["kind"], []).append(request)
    groups = [requests[: arguments.each] for requests in requests_by_kind.values()]

    def measure_server(flags, counter):
        with (
            tempfile.TemporaryDirectory() as log_directory,
            start_server("vllm", HUB_NAMES["smollm2"], flags, Path(log_directory, "log")) as server,
        ):
            return [measure_requests(server, requests, counter) for requests in groups]

    method = json.dumps({"method": "lmfe-compile", "num_speculative_tokens": arguments.tokens})
    drafted = measure_server(["--speculative-config", method], "vllm:spec_decode_num_drafts_total")
    plain = measure_server([], "vllm:generation_tokens_total")
    print("| Requests | Passes without | With drafts | Fewer | Same text |\n|---|--:|--:|--:|--:|")
    for kind, (texts, tokens), (drafted_texts, drafts) in zip(
        requests_by_kind, plain, drafted, strict=True
    ):
        passes = drafts + len(texts)  # Each pass but a request's first verifies a draft.
        same_count = sum(
            text == drafted_text for text, drafted_text in zip(texts, drafted_texts, strict=True)
        )
        print(
            f"| {kind} | {tokens:.0f} | {passes:.0f} | {tokens / passes:.1f} "
            f"| {same_count} of {len(texts)} |"
        )


if __name__ == "__main__":
    main()
