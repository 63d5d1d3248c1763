"""Disables Python's cyclic garbage collector during a compilation.

A large schema creates millions of objects that live until the compilation ends. Each full
collection visits them and all other objects of the process, which can take half of the time.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def disable_gc() -> Iterator[None]:
    """Disable the collector within the block, and then restore its previous setting."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
