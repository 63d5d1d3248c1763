"""SGLang's per-request grammar object. Its bitmasks are filled on the host."""

import weakref
from typing import Any, ClassVar

import torch
import xgrammar
from sglang.srt.constrained.base_grammar_backend import BaseGrammarObject
from sglang.srt.managers.req_types import FINISH_LENGTH, FINISH_MATCHED_TOKEN
from torch import Tensor

from fsmruntime.serving import Cursor, RequestConstraint, StagedMatcher
from fsmserve.admission import report_output


class _ClosedEarlyReason(FINISH_MATCHED_TOKEN):
    """The finish reason `length`, with the stop token that the detokenizer must remove."""

    def __init__(self, stop_token: int, length: int) -> None:
        super().__init__(stop_token)
        self.length = length

    def to_json(self) -> dict[str, Any]:
        return {**FINISH_LENGTH(self.length).to_json(), "matched": self.matched}


class TableGrammar(BaseGrammarObject):
    """Adapts one request's `StagedMatcher` to SGLang. `req` is SGLang's request object."""

    # The rows of the current step's mask that a token limit restricted. SGLang allocates, fills and
    # applies one mask at a time, and applies it through any one of the step's grammars.
    _restricted_rows: ClassVar[list[tuple[int, "TableGrammar", Cursor]]] = []

    def __init__(self, constraint: RequestConstraint, req: Any) -> None:
        super().__init__()
        # The request references this grammar, and a reference cycle would keep the tables loaded.
        self._req: Any = weakref.proxy(req)
        self._params = req.sampling_params
        self._matcher = StagedMatcher(constraint)
        self._has_finished = False

    @property
    def finished(self) -> bool:
        return self._has_finished

    @finished.setter
    def finished(self, finished: bool) -> None:
        """Report the output once it is committed. `accept_token` also sees draft tokens."""
        if finished and self.is_terminated() and not self._has_finished:
            closed_stages = self._matcher.find_changed_stages()
            report_output(self._matcher, closed_stages)
            if closed_stages and isinstance(self._req.finished_reason, FINISH_MATCHED_TOKEN):
                stop_token = self._req.finished_reason.matched
                self._req.finished_reason = _ClosedEarlyReason(stop_token, self._matcher.position)
        self._has_finished = finished

    def is_terminated(self) -> bool:
        return self._matcher.is_finished

    def accept_token(self, token: int) -> None:
        if self.is_terminated():
            return
        self.current_token = token
        if not self._matcher.accept(token):
            raise ValueError(f"token {token} is not allowed after {self._matcher.position} tokens")

    def rollback(self, k: int) -> None:
        self._matcher.rollback(k)

    def allocate_vocab_mask(self, vocab_size: int, batch_size: int, device: object) -> Tensor:
        self._restricted_rows.clear()
        shape, pinned = (batch_size, -(-vocab_size // 32)), torch.cuda.is_available()
        return torch.full(shape, -1, dtype=torch.int32, device="cpu", pin_memory=pinned)

    def fill_vocab_mask(self, vocab_mask: Tensor, idx: int) -> None:
        self._matcher.fill_bitmask(vocab_mask.numpy()[idx])
        if self._matcher.is_mask_restricted(cursor := self._matcher.cursor):
            # For a tree of drafts, `vocab_mask` is a slice of the step's mask.
            first_row = int(vocab_mask.storage_offset()) // vocab_mask.shape[1]
            self._restricted_rows.append((first_row + idx, self, cursor))

    @staticmethod
    def move_vocab_mask(vocab_mask: Tensor, device: torch.device | str) -> Tensor:
        return vocab_mask.to(device, non_blocking=True)

    @classmethod
    def apply_vocab_mask(cls, logits: Tensor, vocab_mask: Tensor) -> None:
        while cls._restricted_rows:
            row, grammar, cursor = cls._restricted_rows.pop()
            grammar._record_logits(cursor, logits[row])
        # SGLang always installs XGrammar, whose bitmasks have the same layout.
        xgrammar.apply_token_bitmask_inplace(logits, vocab_mask)

    def _record_logits(self, cursor: Cursor, logits: Tensor) -> None:
        """Pass the unmasked `logits` at `cursor` to the matcher, with the request's bias added."""
        scores = logits.to("cpu", torch.float32, copy=True).numpy()
        # SGLang applies the bias after the mask, so `logits` does not include it yet.
        for token, bias in (self._params.logit_bias or {}).items():
            scores[int(token)] += bias
        temperature = 0 if self._params.top_k == 1 else self._params.temperature
        self._matcher.record_scores(cursor, scores, temperature)
