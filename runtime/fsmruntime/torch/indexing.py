"""The backend for any torch device: `transitions` as tensor indexing, for all classes at once.

Lanes have the shape [rows, classes]. Only on the CPU does the code branch on a tensor's contents.
Elsewhere, each loop runs for as many iterations as any resident table may need.
"""

from typing import Final, NamedTuple

import torch
from torch import Tensor

from fsmruntime.core import layout
from fsmruntime.core.layout import FINISHED
from fsmruntime.core.transitions import bind_backend
from fsmruntime.torch import class_map
from fsmruntime.torch.arena import SLOT_SHIFT, UNCONSTRAINED, Arena
from fsmruntime.torch.backend import split_rows, view_as_rows

_BOUND_BLOCK_SIZE: Final = 16
# A mask takes as many rows at a time as keep each of its temporary tensors within this size.
_MAX_TENSOR_SIZE: Final = 1 << 22


class _RowTables(NamedTuple):
    arena: Arena
    offsets: Tensor  # [rows, 1]
    header: Tensor  # [rows, HEADER_SIZE]


class _LaneWords(NamedTuple):
    buffer: Tensor  # [rows * lanes * (words + 1)]
    offsets: Tensor  # [rows, lanes]


class IndexingBackend:
    """A `Backend`."""

    max_state_words = layout.MAX_WORDS

    def __init__(self, arena: Arena) -> None:
        self.arena = arena

    def advance_states(self, states: Tensor, tokens: Tensor) -> Tensor:
        table, words, heads = _load_row_states(self.arena, states, 1)
        node = _transitions.apply_token(table, words, tokens.unsqueeze(1))
        word_count = view_as_rows(states).shape[1]
        word_indices = torch.arange(word_count, device=states.device)
        is_used = (word_indices < _load_header(table, layout.STATE_WORDS)) & (node > FINISHED)
        next_states: Tensor = words.buffer.view(len(states), word_count + 1)[:, :-1] * is_used
        live_heads = heads & ~layout.WORD_MASK | next_states[:, :1]
        next_heads = torch.where(node > FINISHED, live_heads, node)
        next_states[:, :1] = torch.where(heads == UNCONSTRAINED, heads, next_heads)
        return next_states.view(states.shape)

    def mask_logits(self, logits: Tensor, states: Tensor, budgets: Tensor) -> None:
        max_header = self.arena.max_header
        states = view_as_rows(states)[:, : max_header[layout.STATE_WORDS]]
        words_per_row = max_header[layout.MAPPED_CLASS_COUNT] * (states.shape[1] + 1)
        max_rows = max(_MAX_TENSOR_SIZE // max(words_per_row, logits.shape[1]), 1)
        for chunks in split_rows(max_rows, logits, states, budgets):
            self._mask_rows(*chunks)

    def _mask_rows(self, logits: Tensor, states: Tensor, budgets: Tensor) -> None:
        class_count = self.arena.max_header[layout.MAPPED_CLASS_COUNT]
        table, words, heads = _load_row_states(self.arena, states, class_count)
        classes = torch.arange(class_count, device=states.device)
        classes = classes * (classes < _load_header(table, layout.MAPPED_CLASS_COUNT))
        verdicts = _transitions.is_class_allowed(table, words, classes, budgets.unsqueeze(-1))
        tokens = torch.arange(logits.shape[1], device=states.device)
        token_classes = _transitions.lookup_token_class(table, tokens)
        is_allowed = (verdicts | (heads == UNCONSTRAINED)).gather(1, token_classes)
        logits.detach().masked_fill_(~is_allowed, -torch.inf)


def _load_row_states(
    arena: Arena, states: Tensor, lane_count: int
) -> tuple[_RowTables, _LaneWords, Tensor]:
    """Return each row's table, a copy of its state for each lane, and its unchanged first word."""
    states = view_as_rows(states)
    heads, (row_count, word_count), device = states[:, :1], states.shape, states.device
    offsets = torch.where(heads > FINISHED, arena.directory[heads.clamp(min=0) >> SLOT_SHIFT], 0)
    header = arena.buffer[offsets + torch.arange(layout.HEADER_SIZE, device=device)].long()
    words = torch.nn.functional.pad(states & layout.WORD_MASK, (0, 1))
    is_used = torch.arange(word_count + 1, device=device) < header[:, layout.STATE_WORDS, None]
    words *= is_used & (heads >= 0)
    lanes = torch.arange(row_count * lane_count, device=device).view(row_count, lane_count)
    lane_words = _LaneWords(words.repeat(1, lane_count).flatten(), lanes * (word_count + 1))
    return _RowTables(arena, offsets, header), lane_words, heads


def _load_value(table: _RowTables, index: Tensor) -> Tensor:
    return table.arena.buffer[table.offsets + index].long()


def _load_header(table: _RowTables, index: int) -> Tensor:
    return table.header[:, index, None]


def _load_word(words: _LaneWords, index: Tensor) -> Tensor:
    return words.buffer[words.offsets + index]


def _flip_word(words: _LaneWords, index: Tensor, bits: Tensor) -> None:
    words.buffer[words.offsets + index] ^= bits


def _is_any_lane_active(active_lanes: Tensor) -> bool:
    return not active_lanes.is_cpu or bool(active_lanes.any())


def _should_continue_loop(
    table: _RowTables, active_lanes: Tensor, iteration: int, limit_field: int
) -> bool:
    return iteration < table.arena.max_header[limit_field] and _is_any_lane_active(active_lanes)


def _get_bound_block(table: _RowTables, first_bound: Tensor) -> tuple[Tensor, int]:
    """Distance bounds lie along a new first dimension, over which all other lanes broadcast."""
    count = min(table.arena.max_header[layout.MAX_BOUNDS_PER_NODE], _BOUND_BLOCK_SIZE)
    return first_bound + torch.arange(count, device=first_bound.device).view(-1, 1, 1), count


_transitions = bind_backend(
    lambda function: function,
    {
        "load_value": _load_value,
        "load_header": _load_header,
        "load_word": _load_word,
        "flip_word": _flip_word,
        "select_value": torch.where,
        "is_any_lane_active": _is_any_lane_active,
        "should_continue_loop": _should_continue_loop,
        "get_bound_block": _get_bound_block,
        "reduce_min": lambda distances: distances.amin(0),
    },
    class_map,
)
