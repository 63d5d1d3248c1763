"""The token table. It is immutable and thread-safe, because the caller holds the state."""

import operator
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from os import PathLike
from pathlib import Path
from typing import IO, TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fsmruntime.artifacts import npz
from fsmruntime.artifacts.storage import write_atomically
from fsmruntime.core.budget import TokenBudgetError, as_budget
from fsmruntime.core.device_layout import build_shared_map_buffer, build_table_buffer
from fsmruntime.core.dump import format_table
from fsmruntime.core.layout import (
    NEVER_TEXT,
    NO_BUDGET,
    NODE_COUNT,
    STATE_WORDS,
    STOP,
    Int32Array,
    Int64Array,
    TableArrays,
)
from fsmruntime.core.packed import PackedTable, count_shared_bytes
from fsmruntime.core.sharing import SharedClassMap
from fsmruntime.core.states import StateBatch, as_integers, as_words, sanitize_state
from fsmruntime.errors import ArtifactError
from fsmruntime.metadata import Metadata
from fsmruntime.vocabulary import Vocabulary

if TYPE_CHECKING:
    from fsmruntime.kernels.scalar import StepContext

_MAX_VOCABULARY_SIZE = 1 << 24
# Replaces a negative token id, because the native `advance` takes only non-negative ones.
_OUT_OF_RANGE_TOKEN = 1 << 32


