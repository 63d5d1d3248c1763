"""Hooks for vLLM's front end. vLLM has no registry of backends, so they wrap internal methods.

The engine and the workers see only a logits processor, and a speculative method if the operator
selects it.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any
from weakref import WeakKeyDictionary

from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.v1.worker.gpu.spec_decode.speculator_config import (
    SpeculatorConfig,
    register_speculative_method,
)

from fsmruntime.patching import wrap_method
from fsmruntime.vllm import CAPACITY_SETTING, TableLogitsProcessor
from fsmserve.settings import is_serving_enabled, read_settings
from fsmserve.vllm.front_end import FrontEnd

Method = Callable[..., Any]

_PROCESSOR_PATH = f"{TableLogitsProcessor.__module__}:{TableLogitsProcessor.__name__}"
_OPENAI_PACKAGE = "vllm.entrypoints.openai"
_ERROR_EVENT_PREFIX = 'data: {"error"'

_front_ends = WeakKeyDictionary[object, FrontEnd]()  # by `InputProcessor`


class TableSpeculatorConfig(SpeculatorConfig):
    """Names the speculator by its path, because only a worker process may import it."""

    speculator_class = "fsmserve.vllm.drafts.TableSpeculator"


def install_hooks() -> None:
    """Register the speculative method, and wrap the methods of the front end."""
    register_speculative_method("lmfe-compile", TableSpeculatorConfig)
    wrap_method("vllm.engine.arg_utils:EngineArgs", "create_model_config", _create_model_config)
    wrap_method("vllm.v1.engine.input_processor:InputProcessor", "__init__", _init_input_processor)
    wrap_method("vllm.v1.engine.async_llm:AsyncLLM", "generate", _generate_outputs)
    wrap_method("vllm.v1.engine.llm_engine:LLMEngine", "add_request", _add_request)
    wrap_method("vllm.v1.engine.llm_engine:LLMEngine", "step", _run_step)
    wrap_method(
        f"{_OPENAI_PACKAGE}.chat_completion.serving:OpenAIServingChat",
        "create_chat_completion",
        _create_reply,
    )
    wrap_method(
        f"{_OPENAI_PACKAGE}.completion.serving:OpenAIServingCompletion",
        "create_completion",
        _create_reply,
    )


def _create_model_config(original: Method, engine_args: Any) -> Any:
    """Add the logits processor to a generative model, and pass it the `table_memory` setting."""
    config = original(engine_args)
    processors = config.logits_processors or []
    is_configured = _PROCESSOR_PATH in processors or TableLogitsProcessor in processors
    if is_configured or (is_serving_enabled() and config.runner_type == "generate"):
        config.logits_processors = processors if is_configured else [*processors, _PROCESSOR_PATH]
        capacity = {CAPACITY_SETTING: read_settings().table_memory}
        engine_args.additional_config = engine_args.additional_config | capacity
    return config


def _init_input_processor(original: Method, processor: Any, *args: Any, **kwargs: Any) -> None:
    """Create a `FrontEnd` for each `InputProcessor` whose engine has the logits processor."""
    original(processor, *args, **kwargs)
    if CAPACITY_SETTING in processor.vllm_config.additional_config:
        _front_ends[processor] = FrontEnd(processor.vllm_config, processor.get_tokenizer())


def _generate_outputs(
    original: Method,
    engine: Any,
    prompt: Any,
    sampling_params: Any,
    request_id: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Pass the server's request through its engine's `FrontEnd`, if it has a constraint."""

    def call_engine(params: Any, id_suffix: str = "") -> Any:
        return original(engine, prompt, params, request_id + id_suffix, *args, **kwargs)

    front_end = _front_ends.get(engine.input_processor)
    if front_end is None or not front_end.should_handle_params(sampling_params):
        return call_engine(sampling_params)
    reasoning = kwargs.get("reasoning_ended"), kwargs.get("reasoning_parser_kwargs")
    return front_end.generate_outputs(call_engine, prompt, sampling_params, *reasoning)


def _add_request(
    original: Method,
    engine: Any,
    request_id: str,
    prompt: Any,
    params: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Admit a constrained request to an `LLM`. That API is synchronous, so this may block."""
    front_end = _front_ends.get(engine.input_processor)
    if front_end is not None and front_end.should_handle_params(params):
        params = front_end.constrain_params(request_id, prompt, params)
    return original(engine, request_id, prompt, params, *args, **kwargs)


def _run_step(original: Method, engine: Any) -> Any:
    """Check and mark the outputs of one step of an `LLM`."""
    outputs = original(engine)
    if front_end := _front_ends.get(engine.input_processor):
        front_end.mark_outputs(outputs, not engine.output_processor.has_unfinished_requests())
    return outputs


async def _create_reply(
    original: Method, handler: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    """Reject beam search, and delay a stream's HTTP status until its request is admitted."""
    front_end = _front_ends.get(handler.engine_client.input_processor)
    if front_end is None or not front_end.may_handle_request(request):
        return await original(handler, request, *args, **kwargs)
    if request.use_beam_search:
        front_end.reject_parameter("use_beam_search")
    reply = await original(handler, request, *args, **kwargs)
    if not isinstance(reply, AsyncGenerator):
        return reply
    # Events are strings, except in the Anthropic and Cohere APIs.
    first_event = event = await anext(reply)
    if isinstance(first_event, str) and first_event.startswith(_ERROR_EVENT_PREFIX):
        event = ErrorResponse.model_validate_json(first_event.removeprefix("data: "))
    if isinstance(event, ErrorResponse):
        await reply.aclose()
        return event
    return _prepend_event(first_event, reply)


async def _prepend_event(
    first_event: Any, remaining_events: AsyncGenerator[Any, None]
) -> AsyncGenerator[Any, None]:
    async with aclosing(remaining_events):
        yield first_event
        async for event in remaining_events:
            yield event
