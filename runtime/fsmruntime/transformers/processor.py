"""The two hooks of `model.generate`: a logits processor, and a `prefix_allowed_tokens_fn`.

A row's state is a function of its tokens after the prompt only. The history of earlier calls is a
cache, so rows may be reordered, rewound or extended with forbidden tokens.

On an accelerator, reading a tensor synchronizes the host with the device. So a call whose input is
one token longer than the previous input reads no tensor. That covers every call but the first in
greedy search, sampling and beam search.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Final
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from fsmruntime.core.budget import as_budget
from fsmruntime.core.layout import DEAD, FINISHED
from fsmruntime.table import Table
from fsmruntime.torch import UNCONSTRAINED, DeviceTables
from fsmruntime.torch.backend import view_as_rows
from fsmruntime.vocabulary import Vocabulary

# One table for all prompts, or one for each. None leaves a prompt unconstrained.
Tables = Table | Sequence[Table | None]
Tokenizer = PreTrainedTokenizerBase | Vocabulary

_NO_TOKEN: Final = -1

# Reading a tokenizer is slow, so the result is cached with the tokenizer's length, which changes
# when tokens are added.
_vocabularies: WeakKeyDictionary[PreTrainedTokenizerBase, tuple[int, Vocabulary]]
_vocabularies = WeakKeyDictionary()


class TableLogitsProcessor(LogitsProcessor):
    """Masks the scores of `model.generate` with a table, or with one table for each prompt.

    Args:
        tables: all rows that transformers derives from a prompt, such as beams, use its table.
        tokenizer: the model's tokenizer or its `Vocabulary`, against which the tables are checked.
        prompt_length: the width of `input_ids`, including padding. An encoder-decoder model passes
            only its decoder's ids, so the value is usually 1 there. It is 0 with `inputs_embeds`.
        max_new_tokens: if set, the masks complete every output within that many tokens.
        device: the expected device of the scores. The tables move if the scores are on another.

    Raises:
        VocabularyError: a table was built for a different vocabulary.
        TokenBudgetError: `max_new_tokens` is less than a table's `min_tokens`.
    """

    def __init__(
        self,
        tables: Tables,
        tokenizer: Tokenizer,
        prompt_length: int,
        *,
        max_new_tokens: int | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        self._tables = validate_tables(tables, tokenizer, max_new_tokens)
        self._budget = as_budget(max_new_tokens)
        self._upload_tables(device)
        self.reset(prompt_length)

    def reset(self, prompt_length: int) -> None:
        """Discard the history, and prepare for new prompts of width `prompt_length`."""
        if prompt_length < 0:
            raise ValueError(f"prompt_length must not be negative, but is {prompt_length}")
        self._prompt_length = prompt_length
        self._input_ids: Tensor | None = None  # from the last call
        # [tokens + 1, rows, ...]; each row's state after the prompt and after each generated token
        self._state_history = self._start_states[None]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        states = self._compute_states(input_ids, scores.device)
        budget = self._budget - (input_ids.shape[1] - self._prompt_length)
        return self._mask_scores(scores, states, budget)

    def _compute_states(self, input_ids: Tensor, device: torch.device) -> Tensor:
        """Return the state of each row of `input_ids`, on `device`."""
        if device != self._device_tables.device:
            self._upload_tables(device)
            self.reset(self._prompt_length)
        expected_length = (
            self._prompt_length if self._input_ids is None else self._input_ids.shape[1] + 1
        )
        states = self._update_history(
            input_ids, self._can_sync or input_ids.shape[1] != expected_length
        )
        if input_ids.shape[1] > expected_length:
            self._check_unmasked_tokens(states, input_ids.shape[1])
        return states

    def _mask_scores(self, scores: Tensor, states: Tensor, budget: Tensor | int) -> Tensor:
        """Return a copy of `scores` with minus infinity for the forbidden tokens."""
        # transformers keeps `scores` as the raw logits, and prompt lookup passes it in again.
        masked = scores.clone()
        self._device_tables.mask_logits(masked, states, budget)

        # If another processor, such as `min_new_tokens`, forbade every token that the table allows,
        # the table takes precedence.
        is_empty = masked.amax(1, keepdim=True).isneginf()
        if not self._can_sync or is_empty.any():
            masked.masked_fill_(is_empty, 0)
            self._device_tables.mask_logits(masked, states, budget)
        return masked

    def states(self, input_ids: Tensor) -> Tensor:
        """Return the first word of the state of each row of `input_ids`.

        For the output of `model.generate`, the value of a complete row is `fsmruntime.FINISHED`.
        """
        return view_as_rows(self._update_history(input_ids, can_sync=True))[:, 0]

    def _update_history(self, input_ids: Tensor, can_sync: bool) -> Tensor:
        """Update the state history to match `input_ids`, and return the last states.

        `can_sync` is whether this call may read tensors on the host.
        """
        input_ids, previous_ids = (
            input_ids.to(self._device_tables.device, copy=True),
            self._input_ids,
        )
        if previous_ids is None:
            _check_length(input_ids.shape[1], self._prompt_length)
            self._state_history = self._get_start_states(len(input_ids))[None]
        elif not can_sync and len(input_ids) == len(previous_ids):
            return self._advance_without_sync(input_ids, previous_ids)
        elif not torch.equal(input_ids[:, :-1], previous_ids):
            self._rewind_history(input_ids, previous_ids)
        new_states = [self._state_history[-1]]
        for position in range(
            self._prompt_length + len(self._state_history) - 1, input_ids.shape[1]
        ):
            new_states.append(self._device_tables.advance(new_states[-1], input_ids[:, position]))
        self._state_history, self._input_ids = (
            torch.cat([self._state_history[:-1], torch.stack(new_states)]),
            input_ids,
        )
        return new_states[-1]

    def _check_unmasked_tokens(self, states: Tensor, length: int) -> None:
        """Raise `ValueError` if tokens that were not masked ended every constrained row.

        Such tokens are probably part of the prompt. `length` is the width of the input.
        """
        first_words = view_as_rows(states)[:, 0]
        constrained = first_words[first_words != UNCONSTRAINED]
        if len(constrained) and (constrained <= FINISHED).all():  # or DEAD
            self.reset(self._prompt_length)
            raise _make_prompt_length_error(length, self._prompt_length)

    def _upload_tables(self, device: torch.device | str) -> None:
        """Copy the distinct tables to `device`, and compute each prompt's start state."""
        distinct = dict.fromkeys(table for table in self._tables if table is not None)
        slots: dict[Table | None, int] = {table: slot for slot, table in enumerate(distinct)}
        self._device_tables = DeviceTables(distinct, device)
        self._can_sync = self._device_tables.device.type == "cpu"  # A read never blocks there.
        self._start_states = self._device_tables.start([slots.get(table) for table in self._tables])

    def _get_start_states(self, row_count: int) -> Tensor:
        if row_count % len(self._tables):
            raise ValueError(
                f"{len(self._tables)} tables do not divide a batch of {row_count} rows"
            )
        return self._start_states.repeat_interleave(row_count // len(self._tables), 0)

    def _match_row_tables(self, row_count: int) -> Tensor:
        """Return [row_count, previous rows]: whether a new and a previous row have one table."""
        return (
            view_as_rows(self._get_start_states(row_count))[:, None, 0]
            == view_as_rows(self._state_history[0])[:, 0]
        )

    def _advance_without_sync(self, input_ids: Tensor, previous_ids: Tensor) -> Tensor:
        """Advance each row from the previous row that it extends, without reading the device.

        A row that extends no previous row becomes `DEAD`. It is recorded with the previous prompt
        and `_NO_TOKEN`, so the next call that may synchronize replays it, or detects that its
        prompt has changed.
        """
        start, row_indices = (
            self._prompt_length,
            torch.arange(len(previous_ids), device=previous_ids.device),
        )
        extends_row = (input_ids[:, None, start:-1] == previous_ids[:, start:]).all(2)
        same_prompt = (input_ids[:, :start] == previous_ids[:, :start]).all(1, keepdim=True)
        has_parent, parents = (
            extends_row & same_prompt & self._match_row_tables(len(previous_ids))
        ).max(1)
        history = self._state_history[:, parents.where(has_parent, row_indices)]
        tokens = input_ids[:, start:].where(has_parent[:, None], _NO_TOKEN)
        states = self._device_tables.advance(history[-1], tokens[:, -1])
        self._state_history = torch.cat([history, states[None]])
        self._input_ids = torch.cat([previous_ids[:, :start], tokens], 1)
        return states

    def _rewind_history(self, input_ids: Tensor, previous_ids: Tensor) -> None:
        """Truncate the history to what every row shares with a previous row of the same table."""
        row_count, start = len(input_ids), self._prompt_length
        # Beam search returns fewer rows for each prompt than it runs.
        prompt_rows = (
            torch.arange(row_count, device=previous_ids.device) * len(previous_ids) // row_count
        )
        _check_prompts(input_ids[:, :start], previous_ids[prompt_rows, :start])
        end = min(input_ids.shape[1], previous_ids.shape[1])
        differs = input_ids[:, None, start:end] != previous_ids[None, :, start:end]
        common_lengths = (differs.cumsum(2) == 0).sum(2)
        common_lengths.masked_fill_(~self._match_row_tables(row_count), -1)
        lengths, parents = common_lengths.max(1)
        self._state_history = self._state_history[: int(lengths.min()) + 1, parents]


def prefix_allowed_tokens_fn(
    tables: Tables, tokenizer: Tokenizer, prompt_length: int, *, max_new_tokens: int | None = None
) -> Callable[[int, Tensor], list[int]]:
    """Return a hook that constrains as `TableLogitsProcessor` does, for APIs that take only this.

    It is much slower, since transformers requires a Python list of the tokens that each row allows.
    """
    prompt_tables = validate_tables(tables, tokenizer, max_new_tokens)
    all_tokens = range(len(get_vocabulary(tokenizer)))
    prompts: dict[int, Tensor] = {}
    # For each prompt, the number of generated tokens that this hook can have masked.
    masked_counts: dict[int, int] = {}

    def get_allowed_tokens(batch_id: int, input_ids: Tensor) -> list[int]:
        _check_length(len(input_ids), prompt_length)
        prompt, tokens = input_ids[:prompt_length].clone(), input_ids[prompt_length:].tolist()
        _check_prompts(prompt, prompts.setdefault(batch_id, prompt))
        table = prompt_tables[batch_id if len(prompt_tables) > 1 else 0]
        if table is None:
            return list(all_tokens)
        state = reduce(table.advance, tokens, table.start)
        # The hook receives one row at a time. After the first call, one dead beam with unmasked
        # tokens does not show that `prompt_length` is wrong.
        has_ended = state == FINISHED or (state == DEAD and batch_id not in masked_counts)
        if has_ended and len(tokens) > masked_counts.get(batch_id, 0):
            raise _make_prompt_length_error(len(input_ids), prompt_length)
        masked_counts[batch_id] = len(tokens) + 1
        budget = as_budget(max_new_tokens) - len(tokens)
        allowed: list[int] = table.allowed_tokens(state, budget).tolist()
        return allowed

    return get_allowed_tokens


def get_vocabulary(tokenizer: Tokenizer) -> Vocabulary:
    """Return the cached `Vocabulary` of `tokenizer`."""
    if isinstance(tokenizer, Vocabulary):
        return tokenizer
    length = len(tokenizer)
    if tokenizer not in _vocabularies or _vocabularies[tokenizer][0] != length:
        _vocabularies[tokenizer] = length, Vocabulary.from_tokenizer(tokenizer)
    return _vocabularies[tokenizer][1]


def validate_tables(
    tables: Tables, tokenizer: Tokenizer, max_new_tokens: int | None
) -> list[Table | None]:
    """Check each table against `tokenizer` and `max_new_tokens`, and return them as a list."""
    prompt_tables: list[Table | None] = [tables] if isinstance(tables, Table) else list(tables)
    if not prompt_tables:
        raise ValueError("tables is empty; give a table, or one for each prompt")
    vocabulary = get_vocabulary(tokenizer)
    for table in filter(None, prompt_tables):
        table.check_vocabulary(vocabulary)
        table.check_budget(max_new_tokens)
    return prompt_tables


def _check_length(length: int, prompt_length: int) -> None:
    if length < prompt_length:
        raise ValueError(f"prompt_length is {prompt_length}, but the input has {length} tokens")


def _make_prompt_length_error(length: int, prompt_length: int) -> ValueError:
    return ValueError(
        f"prompt_length is {prompt_length}, but the input has {length} tokens, and those after "
        "prompt_length are not an unfinished output; count the whole prompt, including its chat "
        "template and earlier turns"
    )


def _check_prompts(prompts: Tensor, expected: Tensor) -> None:
    if not torch.equal(prompts, expected):
        raise ValueError(
            "the prompt has changed; before another prompt, call the processor's "
            "reset(prompt_length) or create a new prefix_allowed_tokens_fn"
        )
