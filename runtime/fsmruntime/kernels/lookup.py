"""Kernels that advance states and fill masks on the CPU, for one state or for a batch.

They trust only the packed table, which is validated when it is loaded. A state or a token that is
out of range leads to DEAD. `table` and `words` are addresses. Importing this module loads numba and
compiles the kernels.
"""

from fsmruntime.core import layout
from fsmruntime.core.layout import FINISHED, Int32Array, Int64Array
from fsmruntime.jit.decorators import extern_kernel, kernel_helper, typed_kernel
from fsmruntime.jit.pointers import allocate_on_stack, as_int64_pointer, get_address
from fsmruntime.kernels import masks
from fsmruntime.kernels.bitmask_ops import cpu_transitions


@kernel_helper
def get_state_words(table: int) -> int:
    return int(cpu_transitions.load_header(table, layout.STATE_WORDS))


@kernel_helper
def copy_state(table: int, source: int, words: int) -> None:
    """Copy the state at address `source` to `words`, and append the padding word.

    All words but the first are truncated to WORD_BITS. `decode_state` validates the first.
    """
    word_count = get_state_words(table)
    as_int64_pointer(words)[0], as_int64_pointer(words)[word_count] = as_int64_pointer(source)[0], 0
    for index in range(1, word_count):
        as_int64_pointer(words)[index] = as_int64_pointer(source)[index] & layout.WORD_MASK


@extern_kernel("int64(int64, int64, int64)")
def advance_in_place(table: int, words: int, token: int) -> int:
    """Advance the state in `words` by `token`, and return the new node."""
    node: int = cpu_transitions.apply_token(table, words, token)
    if node <= FINISHED:
        for index in range(get_state_words(table)):
            as_int64_pointer(words)[index] = 0
        as_int64_pointer(words)[0] = node
    return node


@kernel_helper
def get_scratch_size(table: int) -> int:
    """Return the number of int64s to allocate for `words`."""
    return masks.get_scratch_size(get_state_words(table))


@typed_kernel("boolean(int64, int64[:, ::1], int64[::1])")
def advance_batch(table: int, states: Int64Array, tokens: Int64Array) -> bool:
    """Advance each of `states` in place. Return false, and do nothing, if the lengths differ."""
    if len(tokens) != len(states):
        return False
    words = allocate_on_stack(get_scratch_size(table))
    for row in range(len(states)):
        copy_state(table, get_address(states[row]), words)
        advance_in_place(table, words, tokens[row])
        for index in range(get_state_words(table)):
            states[row, index] = as_int64_pointer(words)[index]
    return True


@typed_kernel("boolean(int64, int64[:, ::1], int32[:, ::1], int64[::1])")
def fill_batch(table: int, states: Int64Array, bitmasks: Int32Array, budgets: Int64Array) -> bool:
    """Write the mask of each of `states`. Return false, and do nothing, if a shape is wrong.

    `budgets` has one value for each row, or one for all rows.
    """
    if len(states) != len(bitmasks) or (len(budgets) != 1 and len(budgets) != len(bitmasks)):
        return False
    if bitmasks.shape[1] < cpu_transitions.load_header(table, layout.BITMASK_WORDS):
        return False
    words = allocate_on_stack(get_scratch_size(table))
    for row in range(len(states)):
        copy_state(table, get_address(states[row]), words)
        budget = budgets[min(row, len(budgets) - 1)]
        masks.fill_mask(table, words, get_address(bitmasks[row]), bitmasks.shape[1], budget)
    return True
