"""Measures the memory of many typical artifacts, loaded on the host and in `DeviceTables`.

    python -m benchmarks residency DIRECTORY [--count 1000] [--tokenizer llama3]

DIRECTORY contains MaskBench. A subprocess builds the artifacts, with default options, so that this
process's memory growth matches that of a server.
"""

import argparse
import resource
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

from benchmarks.compiler.commands import time_command, write_schemas
from fsmruntime import ArtifactFolder
from fsmruntime.core.packed import count_shared_bytes
from fsmruntime.torch import DeviceTables
from tests.support.real_tokenizers import NAMES, locate_tokenizer


def get_peak_rss_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--tokenizer", choices=NAMES, default="llama3")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        write_schemas(arguments.directory, work_directory / "schemas", arguments.count)
        time_command(
            ["build", "schemas", "--tokenizer", locate_tokenizer(arguments.tokenizer)],
            work_directory,
        )
        disk_bytes = sum(
            file.stat().st_size for file in (work_directory / "artifacts").glob("*.npz")
        )
        artifacts = ArtifactFolder(work_directory / "artifacts")
        next(iter(artifacts.values()))  # Load the kernels before measuring the tables.
        before, started = get_peak_rss_bytes(), perf_counter()
        tables = list(artifacts.values())
        load_seconds, rss_growth = perf_counter() - started, get_peak_rss_bytes() - before
    print(
        f"{len(tables):,} artifacts, {disk_bytes / 1e6:,.0f} MB on disk, "
        f"load in {load_seconds:.1f} s"
    )
    unshared_sizes = [table.own_nbytes for table in tables]
    print(f"  the median table's own memory is {median(unshared_sizes) / 1e3:,.0f} kB")
    sizes = {
        "their own memory": sum(unshared_sizes),
        "what they share": count_shared_bytes(table.packed for table in tables),
        "the process grew": rss_growth,
        "in DeviceTables on a CPU": DeviceTables(tables).nbytes,
        "in DeviceTables on another device": DeviceTables(tables, backend="indexing").nbytes,
    }
    for label, size in sizes.items():
        print(f"  {label:34}{size / 1e6:7,.0f} MB")


if __name__ == "__main__":
    main()
