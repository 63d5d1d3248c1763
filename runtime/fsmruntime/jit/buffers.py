"""The capacities of output buffers whose required size is not known before a kernel runs.

A kernel never allocates. It receives buffers of a fixed capacity and reports when they are full.
Its caller then reruns or resumes it with the next capacity:

    for capacity in generate_capacities(estimate, limit):
        output = np.empty(capacity, np.int32)
        if (size := run_kernel(output)) != FULL:
            return output[:size]
    raise ...  # The result exceeds the limit.

Capacities grow geometrically, so the failed attempts cost a fraction of the last one.
"""

from collections.abc import Iterator
from typing import Final

_GROWTH_FACTOR: Final = 8
# A caller may derive several buffers from one capacity, such as edges from a number of states. Few
# states can have many edges, so even a small limit gets this capacity.
_MIN_FINAL_CAPACITY: Final = 1 << 17


def generate_capacities(estimate: int, limit: int) -> Iterator[int]:
    """Yield increasing capacities, of which the last is `max(limit, _MIN_FINAL_CAPACITY)`.

    The first is at least `estimate`, which must be positive, unless it is also the last.
    """
    final_capacity = max(limit, _MIN_FINAL_CAPACITY)
    divisor = 1
    while final_capacity // (divisor * _GROWTH_FACTOR) >= estimate:
        divisor *= _GROWTH_FACTOR
    while divisor:
        yield final_capacity // divisor
        divisor //= _GROWTH_FACTOR
