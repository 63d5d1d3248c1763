"""A grammar backend for SGLang, which admits each request and gives it a `TableGrammar`."""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace
from functools import cache
from typing import Any

from sglang.srt.constrained.base_grammar_backend import (
    BaseGrammarBackend,
    BaseGrammarObject,
    InvalidGrammarObject,
)
from sglang.srt.parser.reasoning_parser import ReasoningParser
from sglang.srt.runtime_context import get_serving
from sglang.srt.sampling import sampling_params

from fsmruntime import Vocabulary
from fsmruntime.patching import wrap_method
from fsmruntime.serving import RequestConstraint
from fsmserve.admission import ON_TOKEN_LIMIT_ARGUMENT, AdmissionRequest, admit_request
from fsmserve.errors import RequestRejectedError, SetupError
from fsmserve.reasoning import ReasoningMarkers, encode_marker
from fsmserve.registry import TableRegistry
from fsmserve.settings import read_settings
from fsmserve.sglang.grammar import TableGrammar
from fsmserve.sources import RequestSource, SourceKind

_SOURCE_KINDS: dict[str, SourceKind] = {
    "json": "json_schema",
    "regex": "regex",
    "ebnf": "grammar",
    "full_assistant_ebnf": "grammar",
    "structural_tag": "structural_tag",
}
# How long each iteration of SGLang's scheduler polls for ready grammars. Its default is 5 ms.
_POLL_SECONDS = 5e-5


