"""Binary search for a `max_depth` at which a source that exceeded a limit compiles."""

from collections.abc import Callable
from dataclasses import replace

from fsmcompile.errors import BudgetError, CompileError
from fsmcompile.options import Options
from fsmcompile.work import WorkMeter, use_meter

# The failed compile and the search together may use this multiple of the work limit.
_TOTAL_WORK_RATIO = 1.2
# The fraction of the remaining work for a probe above depth 0, until some depth has succeeded.
_PROBE_SHARE = 0.75


def add_fitting_depth(
    error: BudgetError, meter: WorkMeter, options: Options, rebuild: Callable[[Options], object]
) -> BudgetError:
    """Return `error` with a remedy that names a `max_depth` at which `rebuild` succeeds.

    `meter` and `options` are those of the compile that raised `error`. The search bisects the
    depths from 0 to `meter.depth_hint`. Invariant: `rebuild` succeeded at `fitting_depth`, unless
    that is -1. A probe also fails when the search's work is exhausted, so a greater depth may fit
    too. If no probe succeeds, `error` is returned unchanged.
    """
    if meter.depth_hint is None or options.depth == 0:
        return error
    remaining_work = int(meter.limit * _TOTAL_WORK_RATIO) - meter.used
    depth = min(meter.depth_hint, options.depth - 1)
    fitting_depth, failing_depth = -1, depth + 1
    while fitting_depth < depth:
        probe = WorkMeter(meter.kind, meter.max_states)
        fraction = _PROBE_SHARE if depth and fitting_depth < 0 else 1
        probe.ceiling = min(probe.limit, int(remaining_work * fraction))
        try:
            with use_meter(probe):
                rebuild(replace(options, max_depth=depth))
            fitting_depth = depth
        except CompileError:
            failing_depth = depth
        remaining_work -= probe.used
        depth = (fitting_depth + failing_depth) // 2
    if fitting_depth < 0:
        return error
    return error.replace(
        cause=f"at max_depth={options.depth}, {error.cause}",
        remedy=f"set max_depth={fitting_depth}, which fits, or use less recursion",
    )
