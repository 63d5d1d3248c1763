"""Measures lmfe-compile in the real servers, against each server's built-in backend.

python -m benchmarks servers vllm      replies at tight max_tokens, and stream latency; or sglang
python -m benchmarks servers warm      the cost of a request whose table is cached; needs no server
"""

import argparse
import io
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import jsonschema
import numpy as np

from fsmruntime import Vocabulary, load
from fsmruntime.serving import StagedMatcher
from fsmserve.admission import ON_TOKEN_LIMIT_ARGUMENT, AdmissionRequest, admit_request
from fsmserve.registry import TableRegistry
from fsmserve.settings import ServerSettings
from fsmserve.sources import RequestSource
from tests.support.real_servers import HEAVY_SCHEMA, HOSTS, start_server
from tests.support.real_tokenizers import HUB_NAMES, load_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "summary": {"type": "string"},
        "alive": {"type": "boolean"},
    },
    "required": ["name", "summary", "alive"],
    "additionalProperties": False,
}
SUBJECTS = [
    *("Marie Curie", "an oak tree", "the Moon", "a honey bee", "Ada Lovelace", "the river Nile"),
    *("a blue whale", "a violin", "Mount Fuji", "an octopus", "Leonardo da Vinci", "a bicycle"),
    *("a cactus", "the city of Lima", "a snow leopard", "a lighthouse"),
]
BUDGETS = (16, 32, 64)
CLIENTS = 8


def request_description(server, max_tokens, subject, schema=SCHEMA, extra_body=None):
    prompt = f"Describe {subject} as JSON, with its name, a summary, and whether it is alive."
    reply = server.client.chat.completions.create(
        model="model",
        messages=[{"role": "user", "content": prompt}],
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        max_tokens=max_tokens,
        temperature=0,
        extra_body=extra_body,
    )
    return reply.choices[0]


def is_valid(text):
    try:
        jsonschema.validate(json.loads(text), SCHEMA)
    except (json.JSONDecodeError, jsonschema.ValidationError):
        return False
    return True


def measure_limits(server, label, reference_texts=None, extra_body=None):
    """Print the reply counts at each limit, and return each subject's reference reply.

    A reply is changed if it differs from its reference in `reference_texts`. By default, the
    references are the replies at the largest limit, with None for those that reach it.
    """
    for max_tokens in sorted(BUDGETS, reverse=True):
        send = partial(request_description, server, max_tokens, extra_body=extra_body)
        with ThreadPoolExecutor(CLIENTS) as clients:
            choices = list(clients.map(send, SUBJECTS))
        texts = np.array([choice.message.content for choice in choices], object)
        is_marked = np.array([choice.finish_reason == "length" for choice in choices])
        if reference_texts is None:
            reference_texts = np.where(is_marked, None, texts)
        is_changed = texts != reference_texts
        print(
            f"{server.host}, {label}, max_tokens={max_tokens}: of {len(SUBJECTS)}, "
            f"{sum(map(is_valid, texts))} valid, {is_marked.sum()} with length, "
            f"{(is_changed & ~is_marked).sum()} changed without it, "
            f"{(~is_changed & is_marked).sum()} unchanged with it",
            flush=True,
        )
    return reference_texts


def measure_tight_budgets(host):
    for serve in "on", "off":
        with (
            tempfile.NamedTemporaryFile() as log,
            start_server(
                host, HUB_NAMES["smollm2"], [], log.name, LMFE_COMPILE_SERVE=serve
            ) as server,
        ):
            reference_texts = measure_limits(server, "truncate" if serve == "on" else "built in")
            if serve == "on":
                field = "vllm_xargs" if host == "vllm" else "custom_params"
                override = {field: {ON_TOKEN_LIMIT_ARGUMENT: "complete"}}
                measure_limits(server, "complete", reference_texts, override)
                measure_stream_during_compile(server)


def measure_stream_during_compile(server):
    """Print a stream's inter-token latency, alone and while a heavy schema is being compiled."""

    def measure_intervals():
        stream = server.client.chat.completions.create(
            model="model",
            messages=[{"role": "user", "content": "Tell a story."}],
            max_tokens=24,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        intervals = np.diff([time.perf_counter() for _ in stream])[1:] * 1000
        return f"median {np.median(intervals):.0f} ms, longest {intervals.max():.0f} ms"

    print(f"{server.host}, inter-token latency alone: {measure_intervals()}")
    with ThreadPoolExecutor(1) as client:
        heavy_request = client.submit(request_description, server, 16, "anything", HEAVY_SCHEMA)
        summary = measure_intervals()
        print(
            f"{server.host}, during a compile: {summary}; "
            f"the compile outlasted the stream: {not heavy_request.done()}"
        )


def measure_warm_request(repeats=20_000):
    tokenizer = load_tokenizer("llama3")
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    text = (Path(__file__).parents[2] / "examples" / "invoice.json").read_text()
    with closing(TableRegistry(vocabulary, len(vocabulary), ServerSettings(workers=1))) as registry:
        request = AdmissionRequest(
            RequestSource("json_schema", text), 500, on_token_limit="complete"
        )
        constraint = admit_request(request, registry).result()
        started = time.process_time()
        for _ in range(repeats):
            admit_request(request, registry).result().get_stages()
        print(f"admission: {(time.process_time() - started) / repeats * 1e6:.0f} µs")

    table, matcher, tokens = constraint.answer.table, StagedMatcher(constraint), []
    state = table.start
    while not matcher.is_finished:
        tokens.append(int(table.allowed_tokens(state, table.distance(state))[-1]))
        state = table.advance(state, tokens[-1])
        matcher.accept(tokens[-1])
    started = time.process_time()
    for _ in range(repeats // 10):
        all(map(StagedMatcher(constraint).accept, tokens))
    mean_seconds = (time.process_time() - started) / (repeats // 10) / len(tokens)
    print(f"accepting a token: {mean_seconds * 1e6:.1f} µs")
    started = time.process_time()
    for _ in range(repeats // 10):
        matcher.find_changed_stages()
    mean_seconds = (time.process_time() - started) / (repeats // 10) / len(tokens)
    print(f"finding the changed stages, for each token: {mean_seconds * 1e6:.0f} µs")
    started, artifact = time.process_time(), constraint.answer.artifact
    for _ in range(100):
        load(io.BytesIO(artifact))
    mean_seconds = (time.process_time() - started) / 100
    print(
        f"sent with a request to vLLM: {len(artifact):,} bytes, "
        f"loaded in {mean_seconds * 1e3:.1f} ms"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("target", choices=[*HOSTS, "warm"])
    if (target := parser.parse_args().target) == "warm":
        measure_warm_request()
    else:
        measure_tight_budgets(target)
