"""Decide which narrowings of a source are reported, and with which severity.

A narrowing is a recorded difference between what a table generates and what its source allows.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from difflib import get_close_matches

from fsmcompile.errors import CompileError
from fsmcompile.inputs.findings import Finding, Severity
from fsmcompile.inputs.input import Input
from fsmcompile.options import DEFAULT_DEPTH
from fsmruntime.metadata import NARROWING_KINDS, Effect, Narrowing

# (default severity, severity if `Policy.exact` is set) for each effect. None means not reported.
_SEVERITIES: dict[Effect, tuple[Severity | None, Severity | None]] = {
    Effect.NONE: (None, None),
    Effect.READING: ("note", "note"),
    Effect.UNCHECKED: ("warning", "warning"),
    Effect.MISTAKE: ("error", "error"),
    Effect.REMOTE: (None, "warning"),
    Effect.LOSS: (None, "error"),
    Effect.SURPRISE: ("warning", "error"),
}
# The number of decimal digits that is enough for every 64-bit integer.
_INT64_DIGITS = 20
# These formats exclude only the year 0000 and leap seconds, as Python's datetime types do.
_CALENDAR_FORMATS = ("date:", "time:", "date-time:")


@dataclass(frozen=True)
class Policy:
    """The settings that determine the severity of each narrowing.

    Attributes:
        exact: whether a narrowing that excludes a valid value is an error.
        allowed: the narrowing kinds that are never reported.
        denied: the narrowing kinds that are always errors.
    """

    exact: bool = False
    allowed: Collection[str] = ()
    denied: Collection[str] = ()

    def __post_init__(self) -> None:
        for kind in (*self.allowed, *self.denied):
            if kind not in NARROWING_KINDS:
                suggestions = get_close_matches(kind.lower(), NARROWING_KINDS, n=1)
                choices = f"the kinds are {', '.join(sorted(NARROWING_KINDS))}"
                remedy = f"did you mean {suggestions[0]}?" if suggestions else choices
                raise CompileError(f"{kind!r} is not a kind of narrowing", remedy=remedy)
        if conflicts := {*self.allowed} & {*self.denied}:
            raise CompileError(f"{min(conflicts)} is both allowed and denied")

    def make_findings(self, source: Input, narrowings: Iterable[Narrowing]) -> list[Finding]:
        """Return the reported findings for `narrowings` and for `source.find_warnings()`."""
        findings = [
            replace(warning, severity=severity)
            for warning in source.find_warnings()
            if (severity := self._get_severity(warning.kind, NARROWING_KINDS[warning.kind]))
        ]
        for narrowing in narrowings:
            if severity := self._get_severity(narrowing.kind, _get_effect(narrowing, source)):
                findings.append(source.make_finding(narrowing, severity))
        return findings

    def _get_severity(self, kind: str, effect: Effect) -> Severity | None:
        if kind in self.allowed:
            return None
        return "error" if kind in self.denied else _SEVERITIES[effect][self.exact]


def find_build_warnings(source: Input, narrowings: Iterable[Narrowing]) -> list[Finding]:
    """Return the default policy's errors and warnings, all as warnings, which fail no build."""
    findings = Policy().make_findings(source, narrowings)
    return [
        replace(finding, severity="warning") for finding in findings if finding.severity != "note"
    ]


def _get_effect(narrowing: Narrowing, source: Input) -> Effect:
    """Return the effect of `narrowing` on `source`.

    This is the effect of the narrowing's kind, unless the narrowing is harmless for this source or
    is a fallback that the compiler applied to meet `max_states`.
    """
    if narrowing.option == "max_states":  # A fallback: the requested options exceeded a limit.
        return Effect.SURPRISE
    covers_int64 = source.options.max_digits >= _INT64_DIGITS
    match narrowing.kind:
        case "digits" if covers_int64:
            return Effect.NONE
        case "format" if narrowing.detail.startswith(_CALENDAR_FORMATS):
            return Effect.NONE
        # A Python type that accepts undeclared keys declares that in its schema.
        case "closed" if source.is_model:
            return Effect.NONE
        case "magnitude" if source.is_model and covers_int64:  # A float is finite.
            return Effect.REMOTE
        case "depth" | "recursion" if source.options.depth >= DEFAULT_DEPTH:
            return Effect.REMOTE
    return NARROWING_KINDS.get(narrowing.kind, Effect.LOSS)