class Table:
    """An automaton over tokens: the tokens that each state allows, and the states they lead to.

    Attributes:
        start: the state before the first token.
        state_words: the number of int64s that a state takes in a batch.
        metadata: the source, options, narrowings and vocabulary fingerprint.
        packed: the data that the kernels read; see `fsmruntime.core.layout`.
    """

    # The native step methods read `_context` at a fixed offset, so it must be the only named slot.
    __slots__ = ("__dict__", "__weakref__", "_context")
    # The native `advance` and `distance`, under names that a subclass does not override.
    _native_advance: ClassVar[Callable[..., int]]
    _native_distance: ClassVar[Callable[..., int]]

    def __init__(self, arrays: TableArrays, start: int, metadata: Metadata) -> None:
        self._kernels = load_kernels()
        self.start = start
        self.metadata = metadata
        self.packed = self._kernels.pack_table(arrays)
        self.state_words = int(self.packed.buffer[STATE_WORDS])
        self._address = self.packed.buffer.ctypes.data
        self._context = self._kernels.step_context._replace(buffer=self.packed.buffer)

    def __reduce__(self) -> tuple[type["Table"], tuple[TableArrays, int, Metadata]]:
        return Table, (self.arrays, self.start, self.metadata)

    def __repr__(self) -> str:
        return f"<Table: {self.metadata.source.kind}, {self.state_count:,} states>"

    @property
    def arrays(self) -> TableArrays:
        """The arrays that an artifact stores."""
        return self.packed.unpack_arrays()

    @property
    def vocabulary_size(self) -> int:
        return len(self.packed.shared_map.classes)

    @property
    def bitmask_words(self) -> int:
        """The number of int32s in a bitmask row."""
        return -(-self.vocabulary_size // 32)

    @property
    def state_count(self) -> int:
        """The number of automaton nodes, regardless of the counts and memories at each."""
        return int(self.packed.buffer[NODE_COUNT])

    @cached_property
    def nbytes(self) -> int:
        """The table's size including shared data, on the host or on a device, whichever is more."""
        device_bytes = (
            build_table_buffer(self.packed).nbytes
            + build_shared_map_buffer(self.packed.shared_map).nbytes
        )
        return max(self.own_nbytes + count_shared_bytes([self.packed]), device_bytes)

    @property
    def own_nbytes(self) -> int:
        """The part of `nbytes` that is never shared with other tables of the vocabulary."""
        return self.packed.buffer.nbytes

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        return tuple(np.flatnonzero(self.packed.shared_map.classes == STOP).tolist())

    @property
    def min_tokens(self) -> int:
        """The smallest budget, including the stop token, that the table guarantees to meet."""
        return self.distance(self.start)

    # The three *step methods* below are called for every token, and a Python frame would add half
    # to their cost. So `load_kernels` replaces them by native versions from `kernels.scalar`, which
    # handle `int`s and int32 arrays. The Python bodies are the slow path: a native version calls
    # its body for any other arguments, and the body converts them and calls a kernel, or raises.

    def fill_bitmask(self, state: int, row: Int32Array, budget: int | None = NO_BUDGET) -> None:
        """Write the mask of `state` into `row`: token t is bit `t & 31` of word `t >> 5`.

        `budget` is the number of tokens that may still be generated. With one, a token is allowed
        only if the output can then be completed and stopped within that number.
        """
        rows = _check_bitmask(row, 1)[None]
        self.fill_bitmask_batch(
            [self._normalize_state(state)], rows, _clamp_integer(as_budget(budget))
        )

    def advance(self, state: int, token: int) -> int:
        """Return the state that follows `state` after `token`, or `DEAD` if it is not allowed."""
        token = _clamp_integer(token)
        return self._native_advance(
            self._normalize_state(state), token if token >= 0 else _OUT_OF_RANGE_TOKEN
        )

    def distance(self, state: int) -> int:
        """Return a number of tokens that suffices to complete the output from `state` and stop."""
        return self._native_distance(self._normalize_state(state))

    def _normalize_state(self, state: int) -> int:
        """Return a state of any integer type, or a row of a batch, as an `int` that is in range."""
        if self.state_words > 1 and isinstance(state, np.ndarray | np.integer):
            [state] = self.integers(np.asarray(state)[None])
        return sanitize_state(operator.index(state), self.state_words)

    def is_accepting(self, state: int) -> bool:
        """Return whether the text that led to `state` is a complete, valid output."""
        return self.distance(state) <= 1

    def allowed_tokens(self, state: int, budget: int | None = NO_BUDGET) -> NDArray[np.intp]:
        """Return the mask of `state` under `budget` as ascending token ids."""
        row = np.empty(self.bitmask_words, np.int32)
        self.fill_bitmask(state, row, budget)
        return np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little").view(np.bool_))

    def fill_bitmask_batch(
        self, states: StateBatch, rows: Int32Array, budgets: ArrayLike | None = None
    ) -> None:
        """Write the mask of `states[i]` into `rows[i]`, under one budget or one for each row."""
        words = as_words(states, self.state_words, self.start)
        budgets = _as_int64_vector(NO_BUDGET if budgets is None else budgets)
        rows = _check_bitmask(rows, 2)
        if self._kernels.fill_batch(self._address, words, rows, budgets):
            return
        if rows.shape[1] < self.bitmask_words:
            raise ValueError(
                f"a bitmask row of {rows.shape[1]} words is too short for this table's vocabulary, "
                f"which needs {self.bitmask_words}"
            )
        raise ValueError(
            f"rows has {len(rows)} rows, so states must have length {len(rows)} and budgets length "
            f"1 or {len(rows)}; got len(states)={len(words)}, len(budgets)={len(budgets)}"
        )

    def advance_batch(self, states: StateBatch, tokens: ArrayLike) -> Int64Array:
        """Return `states[i]` after `tokens[i]` in a new array: [rows], or [rows, state_words]."""
        words = as_words(states, self.state_words, self.start)
        tokens = _as_int64_vector(tokens)
        if not self._kernels.advance_batch(self._address, words, tokens):
            raise ValueError(
                "there must be one token for each row; "
                f"got len(states)={len(words)}, len(tokens)={len(tokens)}"
            )
        return words if self.state_words > 1 else words[:, 0]

    def integers(self, states: StateBatch) -> list[int]:
        """Return the batch `states` as Python integers."""
        return as_integers(as_words(states, self.state_words, self.start))

    def check_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Raise `VocabularyError` unless each token of the table is the same in `vocabulary`."""
        self.metadata.check_vocabulary(vocabulary)

    def check_budget(self, budget: int | None) -> None:
        """Raise `TokenBudgetError` unless an output can be completed within `budget` tokens."""
        if budget is not None and budget < self.min_tokens:
            raise TokenBudgetError(budget, self.min_tokens)

    def with_stop_tokens(self, tokens: Iterable[int]) -> "Table":
        """Return a table that also stops at `tokens`, which must be ids that are never text."""
        shared_map = _add_stop_tokens(self.packed.shared_map, tokens)
        if shared_map is self.packed.shared_map:
            return self
        return Table(self.arrays._replace(shared_map=shared_map), self.start, self.metadata)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the table to `path` as an `.npz` artifact, atomically."""
        write_atomically(Path(path), self.to_bytes())

    def to_bytes(self) -> bytes:
        """Return the contents of the table's artifact."""
        return npz.serialize_artifact(self.arrays, self.start, self.metadata)

    def to_text(self, vocabulary: Vocabulary | None = None) -> str:
        """Return a listing of the table's token classes, nodes and transitions, for debugging.

        Text tokens are shown as bytes if `vocabulary` is given, and as ids otherwise.
        """
        if vocabulary is None:
            return format_table(self.arrays, self.start, str)
        self.check_vocabulary(vocabulary)
        return format_table(self.arrays, self.start, lambda token: repr(vocabulary[token]))


# Read before any replacement, because threads may run `load_kernels` concurrently.
_PYTHON_STEP_METHODS = Table.advance, Table.distance, Table.fill_bitmask


class _TableKernels(NamedTuple):
    """The compiled functions that a table calls, and the context of its native step methods."""

    pack_table: Callable[[TableArrays], PackedTable]
    advance_batch: Callable[[int, Int64Array, Int64Array], bool]
    fill_batch: Callable[[int, Int64Array, Int32Array, Int64Array], bool]
    step_context: "StepContext"


@cache
def load_kernels() -> _TableKernels:
    """Load or compile the kernels, and install the native step methods of `Table`.

    The first table calls this, so that importing the package does not load numba.
    """
    from fsmruntime.kernels import lookup, packing, scalar

    context = scalar.install_step_methods(Table, *_PYTHON_STEP_METHODS)
    Table._native_advance, Table._native_distance = Table.advance, Table.distance
    return _TableKernels(packing.pack_table, lookup.advance_batch, lookup.fill_batch, context)


def load(path: str | PathLike[str] | IO[bytes], *, stop_tokens: Iterable[int] = ()) -> Table:
    """Read and validate an artifact from `path`, which is a path or a binary file.

    `stop_tokens` are added to the artifact's own, and must be ids that are never text.
    """
    arrays, start, metadata = npz.read_artifact_arrays(path)
    return Table(
        arrays._replace(shared_map=_add_stop_tokens(arrays.shared_map, stop_tokens)),
        start,
        metadata,
    )


def _add_stop_tokens(shared_map: SharedClassMap, tokens: Iterable[int]) -> SharedClassMap:
    """Return a map in which `tokens` are stop tokens; `shared_map` itself if they already are."""
    classes = shared_map.classes
    for token in map(operator.index, tokens):
        if not 0 <= token < _MAX_VOCABULARY_SIZE:
            raise ArtifactError(f"stop token {token} is not a token id")
        token_class = classes[token] if token < len(classes) else NEVER_TEXT
        if token_class == NEVER_TEXT:
            padding = max(token + 1 - len(classes), 0)
            classes = np.pad(classes, (0, padding), constant_values=NEVER_TEXT)
            classes[token] = STOP
        elif token_class != STOP:
            raise ArtifactError(
                f"the table reads token {token} as text, so it cannot be a stop token; if it is a "
                "marker that ends the reply, compile with a vocabulary that stops at it"
            )
    return shared_map if classes is shared_map.classes else SharedClassMap.from_classes(classes)


def _check_bitmask(rows: ArrayLike, ndim: int) -> Int32Array:
    """Return `rows` as an array without copying it, or raise `TypeError`."""
    if isinstance(rows, list | tuple):  # The mask would be written to a temporary copy.
        raise TypeError(f"a bitmask must be one int32 array, not a {type(rows).__name__}")
    array = np.asarray(rows)
    if array.dtype != np.int32 or array.ndim != ndim or not array.flags.carray:
        raise TypeError(
            f"a bitmask must be a writable, contiguous {ndim}-D int32 array; got {array.dtype} of "
            f"shape {array.shape}, writeable={array.flags.writeable}, "
            f"c_contiguous={array.flags.c_contiguous}"
        )
    return array


def _clamp_integer(number: int) -> int:
    """Return a token or a budget of any integer type as an equivalent `int` that fits an int64."""
    return max(-2, min(operator.index(number), 1 << 62))


def _as_int64_vector(values: ArrayLike) -> Int64Array:
    """Return `values` as a writable, contiguous int64 vector, copying them only if necessary."""
    array = np.asarray(values)
    if array.ndim > 1 or (array.dtype.kind not in "iu" and array.size):
        raise TypeError(
            f"expected an integer for each row, not {array.dtype} of shape {array.shape}"
        )
    vector = np.ascontiguousarray(array, np.int64)
    return vector if vector.flags.writeable else vector.copy()
