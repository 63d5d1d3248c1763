"""Thread-local scratch arrays that successive compiles reuse.

A token walk allocates for the worst case, but writes few elements. In a new array of that size,
the first write to each huge page makes the operating system zero the page, which would add about
a tenth to a typical compile.
"""

import threading
from math import prod

import numpy as np

from fsmcompile.automata.dfa import Int32Array

_MAX_CACHED_SIZE = 1 << 24
_thread_buffers = threading.local()


def get_scratch_array(name: str, *shape: int) -> Int32Array:
    """Return an uninitialized array of `shape`, valid until this thread next requests `name`."""
    size, buffer = prod(shape), getattr(_thread_buffers, name, None)
    if buffer is None or len(buffer) < size:
        buffer = np.empty(size, np.int32)
        if size <= _MAX_CACHED_SIZE:
            setattr(_thread_buffers, name, buffer)
    return buffer[:size].reshape(shape)
