"""The work limit, against which every stage of a compile is charged.

Work is counted, never timed, so a source gets the same result on every machine. A unit is about a
nanosecond on a current CPU, and each stage states the cost of its steps in that unit. A step that
retains memory costs several units for each byte, so the limit bounds memory too.

The `WorkMeter` of the running compile is a context variable. If none is set, work is unlimited.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any, NamedTuple, TypeVar, cast

from fsmcompile.errors import BudgetError

Function = TypeVar("Function", bound=Callable[..., Any])

_WORK_PER_STATE = 1750
# A smaller max_states does not lower the limit further: even a small table walks the vocabulary.
_MIN_SCALED_STATES = 1_000_000
_UNLIMITED = 1 << 62

# For each `Source.kind`: its name in a message, and the remedy for exceeding a limit.
_NAMES_AND_REMEDIES = {
    "json_schema": ("schema", "use fewer conditions, branches, patterns or listed values"),
    "regex": ("regex", "shorten its counted repeats, remove lookarounds"),
    "choice": ("choice", "list fewer strings"),
    "fsm": ("FSM", "use an FSM with fewer states"),
    "grammar": ("grammar", "remove rules, shorten counted repeats"),
    "structural_tag": ("structural tag", "use fewer or simpler tools, tags and schemas"),
}
_DEFAULT_NAME_AND_REMEDY = "source", "simplify its parts"


class WorkLimitError(BudgetError):
    """The compile, or a `limit_attempt` block within it, exceeded its work limit."""


class _CachedCall(NamedTuple):
    """The result of a cached call, with its work charges and nested cached calls in order."""

    key: Hashable
    result: Any
    charges: list["int | _CachedCall"]


class WorkMeter:
    """The work counter of one compile.

    Attributes:
        kind: the `Source.kind`, which selects the wording of error messages.
        used: the work units charged so far.
        limit: the maximum work of the compile, derived from `max_states`.
        ceiling: the maximum value of `used` for the current attempt; at most `limit`.
        depth_hint: a `max_depth` that is likely to fit, if a stage's size depends on the depth.
    """

    def __init__(self, kind: str, max_states: int, used: int = 0) -> None:
        self.kind, self.max_states, self.used = kind, max_states, used
        self.limit = self.ceiling = _WORK_PER_STATE * max(max_states, _MIN_SCALED_STATES)
        self.depth_hint: int | None = None
        self._charged: dict[Hashable, _CachedCall] = {}
        # The charges of the innermost cached call, recorded up to `used == _recorded_until`.
        self._charges: list[int | _CachedCall] | None = None
        self._recorded_until = 0

    def call_cached(self, key: Hashable, get_entry: Callable[[], _CachedCall]) -> Any:
        """Return the result for `key`, charging its work once per compile, even on a cache hit."""
        if self._charges is not None:
            self._charges.append(self.used - self._recorded_until)
        entry = self._charged.get(key)
        if entry is None:
            self._replay_charges(entry := get_entry())
        if self._charges is not None:
            self._charges.append(entry)
            self._recorded_until = self.used
        return entry.result

    def record_call(self, key: Hashable, compute: Callable[[], Any]) -> _CachedCall:
        """Call `compute`, and return a cache entry for `key` with its result and its charges."""
        outer_charges, charges = self._charges, list[int | _CachedCall]()
        self._charges, self._recorded_until = charges, self.used
        try:
            result = compute()
            charges.append(self.used - self._recorded_until)
        finally:
            self._charges = outer_charges
        entry = self._charged[key] = _CachedCall(key, result, charges)
        return entry

    def _replay_charges(self, entry: _CachedCall) -> None:
        """Charge the recorded work of `entry`, skipping calls that this meter already charged."""
        if entry.key not in self._charged:
            for charge in entry.charges:
                if isinstance(charge, int):
                    charge_work(charge)
                else:
                    self._replay_charges(charge)
            self._charged[entry.key] = entry


_active_meter: ContextVar[WorkMeter | None] = ContextVar("work_meter", default=None)


def get_meter() -> WorkMeter | None:
    return _active_meter.get()


@contextmanager
def use_meter(meter: WorkMeter | None) -> Iterator[None]:
    """Charge the block's work to `meter`. If `meter` is None, the work is not counted."""
    token = _active_meter.set(meter)
    try:
        yield
    finally:
        _active_meter.reset(token)


def charge_work(units: int) -> None:
    """Add `units` to the active meter, and raise `WorkLimitError` if that exceeds its ceiling."""
    meter = _active_meter.get()
    if meter is not None:
        meter.used += units
        if meter.used > meter.ceiling:
            meter.used = meter.ceiling
            raise make_limit_error("exceeds the work limit", meter.max_states, WorkLimitError)


def get_remaining_work() -> int:
    meter = _active_meter.get()
    return _UNLIMITED if meter is None else meter.ceiling - meter.used


@contextmanager
def limit_attempt(units: int) -> Iterator[None]:
    """Limit the block to `units` of work, which reserves the remaining work for a fallback."""
    meter = _active_meter.get() or _make_unlimited_meter()
    outer_ceiling = meter.ceiling
    meter.ceiling = min(outer_ceiling, meter.used + units)
    try:
        with use_meter(meter):
            yield
    finally:
        meter.ceiling = outer_ceiling


def set_depth_hint(depth: int) -> None:
    """Record that the compile's size depends on `max_depth`, and that `depth` is likely to fit."""
    if meter := _active_meter.get():
        meter.depth_hint = depth


def make_limit_error(
    problem: str, max_states: int | None = None, error_type: type[BudgetError] = BudgetError
) -> BudgetError:
    """Return an `error_type` whose message names the kind of source, followed by `problem`.

    Pass `max_states` if increasing that option can fix the error.
    """
    meter = _active_meter.get()
    name, remedy = _NAMES_AND_REMEDIES.get(meter.kind if meter else "", _DEFAULT_NAME_AND_REMEDY)
    if max_states is None:
        return error_type(f"the {name} {problem}", remedy=remedy)
    cause = f"the {name} {problem} for {max_states:,} states"
    return error_type(cause, remedy=f"{remedy}, or raise max_states")


def cache_with_work(maxsize: int | None) -> Callable[[Function], Function]:
    """Return an `lru_cache` decorator for a function that charges work.

    The function must take only positional arguments. A cache hit is charged the work of the
    original call, so whether a compile exceeds the limit does not depend on earlier compiles.
    """

    def wrap_function(function: Function) -> Function:
        @lru_cache(maxsize)
        def get_entry(*arguments: Hashable) -> _CachedCall:
            meter = _active_meter.get() or _make_unlimited_meter()
            with use_meter(meter):
                return meter.record_call((function, arguments), lambda: function(*arguments))

        @wraps(function)
        def call_function(*arguments: Hashable) -> Any:
            meter = _active_meter.get()
            if meter is None:
                return get_entry(*arguments).result
            return meter.call_cached((function, arguments), lambda: get_entry(*arguments))

        return cast(Function, call_function)

    return wrap_function


def _make_unlimited_meter() -> WorkMeter:
    return WorkMeter("", _UNLIMITED // _WORK_PER_STATE)
