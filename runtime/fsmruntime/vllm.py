"""Logit masking on the device, in vLLM's V2 model runner.

vLLM's front end admits a request through `fsmserve`, and sends the tables with the request. A
worker therefore opens no file and compiles nothing, and can run on any machine.

The logits processor is notified of each new request before the forward pass, and uploads its tables
then. The processor does not apply the masks, because vLLM gives it only a float32 copy of the
logits, and computes log-probabilities from the original. A hook applies them at the point where
vLLM applies its own grammar bitmasks.
"""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Final
from weakref import WeakKeyDictionary

from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor import (
    LogitsContext,
    LogitsProcessor,
    LogitsProcRequestState,
)

from fsmruntime.errors import FsmError
from fsmruntime.patching import wrap_method
from fsmruntime.serving import Stage
from fsmruntime.torch.request_layout import StepLayout
from fsmruntime.torch.requests import DeviceRequests

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.sampling_params import SamplingParams

# The keys in `extra_args`, which is `vllm_xargs` over HTTP: the name of an artifact, which a client
# may set, and the stages with which the front end replaces it.
ARTIFACT_ARGUMENT: Final = "lmfe_artifact"
STAGES_ARGUMENT: Final = "lmfe_stages"
# The key in `additional_config` of the bytes to reserve for tables.
CAPACITY_SETTING: Final = "lmfe_table_memory"

# A `GrammarOutput` for a step in which vLLM's own backend has no request.
_EMPTY_GRAMMAR_OUTPUT: Final = SimpleNamespace(
    structured_output_request_ids=[], grammar_bitmask=None
)
# Keyed by the runner's `all_token_ids`, the only object that it shares with its processors.
_device_requests: Final = WeakKeyDictionary[object, DeviceRequests]()


def get_request_stages(sampling_params: "SamplingParams") -> list[Stage]:
    """Return a request's stages, which arrive in the worker as plain lists."""
    return [
        Stage(*fields) for fields in (sampling_params.extra_args or {}).get(STAGES_ARGUMENT, ())
    ]


class TableLogitsProcessor(LogitsProcessor):
    """Constrains each request that has stages to the tables of those stages."""

    def __init__(self, vllm_config: "VllmConfig", req_states: LogitsProcRequestState) -> None:
        if CAPACITY_SETTING not in vllm_config.additional_config:
            raise FsmError(
                "lmfe-compile's plugin is not enabled; set LMFE_COMPILE_SERVE=on, and if "
                "VLLM_PLUGINS is set, add lmfe-compile to it"
            )
        if vllm_config.parallel_config.enable_batch_sharded_sampling:
            raise FsmError(
                "lmfe-compile must process every step of a request on one worker; "
                "turn off enable_batch_sharded_sampling"
            )
        # Imported here, since the front end also loads this module.
        from vllm.distributed.parallel_state import get_pp_group

        if not get_pp_group().is_last_rank:
            return  # vLLM makes a processor on every pipeline rank, and calls only the last one.
        _install_runner_hooks()
        self._prompt_lengths = req_states.prompt_len
        max_rows = req_states.max_num_reqs * (1 + vllm_config.num_speculative_tokens)
        self._requests = _device_requests[req_states.all_token_ids] = DeviceRequests(
            req_states.all_token_ids.gpu,
            req_states.total_len.gpu,
            (max_rows, req_states.vocab_size),
            vllm_config.additional_config[CAPACITY_SETTING],
        )

    @classmethod
    def validate_params(cls, sampling_params: "SamplingParams") -> None:
        """Reject internal arguments in a request that bypassed the plugin's admission."""
        arguments = sampling_params.extra_args or {}
        if ARTIFACT_ARGUMENT in arguments:
            raise ValueError(f"{ARTIFACT_ARGUMENT} cannot be used with this kind of request")
        stages = arguments.get(STAGES_ARGUMENT, [])
        if not isinstance(stages, list) or not all(isinstance(stage, Stage) for stage in stages):
            raise ValueError(f"{STAGES_ARGUMENT} is set by the server, not by a request")

    def add_request(self, req_idx: int, sampling_params: "SamplingParams") -> bool:
        """Return False, so that vLLM does not copy the logits for `apply`."""
        prompt_length = int(self._prompt_lengths.np[req_idx])
        self._requests.assign_request(req_idx, get_request_stages(sampling_params), prompt_length)
        return False

    def apply_staged_writes(self) -> None:
        self._requests.upload_records()

    def apply(self, logits: Tensor, ctx: LogitsContext) -> Tensor:
        return logits


class _MaskWorker:
    """Wraps the runner's `StructuredOutputsWorker`, and applies the tables' masks after it."""

    def __init__(self, builtin_worker: Any, requests: DeviceRequests) -> None:
        self._builtin_worker, self._requests = builtin_worker, requests

    def apply_grammar_bitmask(self, logits: Tensor, batch: Any, *arguments: object) -> None:
        self._builtin_worker.apply_grammar_bitmask(logits, batch, *arguments)
        step = StepLayout(
            batch.idx_mapping,
            batch.expanded_idx_mapping,
            batch.expanded_local_pos,
            batch.logits_indices,
            batch.input_ids,
        )
        self._requests.mask_logits(logits, step)


@cache
def _install_runner_hooks() -> None:
    """Install the hooks. The processor calls this, so every worker that has it has them too."""
    wrap_method("vllm.v1.worker.gpu.model_runner:GPUModelRunner", "sample", _sample_with_masks)
    wrap_method("vllm.v1.worker.gpu.states:RequestState", "remove_request", _remove_request)


def _sample_with_masks(
    original: Callable[..., Any],
    runner: Any,
    hidden_states: Tensor,
    input_batch: Any,
    grammar_output: Any,
) -> Any:
    """Call `GPUModelRunner.sample`, with a `_MaskWorker` if the batch has constrained requests."""
    requests = _device_requests.get(runner.req_states.all_token_ids)
    if requests is None or not requests.is_any_constrained(input_batch.idx_mapping_np):
        return original(runner, hidden_states, input_batch, grammar_output)
    builtin_worker = runner.structured_outputs_worker
    runner.structured_outputs_worker = _MaskWorker(builtin_worker, requests)
    try:
        return original(runner, hidden_states, input_batch, grammar_output or _EMPTY_GRAMMAR_OUTPUT)
    finally:
        runner.structured_outputs_worker = builtin_worker


def _remove_request(
    original: Callable[..., int | None], request_states: Any, req_id: str
) -> int | None:
    """Call `RequestState.remove_request`, and release the tables of the removed request."""
    index = original(request_states, req_id)
    if index is not None and (requests := _device_requests.get(request_states.all_token_ids)):
        requests.release_request(index)
    return index
