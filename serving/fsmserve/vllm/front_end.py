"""Admission in vLLM's front end, which attaches the tables to each constrained request."""

import asyncio
import json
import logging
import secrets
from collections.abc import AsyncGenerator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import aclosing, contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any, NoReturn

from vllm.exceptions import VLLMValidationError
from vllm.reasoning import ReasoningParserManager
from vllm.renderers.inputs.preprocess import extract_prompt_components, extract_prompt_len
from vllm.sampling_params import SamplingParams

from fsmruntime import Vocabulary
from fsmruntime.core.layout import MAX_DEVICE_WORDS
from fsmruntime.serving import RequestConstraint
from fsmruntime.vllm import ARTIFACT_ARGUMENT, STAGES_ARGUMENT
from fsmserve.admission import (
    ON_TOKEN_LIMIT_ARGUMENT,
    AdmissionRequest,
    admit_request,
    make_conflict_error,
    report_rejection,
)
from fsmserve.errors import RequestRejectedError, SetupError
from fsmserve.metrics import logger
from fsmserve.reasoning import ReasoningMarkers, encode_marker
from fsmserve.registry import TableRegistry
from fsmserve.settings import is_serving_enabled, read_settings
from fsmserve.sources import ANY_OBJECT_SCHEMA, RequestSource
from fsmserve.vllm.outputs import Generate, OutputFollower

# Each of these can forbid all allowed tokens, end an output early, or continue it past its end.
_CONFLICTING_PARAMETERS = (
    *("min_tokens", "ignore_eos", "allowed_token_ids", "bad_words"),
    *("repetition_detection", "trace_decode_token_ids"),
)
# Parser arguments that enable reasoning. Some parsers have no markers without them.
_THINKING_ARGUMENTS = json.dumps(
    {"chat_template_kwargs": {"thinking": True, "enable_thinking": True}}
)


