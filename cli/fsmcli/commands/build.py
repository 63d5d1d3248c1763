"""`lmfe-compile build`"""

import dataclasses
import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from fsmcli import terminal
from fsmcli.findings import print_annotations, print_findings, serialize_finding
from fsmcli.flags import Allow, Format, ProjectFlags, SourceFlags, Sources, Tokenizers

if TYPE_CHECKING:
    from fsmcache import Outcome
    from fsmcompile.inputs import Finding

_STYLES = {"built": "green", "cached": "green", "failed": "red", "stale": "yellow"}


def build_artifacts(
    sources: Sources = None,
    *,
    tokenizers: Tokenizers = None,
    output: Annotated[
        str | None,
        Option(
            "--output", "-o", metavar="DIR", help="A directory or fsspec URL. [default: artifacts]"
        ),
    ] = None,
    stop_tokens: Annotated[
        list[int] | None,
        Option("--stop-token", metavar="ID", help="An additional stop token. May be repeated."),
    ] = None,
    check: Annotated[
        bool, Option("--check", help="Write nothing, and fail if an artifact is stale.")
    ] = False,
    prune: Annotated[
        bool, Option("--prune", help="Remove artifacts that were built from other sources.")
    ] = False,
    jobs: Annotated[
        int | None,
        Option("--jobs", "-j", metavar="N", min=1, help="Number of workers. [default: automatic]"),
    ] = None,
    dask: Annotated[
        str | None, Option(metavar="ADDRESS", help="Compile on this Dask scheduler's cluster.")
    ] = None,
    allow: Allow = None,
    format: Format = "text",
    flags: SourceFlags,
    project_flags: ProjectFlags,
) -> None:
    """Compile sources to DIR/NAME.npz and a manifest. Only changed sources are rebuilt."""
    import fsmcache
    from fsmcache.builds import assign_output_directories, check_names
    from fsmcli.project import Project, is_artifact

    start_time = time.perf_counter()
    project = Project(project_flags)
    allowed_kinds = project.make_policy(None, allow, None).allowed
    origins = project.resolve_origins(sources, flags)
    check_names(origins)
    tokenizer_names = project.resolve_tokenizers(tokenizers)
    if not tokenizer_names:
        terminal.exit_with_error(
            "no tokenizer is given; use --tokenizer, or tokenizers in [tool.lmfe-compile]"
        )
    output_root = output or project.config.resolve_path(project.config.output or "artifacts")
    if is_artifact(output_root):
        terminal.exit_with_error(
            f"--output must be a directory, not {output_root}; --name sets an artifact's name"
        )
    directories = assign_output_directories(
        output_root, [project.load_vocabulary(name, stop_tokens) for name in tokenizer_names]
    )

    results: list[tuple[str, Outcome]] = []
    with _use_dask_cluster(dask) if dask else nullcontext():
        for directory, vocabulary in directories.items():
            outcomes = fsmcache.build(
                origins,
                vocabulary,
                directory,
                cache=project.cache,
                jobs=jobs or (-1 if dask else None),
                prune=prune,
                dry_run=check,
                progress=partial(terminal.track_progress, label="Building"),
            )
            for outcome in outcomes:
                reported = [
                    finding for finding in outcome.findings if finding.kind not in allowed_kinds
                ]
                path = f"{directory.rstrip('/')}/{outcome.name}.npz"
                results.append((path, dataclasses.replace(outcome, findings=reported)))

    findings = dict.fromkeys(finding for _, outcome in results for finding in outcome.findings)
    if format == "json":
        print(
            json.dumps([_serialize_outcome(path, outcome) for path, outcome in results], indent=2)
        )
    elif format == "github":
        print_annotations(
            [
                *findings,
                *(
                    _make_stale_finding(path, outcome.reason)
                    for path, outcome in results
                    if outcome.reason
                ),
            ]
        )
    else:
        _print_summary(
            [(path, outcome) for path, outcome in results if outcome.status != "current"], check
        )
        print_findings(findings, stderr=True)

    counts = Counter(outcome.status for _, outcome in results)
    totals = ", ".join(f"{count:,} {status}" for status, count in sorted(counts.items()))
    advice = " Run the build without --check." if counts["stale"] else ""
    terminal.print_stderr_line(f"{totals} in {time.perf_counter() - start_time:.2f} s.{advice}")
    if counts["failed"] or counts["stale"]:
        raise SystemExit(terminal.EXIT_FINDINGS)


@contextmanager
def _use_dask_cluster(address: str) -> Iterator[None]:
    """Run joblib tasks on the Dask scheduler at `address` within the context."""
    from joblib import parallel_config

    try:
        from distributed import Client

        client = Client(address)
    except ImportError:
        terminal.exit_with_error("--dask needs Dask; install lmfe-compile[dask]")
    except (OSError, ValueError) as error:
        terminal.exit_with_error(f"cannot reach the Dask scheduler: {error}")
    with client, parallel_config(backend="dask"):
        yield


def _print_summary(changed: Sequence[tuple[str, "Outcome"]], is_dry_run: bool) -> None:
    """Print one row for each `(path, outcome)` in `changed`. A dry run shows why it is stale."""
    rows: list[Sequence[terminal.Span]] = []
    if any(outcome.entry for _, outcome in changed):
        rows.append(
            [
                (heading, "dim")
                for heading in ("", "artifact", "states", "size", "time", "narrowings")
            ]
        )
    for path, outcome in changed:
        statistics = ["", "", "", ""]
        if entry := outcome.entry:
            milliseconds = f"{outcome.seconds * 1000:,.0f} ms" if outcome.seconds else ""
            kinds = ", ".join(sorted({narrowing.kind for narrowing in entry.narrowings}))
            statistics = [
                f"{entry.states:,}",
                terminal.format_size(entry.size),
                milliseconds,
                kinds,
            ]
        details = [outcome.reason or ""] if is_dry_run else statistics
        rows.append([(outcome.status, _STYLES.get(outcome.status, "")), path, *details])
    terminal.print_table(rows, right_aligned=() if is_dry_run else (2, 3, 4))


def _serialize_outcome(path: str, outcome: "Outcome") -> dict[str, Any]:
    findings = [serialize_finding(finding) for finding in outcome.findings]
    return {"path": path} | dataclasses.asdict(outcome) | {"findings": findings}


def _make_stale_finding(path: str, reason: str) -> "Finding":
    from fsmcompile.inputs.findings import Finding, SourcePosition

    return Finding(
        SourcePosition(path),
        "stale",
        f"the artifact is out of date: {reason}",
        "run lmfe-compile build",
    )
