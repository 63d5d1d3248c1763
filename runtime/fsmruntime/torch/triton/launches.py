"""Reserves the kernels' scratch memory, and launches them.

No launch depends on which tables are resident, so a captured graph stays right as they change. No
kernel is specialized on a size, a stride or an alignment, so none is compiled after its first use.
"""

import threading
from collections.abc import Iterable, Sequence
from typing import Any, Final

import torch
import triton
from torch import Tensor

from fsmruntime.core import layout
from fsmruntime.torch.arena import Arena
from fsmruntime.torch.backend import get_row_stride, get_word_layout, split_rows
from fsmruntime.torch.request_layout import RequestArrays, StepLayout
from fsmruntime.torch.triton import scratch
from fsmruntime.torch.triton.advancing import advance_requests, advance_states
from fsmruntime.torch.triton.bindings import CONSTANTS_HASH
from fsmruntime.torch.triton.judging import judge_requests, judge_states
from fsmruntime.torch.triton.masking import mask_tokens

# Triton's interpreter runs one program at a time, at the same cost for any size of block.
_IS_INTERPRETED: Final = not isinstance(mask_tokens, triton.JITFunction)
_MAX_PROGRAMS: Final = 4 if _IS_INTERPRETED else 4096
_MAX_PARTS: Final = 2 if _IS_INTERPRETED else 64
_BLOCK_CLASSES: Final = 4096 if _IS_INTERPRETED else scratch.WARP_SIZE
_BLOCK_PAGES: Final = 512 if _IS_INTERPRETED else 256
_MASK_WARPS: Final = 4

# A step judges as many rows at a time as fit: about 1,000 for 128,000 tokens.
_DEFAULT_VERDICTS_SIZE: Final = 1 << 23


class TritonBackend:
    """A `RequestBackend`. Its steps share their scratch memory, so they need one stream."""

    max_state_words = layout.MAX_DEVICE_WORDS

    def __init__(self, arena: Arena) -> None:
        self.arena, self._device_index = arena, arena.buffer.get_device()
        self._program_scratch = arena.directory.new_empty(_MAX_PROGRAMS * scratch.PROGRAM_WORDS)
        self._verdicts = arena.buffer.new_empty(_DEFAULT_VERDICTS_SIZE)
        self._compiled_kernels: dict[tuple[str, torch.dtype | None], Any] = {}
        self._verdicts_lock = threading.Lock()

    def reserve_rows(self, row_count: int, token_count: int) -> None:
        size = row_count * scratch.get_verdict_stride(token_count)
        if size > len(self._verdicts):
            self._verdicts = self.arena.buffer.new_empty(size)

    def advance_states(self, states: Tensor, tokens: Tensor) -> Tensor:
        next_states, row_count = states.new_empty(states.shape), states.shape[0]
        arguments = *_get_state_arguments(states), tokens, tokens.stride(0), next_states, row_count
        with torch.cuda.device(self._device_index):
            self._launch_warps(advance_states, min(row_count, _MAX_PROGRAMS), *arguments)
        return next_states

    def mask_logits(self, logits: Tensor, states: Tensor, budgets: Tensor) -> None:
        with torch.cuda.device(self._device_index):
            for chunks in self._split_rows(logits, states, budgets):
                logits_chunk, states_chunk, budgets_chunk = chunks
                budget_arguments = budgets_chunk, get_row_stride(budgets_chunk)
                arguments = *_get_state_arguments(states_chunk), *budget_arguments
                self._judge_and_mask(logits_chunk, judge_states, *arguments)

    def mask_requests(self, logits: Tensor, arrays: RequestArrays, step: StepLayout) -> None:
        request_count = step.request_indices.shape[0]
        arguments = *arrays, arrays.history.stride(0), step.request_indices, request_count
        row_arrays = step.row_request_indices, step.row_offsets, step.row_token_indices
        with torch.cuda.device(self._device_index):
            self._launch_warps(advance_requests, min(request_count, _MAX_PROGRAMS), *arguments)
            for logits_chunk, *chunks in self._split_rows(logits, *row_arrays):
                tensors = arrays.records, arrays.cursors, *chunks, step.tokens
                self._judge_and_mask(logits_chunk, judge_requests, *tensors)

    def _split_rows(self, logits: Tensor, *tensors: Tensor) -> Iterable[Sequence[Tensor]]:
        """Return views of the arguments, in chunks whose verdict rows fit the scratch."""
        return split_rows(self._verdicts.shape[0] // self._get_stride(logits), logits, *tensors)

    def _get_stride(self, logits: Tensor) -> int:
        """Return a verdict stride that also suits the tables added after a graph is captured."""
        return scratch.get_verdict_stride(max(logits.shape[1], self.arena.token_count))

    def _judge_and_mask(self, logits: Tensor, judge_kernel: Any, *arguments: object) -> None:
        """Launch `judge_kernel` with its own `arguments`, and then apply its verdicts."""
        row_count, width = logits.shape
        if not row_count:
            return
        verdicts = self._verdicts, self._get_stride(logits)
        part_count = min(max(_MAX_PROGRAMS // row_count, 1), _MAX_PARTS)
        program_count = min(row_count * part_count, _MAX_PROGRAMS)
        judge_arguments = *arguments, *verdicts, row_count, part_count, _BLOCK_CLASSES
        grid = row_count, -(-width // (_BLOCK_PAGES * layout.PAGE_TOKENS)), 1
        mask_arguments = self.arena.buffer, *verdicts, logits, *logits.stride(), width, _BLOCK_PAGES
        with self._verdicts_lock:  # Another thread's launch must not come between the two.
            self._launch_warps(judge_kernel, program_count, *judge_arguments)
            self._launch_kernel(mask_tokens, logits.dtype, grid, _MASK_WARPS, mask_arguments)

    def _launch_warps(self, kernel: Any, program_count: int, *arguments: object) -> None:
        """Launch a kernel whose programs have one warp and a share of the scratch each."""
        shared_arguments = self.arena.buffer, self.arena.directory, self._program_scratch
        self._launch_kernel(kernel, None, (program_count, 1, 1), 1, (*shared_arguments, *arguments))

    def _launch_kernel(
        self,
        kernel: Any,
        dtype: torch.dtype | None,
        grid: tuple[int, int, int],
        warp_count: int,
        arguments: tuple[object, ...],
    ) -> None:
        """Only the `dtype` of the logits can change a kernel's signature.

        So later launches skip Triton's lookup by arguments, which takes longer than the kernels do.
        """
        key = kernel.fn.__name__, dtype
        if compiled := self._compiled_kernels.get(key):
            compiled[grid](*arguments, CONSTANTS_HASH)
        else:
            launch = kernel[grid]
            self._compiled_kernels[key] = launch(*arguments, CONSTANTS_HASH, num_warps=warp_count)


def _get_state_arguments(states: Tensor) -> tuple[Tensor, int, int, int]:
    return states, states.stride(0), *get_word_layout(states)