class FrontEnd:
    """The table registry and the admission state of one engine's front end."""

    def __init__(self, config: Any, tokenizer: Any) -> None:
        logger.parent = logging.getLogger("vllm")  # vLLM configures no other logger.
        self._model_config = config.model_config
        self._outputs_config = config.structured_outputs_config
        if self._model_config.is_diffusion:
            raise SetupError("diffusion models are not supported: they do not decode left to right")
        self._tokenizer, self._serves_all = tokenizer, is_serving_enabled()
        self._is_disaggregated = config.kv_transfer_config is not None
        self._get_parser = lru_cache(64)(self._create_parser)
        self._followers: dict[str, OutputFollower] = {}  # by request id, for an `LLM`

        settings = read_settings()
        self._on_token_limit = settings.on_token_limit
        if self._outputs_config.disable_any_whitespace:
            settings = replace(settings, options=replace(settings.options, max_whitespace=0))
        if not self._serves_all:
            settings = replace(settings, prebuilt_only=True)
        self._vocabulary = read_vocabulary(self._model_config, tokenizer)
        self._has_reasoning = (
            self._outputs_config.reasoning_parser and not self._outputs_config.enable_in_reasoning
        )
        markers = self._get_parser(_THINKING_ARGUMENTS)[1] if self._has_reasoning else None
        logit_count = self._model_config.get_vocab_size()
        self._registry = TableRegistry(
            self._vocabulary, logit_count, settings, markers, MAX_DEVICE_WORDS
        )

    def may_handle_request(self, request: Any) -> bool:
        """Return whether the OpenAI `request` may have a constraint that this backend serves."""
        has_format = request.response_format and request.response_format.type != "text"
        has_tools = getattr(request, "tools", None) and request.tool_choice != "none"
        is_constrained = bool(has_format or has_tools or request.structured_outputs)
        return ARTIFACT_ARGUMENT in (request.vllm_xargs or {}) or (
            self._serves_all and is_constrained
        )

    def should_handle_params(self, params: Any) -> bool:
        """Return whether the sampling `params` have a constraint that this backend serves."""
        if not isinstance(params, SamplingParams):
            return False
        is_constrained = self._serves_all and params.structured_outputs is not None
        return is_constrained or ARTIFACT_ARGUMENT in (params.extra_args or {})

    def reject_parameter(self, parameter: str) -> NoReturn:
        """Reject the current request with status 400, because it uses `parameter`."""
        with _convert_rejections():
            raise report_rejection(make_conflict_error([parameter]))

    def constrain_params(self, request_id: str, prompt: Any, params: Any) -> Any:
        """Wait for the tables of a request to an `LLM`, and return the engine's parameters."""
        with _convert_rejections():
            constraint = self._request_admission(prompt, params, None, {}).result()
        params = self._make_engine_params(params, constraint)
        if constraint.has_limit:
            self._followers[request_id] = OutputFollower(constraint, params)
        return params

    def mark_outputs(self, outputs: Iterable[Any], is_idle: bool) -> None:
        """Check the outputs of one step of an `LLM`, and mark those that the token limit changed.

        `is_idle` says that the engine has no unfinished request.
        """
        for output in outputs:
            if follower := self._followers.get(output.request_id):
                follower.mark_output(output)
                if output.finished:
                    del self._followers[output.request_id]
        if is_idle:
            self._followers.clear()  # Any that remain belong to aborted requests.

    async def generate_outputs(
        self,
        generate: Generate,
        prompt: Any,
        params: Any,
        reasoning_ended: bool | None,
        parser_arguments: dict[str, Any] | None,
    ) -> AsyncGenerator[Any, None]:
        """Admit a request, and yield the outputs of `generate` through an `OutputFollower`."""
        with _convert_rejections():
            future = self._request_admission(prompt, params, reasoning_ended, parser_arguments)
            constraint = future.result() if future.done() else await asyncio.wrap_future(future)
        follower = OutputFollower(constraint, self._make_engine_params(params, constraint))
        async with aclosing(follower.stream_outputs(generate)) as outputs:
            async for output in outputs:
                yield output

    def _request_admission(
        self,
        prompt: Any,
        params: Any,
        reasoning_ended: bool | None,
        parser_arguments: dict[str, Any] | None,
    ) -> Future[RequestConstraint]:
        """Convert a vLLM request to an `AdmissionRequest`, and submit it for admission."""
        if not isinstance(prompt, dict) or "type" not in prompt:
            self.reject_parameter("a prompt that is streamed or not yet rendered")
        budget = self._model_config.max_model_len - extract_prompt_len(self._model_config, prompt)
        prompt_tokens = extract_prompt_components(self._model_config, prompt).token_ids or []
        structured, arguments = params.structured_outputs, params.extra_args or {}
        conflicts = {name: getattr(params, name) for name in _CONFLICTING_PARAMETERS}
        conflicts["whitespace_pattern"] = structured and structured.whitespace_pattern
        conflicts["a second constraint"] = structured and ARTIFACT_ARGUMENT in arguments
        # In disaggregated serving, a proxy requests one token from the prefill engine and discards
        # it, so that request's `max_tokens` is not the output's limit.
        transfer_params = self._is_disaggregated and arguments.get("kv_transfer_params")
        is_prefill = isinstance(transfer_params, dict) and transfer_params.get("do_remote_decode")
        if params.max_tokens and not is_prefill:
            budget = min(params.max_tokens, budget)
        if structured:
            source = _extract_source(structured)
        else:
            source = RequestSource("artifact", str(arguments[ARTIFACT_ARGUMENT]))
        request = AdmissionRequest(
            source,
            budget,
            self._select_markers(prompt_tokens, reasoning_ended, parser_arguments),
            params.thinking_token_budget,
            params.stop_token_ids,
            params.stop,
            conflicts,
            arguments.get(ON_TOKEN_LIMIT_ARGUMENT, self._on_token_limit),
        )
        return admit_request(request, self._registry)

    def _select_markers(
        self, prompt: list[int], has_ended: bool | None, arguments: dict[str, Any] | None
    ) -> ReasoningMarkers | None:
        """Return the markers of the reasoning before the answer, or None if there is no reasoning.

        `has_ended` is vLLM's `reasoning_ended`, and `arguments` are the reasoning parser's.
        """
        if has_ended or not self._has_reasoning:
            return None
        parser, markers = self._get_parser(json.dumps(arguments or {}, default=str))
        if has_ended is None and parser.is_reasoning_end(prompt):
            return None
        # No parser splits a plain completion, so it reasons only if its prompt opened reasoning.
        if has_ended is None and arguments is None and not markers.is_reasoning_open(prompt):
            return None
        if not markers.end:
            self.reject_parameter(
                f"reasoning for the parser {self._outputs_config.reasoning_parser}"
            )
        return markers.adjust_for_prompt(prompt, self._registry.vocabulary)

    def _create_parser(self, arguments: str) -> tuple[Any, ReasoningMarkers]:
        """Return a reasoning parser and its markers, for the JSON-encoded keyword `arguments`.

        The markers may depend on the request's arguments for the chat template.
        """
        parser_class = ReasoningParserManager.get_reasoning_parser(
            self._outputs_config.reasoning_parser
        )
        parser = parser_class(tokenizer=self._tokenizer, **json.loads(arguments))
        texts = parser.reasoning_start_str, parser.reasoning_end_str
        start, end = (encode_marker(text, self._tokenizer, self._vocabulary) for text in texts)
        forbidden = tuple(sorted(parser.reasoning_end_token_ids - {*end}))
        return parser, ReasoningMarkers(start, end, forbidden)

    def _make_engine_params(self, params: Any, constraint: RequestConstraint) -> Any:
        """Return a copy of `params` that has the stages of `constraint` instead of its source."""
        params = params.clone()
        arguments = dict(params.extra_args or {}, **{STAGES_ARGUMENT: constraint.get_stages()})
        arguments.pop(ARTIFACT_ARGUMENT, None)
        params.extra_args, params.structured_outputs = arguments, None
        # The constraint enforces the thinking budget. The engine must stop at its stop tokens.
        params.thinking_token_budget = None
        params.stop_token_ids = [*params.stop_token_ids, *self._registry.vocabulary.stop_tokens]
        if constraint.has_limit and params.temperature and params.seed is None:
            params.seed = secrets.randbits(62)  # An `OutputFollower` may generate it again.
        if constraint.reasoning:
            params.skip_special_tokens = False  # The parser must see the markers.
        return params


