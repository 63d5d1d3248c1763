"""Native versions of `Table.advance`, `Table.distance` and `Table.fill_bitmask`, for one state.

Each is a kernel that CPython calls like a method written in C (see `jit.methods`), so it receives
the addresses of Python objects. It handles exact `int`s and contiguous int32 arrays itself. For any
other arguments it calls the Python method of the same name, which converts them or raises.

The kernels read private structures of CPython and numpy. Importing this module verifies those
layouts, and raises `ImportError` if one differs.
"""

import ctypes
import platform
from collections.abc import Callable
from typing import Any, Final, NamedTuple

import numpy as np

from fsmruntime.core import layout
from fsmruntime.core.layout import Int32Array
from fsmruntime.jit.decorators import declare_c_function, kernel_helper
from fsmruntime.jit.methods import (
    OBJECT_HEADER_SIZE,
    TUPLE_ITEMS_OFFSET,
    call_python_method,
    get_object_type,
    get_tuple_item,
    get_tuple_size,
    install_method,
    method_kernel,
)
from fsmruntime.jit.pointers import allocate_on_stack, as_int32_pointer, as_int64_pointer
from fsmruntime.kernels import lookup, masks
from fsmruntime.kernels.bitmask_ops import cpu_transitions

# Fields of numpy's PyArrayObject, as indices from the end of the object header. The first three are
# indices of int64s, and the other two of int32s.
_ARRAY_DATA, _ARRAY_SHAPE, _ARRAY_DTYPE = 0, 2, 5
_ARRAY_NDIM, _ARRAY_FLAGS = 2, 12
_WRITABLE_C_ARRAY: Final = 0x501  # NPY_ARRAY_CARRAY: C-contiguous, aligned and writable


class StepContext(NamedTuple):
    """The Python objects that the kernels need. A table holds this tuple in its first slot.

    Their addresses differ between processes, so they cannot be constants in cached machine code.
    """

    buffer: Int32Array | None  # of the packed table
    python_advance: Callable[..., int]
    python_distance: Callable[..., int]
    python_fill_bitmask: Callable[..., None]
    int_type: type = int
    array_type: type = np.ndarray
    int32_dtype: np.dtype[np.int32] = np.dtype(np.int32)
    none: None = None
    budget_keyword: str = "budget"


# The indices of those fields.
_BUFFER, _PYTHON_ADVANCE, _PYTHON_DISTANCE, _PYTHON_FILL_BITMASK = range(4)
_INT_TYPE, _ARRAY_TYPE, _INT32_DTYPE, _NONE, _BUDGET_KEYWORD = range(4, len(StepContext._fields))


def install_step_methods(
    table_class: type,
    advance: Callable[..., int],
    distance: Callable[..., int],
    fill_bitmask: Callable[..., None],
) -> StepContext:
    """Replace the three given Python methods of `table_class` by their native versions.

    The first of the class's `__slots__` must be `_context`. Each instance must store the returned
    context there, with `buffer` set.
    """
    context = StepContext(None, advance, distance, fill_bitmask)
    probe: Any = object.__new__(table_class)
    probe._context = context
    _require_layout("an instance's first slot", _read_field(probe, 0) == id(context))
    install_method(table_class, advance, _native_advance)
    install_method(table_class, distance, _native_distance)
    install_method(table_class, fill_bitmask, _native_fill_bitmask)
    return context


def verify_object_layouts() -> None:
    """Raise `ImportError` unless CPython's and numpy's objects have the expected layouts."""
    _require_layout("a pointer", ctypes.sizeof(ctypes.c_void_p) == 8)
    items = ("first", "second", "third")
    _require_layout("an object's type", _read_field(items, -1) == id(tuple))
    _require_layout("a tuple's size", _read_field(items, 0) == len(items))
    first_item = (TUPLE_ITEMS_OFFSET - OBJECT_HEADER_SIZE) // 8
    _require_layout("a tuple's items", _read_field(items, first_item + 1) == id(items[1]))

    array = np.zeros((3, 5), np.int32)
    _require_layout("an array's data", _read_field(array, _ARRAY_DATA) == array.ctypes.data)
    _require_layout("an array's dtype", _read_field(array, _ARRAY_DTYPE) == id(array.dtype))
    _require_layout("an array's ndim", _read_field(array, _ARRAY_NDIM, ctypes.c_int32) == 2)
    for view in (array, array.T, np.frombuffer(bytes(8), np.int32)):
        flags = _read_field(view, _ARRAY_FLAGS, ctypes.c_int32) & _WRITABLE_C_ARRAY
        _require_layout("an array's flags", (flags == _WRITABLE_C_ARRAY) == (view is array))
    # This follows a pointer, so it runs only after the surrounding fields were found in place.
    shape = ctypes.c_int64.from_address(_read_field(array, _ARRAY_SHAPE))
    _require_layout("an array's shape", shape.value == len(array))

    _require_layout("the byte conversion of an int", _can_convert_integers())


