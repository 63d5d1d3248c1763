"""Times the steps of wide states and deep stacks in each engine, and under a tight budget.

    python -m benchmarks hard_steps [--engines glrmask llguidance] [--timeout 20]

The other engines have no token budget. The tight budget of a step is the minimum that still allows
the document's next token.
"""

import argparse
import json
import os
from functools import reduce
from itertools import accumulate
from time import perf_counter_ns

import numpy as np

from benchmarks.compiler.replay import THREAD_VARIABLES, EngineWorker
from benchmarks.compiler.width import INTEGER, TEXT, make_words
from benchmarks.support.engines import PEERS, LmfeCompile
from benchmarks.support.reports import print_table
from tests.support.real_tokenizers import NAMES, load_tokenizer

_REPEATS = 5


def make_closed_object(properties, **keywords):
    return {"type": "object", "properties": properties, "additionalProperties": False, **keywords}


def make_form_case(keys, key_stride, **keywords):
    """Return a schema with a string for each of `keys`, and a document with a subset of them."""
    schema = make_closed_object(dict.fromkeys(keys, TEXT), **keywords)
    return schema, dict.fromkeys(keys[::key_stride], "not known")


def nest_value(innermost, add_level):
    return reduce(add_level, range(7), innermost)


_TREE = make_closed_object(
    {"value": INTEGER, "children": {"type": "array", "items": {"$ref": "#"}}}
)
CASES = {
    "200 required keys": make_form_case(make_words(200), 1, required=make_words(200)),
    "200 keys with a common prefix": make_form_case([f"field_{index}" for index in range(200)], 2),
    "2,000 optional keys": make_form_case(make_words(2000), 20),
    "free-form, 15 levels": (
        True,
        nest_value([1, "a"], lambda child, level: {"n": level, "in": [child, None]}),
    ),
    "recursive, 15 levels": (
        _TREE,
        nest_value(
            {"value": 0}, lambda child, level: {"value": level, "children": [child, {"value": 1}]}
        ),
    ),
    "strings, maxLength 12": ({"type": "array", "items": TEXT | {"maxLength": 12}}, make_words(40)),
}


def time_tight_steps(table, tokens, row):
    states, times = list(accumulate(tokens, table.advance, initial=table.start)), []
    budgets = [table.distance(state) + 1 for state in states[1:]]
    for state, token, budget in [*zip(states, tokens, budgets, strict=False)] * _REPEATS:
        start_time = perf_counter_ns()
        table.fill_bitmask(state, row, budget)
        table.advance(state, token)
        times.append(perf_counter_ns() - start_time)
    return times


def format_percentiles(times):
    return " / ".join(f"{duration / 1e3:,.1f}" for duration in np.percentile(times, [50, 99]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--engines", nargs="*", choices=PEERS, default=["glrmask", "llguidance"])
    parser.add_argument("--tokenizer", choices=NAMES, default="llama3")
    parser.add_argument("--timeout", type=float, default=20, help="seconds for one schema")
    arguments = parser.parse_args()

    os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"))
    tokenizer = load_tokenizer(arguments.tokenizer)
    row = np.zeros(-(-len(tokenizer) // 32), np.int32)
    engine, names = LmfeCompile(tokenizer, row), ["ours", *arguments.engines]
    workers, rows = [EngineWorker(name, arguments.tokenizer) for name in names], []
    for name, (schema, document) in CASES.items():
        tokens = tokenizer.encode(json.dumps(document), add_special_tokens=False)
        job = schema, [(True, tokens)] * _REPEATS
        results = [worker.run(job, arguments.timeout) for worker in workers]
        columns = [
            format_percentiles(result.steps) if result.verdict == "passed" else result.verdict
            for result in results
        ]
        tight_times = time_tight_steps(engine.compile(schema), tokens, row)
        rows.append([name, format_percentiles(tight_times), *columns])
    for worker in workers:
        worker.close()
    print_table(["step p50 / p99, µs", "ours, tight budget", *names], rows)


if __name__ == "__main__":
    main()
