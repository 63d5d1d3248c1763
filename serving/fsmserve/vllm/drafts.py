"""A speculative decoding method for vLLM, which drafts each constrained answer from its table.

It runs in the worker, after each step's sampling. The drafter runs on the host, so a step with a
constrained request synchronizes with the device. Drafts do not change which tokens are allowed.
"""

import io
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final

import torch
from cachetools import LRUCache, cached
from torch import Tensor
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from fsmruntime import Drafter, Table, load
from fsmruntime.serving import RequestConstraint, ServedTable, Stage, StagedMatcher
from fsmruntime.torch.arena import upload_array
from fsmruntime.vllm import CAPACITY_SETTING, get_request_stages
from fsmserve.errors import SetupError
from fsmserve.registry import truncate_vocabulary
from fsmserve.settings import SERVE_VARIABLE
from fsmserve.vllm.front_end import read_vocabulary

# vLLM passes a full-length draft to the model for every request, so shorter drafts are padded with
# a valid token id. Padding is verified like any other draft token.
_PADDING_TOKEN: Final = 0


class _DraftSequence:
    """The tokens of one constrained request, including its prompt, and its drafter."""

    def __init__(
        self,
        constraint: RequestConstraint,
        tokens: Sequence[int],
        prompt_length: int,
        create_drafter: Callable[[Table, Sequence[int]], Drafter],
    ) -> None:
        self.tokens, self._prompt_length = list(tokens), prompt_length
        self._constraint, self._create_drafter = constraint, create_drafter
        self._matcher = StagedMatcher(constraint)  # advanced only until the answer starts
        self._drafter: Drafter | None = None

    def propose_draft(self) -> list[int]:
        """Return the draft for the next step, which is empty during reasoning.

        A draft may copy text from the reasoning as well as from the prompt.
        """
        matcher = self._matcher
        while matcher.answer_position is None:
            index = self._prompt_length + matcher.position
            if index == len(self.tokens) or not matcher.accept(self.tokens[index]):
                return []
        answer_start = self._prompt_length + matcher.answer_position
        if self._drafter is None:
            self._drafter = self._create_drafter(
                self._constraint.answer.table, self.tokens[:answer_start]
            )
        budget = self._prompt_length + self._constraint.budget - len(self.tokens)
        return self._drafter.propose(self.tokens[answer_start:], budget)


class TableSpeculator(BaseSpeculator):
    """Drafts tokens for each request that has stages. vLLM passes `req_states` by keyword."""

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        if CAPACITY_SETTING not in vllm_config.additional_config:
            raise SetupError(f"the speculative method lmfe-compile requires {SERVE_VARIABLE}=on")
        model_config = vllm_config.model_config
        self._tokenizer = cached_tokenizer_from_config(model_config)
        self._vocabulary = truncate_vocabulary(
            read_vocabulary(model_config, self._tokenizer), model_config.get_vocab_size()
        )
        self._device, self._request_states = device, req_states
        self._draft_length = vllm_config.num_speculative_tokens
        self._sequences: dict[str, _DraftSequence] = {}  # by request id

        capacity = vllm_config.additional_config[CAPACITY_SETTING]
        tables = LRUCache[str, ServedTable](capacity, lambda served: served.nbytes)
        self._load_stage_table = cached(tables, key=lambda stage: stage.digest)(_load_stage_table)

    def init_cudagraph_manager(self, cudagraph_mode: object) -> None:
        """Do nothing: there is no draft model, so there is no CUDA graph."""

    def capture(self) -> None:
        """Do nothing: there is no CUDA graph to capture."""

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        """Start to track a request. A preempted request is added again, with its output."""
        if stages := get_request_stages(new_req_data.sampling_params):
            self._sequences[new_req_data.req_id] = _DraftSequence(
                RequestConstraint.from_stages(stages, self._load_stage_table),
                new_req_data.prefill_token_ids,
                new_req_data.prompt_len,
                self._create_drafter,
            )

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        for request_id in finished_req_ids:
            self._sequences.pop(request_id, None)

    def propose(self, input_batch: Any, *_: object, **__: object) -> Tensor:
        """Return the next step's drafts as [requests, draft length], in the batch's order."""
        drafts = torch.full((input_batch.num_reqs, self._draft_length), _PADDING_TOKEN)
        if not self._sequences.keys().isdisjoint(input_batch.req_ids):
            rows = self._read_last_tokens(input_batch.idx_mapping)
            for row, (length, *last_tokens) in enumerate(rows):
                sequence = self._sequences.get(input_batch.req_ids[row])
                # A request has no new tokens while its prompt is being prefilled.
                if sequence and (new_token_count := length - len(sequence.tokens)):
                    sequence.tokens += last_tokens[-new_token_count:]
                    draft = sequence.propose_draft()
                    drafts[row, : len(draft)] = torch.tensor(draft)
        device_drafts = torch.empty_like(drafts, device=self._device)
        upload_array(drafts.numpy(), device_drafts)
        return device_drafts

    def _read_last_tokens(self, request_indices: Tensor) -> list[list[int]]:
        """Return each request's length, followed by its last `_draft_length + 1` tokens."""
        history = self._request_states.all_token_ids.gpu
        lengths = self._request_states.total_len.gpu[request_indices, None]
        positions = lengths + torch.arange(-1 - self._draft_length, 0, device=self._device)
        last_tokens = history[request_indices[:, None], positions.clamp(0, history.shape[1] - 1)]
        return torch.cat([lengths, last_tokens], 1).tolist()

    def _create_drafter(self, table: Table, prompt: Sequence[int]) -> Drafter:
        encode = partial(self._tokenizer.encode, add_special_tokens=False)
        return Drafter(table, self._vocabulary, encode, prompt, max_tokens=self._draft_length)


def _load_stage_table(stage: Stage) -> ServedTable:
    return ServedTable(load(io.BytesIO(stage.artifact)), stage.artifact, stage.digest)
