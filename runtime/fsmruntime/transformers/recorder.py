"""The logits processor of `generate`, which records what the table and the token limit changed."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fsmruntime.core.layout import NO_BUDGET
from fsmruntime.decoding.token_limit import (
    compute_change_probability,
    compute_reasoning_share,
    is_output_changed,
)
from fsmruntime.table import Table
from fsmruntime.transformers.outputs import Step, decode_tokens
from fsmruntime.transformers.processor import TableLogitsProcessor
from fsmruntime.vocabulary import Vocabulary
from fsmruntime.wrapping import Wrapping


class RecordingProcessor(TableLogitsProcessor):
    """A processor for a single `model.generate`, whose first call must receive only the prompt.

    Args:
        budget: the number of tokens within which every output is completed, or None.
        temperature: the sampling temperature, or 0 for greedy search.
        trace: whether to record the data that `get_steps` returns.
    """

    def __init__(
        self,
        tables: Sequence[Table | None],
        vocabulary: Vocabulary,
        budget: int | None,
        temperature: float,
        device: torch.device,
        trace: bool,
    ) -> None:
        super().__init__(tables, vocabulary, 0, max_new_tokens=budget, device=device)
        self.prompt_length: int | None = None
        self._vocabulary, self._temperature, self._trace = vocabulary, temperature, trace
        # In both dictionaries, the model's entries overwrite those of an assistant's drafts.
        # (prompt index, generated tokens) -> the fields of the next `Step` after `token`.
        self._choices: dict[tuple[int, tuple[int, ...]], tuple[int, bool, float]] = {}
        # position -> [prompts, rows per prompt]
        self._change_probabilities: dict[int, NDArray[np.float64]] = {}

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.prompt_length is None:
            self.prompt_length = input_ids.shape[1]
            self.reset(self.prompt_length)
        states = self._compute_states(input_ids, scores.device)
        generated = input_ids[:, self.prompt_length :]
        masked = self._mask_scores(scores, states, NO_BUDGET)
        if self._budget != NO_BUDGET:
            budgets = torch.tensor(self._compute_budgets(generated), device=scores.device)
            unlimited, masked = masked, self._mask_scores(scores, states, budgets)
            self._record_changes(generated.shape[1], unlimited, masked)
        if self._trace:
            self._record_choices(generated, scores, masked)
        return masked

    def get_steps(self, prompt_index: int, tokens: tuple[int, ...]) -> tuple[Step, ...]:
        """Return the recorded steps of the output `tokens` of the prompt `prompt_index`."""
        keys = ((prompt_index, tokens[:position]) for position in range(len(tokens)))
        recorded_keys = takewhile(self._choices.__contains__, keys)
        return tuple(
            Step(token, *self._choices[key])
            for token, key in zip(tokens, recorded_keys, strict=False)
        )

    def is_closed_early(self, prompt_index: int, sample_index: int | None, step_count: int) -> bool:
        """Return whether the budget changed the first `step_count` steps of one output.

        `sample_index` is the output's index among those of the prompt `prompt_index`. It is None in
        beam search, where a token that was forbidden in one beam can change which beam wins.
        """
        rows = slice(None) if sample_index is None else sample_index
        return is_output_changed(
            float(probabilities[prompt_index, rows].max())
            for position, probabilities in self._change_probabilities.items()
            if position < step_count
        )

    def _compute_budgets(self, generated: Tensor) -> list[int]:
        """Return the remaining budget of each row of `generated`.

        A row that must end its reasoning gets 0, which allows only the shortest completions.
        """
        row_count, position = generated.shape
        budgets = [self._budget - position] * row_count
        for row in range(row_count):
            table = self._tables[row * len(self._tables) // row_count]
            if table and self._has_exhausted_reasoning_share(table, generated[row]):
                budgets[row] = 0
        return budgets

    def _has_exhausted_reasoning_share(self, table: Table, tokens: Tensor) -> bool:
        """Return whether `tokens` are unfinished reasoning that has used its token share."""
        if len(tokens) < compute_reasoning_share(self._budget - table.min_tokens):
            return False
        wrapping = Wrapping.of(table.metadata.source)
        if wrapping is None or wrapping.free_until is None:
            return False
        return wrapping.free_until not in decode_tokens(tokens.tolist(), table, self._vocabulary)

    def _record_changes(self, position: int, unlimited: Tensor, limited: Tensor) -> None:
        """Record each row's change probability, from its scores without and with the budget."""
        probabilities, forbidden = np.zeros(len(limited)), limited.isneginf()
        for row in (forbidden != unlimited.isneginf()).any(1).nonzero().flatten().tolist():
            scores, within_budget = unlimited[row].float().cpu(), ~forbidden[row].cpu()
            probabilities[row] = compute_change_probability(
                scores.numpy(), within_budget.numpy(), self._temperature
            )
        self._change_probabilities[position] = probabilities.reshape(len(self._tables), -1)

    def _record_choices(self, generated: Tensor, scores: Tensor, masked: Tensor) -> None:
        """Record each row's trace data, from its unmasked `scores` and its `masked` scores."""
        best_tokens = scores.argmax(1, keepdim=True)
        forbidden = masked.isneginf()
        overridden = forbidden.gather(1, best_tokens).squeeze(1).tolist()
        allowed_probabilities = scores.softmax(1).masked_fill_(forbidden, 0).sum(1).tolist()
        for row, tokens in enumerate(generated.tolist()):
            key = row * len(self._tables) // len(scores), tuple(tokens)
            self._choices[key] = int(best_tokens[row]), overridden[row], allowed_probabilities[row]
