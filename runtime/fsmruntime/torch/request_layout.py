"""The arrays through which `DeviceRequests` and a backend's kernels follow a runner's requests."""

from typing import Final, NamedTuple

import torch
from torch import Tensor

from fsmruntime.core.layout import MAX_DEVICE_WORDS

# Columns of `records`. A state is given by its first word, and an end as a length of the history.
GENERATION: Final = 0  # changes whenever the request index is assigned
PROMPT_LENGTH: Final = 1
START_STATE: Final = 2
REASONING_ACCEPTING_STATE: Final = 3  # NO_STATE if there is no reasoning
ANSWER_START_STATE: Final = 4
REASONING_END: Final = 5
ANSWER_END: Final = 6
RECORD_WIDTH: Final = 7
NO_STATE: Final = -1

# Columns of `cursors`, after the words of a state.
CURSOR_POSITION: Final = MAX_DEVICE_WORDS  # the length of history that the state has read
CURSOR_GENERATION: Final = CURSOR_POSITION + 1  # that of the record from which it started
CURSOR_WIDTH: Final = CURSOR_GENERATION + 1


class RequestArrays(NamedTuple):
    """The contiguous tensors that last from step to step, with a row for each request index.

    Attributes:
        records: int64[requests, RECORD_WIDTH]; only the host writes them.
        cursors: int64[requests, CURSOR_WIDTH]; only the kernels write them.
        history: int32[requests, max length]; the prompt and the committed output.
        lengths: int32[requests]; how much of `history` is valid. The runner writes both.
    """

    records: Tensor
    cursors: Tensor
    history: Tensor
    lengths: Tensor


class StepLayout(NamedTuple):
    """The layout of one step's logits, in contiguous tensors.

    A request has one row, and then an adjacent row for each of its draft tokens.

    Attributes:
        request_indices: int64[requests in the step].
        row_request_indices: int64[rows].
        row_offsets: int32[rows]; each row's index among the rows of its request.
        row_token_indices: int64[rows]; the index in `tokens` of each row's input token.
        tokens: int32[tokens]; the model's input.
    """

    request_indices: Tensor
    row_request_indices: Tensor
    row_offsets: Tensor
    row_token_indices: Tensor
    tokens: Tensor


STEP_DTYPES: Final = (torch.int64, torch.int64, torch.int32, torch.int64, torch.int32)
