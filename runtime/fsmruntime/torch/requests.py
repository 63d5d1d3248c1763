"""The requests of a model runner, followed on its device.

A runner gives each request an index, and keeps its tokens in a history on the device. Here each
index has a *record*, which the host writes when a request is assigned to it, and a *cursor*: a
state and the length of history that it has read. A step advances each cursor over the tokens
committed since the last step, however many they are. It then follows the drafts without keeping
their states.

All device memory is reserved at the start. A step allocates none, and never waits for the device.
"""

import logging
from collections.abc import Sequence
from typing import Literal, cast

import numpy as np
import torch
from torch import Tensor

from fsmruntime.artifacts import prepare_loading
from fsmruntime.core.layout import DEAD, Int64Array
from fsmruntime.serving import Stage
from fsmruntime.torch import request_layout
from fsmruntime.torch.arena import UNCONSTRAINED, CapacityError, upload_array
from fsmruntime.torch.backend import LOGIT_DTYPES, RequestBackend, create_backend
from fsmruntime.torch.request_layout import RequestArrays, StepLayout
from fsmruntime.torch.residency import TableResidency

_log = logging.getLogger("fsmruntime")


class DeviceRequests:
    """Constrains the output at each request index to the stages of its request.

    Args:
        history, lengths: the runner's tensors, as in `RequestArrays`.
        max_logits_shape: the most rows that a step has, drafts included, and their width.
        capacity: the bytes of device memory to reserve for tables.
        backend: by default "cpu" on a CPU, and "triton" elsewhere.
    """

    def __init__(
        self,
        history: Tensor,
        lengths: Tensor,
        max_logits_shape: tuple[int, int],
        capacity: int,
        backend: Literal["cpu", "triton"] | None = None,
    ) -> None:
        prepare_loading()  # Loading a table must not compile kernels during a step.
        backend = backend or ("cpu" if lengths.is_cpu else "triton")
        self._backend = cast(RequestBackend, create_backend(backend, lengths.device, capacity))
        self._backend.reserve_rows(*max_logits_shape)
        self._residency = TableResidency(self._backend.arena)
        self._digests: dict[int, list[str]] = {}  # of the tables that each request index holds

        self._records = np.zeros((len(history), request_layout.RECORD_WIDTH), np.int64)
        self._records[:, request_layout.GENERATION] = 1
        self._records[:, request_layout.START_STATE] = UNCONSTRAINED
        self._is_constrained = np.zeros(len(history), bool)
        self._has_new_records = True
        with torch.inference_mode(False):
            records = lengths.new_empty(self._records.shape, dtype=torch.int64)
            cursors = records.new_zeros(len(history), request_layout.CURSOR_WIDTH)
        self._arrays = RequestArrays(records, cursors, history, lengths)
        self.upload_records()
        self._warm_up()

    def assign_request(self, index: int, stages: Sequence[Stage], prompt_length: int) -> None:
        """Give `index` to a new or resumed request, and upload its tables.

        A request without `stages` is unconstrained. Call `upload_records` before the next step.
        """
        self.release_request(index)
        if not stages and not self._is_constrained[index]:
            return
        record = self._records[index]
        record[request_layout.GENERATION] += 1
        record[request_layout.PROMPT_LENGTH] = prompt_length
        record[request_layout.START_STATE] = UNCONSTRAINED
        self._is_constrained[index], self._has_new_records = bool(stages), True
        try:
            if stages:
                self._write_stages(index, stages, prompt_length)
        except CapacityError as error:
            # Raising would end the engine, and every other request with it.
            _log.error("a request is stopped, since its table does not fit the device: %s", error)
            record[request_layout.START_STATE] = DEAD

    def release_request(self, index: int) -> None:
        """Let the tables of the request at `index` be evicted. It has finished or was preempted."""
        for digest in self._digests.pop(index, ()):
            self._residency.release_table(digest)

    def upload_records(self) -> None:
        if self._has_new_records:
            upload_array(self._records, self._arrays.records)
            self._has_new_records = False

    def is_any_constrained(self, indices: Sequence[int] | Int64Array) -> bool:
        """Return whether a step with these request indices, given on the host, needs a mask."""
        return bool(self._is_constrained.take(indices).any())

    def mask_logits(self, logits: Tensor, step: StepLayout) -> None:
        """Set to minus infinity, in place, each logit that its row's request forbids."""
        dtypes = tuple(tensor.dtype for tensor in step)
        if dtypes != request_layout.STEP_DTYPES:
            step = StepLayout(*map(Tensor.to, step, request_layout.STEP_DTYPES))
        self._backend.mask_requests(logits, self._arrays, step)

    def _write_stages(self, index: int, stages: Sequence[Stage], prompt_length: int) -> None:
        tables, digests = [], self._digests.setdefault(index, [])
        for stage in stages:
            tables.append(
                self._residency.acquire_table(stage, is_reasoning=stage is not stages[-1])
            )
            digests.append(stage.digest)
        record = self._records[index]
        record[request_layout.START_STATE] = tables[0].start_state
        record[request_layout.REASONING_ACCEPTING_STATE] = tables[0].accepting_state
        record[request_layout.ANSWER_START_STATE] = tables[-1].start_state
        record[request_layout.REASONING_END] = prompt_length + stages[0].end
        record[request_layout.ANSWER_END] = prompt_length + stages[-1].end

    def _warm_up(self) -> None:
        """Run every kernel once, so that none is compiled in the middle of a request."""
        records = self._arrays.records
        step = StepLayout(
            *(records.new_zeros(1, dtype=dtype) for dtype in request_layout.STEP_DTYPES)
        )
        for dtype in LOGIT_DTYPES:
            self.mask_logits(records.new_empty(1, 1, dtype=dtype), step)
