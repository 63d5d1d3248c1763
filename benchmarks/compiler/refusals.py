"""Measures the processor time and peak memory of refusing sources that are too large.

    python -m benchmarks refusals [FILE ...] [--tokenizer llama3]

Each compile runs in a separate process, forked after the kernels are loaded. The peak memory is
that of the entire process, including the vocabulary.
"""

import argparse
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from time import process_time

import fsmcompile
from benchmarks.support.reports import print_table
from fsmcompile.inputs import Origin
from tests.compiler.test_work_limit import (
    PALINDROMES,
    WORDS,
    compile_many_tools,
    make_conditions,
    make_tag,
)
from tests.support.real_tokenizers import NAMES, load_tokenizer

REGEXES = [{"type": "regex", "pattern": f"[ab]*a[ab]{{16}}{word};"} for word in WORDS[:200]]
KEYWORDS = " | ".join(f'"k{word}"i NAME statement* "end"i' for word in WORDS[:300])
BLOCKS = f'start: statement+\nstatement: {KEYWORDS}\nNAME: /[a-z]+/\n%ignore " "'
# Each value is a function that takes a vocabulary.
COMPILES = {
    "Schema, 30 if/then rules": partial(fsmcompile.compile_json_schema, make_conditions(30)),
    "Regex, a million letters": partial(fsmcompile.compile_regex, "[a-z]{1000000}"),
    "GBNF, palindromes": partial(fsmcompile.compile_grammar, PALINDROMES),
    "Lark, 300 keyword blocks": partial(fsmcompile.compile_grammar, BLOCKS),
    "Tag, 200 large regexes": partial(fsmcompile.compile_structural_tag, make_tag(*REGEXES)),
    "20,000 tools": partial(compile_many_tools, WORDS),
}


def measure_compile(name):
    start_time = process_time()
    try:
        COMPILES[name]()
        outcome = "compiled"
    except fsmcompile.BudgetError as error:
        outcome = error.remedy
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    return [name, f"{process_time() - start_time:.1f}", f"{megabytes:,}", outcome]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="*", type=Path, help="additional sources")
    parser.add_argument("--tokenizer", choices=NAMES, default="llama3")
    arguments = parser.parse_args()
    vocabulary = fsmcompile.Vocabulary.from_tokenizer(load_tokenizer(arguments.tokenizer))
    fsmcompile.warm_up()
    fsmcompile.compile_json_schema({}, vocabulary)
    COMPILES.update(
        {path.name: Origin.of_file(path).read().compile_table for path in arguments.files}
    )
    rows = []
    for name in COMPILES:
        COMPILES[name] = partial(COMPILES[name], vocabulary)
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            rows.append(pool.submit(measure_compile, name).result())
    print_table(["Source", "Seconds", "Peak MB", "Remedy"], rows)


if __name__ == "__main__":
    main()
