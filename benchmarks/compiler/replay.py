"""Replays MaskBench through each engine: coverage, compile time, step time, size and load time.

    python -m benchmarks replay DIRECTORY [--every 10] [--engines ours glrmask] [--plot tails.png]

Each engine has one process and one thread. The engines run in turn on each schema, so all are
measured under the same load. A schema passes if it compiles, every valid instance is accepted and
every invalid one is rejected. A step is one fill of the bitmask and one advance.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
from pathlib import Path
from time import perf_counter, perf_counter_ns

import numpy as np

from benchmarks.support.engines import ENGINES, PEERS
from benchmarks.support.reports import ReplayResult, plot_tails, print_report
from tests.support.real_tokenizers import NAMES, load_tokenizer

THREAD_VARIABLES = "RAYON_NUM_THREADS", "OMP_NUM_THREADS", "GLRMASK_COMPILE_THREADS"
_WARM_UP_SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "string", "pattern": "^a+$"}, "b": {"enum": ["x", 1]}},
}


def replay_tokens(engine, compiled, tokens, row, step_times):
    """Return whether `engine` accepts `tokens`. Append each step's nanoseconds to `step_times`."""
    run_step, can_stop = engine.start_sequence(compiled)
    for token in tokens:
        start_time = perf_counter_ns()
        run_step(token)
        step_times.append(perf_counter_ns() - start_time)
        if not row[token >> 5] >> (token & 31) & 1:
            return False
    return can_stop()


def measure_schema(engine, row, schema, instances, path):
    """Compile `schema` and replay `instances`, which are `(is_valid, tokens)` pairs.

    `path` is a temporary file for measuring the saved size and the load time.
    """
    start_time = perf_counter()
    try:
        compiled = engine.compile(schema)
    except Exception as error:  # Each engine raises a different exception class.
        return ReplayResult("refused", detail=f"{type(error).__name__}: {error}"[:300])
    result, times = ReplayResult("passed", perf_counter() - start_time), []
    for valid, tokens in instances:
        first_step_index = len(times)
        if (
            replay_tokens(engine, compiled, tokens, row, times) != valid
            and result.verdict != "unsound"
        ):
            result.verdict = "incomplete" if valid else "unsound"
        if valid and result.once is None:
            result.once = result.compile + sum(times[first_step_index:]) / 1e9
    result.steps = np.array(times, np.float32)
    if hasattr(engine, "save"):
        engine.save(compiled, path)
        start_time = perf_counter()
        engine.start_sequence(engine.load(path))[0](0)
        result.load, result.size = perf_counter() - start_time, path.stat().st_size
    result.memory = getattr(compiled, "own_nbytes", None)
    result.peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return result


def run_worker(name, tokenizer_name, pipe):
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30))
    tokenizer = load_tokenizer(tokenizer_name)
    row = np.zeros(-(-len(tokenizer) // 32), np.int32)
    engine = ENGINES[name](tokenizer, row)
    with tempfile.TemporaryDirectory() as directory:
        job = _WARM_UP_SCHEMA, []
        while job:
            pipe.send(measure_schema(engine, row, *job, Path(directory, "compiled")))
            job = pipe.recv()


class EngineWorker:
    """The process of one engine, which is restarted if it crashes or times out."""

    def __init__(self, name, tokenizer_name):
        self._arguments = name, tokenizer_name
        self._spawn_process()

    def _spawn_process(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe()
        self._process = context.Process(
            target=run_worker, args=(*self._arguments, child_pipe), daemon=True
        )
        self._process.start()
        child_pipe.close()
        self._pipe.recv()

    def run(self, job, timeout):
        self._pipe.send(job)
        try:
            if self._pipe.poll(timeout):
                return self._pipe.recv()
            verdict = "timed out"
        except (EOFError, ConnectionError):
            verdict = "crashed"
        self._process.kill()
        self._spawn_process()
        return ReplayResult(verdict)

    def close(self):
        self._pipe.send(None)
        self._process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="MaskBench's JSON files")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="use only files with these prefixes"
    )
    parser.add_argument("--every", type=int, default=1, help="use every Nth file")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=["ours", *PEERS])
    parser.add_argument("--tokenizer", choices=NAMES, default="llama3")
    parser.add_argument("--timeout", type=float, default=30, help="seconds for one schema")
    parser.add_argument("--plot", type=Path, help="output path of the latency plot")
    parser.add_argument("--retry", choices=ENGINES, help="engine for the first one's rejections")
    parser.add_argument("--failures", action="store_true", help="list the first engine's failures")
    arguments = parser.parse_args()

    os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"))
    paths = sorted(arguments.directory.glob("*.json"))
    paths = [path for path in paths if path.name.startswith(tuple(arguments.only))]
    if not paths:
        parser.error(f"no schemas in {arguments.directory}")
    tokenizer = load_tokenizer(arguments.tokenizer)
    workers = {name: EngineWorker(name, arguments.tokenizer) for name in arguments.engines}
    retry_worker = arguments.retry and EngineWorker(arguments.retry, arguments.tokenizer)
    results, retried = {name: {} for name in workers}, {}
    for path in paths[:: arguments.every]:
        case = json.loads(path.read_bytes())
        instances = [
            (
                test["valid"],
                tokenizer.encode(
                    json.dumps(test["data"], ensure_ascii=False), add_special_tokens=False
                ),
            )
            for test in case.get("tests", ())
        ]
        job = case["schema"], instances
        for name, worker in workers.items():
            results[name][path.stem] = worker.run(job, arguments.timeout)
        if retry_worker and results[arguments.engines[0]][path.stem].verdict == "incomplete":
            retried[path.stem] = retry_worker.run(job, arguments.timeout)
    for worker in filter(None, [*workers.values(), retry_worker]):
        worker.close()
    print_report(results, arguments.failures)
    if retry_worker:
        print(f"\nWith the rejecting schemas compiled again by {arguments.retry}:\n")
        print_report({arguments.retry: results[arguments.engines[0]] | retried}, False)
    if arguments.plot:
        plot_tails(results, arguments.plot)


if __name__ == "__main__":
    main()
