"""Times each command of the CLI in a new process, cold and then warm.

    python -m benchmarks commands DIRECTORY [--count 100] [--tokenizer llama3]

DIRECTORY contains MaskBench. The schemas are sampled evenly from its Glaiveai2K and Github_easy
subsets. The cold time is that of a fresh install: no kernel is compiled and nothing is cached, but
the tokenizer is on disk. The warm time is the median of the following runs.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

from tests.support.real_tokenizers import NAMES, locate_tokenizer

INVOICE = Path(__file__).parents[2] / "examples" / "invoice.json"
FIRST_MASK = """
import sys
from fsmcompile import Vocabulary, compile_json_schema

table = compile_json_schema(open(sys.argv[1]).read(), Vocabulary.from_tokenizer(sys.argv[2]))
table.allowed_tokens(table.start)
"""


def write_schemas(corpus, directory, count):
    files = sorted([*corpus.rglob("Glaiveai2K*.json"), *corpus.rglob("Github_easy*.json")])
    if len(files) < count:
        sys.exit(f"{corpus} has {len(files)} eligible schemas, fewer than {count}")
    directory.mkdir()
    for file in files[:: len(files) // count][:count]:
        schema = json.loads(file.read_bytes())["schema"]
        (directory / file.name).write_text(json.dumps(schema, indent=2))


def time_command(arguments, work_directory):
    environment = os.environ | {
        "NUMBA_CACHE_DIR": str(work_directory / "kernels"),
        "LMFE_COMPILE_CACHE": str(work_directory / "cache"),
    }
    program = () if arguments[0] == "-c" else ("-m", "fsmcli")
    command = [sys.executable, *program, *map(str, arguments)]
    start_time = perf_counter()
    result = subprocess.run(
        command, cwd=work_directory, env=environment, capture_output=True, text=True
    )
    if result.returncode > 1 or "Traceback" in result.stderr:
        sys.exit(result.stderr)
    return perf_counter() - start_time


def remove_directories(work_directory, *names):
    for name in names:
        shutil.rmtree(work_directory / name, ignore_errors=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--tokenizer", choices=NAMES, default="llama3")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", metavar="WORD", help="prefixes of the rows to run")
    arguments = parser.parse_args()

    tokenizer = locate_tokenizer(arguments.tokenizer)
    build = ["build", "schemas", "--tokenizer", tokenizer]
    count_label = f"{arguments.count} schemas"
    # A row's label, its command, and the directories to remove before each warm run.
    rows = [
        ("--help", ["--help"], ()),
        ("warm", ["warm"], ()),
        ("Python, to the first mask", ["-c", FIRST_MASK, INVOICE, tokenizer], ()),
        (f"check, {count_label}", ["check", "schemas"], ()),
        (f"build, {count_label}, empty cache", build, ("artifacts", "cache")),
        (f"build, {count_label}, from the cache", build, ("artifacts",)),
        (f"build, {count_label}, no change", build, ()),
        ("inspect", ["inspect", INVOICE], ()),
        ("match", ["match", INVOICE, "{}"], ()),
        ("sample", ["sample", INVOICE], ()),
    ]
    print("| Command | Cold, s | Warm, s |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        work_directory, previous = Path(directory), None
        write_schemas(arguments.directory, work_directory / "schemas", arguments.count)
        for label, command, removed in rows:
            if not label.startswith(tuple(arguments.only or [""])):
                continue
            cold = ""
            if command != previous:
                remove_directories(work_directory, "kernels", "cache", "artifacts")
                cold, previous = f"{time_command(command, work_directory):.2f}", command
            warm = []
            for _ in range(arguments.repeats):
                remove_directories(work_directory, *removed)
                warm.append(time_command(command, work_directory))
            print(f"| {label} | {cold} | {statistics.median(warm):.2f} |", flush=True)


if __name__ == "__main__":
    main()
