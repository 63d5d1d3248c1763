"""Measures the throughput of a real vLLM server on a GPU, constrained and unconstrained.

    python -m benchmarks throughput [--shapes 1b 8b] [--backends ours xgrammar guidance]
                                    [--clients 256] [--logs DIRECTORY] [-- VLLM_ARGUMENTS]

vLLM must be installed beside this package. The model is a Llama with random weights. One server for
each backend is started on loopback, and they are timed in turn. Constrained requests take the
schemas of `requests.jsonl`. Unconstrained requests to the same server then generate the same
numbers of tokens. Each figure is the median of several such rounds, after one that compiles every
schema.
"""

import argparse
import asyncio
import json
import random
import shutil
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from time import perf_counter

import aiohttp
import jsonschema

from tests.support.real_servers import run_server
from tests.support.real_tokenizers import locate_tokenizer

# The hidden size, the intermediate size and the number of layers of Llama 3.2 1B and Llama 3 8B.
SHAPES = {"1b": (2048, 8192, 16), "8b": (4096, 14336, 32)}
PROMPT_TOKENS, MAX_TOKENS, REQUESTS_PER_CLIENT = 16, 192, 3
KV_CACHE_BYTES = 8 << 30  # Enough for 256 requests, and little enough for several servers.
LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def write_model(directory, tokenizer, shape):
    hidden_size, intermediate_size, layer_count = SHAPES[shape]
    shutil.copytree(locate_tokenizer(tokenizer), directory)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": layer_count,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128_256,
        "max_position_embeddings": 1024,
        "eos_token_id": 128_001,
        "dtype": "bfloat16",
    }
    (directory / "config.json").write_text(json.dumps(config))


def start_vllm(model_directory, backend, log, vllm_arguments):
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model_directory]
    command += ["--host", "127.0.0.1", "--load-format", "dummy", "--disable-uvicorn-access-log"]
    command += ["--max-model-len", 512, "--max-num-seqs", 256, "--gpu-memory-utilization", 0.25]
    command += ["--kv-cache-memory-bytes", KV_CACHE_BYTES, "--no-enable-extensible-kv-cache"]
    if backend != "ours":
        command += ["--structured-outputs-config", json.dumps({"backend": backend})]
    environment = LOOPBACK | {"VLLM_NO_USAGE_STATS": 1, "DO_NOT_TRACK": 1}
    environment["LMFE_COMPILE_SERVE"] = "on" if backend == "ours" else "off"
    return run_server("vllm", [*command, *vllm_arguments], log, environment)


async def send_requests(server, client_count, bodies):
    """Return the tokens generated in a second, and the replies."""
    pending, replies = iter(enumerate(bodies)), [None] * len(bodies)

    async def run_client(session):
        for index, body in pending:
            prompt = [random.randrange(100_000) for _ in range(PROMPT_TOKENS)]
            body = body | {"model": "model", "prompt": prompt}
            async with session.post(f"{server.url}/v1/completions", json=body) as response:
                replies[index] = await response.json()
                if not response.ok:
                    raise RuntimeError(f"status {response.status}: {replies[index]}")

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(120)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        start = perf_counter()
        await asyncio.gather(*(run_client(session) for _ in range(client_count)))
        seconds = perf_counter() - start
    return sum(reply["usage"]["completion_tokens"] for reply in replies) / seconds, replies


def judge_reply(reply, schema):
    [choice] = reply["choices"]
    if choice["finish_reason"] == "length":
        return "cut off"
    try:
        jsonschema.validate(json.loads(choice["text"]), schema)
    except (ValueError, jsonschema.ValidationError):
        return "invalid"
    return "valid"


def measure_throughput(server, schemas, client_count, rounds):
    """Return each round's constrained and unconstrained rates, and the counts of the verdicts."""
    schemas = [schemas[index % len(schemas)] for index in range(REQUESTS_PER_CLIENT * client_count)]
    formats = [{"type": "json_schema", "json_schema": {"name": "r", "schema": s}} for s in schemas]
    constrained = [{"response_format": format_, "max_tokens": MAX_TOKENS} for format_ in formats]
    asyncio.run(send_requests(server, client_count, constrained[: max(client_count, 64)]))
    rates, verdicts = [], Counter()
    for _ in range(rounds):
        constrained_rate, replies = asyncio.run(send_requests(server, client_count, constrained))
        unconstrained = [{"max_tokens": reply["usage"]["completion_tokens"]} for reply in replies]
        unconstrained_rate, _ = asyncio.run(send_requests(server, client_count, unconstrained))
        rates.append((constrained_rate, unconstrained_rate))
        verdicts.update(map(judge_reply, replies, schemas))
    return rates, verdicts


def print_result(label, rates, verdicts):
    constrained, unconstrained = map(median, zip(*rates, strict=True))
    changes = sorted(first / second - 1 for first, second in rates)
    print(
        f"{label}: {constrained:,.0f} tokens/s constrained, {unconstrained:,.0f} unconstrained, "
        f"{median(changes):+.1%} ({changes[0]:+.1%} to {changes[-1]:+.1%}); {dict(verdicts)}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=[*SHAPES])
    parser.add_argument("--backends", nargs="+", default=["ours", "xgrammar", "guidance"])
    parser.add_argument("--clients", type=int, nargs="+", default=[256])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokenizer", default="llama3", help="a name or a directory")
    parser.add_argument("--logs", type=Path, help="a directory for the servers' logs")
    parser.add_argument("vllm_arguments", nargs="*")
    arguments = parser.parse_args()

    lines = (Path(__file__).parents[1] / "requests.jsonl").read_text(encoding="utf-8").splitlines()
    schemas = [json.loads(line)["schema"] for line in lines]
    for shape in arguments.shapes:
        with ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            write_model(directory / "model", arguments.tokenizer, shape)
            starts = [
                start_vllm(
                    directory / "model",
                    backend,
                    (arguments.logs or directory) / f"{backend}-{shape}.log",
                    arguments.vllm_arguments,
                )
                for backend in arguments.backends
            ]
            with ThreadPoolExecutor() as threads:
                servers = list(threads.map(stack.enter_context, starts))
            for backend, server in zip(arguments.backends, servers, strict=True):
                for client_count in arguments.clients:
                    result = measure_throughput(server, schemas, client_count, arguments.rounds)
                    print_result(f"{shape}, {backend}, {client_count} clients", *result)


if __name__ == "__main__":
    main()
