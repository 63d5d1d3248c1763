"""Diagnostics about a source, each with a position in the source's file."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from fsmcompile import errors

Severity = Literal["error", "warning", "note"]

_ERROR_KINDS = {
    errors.UnsupportedError: "unsupported",
    errors.BudgetError: "budget",
    errors.UnsatisfiableError: "unsatisfiable",
    errors.BoundsError: "bounds",
}


class SourcePosition(NamedTuple):
    """A position in a file. Lines and columns start at 1, and an unknown field is None."""

    path: str
    line: int | None = None
    column: int | None = None
    pointer: str | None = None


@dataclass(frozen=True)
class Finding:
    """One diagnostic: an error, a warning or a note about a source.

    Attributes:
        kind: a short, stable identifier. It is a narrowing kind, or an error kind such as
            "invalid", "unsupported" or "budget".
        cause: the message that describes the problem.
        remedy: a suggested fix, if there is one.
        severity: only a finding of severity "error" makes a command fail.
    """

    position: SourcePosition
    kind: str
    cause: str
    remedy: str | None = None
    severity: Severity = "error"

    @classmethod
    def from_error(cls, error: errors.CompileError, position: SourcePosition) -> Self:
        """Return the finding for `error` at `position`. The error's class determines the kind."""
        kinds = (
            kind for error_class, kind in _ERROR_KINDS.items() if isinstance(error, error_class)
        )
        return cls(position, next(kinds, "invalid"), error.cause, error.remedy)