def _read_field(value: object, index: int, field_type: Any = ctypes.c_int64) -> int:
    """Return element `index` of the `field_type`s that follow the object header of `value`."""
    address = id(value) + OBJECT_HEADER_SIZE + index * ctypes.sizeof(field_type)
    return int(field_type.from_address(address).value)


def _can_convert_integers() -> bool:
    """Return whether CPython's private conversions between ints and bytes work as expected."""
    arguments = ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int
    try:
        to_bytes = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, *arguments, ctypes.c_int)(
            ("_PyLong_AsByteArray", ctypes.pythonapi)
        )
        from_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, *arguments)(
            ("_PyLong_FromByteArray", ctypes.pythonapi)
        )
    except AttributeError:
        return False
    value, data = 3 << 64 | 5, ctypes.create_string_buffer(16)
    to_bytes(value, data, 16, 1, 1, 1)
    return data.raw == value.to_bytes(16, "little") and bool(from_bytes(data, 16, 1, 1) == value)


def _require_layout(subject: str, is_expected: bool) -> None:
    if not is_expected:
        raise ImportError(
            f"fsmruntime does not support {platform.python_implementation()} "
            f"{platform.python_version()} with numpy {np.__version__}: {subject} does not have the "
            "memory layout that its kernels read; upgrade lmfe-compile, or use an earlier 64-bit "
            "CPython or numpy"
        )


verify_object_layouts()

_as_long = declare_c_function("PyLong_AsLongLongAndOverflow", "int64(int64, int64)")
_from_long = declare_c_function("PyLong_FromLongLong", "int64(int64)")
# After the size come the flags `little_endian`, `is_signed` and, since 3.13, `with_exceptions`.
_as_bytes = declare_c_function(
    "_PyLong_AsByteArray", "int32(int64, int64, int64, int32, int32, int32)"
)
_from_bytes = declare_c_function("_PyLong_FromByteArray", "int64(int64, int64, int32, int32)")
_clear_error = declare_c_function("PyErr_Clear", "void()")
_set_type_error = declare_c_function("PyErr_BadArgument", "int32()")
_incref = declare_c_function("Py_IncRef", "void(int64)")


@kernel_helper
def _load_context(instance: int) -> tuple[int, int]:
    """Return the addresses of a table's `StepContext` and of its packed buffer.

    If `Table.__init__` has not run, set a `TypeError` and return two zeros.
    """
    context = int(as_int64_pointer(instance + OBJECT_HEADER_SIZE)[0])
    return context, int(
        as_int64_pointer(get_tuple_item(context, _BUFFER) + OBJECT_HEADER_SIZE)[_ARRAY_DATA]
    ) if context else _set_type_error()


@kernel_helper
def _read_nonnegative_int(context: int, value: int) -> int:
    """Return the object `value` as an int64, or a negative if it is not an `int` in [0, 2**63)."""
    return (
        _as_long(value, allocate_on_stack(1))
        if get_object_type(value) == get_tuple_item(context, _INT_TYPE)
        else -1
    )


@kernel_helper
def _try_read_state(context: int, table: int, state: int, words: int) -> bool:
    """Copy the object `state` to `words`, and return whether it is an `int` that fits them."""
    word_count, first_word = lookup.get_state_words(table), _read_nonnegative_int(context, state)
    if first_word >= 0:
        for index in range(word_count):
            as_int64_pointer(words)[index + 1] = 0
        as_int64_pointer(words)[0] = first_word
        return True
    if get_object_type(state) != get_tuple_item(context, _INT_TYPE):
        return False
    if _as_bytes(state, words, 8 * word_count, 1, 1, 1):
        _clear_error()
        return False
    lookup.copy_state(table, words, words)
    return True


