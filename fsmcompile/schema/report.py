"""Collects the errors and narrowings of one compilation."""

from collections.abc import Container

from fsmcompile.errors import CompileError
from fsmruntime.metadata import Narrowing, NarrowingKind


class Report:
    """The distinct errors and narrowings of a compilation, in the order in which they occurred."""

    def __init__(self) -> None:
        self._errors: dict[str, CompileError] = {}
        self._narrowings: dict[tuple[NarrowingKind, str, str, str | None], None] = {}

    def record_error(self, error: CompileError) -> None:
        self._errors.setdefault(str(error), error)

    def record_unenforceable(
        self, keyword: str, error: CompileError, unenforced: Container[str]
    ) -> None:
        """Record `error` as a narrowing if `keyword` is in `unenforced`, else as an error."""
        if keyword in unenforced:
            detail = f"{keyword} is not enforced: {error.cause}"
            self.record_narrowing("unenforced", error.pointer or "", detail, "unenforced")
        else:
            suggestion = f"list {keyword!r} in unenforced to let it pass"
            remedy = f"{error.remedy}, or {suggestion}" if error.remedy else suggestion
            self.record_error(error.replace(remedy=remedy))

    def record_narrowing(
        self, kind: NarrowingKind, pointer: str, detail: str, option: str | None = None
    ) -> None:
        self._narrowings[kind, pointer, detail, option] = None

    @property
    def narrowings(self) -> list[Narrowing]:
        return [Narrowing(*fields) for fields in self._narrowings]

    def raise_errors(self) -> None:
        """Raise the first recorded error, if there is one, with the others attached."""
        if self._errors:
            first, *others = self._errors.values()
            raise first.replace(others=others)
