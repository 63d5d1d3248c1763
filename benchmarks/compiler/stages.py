"""Times each stage of a compile, and the minimum cost of a step called from Python.

    python -m benchmarks stages DIRECTORY [--every 20]

The schemas are sorted by total compile time. Each stage's time is averaged over percentiles 40 to
60, and over percentiles 85 to 95. The options are those of the `replay` benchmark.
"""

import argparse
import json
import warnings
from pathlib import Path
from time import perf_counter, perf_counter_ns

import numpy as np

from benchmarks.support.reports import print_table
from fsmcompile import CompileError, Options, SchemaWarning, Vocabulary, compile_regex, warm_up
from fsmcompile.sources import schema_automaton
from fsmcompile.tokens.lift import lift_automaton
from fsmruntime import DEAD
from fsmruntime.garbage_collection import disable_gc
from fsmruntime.kernels.packing import pack_table
from tests.support.real_tokenizers import NAMES, load_tokenizer

STAGES = "schema to fragments", "link", "lift to tokens", "pack", "collect garbage"


def measure_stage_times(schema, vocabulary):
    times = [perf_counter()]

    def record_time(result):
        times.append(perf_counter())
        return result

    with disable_gc():
        automaton = record_time(
            schema_automaton(schema, Options(extra_properties=True, nullable=False))
        )
        arrays, _ = record_time(
            lift_automaton(record_time(automaton.link_fragments()), vocabulary, frozenset())
        )
        record_time(pack_table(arrays))
    return np.diff([*record_time(times)])


def measure_min_step_time(vocabulary):
    """Return the median nanoseconds of a step in the DEAD state, which performs no lookup.

    The step is timed as in the `replay` benchmark.
    """
    table = compile_regex("a", vocabulary)
    fill, advance, times = table.fill_bitmask, table.advance, []
    row = np.zeros(table.bitmask_words, np.int32)

    def run_step(token):
        fill(DEAD, row)
        advance(DEAD, token)

    for _ in range(10_000):
        start_time = perf_counter_ns()
        run_step(0)
        times.append(perf_counter_ns() - start_time)
    return np.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="MaskBench's JSON files")
    parser.add_argument("--every", type=int, default=20, help="use every Nth file")
    parser.add_argument("--tokenizer", choices=NAMES, default="llama3")
    arguments = parser.parse_args()

    warnings.simplefilter("ignore", SchemaWarning)
    warm_up(vocabulary := Vocabulary.from_tokenizer(load_tokenizer(arguments.tokenizer)))
    times = []
    for path in sorted(arguments.directory.glob("*.json"))[:: arguments.every]:
        try:
            times.append(
                1e3 * measure_stage_times(json.loads(path.read_bytes())["schema"], vocabulary)
            )
        except CompileError:
            continue
    times.sort(key=sum)
    quantile_ranges = ((0.4, 0.6), (0.85, 0.95))
    means = [
        np.mean(times[int(low * len(times)) : int(high * len(times))], axis=0)
        for low, high in quantile_ranges
    ]
    rows = [[name, *(f"{mean[index]:.2f}" for mean in means)] for index, name in enumerate(STAGES)]
    print_table(["stage", "around p50, ms", "around p90, ms"], rows)
    microseconds = measure_min_step_time(vocabulary) / 1e3
    print(f"A step that only writes an empty mask takes {microseconds:.2f} µs.")


if __name__ == "__main__":
    main()