class TableBackend(BaseGrammarBackend):
    """The grammar backend. SGLang passes all constructor arguments except `prebuilt_only`."""

    def __init__(
        self,
        prebuilt_only: bool,
        server_args: object,
        tokenizer: Any,
        vocab_size: int,
        eos_token_ids: Iterable[int] | None,
    ) -> None:
        super().__init__()
        serving, settings = get_serving(), read_settings()
        for flag in ("enable_strict_thinking", "constrained_json_whitespace_pattern"):
            if getattr(serving, flag):
                raise SetupError(f"--{flag.replace('_', '-')} cannot be used with lmfe-compile")
        max_whitespace = serving.constrained_json_max_whitespace_cnt
        if serving.constrained_json_disable_any_whitespace:
            max_whitespace = 0
        if max_whitespace is not None:
            options = replace(settings.options, max_whitespace=max_whitespace)
            settings = replace(settings, options=options)
        settings = replace(settings, prebuilt_only=prebuilt_only or settings.prebuilt_only)
        vocabulary = Vocabulary.from_tokenizer(tokenizer, stop_tokens=eos_token_ids or ())
        self._markers = self._read_parser_markers(serving.reasoning_parser, tokenizer, vocabulary)
        self._registry = TableRegistry(vocabulary, vocab_size, settings, self._markers)
        self._on_token_limit = settings.on_token_limit
        self._current_request: tuple[Any, Any] | None = None  # (scheduler, request)
        _install_scheduler_hook()

    def get_cached_or_future_value(
        self, key: tuple[str, str], require_reasoning: bool
    ) -> tuple[Future[BaseGrammarObject], bool]:
        """Return a future for the current request's grammar, even if it is already done.

        The ranks of a model synchronize a request's start only if they get a future, and one rank
        may have a table in memory while another does not.
        """
        assert self._current_request is not None
        scheduler, req = self._current_request
        params, kind = req.sampling_params, key[0]
        custom_params = params.custom_params if isinstance(params.custom_params, dict) else {}
        has_reasoning = require_reasoning and kind != "full_assistant_ebnf"
        markers = self._select_markers(scheduler, req) if has_reasoning else None
        if markers:
            params.skip_special_tokens = False  # The parser must see the markers.
        # A prefill-only request prepares the prompt for another server or for the samples of `n`.
        is_prefill = not params.max_new_tokens or scheduler.disaggregation_mode.value == "prefill"
        request = AdmissionRequest(
            RequestSource(_SOURCE_KINDS[kind], "true" if key == ("json", "$$ANY$$") else key[1]),
            scheduler.max_req_len if is_prefill else params.max_new_tokens,
            markers,
            budget if isinstance(budget := custom_params.get("thinking_budget"), int) else None,
            params.stop_token_ids or (),
            params.stop_strs,
            {
                "min_tokens": params.min_new_tokens,
                "ignore_eos": params.ignore_eos,
                "stop_regex": params.stop_regex_strs,
                "custom_logit_processor": req.custom_logit_processor,
            },
            custom_params.get(ON_TOKEN_LIMIT_ARGUMENT, self._on_token_limit),
        )
        grammar = Future[BaseGrammarObject]()
        admit_request(request, self._registry).add_done_callback(
            lambda admission: _resolve_grammar(grammar, admission, req)
        )
        return grammar, False

    def set_cache(self, key: tuple[str, str], value: BaseGrammarObject) -> None:
        """Do nothing: the registry caches tables, and a grammar holds one request's budget."""

    @staticmethod
    def _read_parser_markers(
        name: str | None, tokenizer: Any, vocabulary: Vocabulary
    ) -> ReasoningMarkers | None:
        """Return the markers of the reasoning parser `name`, or None if there are none."""
        if not name:
            return None
        detector = ReasoningParser(name, stream_reasoning=False, tokenizer=tokenizer).detector
        if detector.get_answer_frame() is not None:
            raise SetupError(f"the reasoning parser {name} needs XGrammar to frame its answers")
        start, tool_start = (
            encode_marker(text, tokenizer, vocabulary)
            for text in (detector.think_start_token, getattr(detector, "tool_start_token", None))
        )
        end = tuple(detector.get_think_end_token_ids(tokenizer))
        forbidden = tool_start if len(tool_start) == 1 else ()
        return ReasoningMarkers(start, end, forbidden) if end else None

    def _select_markers(self, scheduler: Any, req: Any) -> ReasoningMarkers | None:
        """Return the reasoning markers for `req`, which may select its own end marker."""
        custom_params = req.sampling_params.custom_params
        if self._markers is None or sampling_params.get_request_reasoning_in_grammar(custom_params):
            return None
        markers = self._markers.adjust_for_prompt(req.origin_input_ids, self._registry.vocabulary)
        allowed_end_markers = getattr(
            scheduler.model_config, "request_selectable_think_end_id_sequences", None
        )
        if end := sampling_params.get_request_reasoning_end_token_ids(
            custom_params, allowed_sequences=allowed_end_markers
        ):
            return markers._replace(start=(), end=tuple(end))
        return markers


def _resolve_grammar(
    grammar: Future[BaseGrammarObject], admission: Future[RequestConstraint], req: Any
) -> None:
    """Complete the future `grammar` with the result of the finished future `admission`."""
    if not grammar.set_running_or_notify_cancel():
        return
    error = admission.exception()
    if isinstance(error, RequestRejectedError):
        grammar.set_result(InvalidGrammarObject(error.message))
    elif error:
        grammar.set_exception(error)
    else:
        grammar.set_result(TableGrammar(admission.result(), req))


@cache
def _install_scheduler_hook() -> None:
    wrap_method(
        "sglang.srt.constrained.grammar_manager:GrammarManager",
        "process_req_with_grammar",
        _process_request,
    )


def _process_request(original: Callable[..., bool], manager: Any, req: Any) -> bool:
    """Expose `req` to the backend during this call. SGLang itself passes only its source."""
    # Keep each poll short, so that other requests proceed. The workers enforce the timeout.
    manager.SGLANG_GRAMMAR_POLL_INTERVAL = _POLL_SECONDS
    manager.SGLANG_GRAMMAR_MAX_POLL_ITERATIONS = math.inf
    manager.grammar_backend._current_request = manager.scheduler, req
    try:
        return original(manager, req)
    finally:
        manager.grammar_backend._current_request = None
