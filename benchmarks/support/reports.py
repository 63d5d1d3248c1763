"""Tables and a plot of replay results. Times are compared on schemas that both engines pass."""

from collections import Counter
from dataclasses import dataclass
from importlib.metadata import version

import numpy as np

from benchmarks.support.engines import ENGINES

VERDICTS = ("passed", "unsound", "incomplete", "refused", "timed out", "crashed")


@dataclass
class ReplayResult:
    """The result of one schema on one engine. `verdict` is one of `VERDICTS`."""

    verdict: str
    compile: float | None = None  # seconds
    once: float | None = None  # seconds, for the compile and the first valid instance's steps
    steps: np.ndarray | None = None  # nanoseconds
    load: float | None = None  # seconds, from loading the file to the first mask
    size: int | None = None  # bytes on disk
    memory: int | None = None  # bytes of a loaded table, excluding memory shared between tables
    peak_memory: int = 0  # peak resident bytes of the process so far
    detail: str = ""


# (column title, field of ReplayResult, percentile, divisor from the field's unit to the title's)
MEASURES = (
    ("compile p50, ms", "compile", 50, 1e-3),
    ("compile p90, ms", "compile", 90, 1e-3),
    ("compile and one document p50, ms", "once", 50, 1e-3),
    ("step p50, µs", "steps", 50, 1e3),
    ("step p99, µs", "steps", 99, 1e3),
    ("saved size p50, kB", "size", 50, 1e3),
    ("load p50, ms", "load", 50, 1e-3),
)


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print()


def _collect_values(results, names, field):
    values = [value for name in names if (value := getattr(results[name], field)) is not None]
    return np.hstack(values) if values else []


def _list_passed_schemas(*engines):
    """Return the names of the schemas that passed in every one of the result maps `engines`."""
    return [
        name for name in engines[0] if all(results[name].verdict == "passed" for results in engines)
    ]


def print_report(results, list_failures):
    """Print verdict counts, and compare the first engine in `results` with each of the others."""
    rows = []
    for engine, by_schema in results.items():
        counts = Counter(result.verdict for result in by_schema.values())
        columns = [
            f"{counts[verdict]} ({counts[verdict] / len(by_schema):.1%})" for verdict in VERDICTS
        ]
        rows.append([f"{engine} {version(ENGINES[engine].package)}", *columns])
    print_table(["engine", *VERDICTS], rows)

    (baseline, baseline_results), *peers = results.items()
    rows = []
    for engine, peer_results in peers or [(baseline, baseline_results)]:
        common_names = _list_passed_schemas(baseline_results, peer_results)
        rows.append([engine, len(common_names)])
        for _, field, percentile, unit in MEASURES:
            sides = [
                _collect_values(side, common_names, field)
                for side in (baseline_results, peer_results)
            ]
            if not all(map(len, sides)):
                rows[-1].append("")
                continue
            baseline_value, peer_value = (np.percentile(side, percentile) / unit for side in sides)
            rows[-1].append(
                f"{baseline_value:,.2f} / {peer_value:,.2f} = {peer_value / baseline_value:.2f}x"
            )
    print_table([f"{baseline} / peer", "schemas", *(title for title, *_ in MEASURES)], rows)

    slowest = max(baseline_results, key=lambda name: baseline_results[name].compile or 0)
    print(
        f"{baseline}: slowest compile {baseline_results[slowest].compile:.1f} s ({slowest}), ",
        end="",
    )
    peak_memory = max(result.peak_memory for result in baseline_results.values())
    print(f"peak process memory {peak_memory / 1e9:.1f} GB")
    if len(
        memory := _collect_values(
            baseline_results, _list_passed_schemas(baseline_results), "memory"
        )
    ):
        p50, p99 = np.percentile(memory, [50, 99]) / 1e3
        print(f"{baseline}: a table's own memory is {p50:,.0f} kB at p50, and {p99:,.0f} kB at p99")
    for name, result in baseline_results.items() if list_failures else ():
        if result.verdict != "passed":
            print(name, result.verdict, result.detail)


def plot_tails(results, path):
    """Save to `path` a plot of the complementary CDFs of step time and of compile time."""
    from matplotlib.figure import Figure

    common = _list_passed_schemas(*results.values())
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panels = (("steps", "step, µs", 1e3), ("compile", "compile, ms", 1e-3))
    for axes, (field, title, unit) in zip(figure.subplots(1, 2), panels, strict=True):
        for engine, by_schema in results.items():
            times = np.sort(_collect_values(by_schema, common, field)) / unit
            label = ENGINES[engine].package
            axes.loglog(times, np.arange(len(times), 0, -1) / len(times), label=label)
        axes.set(xlabel=title, ylabel="share that takes longer")
        axes.grid(alpha=0.3)
    figure.axes[0].legend(loc="lower left")
    figure.suptitle(f"Latency tails on the {len(common)} schemas that every engine passes")
    figure.savefig(path, dpi=90)
