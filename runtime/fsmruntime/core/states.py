"""Conversions between the two forms of a state: a Python integer, and a row of int64 words."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fsmruntime.core.layout import DEAD, FINISHED, Int64Array

StateBatch = ArrayLike | Sequence[int]


def as_words(states: StateBatch, word_count: int, start: int) -> Int64Array:
    """Return `states` as a new [rows, word_count] array.

    `states` is a sequence of Python integers, or an int64 array: [rows] if `word_count` is 1, and
    [rows, word_count] otherwise. For a wider table, a [rows] array may hold only the absorbing
    states and `start`. Any other value could be the first word of a truncated state.
    """
    if word_count > 1 and isinstance(states, Sequence | int):
        sequence: Sequence[Any] = states if isinstance(states, Sequence) else [states]
        if all(isinstance(state, int) for state in sequence):
            encoded = (
                sanitize_state(state, word_count).to_bytes(8 * word_count, "little")
                for state in sequence
            )
            return np.frombuffer(bytearray().join(encoded), "<i8").reshape(-1, word_count)
    array = np.asarray(states)
    if array.dtype == object and array.ndim == 1 and word_count > 1:
        return as_words(list(map(operator.index, array)), word_count, start)
    if array.dtype != np.int64 and array.size:
        raise TypeError(f"states must be Python integers or int64, not {array.dtype}")
    if array.ndim == 2 and array.shape[1] == word_count > 1:
        return np.array(array, np.int64, order="C")
    if array.ndim > 1 or (word_count > 1 and not np.all((array == start) | (array <= FINISHED))):
        expected_shape = f"[rows, {word_count}]" if word_count > 1 else "[rows]"
        raise ValueError(
            f"this table's states are {expected_shape} of int64, or a list of Python integers; "
            f"got {list(array.shape)}"
        )
    words = np.zeros((array.size, word_count), np.int64)
    words[:, 0] = array
    return words


def as_integers(words: Int64Array) -> list[int]:
    """Return each row of the [rows, word_count] array `words` as a Python integer."""
    return [int.from_bytes(row.astype("<i8").tobytes(), "little", signed=True) for row in words]


def sanitize_state(state: int, word_count: int) -> int:
    """Return `state`, or DEAD if it is negative or does not fit `word_count` int64s."""
    return state if 0 <= state < 1 << 64 * word_count - 1 else DEAD
