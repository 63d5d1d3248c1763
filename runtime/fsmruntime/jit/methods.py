"""Installs a kernel as a method of a class, which CPython then calls like a method written in C.

That avoids a Python frame and numba's dispatcher, which together take longer than a decoding step.
Such a kernel receives the addresses of Python objects. It reads them through the C API, or directly
at offsets that `kernels.scalar` verifies.
"""

import ctypes
import inspect
from collections.abc import Callable
from typing import Any, Final

from fsmruntime.jit.decorators import compile_c_kernel, declare_c_function, kernel_helper
from fsmruntime.jit.pointers import as_int64_pointer

OBJECT_HEADER_SIZE: Final = object.__basicsize__
TUPLE_ITEMS_OFFSET: Final = tuple.__basicsize__
_FASTCALL_WITH_KEYWORDS: Final = 0x82  # METH_FASTCALL | METH_KEYWORDS


class _MethodDefinition(ctypes.Structure):
    """CPython's PyMethodDef."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_method: Final = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyDescr_NewMethod", ctypes.pythonapi)
)
_definitions: Final[list[_MethodDefinition]] = []  # CPython does not keep them alive.


def method_kernel(function: Callable[[int, int, int, int], int]) -> int:
    """Compile `function` with CPython's fastcall convention, and return its address.

    It receives `self`, the array of arguments, the number of positional arguments, and the tuple of
    keywords or 0. It returns a new reference, or 0 after setting an exception.
    """
    return compile_c_kernel("int64(int64, int64, int64, int64)", function)


def install_method(owner: type, method: Callable[..., Any], address: int) -> None:
    """Replace `method` in the class `owner` by the `method_kernel` at `address`.

    The new method has the signature and the docstring of `method`.
    """
    parameters = inspect.signature(method).parameters.values()
    signature = ", ".join(
        str(parameter.replace(annotation=parameter.empty)) for parameter in parameters
    )
    name, doc = method.__name__, f"{method.__name__}(${signature})\n--\n\n{inspect.getdoc(method)}"
    definition = _MethodDefinition(name.encode(), address, _FASTCALL_WITH_KEYWORDS, doc.encode())
    _definitions.append(definition)
    setattr(owner, name, _new_method(owner, ctypes.addressof(definition)))


@kernel_helper
def get_object_type(object_address: int) -> int:
    """Return the address of an object's type, which is the last field of its header."""
    return int(as_int64_pointer(object_address + OBJECT_HEADER_SIZE)[-1])


@kernel_helper
def get_tuple_size(tuple_address: int) -> int:
    return int(as_int64_pointer(tuple_address + OBJECT_HEADER_SIZE)[0])


@kernel_helper
def get_tuple_item(tuple_address: int, index: int) -> int:
    """Return a borrowed reference to item `index` of a tuple."""
    return int(as_int64_pointer(tuple_address + TUPLE_ITEMS_OFFSET)[index])


_bind_method = declare_c_function("PyMethod_New", "int64(int64, int64)")
_vectorcall = declare_c_function("PyObject_Vectorcall", "int64(int64, int64, int64, int64)")
_decref = declare_c_function("Py_DecRef", "void(int64)")


@kernel_helper
def call_python_method(
    function: int, instance: int, arguments: int, positional_count: int, keywords: int
) -> int:
    """Forward the arguments of a `method_kernel` to a Python `function`, and return its result."""
    bound_method = _bind_method(function, instance)
    result = _vectorcall(bound_method, arguments, positional_count, keywords) if bound_method else 0
    _decref(bound_method)
    return result
