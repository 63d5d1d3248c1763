"""`lmfe-compile check`"""

import json
from collections import Counter
from typing import Annotated, get_args

from typer import Option

from fsmcli import terminal
from fsmcli.findings import print_annotations, print_findings, serialize_finding
from fsmcli.flags import Allow, Format, ProjectFlags, SourceFlags, Sources, Tokenizers


def check_sources(
    sources: Sources = None,
    *,
    tokenizers: Tokenizers = None,
    exact: Annotated[bool | None, Option(help="Fail if a valid value cannot be generated.")] = None,
    allow: Allow = None,
    deny: Annotated[
        list[str] | None,
        Option(metavar="KIND", help="Always fail on this kind of narrowing. May be repeated."),
    ] = None,
    check_all: Annotated[
        bool, Option("--all", help="Also check all of the project's sources.")
    ] = False,
    limit_states: Annotated[
        int | None, Option(metavar="N", min=0, help="Fail if an automaton has more than N states.")
    ] = None,
    limit_bytes: Annotated[
        str | None,
        Option(metavar="SIZE", help="Fail if an artifact exceeds SIZE. Needs a tokenizer."),
    ] = None,
    format: Format = "text",
    flags: SourceFlags,
    project_flags: ProjectFlags,
) -> None:
    """Report every problem of every source. Needs no tokenizer, and writes no artifact."""
    from fsmcache.configuration import parse_size
    from fsmcli.project import Project
    from fsmcli.repository import list_tracked_sources
    from fsmcompile.inputs.findings import Severity
    from fsmcompile.inspection import Gate

    project = Project(project_flags)
    policy = project.make_policy(exact, allow, deny)
    if check_all:
        sources = [*(project.sources or list_tracked_sources()), *(sources or ())]
    is_empty = check_all and not sources and flags.regex is None
    origins = [] if is_empty else project.resolve_origins(sources, flags)
    size_limit = project.config.limit_bytes if limit_bytes is None else limit_bytes
    # The configured tokenizers are loaded only if a size limit requires them.
    tokenizer_names = (
        (tokenizers or []) if size_limit is None else project.resolve_tokenizers(tokenizers)
    )
    if size_limit is not None and not tokenizer_names:
        terminal.exit_with_error(
            "an artifact's size depends on the tokenizer; name one with --tokenizer"
        )
    gate = Gate(
        **vars(policy),
        limit_states=project.config.limit_states if limit_states is None else limit_states,
        limit_bytes=None if size_limit is None else parse_size(size_limit),
        vocabularies=[project.load_vocabulary(name) for name in tokenizer_names],
    )

    results = terminal.track_progress(map(gate.check, origins), len(origins), "Checking")
    # Deduplicate, because several sources can reference the same faulty file.
    findings = list(
        dict.fromkeys(finding for source_findings in results for finding in source_findings)
    )
    if format == "json":
        print(json.dumps([serialize_finding(finding) for finding in findings], indent=2))
    else:
        (print_annotations if format == "github" else print_findings)(findings)

    counts = Counter(finding.severity for finding in findings)
    summary = ", ".join(
        terminal.format_count(counts[severity], severity)
        for severity in get_args(Severity)
        if counts[severity]
    )
    terminal.print_stderr_line(
        f"Checked {terminal.format_count(len(origins), 'source')}: {summary or 'no findings'}."
    )
    if counts["error"]:
        raise SystemExit(terminal.EXIT_FINDINGS)
