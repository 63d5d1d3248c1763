"""Admission control: the rules by which every server accepts or rejects a request."""

from collections.abc import Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Final

from fsmruntime import Table, Vocabulary
from fsmruntime.core.layout import NEVER_TEXT, NO_BUDGET, STOP
from fsmruntime.decoding.token_limit import compute_reasoning_share, parse_on_token_limit
from fsmruntime.serving import NO_REASONING_BUDGET, RequestConstraint, ServedTable, StagedMatcher
from fsmruntime.wrapping import Wrapping
from fsmserve import metrics
from fsmserve.errors import RequestRejectedError
from fsmserve.reasoning import ReasoningMarkers
from fsmserve.registry import TableRegistry
from fsmserve.sources import RequestSource

# The key in a request's extra arguments that overrides the setting `on_token_limit`.
ON_TOKEN_LIMIT_ARGUMENT: Final = "lmfe_on_token_limit"

_MAX_MESSAGE_LENGTH = 4000


@dataclass(frozen=True)
class AdmissionRequest:
    """The server-independent fields of a request.

    Attributes:
        budget: the maximum output length in tokens, from `max_tokens` and the model's context.
        markers: the reasoning markers, or None if the model does not reason before it answers.
        thinking_budget: the client's limit on the number of reasoning tokens.
        conflicts: the parameters that can violate a constraint, by name. A true value is rejected.
        on_token_limit: the client's value, not yet validated, or else the server's setting.
    """

    source: RequestSource
    budget: int
    markers: ReasoningMarkers | None = None
    thinking_budget: int | None = None
    stop_tokens: Collection[int] = ()
    stop_strings: Collection[str] = ()
    conflicts: Mapping[str, object] = field(default_factory=dict)
    on_token_limit: object = "truncate"


def admit_request(request: AdmissionRequest, registry: TableRegistry) -> Future[RequestConstraint]:
    """Return a future for the constraint of `request`, or for its `RequestRejectedError`.

    The future is already done if the request's tables are in memory.
    """
    future = Future[RequestConstraint]()
    if conflicts := [name for name, value in request.conflicts.items() if value]:
        future.set_exception(report_rejection(make_conflict_error(conflicts)))
        return future
    answer = registry.request_table(request.source)
    reasoning = registry.request_table(request.markers.source) if request.markers else None

    def resolve_future(_: object) -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            tables = answer.result(), reasoning.result() if reasoning else None
            future.set_result(_build_constraint(request, *tables, registry.vocabulary))
        except RequestRejectedError as rejection:
            future.set_exception(report_rejection(rejection))
        except Exception as error:  # It is raised in the caller that waits for the future.
            future.set_exception(error)

    answer.add_done_callback(lambda _: (reasoning or answer).add_done_callback(resolve_future))
    return future


def make_conflict_error(parameters: Collection[str]) -> RequestRejectedError:
    """Return the error for a request that sets `parameters`, which can violate a constraint."""
    message = f"{' and '.join(parameters)} cannot be used with a constrained output"
    return RequestRejectedError("parameter", message)


def report_rejection(rejection: RequestRejectedError) -> RequestRejectedError:
    """Log and count `rejection`, and return a copy that is safe to send to the client.

    The copy escapes lone surrogates quoted from the request, and has no traceback, which would keep
    tables in memory.
    """
    message = rejection.message[:_MAX_MESSAGE_LENGTH].encode(errors="backslashreplace").decode()
    metrics.REJECTIONS.labels(rejection.reason).inc()
    metrics.logger.info("rejected a request: %.500r", message)
    return RequestRejectedError(rejection.reason, message)


def report_output(matcher: StagedMatcher, closed_stages: Collection[str]) -> None:
    """Log and count a finished output. Its token limit changed the stages in `closed_stages`."""
    metrics.OUTPUTS.inc()
    for stage in closed_stages:
        metrics.CLOSED_EARLY.labels(stage).inc()
        metrics.logger.info(
            "closed the %s of an output of %d tokens early", stage, matcher.position
        )


def _build_constraint(
    request: AdmissionRequest,
    answer: ServedTable,
    reasoning: ServedTable | None,
    vocabulary: Vocabulary,
) -> RequestConstraint:
    """Check `request` against its tables, and compute the token budget of each stage."""
    wrapping = Wrapping.of(answer.table.metadata.source)
    if wrapping and wrapping.free_until is not None:
        reasoning = None  # The artifact includes its own reasoning stage.
    for served in filter(None, (reasoning, answer)):
        _check_stop_conditions(request, served.table, vocabulary)

    # The shortest reasoning is its markers alone; the table's stop token is never generated.
    marker_length = reasoning.table.min_tokens - 1 if reasoning else 0
    client_budget = NO_REASONING_BUDGET
    if request.thinking_budget is not None and request.thinking_budget >= 0:
        client_budget = min(marker_length + request.thinking_budget, client_budget)
    try:
        on_token_limit = parse_on_token_limit(request.on_token_limit, ON_TOKEN_LIMIT_ARGUMENT)
    except ValueError as error:
        raise RequestRejectedError("parameter", str(error)) from None
    if on_token_limit == "truncate":
        return RequestConstraint(answer, NO_BUDGET, reasoning, client_budget, client_budget)

    min_length = marker_length + answer.table.min_tokens
    if request.budget < min_length:
        raise RequestRejectedError(
            "max_tokens",
            f"max_tokens and the model's context leave room for {request.budget} tokens, and the "
            f"shortest valid output takes {min_length}",
        )
    reasoning_budget = marker_length + compute_reasoning_share(request.budget - min_length)
    return RequestConstraint(
        answer, request.budget, reasoning, min(reasoning_budget, client_budget), client_budget
    )


def _check_stop_conditions(request: AdmissionRequest, table: Table, vocabulary: Vocabulary) -> None:
    """Reject a request whose stop conditions could match inside an output of `table`.

    A stop token must be a token that outputs never contain. A stop string must be the name of such
    a special token.
    """
    classes = table.packed.shared_map.classes

    def may_occur_in_output(token: int) -> bool:
        return 0 <= token < len(classes) and classes[token] not in (NEVER_TEXT, STOP)

    for token in filter(may_occur_in_output, request.stop_tokens):
        message = f"stop_token_ids has {token}, which could end a constrained output prematurely"
        raise RequestRejectedError("parameter", message)
    for text in request.stop_strings:
        if text not in vocabulary.special_tokens or may_occur_in_output(
            vocabulary.special_tokens[text]
        ):
            message = f"stop has {text!r:.100}, which could end a constrained output prematurely"
            raise RequestRejectedError("parameter", message)