def read_vocabulary(model_config: Any, tokenizer: Any) -> Vocabulary:
    """Return the vocabulary of `tokenizer`, with the stop tokens of the generation config."""
    stop_tokens = model_config.try_get_generation_config().get("eos_token_id")
    stop_tokens = [stop_tokens] if isinstance(stop_tokens, int) else stop_tokens or ()
    return Vocabulary.from_tokenizer(tokenizer, stop_tokens=stop_tokens)


def _extract_source(structured: Any) -> RequestSource:
    """Return the source in a request's `structured_outputs` parameter."""
    is_compact = structured.disable_any_whitespace
    if structured.json is not None:
        text = structured.json if isinstance(structured.json, str) else json.dumps(structured.json)
        return RequestSource("json_schema", text, is_compact)
    if structured.structural_tag is not None:
        return RequestSource("structural_tag", structured.structural_tag, is_compact)
    if structured.regex is not None:
        return RequestSource("regex", structured.regex)
    if structured.grammar is not None:
        return RequestSource("grammar", structured.grammar)
    if structured.choice is not None:
        return RequestSource.from_choices(structured.choice)
    if not structured.json_object:
        raise report_rejection(
            RequestRejectedError("parameter", "json_object must be true, or be left out")
        )
    return RequestSource("json_schema", ANY_OBJECT_SCHEMA, is_compact)


@contextmanager
def _convert_rejections() -> Iterator[None]:
    """Convert a `RequestRejectedError` to the error that vLLM reports with status 400."""
    try:
        yield
    except RequestRejectedError as rejection:
        raise VLLMValidationError(rejection.message) from None
