"""`DeviceTables`: checks the arguments of a step, and hands it to a backend.

The checks of a step read shapes, types and devices but never a tensor's contents, so a step does
not wait for the device. Any state and any token is safe to pass: an invalid one gives DEAD.
"""

import operator
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from fsmruntime.core.budget import TokenBudgetError
from fsmruntime.core.layout import NEVER_TEXT, NO_BUDGET
from fsmruntime.errors import VocabularyError
from fsmruntime.metadata import Metadata
from fsmruntime.table import Table
from fsmruntime.torch.arena import SLOT_SHIFT, UNCONSTRAINED, CapacityError
from fsmruntime.torch.backend import (
    LOGIT_DTYPES,
    BackendName,
    create_backend,
    get_default_backend,
    view_as_rows,
)


class DeviceTables:
    """Tables of one vocabulary, resident on a device. Each row of a batch follows one, or none.

    States are [rows] of int64 while every table's fit one word, and else [rows, `state_words`]. A
    state's first word also names its table. `fsmruntime.DEAD` and `FINISHED` are the same for all
    tables, and allow the stop tokens of the first table that was added.

    Args:
        tables: the tables for slots 0, 1, 2 and so on.
        device: where the tables, states and logits are.
        capacity: bytes to reserve. The memory then never moves, as a captured CUDA graph needs.
            By default it grows as tables are added.
        state_words: words to reserve in each state. Adding a table that needs more then fails, so
            the shape of states never changes. By default they widen as tables are added.
        backend: by default "cpu" (numba) on a CPU, "triton" on CUDA, and "indexing" elsewhere.
    """

    def __init__(
        self,
        tables: Iterable[Table] = (),
        device: torch.device | str | int = "cpu",
        *,
        capacity: int | None = None,
        state_words: int | None = None,
        backend: BackendName | None = None,
    ) -> None:
        self.backend = backend or get_default_backend(torch.device(device))
        self._backend = create_backend(self.backend, torch.device(device), capacity)
        self._arena, max_words = self._backend.arena, self._backend.max_state_words
        if state_words is not None and not 1 <= state_words <= max_words:
            raise ValueError(f"state_words must be from 1 to {max_words:,}, not {state_words}")
        self.state_words, self._max_state_words = state_words or 1, state_words or max_words
        self.device = self._arena.buffer.device
        self._no_budget = torch.full((), NO_BUDGET, device=self.device)
        self._starts: dict[int, tuple[int, int]] = {}  # each slot's start state and `min_tokens`
        self._first_metadata: Metadata | None = None
        self._min_width = 0
        tables = list(tables)
        self._arena.reserve_tables([table.packed for table in tables])
        for table in tables:
            self.add(table)
        self._warm_up()

    def __len__(self) -> int:
        return len(self._starts)

    def __repr__(self) -> str:
        return f"<DeviceTables: {len(self):,} on {self.device}, {self.nbytes:,} bytes>"

    @property
    def nbytes(self) -> int:
        """The device memory that is held for tables, free ranges included."""
        return self._arena.buffer.nbytes + self._arena.directory.nbytes

    def add(self, table: Table) -> int:
        """Copy a table to the device and return its slot.

        Existing states keep their meaning. If this table's are wider, `widen` them.
        """
        if table.state_words > self._max_state_words:
            is_backend_limit = self._max_state_words == self._backend.max_state_words
            limit = (
                f'the limit of the "{self.backend}" backend' if is_backend_limit else "state_words"
            )
            raise CapacityError(
                f"the table's states take {table.state_words:,} words, "
                f"and {limit} is {self._max_state_words:,}"
            )
        if self._first_metadata and table.metadata.fingerprint != self._first_metadata.fingerprint:
            raise VocabularyError(
                f"a table for {table.metadata.vocabulary_name or 'another vocabulary'} cannot join "
                f"those for {self._first_metadata.vocabulary_name or 'this one'}, "
                "whose tokens differ"
            )
        slot = self._arena.add_table(table.packed)
        self.state_words = max(self.state_words, table.state_words)
        self._first_metadata = self._first_metadata or table.metadata
        self._starts[slot] = slot << SLOT_SHIFT | table.start, table.min_tokens
        used_tokens = np.flatnonzero(table.packed.shared_map.classes != NEVER_TEXT)
        self._min_width = max(self._min_width, int(used_tokens.max(initial=0)) + 1)
        return slot

    def evict(self, slot: int) -> None:
        """Free a table's slot and memory. Rows that still follow it become DEAD."""
        slot = self._check_slot(slot)
        del self._starts[slot]
        self._arena.evict_table(slot)

    def start(
        self, slots: Sequence[int | None], budgets: Tensor | Sequence[int] | int | None = None
    ) -> Tensor:
        """Return the states before the first token, for rows that follow `slots`. None is no table.

        Raises:
            TokenBudgetError: a row's table cannot promise to finish within its budget.
        """
        states = []
        row_budgets = torch.as_tensor(NO_BUDGET if budgets is None else budgets).expand(len(slots))
        for slot, budget in zip(slots, row_budgets.tolist(), strict=True):
            if slot is None:
                states.append(UNCONSTRAINED)
                continue
            state, min_tokens = self._starts[self._check_slot(slot)]
            if budget < min_tokens:
                raise TokenBudgetError(budget, min_tokens)
            states.append(state)
        return self.widen(torch.tensor(states, dtype=torch.int64, device=self.device))

    def widen(self, states: Tensor) -> Tensor:
        """Return `states`, from before a wider table was added, padded to `state_words`."""
        if self.state_words > 1:
            words = view_as_rows(states)
            states = torch.nn.functional.pad(words, (0, max(self.state_words - words.shape[1], 0)))
        return self._check_states(states, len(states))

    def advance(self, states: Tensor, tokens: Tensor) -> Tensor:
        """Return the states after one token for each row, as a new tensor."""
        row_count = len(states) if states.ndim else 1
        return self._backend.advance_states(
            self._check_states(states, row_count), self._convert_column(tokens, row_count, "tokens")
        )

    def mask_logits(
        self, logits: Tensor, states: Tensor, budgets: Tensor | int | None = None
    ) -> None:
        """Set to minus infinity, in place, each logit that its row's state forbids.

        `budgets` counts the tokens that each row may still generate, its stop token included. Only
        tokens after which the output can be completed in time are then allowed.
        """
        if logits.dtype not in LOGIT_DTYPES:
            raise TypeError(f"logits must be one of {LOGIT_DTYPES}, not {logits.dtype}")
        if logits.ndim != 2 or logits.device != self.device:
            raise ValueError(
                f"logits must be [rows, tokens] on {self.device}, not {_describe_tensor(logits)}"
            )
        row_count, width = logits.shape
        row_stride, column_stride = logits.stride()
        if (row_count > 1 and not row_stride) or (width > 1 and not column_stride):
            raise ValueError("some logits share their memory, as after expand; clone them")
        if width < self._min_width:
            raise VocabularyError(
                f"the logits have {width:,} columns, but the tables use token {self._min_width - 1}"
            )
        states, budgets = (
            self._check_states(states, row_count),
            self._convert_budgets(budgets, row_count),
        )
        self._backend.mask_logits(logits, states, budgets)

    def budget_binds(self, states: Tensor, budgets: Tensor | int) -> Tensor:
        """Return for each row whether its budget restricts its mask. This computes two masks."""
        shape = 2, len(states), self._min_width
        limited_logits, unlimited_logits = torch.zeros(
            shape, dtype=torch.float16, device=self.device
        )
        self.mask_logits(limited_logits, states, budgets)
        self.mask_logits(unlimited_logits, states)
        return torch.ne(limited_logits, unlimited_logits).any(1)

    def _check_slot(self, slot: int) -> int:
        slot = operator.index(slot)
        if slot not in self._starts:
            raise IndexError(f"slot {slot} holds no table")
        return slot

    def _convert_budgets(self, budgets: Tensor | int | None, row_count: int) -> Tensor:
        if budgets is None:
            return self._no_budget
        if isinstance(budgets, Tensor):
            return self._convert_column(budgets, row_count, "budgets")
        return torch.full((), operator.index(budgets), device=self.device)

    def _check_states(self, states: Tensor, row_count: int) -> Tensor:
        shape = (row_count, self.state_words) if self.state_words > 1 else (row_count,)
        if states.shape != shape or states.device != self.device:
            hint = "; pass states that are older than a wider table through widen()"
            message = (
                f"states must be {list(shape)} on {self.device}, not {_describe_tensor(states)}"
            )
            raise ValueError(message + hint if self.state_words > 1 else message)
        if states.dtype != torch.int64:
            raise TypeError(f"states must be int64, as start() makes them, not {states.dtype}")
        return states

    def _convert_column(self, values: Tensor, row_count: int, name: str) -> Tensor:
        if values.shape != (row_count,) or values.device != self.device:
            raise ValueError(
                f"{name} must be [{row_count}] on {self.device}, not {_describe_tensor(values)}"
            )
        if values.dtype == torch.int64:
            return values
        if values.dtype != torch.int32:
            raise TypeError(f"{name} must be int64 or int32, not {values.dtype}")
        return values.long()

    def _warm_up(self) -> None:
        """Run every kernel once, so that none is compiled in the middle of a request."""
        states = self.start([None])
        self.advance(states, self._no_budget[None])
        for dtype in LOGIT_DTYPES:
            logits = torch.empty(1, 1, dtype=dtype, device=self.device)
            self._backend.mask_logits(logits, states, self._no_budget)


def _describe_tensor(values: Tensor) -> str:
    return f"{list(values.shape)} on {values.device}"
