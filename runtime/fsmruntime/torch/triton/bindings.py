"""`transitions` and its extensions, bound to Triton's primitives.

`scalar` handles one state for each program. `block` handles one token class in each lane.
"""

import inspect
from collections.abc import Callable
from typing import Any, Final, TypeAlias, cast

import triton
import triton.language as tl

from fsmruntime.core import layout
from fsmruntime.core.transitions import bind_backend
from fsmruntime.torch import arena, class_map, request_layout, stages, states
from fsmruntime.torch.triton import scratch

Value: TypeAlias = tl.tensor  # a scalar, block or pointer

# Triton's disk cache does not see the values of a module's attributes, so each kernel takes this.
CONSTANTS_HASH: Final = hash(
    tuple(
        value
        for module in (layout, arena, request_layout, scratch)
        for value in vars(module).values()
        if type(value) is int
    )
)


def kernel(function: Callable[..., None]) -> Any:
    """Make a kernel that is compiled once for each type of pointer, whatever its arguments are."""
    parameters = inspect.signature(function).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=names, do_not_specialize_on_alignment=names)


def device_function(function: Callable[..., Value]) -> Callable[..., Value]:
    """Make a function that only kernels call."""
    return cast(Callable[..., Value], triton.jit(function))


@device_function
def _load_value(pointer: Value, index: Value) -> Value:
    return tl.load(pointer + index)


@device_function
def _offset_buffer(buffer: Value, offset: Value) -> Value:
    return buffer + offset


@device_function
def _set_word(words: Value, index: Value, value: Value) -> None:
    """One thread stores a scalar and all threads load it, so the store needs barriers."""
    tl.debug_barrier()
    tl.store(words + index, value)
    tl.debug_barrier()


@device_function
def _flip_word(words: Value, index: Value, bits: Value) -> None:
    """Lanes that change nothing may share their `words`, so they store nothing."""
    flipped = tl.load(words + index) ^ bits
    tl.debug_barrier()
    tl.store(words + index, flipped, bits != 0)
    tl.debug_barrier()


@device_function
def _select_value(condition: Value, if_true: Value, if_false: Value) -> Value:
    return tl.where(condition, if_true, if_false)


@device_function
def _as_int32(values: Value) -> Value:
    return values.to(tl.int32)


@device_function
def _as_int64(values: Value) -> Value:
    return values.to(tl.int64)


@device_function
def _is_any_lane_active(active_lanes: Value) -> Value:
    return tl.max(active_lanes.to(tl.int32), 0) != 0


@device_function
def _load_state(
    table: Value, words: Value, head: Value, source: Value, stride: Value, source_words: Value
) -> None:
    """`states.load_state`, with a word in each lane."""
    word_count, first = tl.load(table + layout.STATE_WORDS), 0
    first_word = tl.where(head < 0, layout.DEAD, head)
    tl.debug_barrier()
    while first <= word_count:
        index = first + tl.arange(0, scratch.WARP_SIZE)
        is_stored = (index > 0) & (index < tl.minimum(word_count, source_words))
        value = tl.where(index == 0, first_word, tl.load(source + index * stride, is_stored, 0))
        tl.store(words + index, value & layout.WORD_MASK, index <= word_count)
        first += scratch.WARP_SIZE
    tl.debug_barrier()


@device_function
def _store_state(
    table: Value, words: Value, head: Value, destination: Value, destination_words: Value
) -> None:
    """`states.store_state`, with a word in each lane."""
    word_count, first = tl.where(head > layout.FINISHED, tl.load(table + layout.STATE_WORDS), 1), 0
    tl.debug_barrier()
    while first < destination_words:
        index = first + tl.arange(0, scratch.WARP_SIZE)
        value = tl.where(index == 0, head, tl.load(words + index, index < word_count, 0))
        tl.store(destination + index, value, index < destination_words)
        first += scratch.WARP_SIZE


_PRIMITIVES: Final = {
    "tl": tl,
    "Lanes": Value,
    "load_value": _load_value,
    "load_word": _load_value,
    "offset_buffer": _offset_buffer,
    "set_word": _set_word,
    "flip_word": _flip_word,
    "select_value": _select_value,
    "as_int32": _as_int32,
    "as_int64": _as_int64,
    "load_state": _load_state,
    "store_state": _store_state,
}
scalar: Final = bind_backend(device_function, _PRIMITIVES, class_map, states, stages)
block: Final = bind_backend(
    device_function, _PRIMITIVES | {"is_any_lane_active": _is_any_lane_active}, class_map
)
