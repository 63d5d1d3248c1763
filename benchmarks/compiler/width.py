"""Times every kind of source, small and large, and the steps that take the slow path.

    python -m benchmarks width [--tokenizer llama3]

Each source is compiled in a separate process, forked after the vocabulary is prepared and the
kernels are loaded. It therefore starts with empty caches, and its memory is measured separately.
The result is the median of three runs.
"""

import argparse
import json
import multiprocessing
import random
import resource
import subprocess
import sys
from functools import partial
from statistics import median
from time import perf_counter, perf_counter_ns

import numpy as np

from benchmarks.support.reports import print_table
from fsmcompile import (
    CompileError,
    Options,
    Vocabulary,
    compile_choice,
    compile_grammar,
    compile_json_schema,
    compile_regex,
    compile_tools,
)
from fsmruntime.core.layout import NO_BUDGET
from tests.compiler.test_cases import CASES, compile_case
from tests.support.real_tokenizers import NAMES, load_tokenizer
from tests.support.samples import SAMPLES
from tests.support.walks import sample_tokens

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
ARITHMETIC = """
root ::= sum
sum  ::= term ([-+*/] " "? term)*
term ::= [0-9]+ | [a-z]+ | "(" sum ")"
"""


def make_words(count):
    rng = random.Random(0)
    return ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=8)) for _ in range(count)]


def make_schema_compiler(document, **options):
    return lambda vocabulary: compile_json_schema(document, vocabulary, Options(**options))


def make_optional_properties(count):
    return {"type": "object", "properties": dict.fromkeys(make_words(count), TEXT)}


def make_tools_compiler(family):
    arguments = {"type": "object", "properties": {"query": TEXT, "limit": INTEGER}}
    tools = [{"name": name, "parameters": arguments} for name in make_words(10)]
    return lambda vocabulary: compile_tools(tools, vocabulary, family=family)


SOURCES = {
    "string": make_schema_compiler(TEXT),
    "string, maxLength 65,535": make_schema_compiler(TEXT | {"maxLength": 65535}),
    "string, maxLength 12": make_schema_compiler(TEXT | {"maxLength": 12}),
    "string, minLength 1,000": make_schema_compiler(TEXT | {"minLength": 1000}),
    "uri, maxLength 2,048": make_schema_compiler(TEXT | {"format": "uri", "maxLength": 2048}),
    "invoice": make_schema_compiler(SAMPLES[0].schema),
    "invoice, any order": make_schema_compiler(SAMPLES[0].schema, property_order="any"),
    "JSON mode": make_schema_compiler(True),
    "regex, e-mail": lambda vocabulary: compile_regex(r"[\w.+-]+@[\w-]+(\.[\w-]+)+", vocabulary),
    "regex, 50 words": lambda vocabulary: compile_regex(r"(\w{1,12} ){1,50}", vocabulary),
    "regex, Unicode words": lambda vocabulary: compile_regex(r"(?u)\w+( \w+){0,9}", vocabulary),
    "grammar, arithmetic": lambda vocabulary: compile_grammar(ARITHMETIC, vocabulary),
    **{f"10 tools, {family}": make_tools_compiler(family) for family in ("qwen_3", "qwen_3_coder")},
    "choice of 10": partial(compile_choice, make_words(10)),
    "choice of 100,000": partial(compile_choice, make_words(100_000)),
    **{
        f"{count:,} optional properties": make_schema_compiler(make_optional_properties(count))
        for count in (200, 2000, 20_000)
    },
    **{
        f"enum of {count:,}": make_schema_compiler({"enum": make_words(count)})
        for count in (10_000, 100_000)
    },
    **{
        f"maxItems {count:,}": make_schema_compiler(
            {"type": "array", "items": make_optional_properties(3), "maxItems": count}
        )
        for count in (500, 5000)
    },
    **{
        name: lambda vocabulary, case=case: compile_case(case, vocabulary)
        for name, case in CASES.items()
        if "expect" in case
    },
}


def measure_step_times(table, outputs, is_budget_tight):
    row, times = np.empty(table.bitmask_words, np.int32), []
    for tokens in outputs * 3:
        state = table.start
        for token in tokens:
            budget = table.distance(state) + 1 if is_budget_tight else NO_BUDGET
            start_time = perf_counter_ns()
            table.fill_bitmask(state, row, budget)
            state = table.advance(state, token)
            times.append(perf_counter_ns() - start_time)
    return " / ".join(f"{nanoseconds / 1e3:.1f}" for nanoseconds in np.percentile(times, [50, 99]))


def measure_source(name):
    initial_peak, start_time = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, perf_counter()
    try:
        table = SOURCES[name](_vocabulary)
    except CompileError:
        table = None
    seconds = perf_counter() - start_time
    peak_increase = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_peak
    row = [name, f"{1e3 * seconds:,.1f}", f"{peak_increase / 1e3:,.0f}"]
    if table is None:
        return seconds, [*row, "refused", "", "", ""]
    rng = np.random.default_rng(0)
    outputs = [sample_tokens(table, rng, 30) for _ in range(8)]
    steps = (
        measure_step_times(table, outputs, is_budget_tight) for is_budget_tight in (False, True)
    )
    return seconds, [*row, f"{table.state_count:,}", f"{table.own_nbytes / 1e3:,.0f}", *steps]


def time_import(module):
    program = (
        f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    )
    return json.loads(subprocess.check_output([sys.executable, "-c", program]))


def main():
    global _vocabulary  # The forked workers inherit it.
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokenizer", choices=NAMES, default="llama3")
    parser.add_argument("--only", nargs="+", default=[""], help="prefixes of the rows to run")
    arguments = parser.parse_args()
    _vocabulary = Vocabulary.from_tokenizer(load_tokenizer(arguments.tokenizer))
    names = [name for name in SOURCES if name.startswith(tuple(arguments.only))]
    warm_up = {"type": "object", "properties": {"a": TEXT | {"pattern": "^a+$"}}}
    compile_json_schema(warm_up, _vocabulary)
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        runs = [pool.map(measure_source, names, chunksize=1) for _ in range(3)]
    rows = [sorted(source_runs)[1][1] for source_runs in zip(*runs, strict=True)]
    costs = ["compile, ms", "peak, MB", "states", "own memory, kB"]
    print_table(["source", *costs, "step p50 / p99, µs", "with a tight budget"], rows)
    pairs = [[time_import(module) for module in ("fsmruntime", "numpy")] for _ in range(15)]
    runtime_seconds, numpy_seconds = map(median, zip(*pairs, strict=True))
    ratio = runtime_seconds / numpy_seconds
    print(f"import fsmruntime: {1e3 * runtime_seconds:.0f} ms, {ratio:.2f}x import numpy")


if __name__ == "__main__":
    main()
