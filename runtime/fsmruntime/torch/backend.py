"""What `DeviceTables` asks of a backend, and what it has checked before it asks.

All tensors are on the arena's device. States are int64[rows] or int64[rows, words], with enough
words for every table. Tokens are int64[rows]. Budgets are int64[rows], or one int64 scalar for all
rows. Logits are [rows, width], of one of `LOGIT_DTYPES`. Any of them may have any strides and any
contents.
"""

from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Final, Literal, Protocol, cast

import torch
from torch import Tensor

from fsmruntime.torch.arena import Arena
from fsmruntime.torch.request_layout import RequestArrays, StepLayout

BackendName = Literal["cpu", "triton", "indexing"]

LOGIT_DTYPES: Final = (torch.float32, torch.float16, torch.bfloat16)

_BACKEND_CLASSES: Final = {
    "cpu": "fsmruntime.torch.cpu:CpuBackend",
    "triton": "fsmruntime.torch.triton:TritonBackend",
    "indexing": "fsmruntime.torch.indexing:IndexingBackend",
}


class Backend(Protocol):
    """Takes steps over the tables of `arena`, without waiting for the device."""

    arena: Arena
    max_state_words: int

    def advance_states(self, states: Tensor, tokens: Tensor) -> Tensor: ...

    def mask_logits(self, logits: Tensor, states: Tensor, budgets: Tensor) -> None: ...


class RequestBackend(Backend, Protocol):
    """A backend that also serves `DeviceRequests`."""

    def reserve_rows(self, row_count: int, token_count: int) -> None:
        """Reserve what a step needs to mask `row_count` rows of `token_count` logits at once."""

    def mask_requests(self, logits: Tensor, arrays: RequestArrays, step: StepLayout) -> None: ...


def load_kernels() -> None:
    """Load the kernels of the CPU backend, and compile them if they are not cached on disk."""
    resolve_name(_BACKEND_CLASSES["cpu"])


def get_default_backend(device: torch.device) -> BackendName:
    if device.type == "cpu":
        return "cpu"
    return "triton" if device.type == "cuda" and find_spec("triton") else "indexing"


def create_backend(name: BackendName, device: torch.device, capacity: int | None) -> Backend:
    """Return a backend with a new arena of `capacity` bytes, or one that grows if that is None."""
    if name not in _BACKEND_CLASSES:
        raise ValueError(f"backend must be one of {tuple(_BACKEND_CLASSES)}, not {name!r}")
    if name == "cpu" and device.type != "cpu":
        raise ValueError(f'the "cpu" backend cannot read tensors on {device}')
    arena = Arena(device, capacity, fills_bitmasks=name == "cpu")
    return cast(Backend, resolve_name(_BACKEND_CLASSES[name])(arena))


def split_rows(max_rows: int, *tensors: Tensor) -> Iterable[Sequence[Tensor]]:
    """Return views of `tensors` in chunks of at most `max_rows`. A scalar serves every chunk."""
    row_count = tensors[0].shape[0]
    if row_count <= max_rows:
        return [tensors]
    return (
        [tensor[first : first + max_rows] if tensor.ndim else tensor for tensor in tensors]
        for first in range(0, row_count, max_rows)
    )


def view_as_rows(states: Tensor) -> Tensor:
    """Return a view of `states` as [rows, words], however many words they have."""
    return states if states.ndim > 1 else states.unsqueeze(1)


def get_word_layout(states: Tensor) -> tuple[int, int]:
    """Return the number of words in a state, and their stride."""
    return (states.shape[1], states.stride(1)) if states.ndim > 1 else (1, 0)


def get_row_stride(values: Tensor) -> int:
    """Return the stride between rows, which is 0 for a scalar that serves all rows."""
    return values.stride(0) if values.ndim else 0
