"""Format findings as text, as JSON and as GitHub Actions annotations."""

import os
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from fsmcli import terminal

if TYPE_CHECKING:
    from fsmcompile.inputs import Finding

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold"}
_PROPERTY_ESCAPES = str.maketrans({"%": "%25", ":": "%3A", ",": "%2C"})


def print_findings(findings: Iterable["Finding"], stderr: bool = False) -> None:
    print_line = partial(terminal.print_line, stderr=stderr)
    for finding in findings:
        path, line, column, pointer = finding.position
        position = ":".join(str(part) for part in (path, line, line and column) if part)
        heading = f"{finding.severity}[{finding.kind}]", _STYLES[finding.severity]
        print_line((position, "bold"), ": ", heading, " ", finding.cause)
        if pointer is not None:
            print_line(("  at:  ", "dim"), f"#{pointer}")
        if finding.remedy:
            print_line(("  fix: ", "dim"), finding.remedy)


def fail_with_findings(findings: Iterable["Finding"]) -> NoReturn:
    """Print `findings` to standard error, and exit with `EXIT_CANNOT_RUN`."""
    print_findings(findings, stderr=True)
    raise SystemExit(terminal.EXIT_CANNOT_RUN)


def print_annotations(findings: Iterable["Finding"]) -> None:
    """Print each of `findings` as a GitHub Actions workflow command."""
    for finding in findings:
        path, line, column, pointer = finding.position
        # GitHub drops or misplaces an annotation whose file is not in the repository.
        is_file = os.path.isfile(path)
        position = (
            {"file": _get_repository_path(path), "line": line, "col": column} if is_file else {}
        )
        fields = position | {"title": f"lmfe-compile {finding.kind}"}
        properties = ",".join(
            f"{name}={terminal.escape_unprintable(str(value)).translate(_PROPERTY_ESCAPES)}"
            for name, value in fields.items()
            if value is not None
        )
        message = finding.cause if pointer is None else f"#{pointer}: {finding.cause}"
        message = f"{message}; {finding.remedy}" if finding.remedy else message
        message = message if is_file else f"{path}: {message}"
        level = "notice" if finding.severity == "note" else finding.severity
        terminal.print_line(f"::{level} {properties}::{message.replace('%', '%25')}")


def _get_repository_path(path: str) -> str:
    """Return `path` relative to the checkout, because a workflow step can run in any directory."""
    return os.path.relpath(path, os.environ.get("GITHUB_WORKSPACE") or ".").replace(os.sep, "/")


def serialize_finding(finding: "Finding") -> dict[str, Any]:
    """Return the fields of `finding` and of its position as one flat JSON object."""
    return {
        name: value for name, value in vars(finding).items() if name != "position"
    } | finding.position._asdict()
