"""`lmfe-compile inspect`"""

import dataclasses
import json
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from fsmcli import terminal
from fsmcli.flags import Json, ProjectFlags, SourceFlags, Target, Tokenizer

if TYPE_CHECKING:
    from fsmcompile.inputs import Input
    from fsmruntime import Table
    from fsmruntime.metadata import Source


def inspect_targets(
    target: Target = None,
    *,
    tokenizer: Tokenizer = None,
    dot: Annotated[
        bool, Option("--dot", help="Print the Graphviz graph of a small automaton.")
    ] = False,
    as_json: Json = False,
    flags: SourceFlags,
    project_flags: ProjectFlags,
) -> None:
    """Show the size, narrowings and costliest subschemas of a source, artifact or directory."""
    from fsmcli.project import Project, is_artifact_directory
    from fsmcompile.inspection import render_dot
    from fsmruntime import Table

    project = Project(project_flags)
    targets = (
        {"": project.load_target(target, flags)} if dot else project.load_targets(target, flags)
    )
    reports = {}
    for name, loaded_target in targets.items():
        if isinstance(loaded_target, Table) and tokenizer:
            loaded_target.check_vocabulary(project.load_vocabulary(tokenizer))
        if dot:
            print(render_dot(project.make_subject(loaded_target, None).table), end="")
            return
        table = (
            loaded_target
            if isinstance(loaded_target, Table)
            else project.make_subject(loaded_target, tokenizer).table
        )
        source = (
            table.metadata.source
            if isinstance(loaded_target, Table)
            else _map_pointers_to_document(table, loaded_target)
        )
        reports[name] = (
            _collect_statistics(table, table is loaded_target or bool(tokenizer)),
            source,
        )

    is_listing = len(reports) != 1 or is_artifact_directory(target or "")
    if as_json:
        json_reports = {
            name: statistics | {"source": dataclasses.asdict(source)}
            for name, (statistics, source) in reports.items()
        }
        print(json.dumps(json_reports if is_listing else json_reports.popitem()[1], indent=2))
        return
    for name, (statistics, source) in reports.items():
        if is_listing:
            _print_heading(f"== {name}")
        _print_report(statistics, source)


def _map_pointers_to_document(table: "Table", source_input: "Input") -> "Source":
    """Return the source metadata of `table`, with pointers into the document of `source_input`."""
    source, map_pointer = table.metadata.source, source_input.content.to_document_pointer
    narrowings = (
        dataclasses.replace(narrowing, pointer=map_pointer(narrowing.pointer))
        for narrowing in source.narrowings
    )
    costs = dict.fromkeys(
        (map_pointer(pointer), state_count) for pointer, state_count in source.costs
    )
    return dataclasses.replace(source, narrowings=tuple(narrowings), costs=tuple(costs))


def _collect_statistics(table: "Table", has_tokenizer: bool) -> dict[str, Any]:
    statistics = {"kind": table.metadata.source.kind, "states": table.state_count}
    if not has_tokenizer:
        return statistics | {"min_bytes": table.min_tokens - 1}
    return statistics | {
        "min_tokens": table.min_tokens,
        "file_size": len(table.to_bytes()),
        "memory_size": table.nbytes,
        "tokenizer": table.metadata.vocabulary_name,
        "tokens": table.vocabulary_size,
        "stop_tokens": list(table.stop_tokens),
        "fingerprint": table.metadata.fingerprint,
    }


def _print_report(statistics: dict[str, Any], source: "Source") -> None:
    rows: list[list[terminal.Span]] = []
    options = " ".join(
        f"{name}={value}" for name, value in source.options.items() if value or type(value) is int
    )
    for name, value in (statistics | {"options": options}).items():
        if isinstance(value, int):
            value = terminal.format_size(value) if name.endswith("_size") else f"{value:,}"
        rows.append([(name.replace("_", " "), "dim"), str(value)])
    terminal.print_table(rows)
    if source.costs:
        _print_heading("Costliest subschemas, in states")
        terminal.print_table(
            [[f"{state_count:,}", f"#{pointer}"] for pointer, state_count in source.costs],
            right_aligned=[0],
        )
    if source.narrowings:
        _print_heading("Narrowings")
        terminal.print_table(
            [[(narrowing.kind, "dim"), str(narrowing)] for narrowing in source.narrowings]
        )


def _print_heading(text: str) -> None:
    terminal.print_line()
    terminal.print_line((text, "bold"))
