"""Applies a bitmask to a row of logits on the CPU, one cache line at a time."""

from typing import Any, Final

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from fsmruntime.jit.decorators import kernel_helper
from fsmruntime.jit.pointers import Pointer, intrinsic

_LINE_BYTES: Final = 64
_PREFETCH_LINES: Final = 128


@intrinsic
def _blend_line(_: Any, row: Any, offset: Any, bits: Any, fill_value: Any) -> Any:
    """Write `fill_value` over each element of the line at `row[offset]` whose bit is 0.

    This is one vector select, which numba does not derive from the equivalent loop.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        elements, index, word, value = arguments
        lane_type = context.get_value_type(row.dtype)
        lane_count = 8 * _LINE_BYTES // lane_type.width
        vector_type = ir.VectorType(lane_type, lane_count)
        line = builder.bitcast(builder.gep(elements, [index]), vector_type.as_pointer())
        value = builder.trunc(value, lane_type)
        first_lane = builder.insert_element(vector_type(None), value, cgutils.int32_t(0))
        zero_indices = ir.VectorType(cgutils.int32_t, lane_count)(None)
        fill_vector = builder.shuffle_vector(first_lane, first_lane, zero_indices)
        word = builder.trunc(word, ir.IntType(lane_count))
        is_allowed = builder.bitcast(word, ir.VectorType(cgutils.bool_t, lane_count))
        blended = builder.select(is_allowed, builder.load(line, align=1), fill_vector)
        builder.store(blended, line, align=1)

    return types.void(row, types.int64, types.int64, types.int64), generate_code


@intrinsic
def _prefetch_line(_: Any, row: Any, index: Any) -> Any:
    """Hint that `row[index]` will be written. An address outside the row is harmless."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(builder.gep(arguments[0], arguments[1:]), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [address.type], function_type)
        is_write, locality, is_data = map(cgutils.int32_t, (1, 3, 1))
        builder.call(prefetch, [address, is_write, locality, is_data])

    return types.void(row, types.int64), generate_code


@kernel_helper
def apply_bitmask(
    row: Pointer, width: int, stride: int, words: NDArray[Any], fill_value: int
) -> None:
    """Write `fill_value` over each logit whose bit is 0. A word holds the bits of one cache line.

    Memory bandwidth is the limit, so lines are prefetched, and a wholly allowed one is not written.
    """
    shift = 4 if words.itemsize == 2 else 5
    lane_count = 1 << shift
    line_count = width // lane_count if stride == 1 else 0
    for line in range(line_count):
        _prefetch_line(row, lane_count * (line + _PREFETCH_LINES))
        word = words[line]
        if word == 0:
            _blend_line(row, lane_count * line, 0, fill_value)
        elif word != -1:
            _blend_line(row, lane_count * line, word, fill_value)
    for token in range(lane_count * line_count, width):
        if not words[token >> shift] >> (token & lane_count - 1) & 1:
            row[token * stride] = fill_value
