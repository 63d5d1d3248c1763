"""The state of one attempt to build a schema's fragments: its bounds and its report."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from fsmcompile.errors import BudgetError
from fsmcompile.options import Options, PropertyOrder
from fsmcompile.schema.build.punctuation.styles import Style
from fsmcompile.schema.build.queries import Query, Recognizer, TypedQuery
from fsmcompile.schema.report import Report
from fsmcompile.work import WorkLimitError, charge_work
from fsmruntime.metadata import NarrowingKind

_STEP_WORK = 15_000


class StateLimitError(BudgetError):
    """The fragments exceed `max_states` in total. Tighter `AttemptBounds` may avoid that."""


@dataclass(frozen=True)
class AttemptBounds:
    """The restrictions, beyond the options, under which one attempt tries to meet the limits.

    Attributes:
        extra_properties: whether undeclared keys are generated.
        prunes_branches: whether reading a declared key drops the branches that do not declare it.
        order: the key order of an object that has several branches.
    """

    extra_properties: bool
    prunes_branches: bool
    order: PropertyOrder


class BuildContext(ABC):
    """The compilation state that the builders for all JSON types share.

    Attributes:
        key_orders: for objects that are built more than once, the first `KeyOrder` that has not
            exceeded the transition limit.
        style: the style of the current array or object, and of the values in it.
        pointer_stack: for each value under construction, the JSON pointers of all subschemas that
            have its constraint.
    """

    def __init__(self, options: Options, bounds: AttemptBounds, style: Style) -> None:
        self.options, self.bounds, self.style, self.report = options, bounds, style, Report()
        self.key_orders: dict[tuple[TypedQuery, ...], int] = {}
        self.pointer_stack: list[Sequence[str]] = [[""]]
        self.is_memoryless = False

    @abstractmethod
    def get_recognizer(self, queries: tuple[Query, ...]) -> Recognizer | None:
        """Return the recognizer of a nested value, or None if no value satisfies any query."""

    @property
    def pointer(self) -> str:
        """The JSON pointer of the current subschema."""
        return self.pointer_stack[-1][0]

    @contextmanager
    def enter_subschema(self, pointers: Sequence[str], style: Style) -> Iterator[None]:
        self.pointer_stack.append(pointers)
        previous, self.style = self.style, style
        try:
            yield
        except WorkLimitError as error:
            located = error if error.pointer is not None else error.attach_pointer(self.pointer)
            raise located from None
        finally:
            self.style = previous
            self.pointer_stack.pop()

    @contextmanager
    def disable_memory(self) -> Iterator[None]:
        """Build recognizers without memory bits, as the items of a `uniqueItems` array require."""
        previous, self.is_memoryless = self.is_memoryless, True
        try:
            yield
        finally:
            self.is_memoryless = previous

    def record_narrowing(self, kind: NarrowingKind, detail: str, option: str | None = None) -> None:
        """Record a narrowing of the current subschema."""
        for pointer in self.pointer_stack[-1]:
            self.report.record_narrowing(kind, pointer, detail, option)

    def charge_steps(self, steps: int) -> None:
        """Charge `steps` to the work limit. A step is about one transition of one branch."""
        charge_work(_STEP_WORK * steps)

    def check_state_limit(self, state_count: int, remedy: str = "") -> None:
        """Raise `StateLimitError` for the current subschema if `state_count` > `max_states`."""
        if state_count > self.options.max_states:
            raise self.make_state_limit_error(f"needs {state_count:,} states or more", remedy)

    def make_state_limit_error(self, detail: str, remedy: str = "") -> BudgetError:
        return StateLimitError(
            f"for a limit of {self.options.max_states:,} states, this subschema {detail}",
            pointer=self.pointer,
            remedy=f"{remedy or 'simplify it'}, or raise max_states",
        )