@kernel_helper
def _is_bitmask(context: int, table: int, row: int) -> bool:
    """Return whether the object `row` is a writable, contiguous int32 vector that fits a mask."""
    fields = row + OBJECT_HEADER_SIZE
    return bool(
        get_object_type(row) == get_tuple_item(context, _ARRAY_TYPE)
        and as_int64_pointer(fields)[_ARRAY_DTYPE] == get_tuple_item(context, _INT32_DTYPE)
        and as_int32_pointer(fields)[_ARRAY_NDIM] == 1
        and as_int32_pointer(fields)[_ARRAY_FLAGS] & _WRITABLE_C_ARRAY == _WRITABLE_C_ARRAY
        and as_int64_pointer(as_int64_pointer(fields)[_ARRAY_SHAPE])[0]
        >= cpu_transitions.load_header(table, layout.BITMASK_WORDS)
    )


@method_kernel
def _native_advance(instance: int, arguments: int, positional_count: int, keywords: int) -> int:
    """Implement `advance(state, token)`."""
    (context, table), values = _load_context(instance), as_int64_pointer(arguments)
    if not context:
        return 0
    words = allocate_on_stack(lookup.get_scratch_size(table))
    token = (
        _read_nonnegative_int(context, values[1]) if positional_count == 2 and not keywords else -1
    )
    if token < 0 or not _try_read_state(context, table, values[0], words):
        return call_python_method(
            get_tuple_item(context, _PYTHON_ADVANCE),
            instance,
            arguments,
            positional_count,
            keywords,
        )
    lookup.advance_in_place(table, words, token)
    word_count = lookup.get_state_words(table)
    while word_count > 1 and as_int64_pointer(words)[word_count - 1] == 0:
        word_count -= 1
    return (
        _from_bytes(words, 8 * word_count, 1, 1)
        if word_count > 1
        else _from_long(as_int64_pointer(words)[0])
    )


@method_kernel
def _native_distance(instance: int, arguments: int, positional_count: int, keywords: int) -> int:
    """Implement `distance(state)`."""
    context, table = _load_context(instance)
    if not context:
        return 0
    words = allocate_on_stack(lookup.get_scratch_size(table))
    if (
        positional_count != 1
        or keywords
        or not _try_read_state(context, table, as_int64_pointer(arguments)[0], words)
    ):
        return call_python_method(
            get_tuple_item(context, _PYTHON_DISTANCE),
            instance,
            arguments,
            positional_count,
            keywords,
        )
    _, _, _, distance = cpu_transitions.decode_state(table, words, 0, 0)
    return _from_long(distance)


@method_kernel
def _native_fill_bitmask(
    instance: int, arguments: int, positional_count: int, keywords: int
) -> int:
    """Implement `fill_bitmask(state, row, budget)`, where `budget` may be omitted or a keyword."""
    (context, table), values = _load_context(instance), as_int64_pointer(arguments)
    if not context:
        return 0
    words, budget = allocate_on_stack(lookup.get_scratch_size(table)), -1
    has_budget_keyword = (
        keywords != 0
        and get_tuple_size(keywords) == 1
        and get_tuple_item(keywords, 0) == get_tuple_item(context, _BUDGET_KEYWORD)
    )
    if positional_count == 2 and not keywords:
        budget = layout.NO_BUDGET
    elif (positional_count == 3 and not keywords) or (positional_count == 2 and has_budget_keyword):
        budget = (
            layout.NO_BUDGET
            if values[2] == get_tuple_item(context, _NONE)
            else _read_nonnegative_int(context, values[2])
        )
    is_supported = budget >= 0 and _is_bitmask(context, table, values[1])
    if not (is_supported and _try_read_state(context, table, values[0], words)):
        return call_python_method(
            get_tuple_item(context, _PYTHON_FILL_BITMASK),
            instance,
            arguments,
            positional_count,
            keywords,
        )
    row = as_int64_pointer(values[1] + OBJECT_HEADER_SIZE)
    masks.fill_mask(table, words, row[_ARRAY_DATA], as_int64_pointer(row[_ARRAY_SHAPE])[0], budget)
    _incref(get_tuple_item(context, _NONE))
    return get_tuple_item(context, _NONE)
