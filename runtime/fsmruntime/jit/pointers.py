"""Raw pointers for numba kernels. Passing an address costs far less than passing an array."""

from collections.abc import Callable
from typing import Any, cast

import numba.extending
import numpy as np
from numba import types
from numpy.typing import NDArray

from fsmruntime.jit.decorators import kernel_helper

Pointer = Any

intrinsic = cast(Callable[..., Callable[..., Any]], numba.extending.intrinsic)


@intrinsic
def as_pointer(_: Any, address: Any, element_type: Any) -> Any:
    """Cast the integer `address` to a pointer to the numpy scalar type `element_type`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    pointer_type = types.CPointer(element_type.dtype)  # type: ignore[no-untyped-call]
    return pointer_type(types.int64, element_type), generate_code


@intrinsic
def allocate_on_stack(_: Any, count: Any) -> Any:
    """Return the address of `count` uninitialized int64s, valid until the caller returns."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        int64_type = context.get_value_type(types.int64)
        return builder.ptrtoint(builder.alloca(int64_type, arguments[0]), int64_type)

    return types.int64(types.int64), generate_code


@kernel_helper
def get_address(array: NDArray[Any]) -> int:
    return int(np.int64(array.ctypes.data))


@kernel_helper
def as_int32_pointer(address: int) -> Pointer:
    return as_pointer(address, np.int32)


@kernel_helper
def as_int64_pointer(address: int) -> Pointer:
    return as_pointer(address, np.int64)
