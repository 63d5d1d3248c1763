"""The compiler's exceptions and warnings."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, Self

from fsmruntime.metadata import Narrowing

_FIELDS = ("cause", "pointer", "line", "column", "remedy", "others")


class CompileError(Exception):
    """A source cannot be compiled. Instances are immutable; `replace` returns a modified copy.

    Attributes:
        cause: the description of the error.
        pointer: JSON pointer to the offending part of a schema ("" is the root).
        line: 1-based line in the source's text.
        column: 1-based column in that line, or in a regex.
        remedy: a suggested fix, which names the relevant option if there is one.
        others: additional errors in the same source.
    """

    def __init__(
        self,
        cause: str,
        *,
        pointer: str | None = None,
        line: int | None = None,
        column: int | None = None,
        remedy: str | None = None,
        others: Sequence["CompileError"] = (),
    ) -> None:
        super().__init__(cause)
        self.cause: Final = cause
        self.pointer: Final = pointer
        self.line: Final = line
        self.column: Final = column
        self.remedy: Final = remedy
        self.others: Final = others

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the attribute values in `changes`."""
        fields = {name: getattr(self, name) for name in _FIELDS}
        return type(self)(**fields | changes)

    def map_pointers(self, translate_pointer: Callable[[str], str]) -> Self:
        """Return a copy with `translate_pointer` applied to `pointer`, here and in `others`."""
        others = [other.map_pointers(translate_pointer) for other in self.others]
        return self.replace(pointer=translate_pointer(self.pointer or ""), others=others)

    def attach_pointer(self, pointer: str) -> Self:
        """Convert an error in an embedded pattern or grammar to an error at `pointer`.

        The line and column refer to the embedded text, so they are moved into `cause`.
        """
        line = "" if self.line is None else f"line {self.line}, "
        cause = self.cause if self.column is None else f"{self.cause} ({line}column {self.column})"
        return type(self)(cause, pointer=pointer, remedy=self.remedy)

    def __str__(self) -> str:
        locations = [
            f"{prefix}{location}"
            for prefix, location in (
                ("#", self.pointer),
                ("line ", self.line),
                ("column ", self.column),
            )
            if location is not None
        ]
        message = f"{', '.join(locations)}: {self.cause}" if locations else self.cause
        return f"{message}; {self.remedy}" if self.remedy else message


class UnsupportedError(CompileError):
    """The source is well formed, but has a constraint that no finite automaton enforces."""


class BudgetError(CompileError):
    """The source or its automaton exceeds a compiler limit. Unrelated to token budgets."""


class UnsatisfiableError(CompileError):
    """The source's language is empty."""


class BoundsError(CompileError):
    """Valid texts may exist, but none is within the options' bounds and can be tokenized."""


class SchemaWarning(UserWarning):
    """A schema has a probable misspelling of a keyword, which constrains nothing."""


def warn_of_misspellings(narrowings: Iterable[Narrowing]) -> None:
    """Issue a `SchemaWarning` for each "misspelt" narrowing, attributed to the caller's caller."""
    for narrowing in narrowings:
        if narrowing.kind == "misspelt":
            warnings.warn(str(narrowing), SchemaWarning, stacklevel=3)
