"""Constrained completions with llama-cpp-python, and the vocabulary of a GGUF model.

llama.cpp calls a logits processor through ctypes, which prints an exception and then samples
without the constraint. So a processor validates everything in its constructor, and never raises
during a call.
"""

import ctypes
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Final
from weakref import WeakKeyDictionary, ref

import llama_cpp
import numpy as np
from llama_cpp.llama_speculative import LlamaDraftModel
from numpy.typing import NDArray

from fsmruntime.core.budget import as_budget
from fsmruntime.decoding.drafts import Drafter
from fsmruntime.decoding.matcher import Matcher
from fsmruntime.decoding.token_limit import (
    OnTokenLimit,
    compute_change_probability,
    is_output_changed,
    parse_on_token_limit,
    unpack_bitmask,
)
from fsmruntime.errors import VocabularyError
from fsmruntime.table import Table
from fsmruntime.vocabulary import Vocabulary

_NO_IDS: Final = np.empty(0, np.intc)

_vocabularies: WeakKeyDictionary[llama_cpp.Llama, Vocabulary] = WeakKeyDictionary()


def gguf_vocabulary(model: llama_cpp.Llama | str | PathLike[str]) -> Vocabulary:
    """Return the vocabulary of a loaded model, or of a GGUF file without loading its weights."""
    if not isinstance(model, llama_cpp.Llama):
        try:
            model = llama_cpp.Llama(fspath(model), vocab_only=True, verbose=False)
        except ValueError as error:
            raise VocabularyError(f"cannot read a GGUF vocabulary: {error}") from error
    if model not in _vocabularies:
        vocab = llama_cpp.llama_model_get_vocab(model.model)
        ids = range(model.n_vocab())
        texts = [_read_token_bytes(vocab, token, special=False) for token in ids]
        stop_tokens = {token for token in ids if llama_cpp.llama_vocab_is_eog(vocab, token)}
        special_tokens = {
            marker.decode(errors="replace"): token
            for token in ids
            if (token in stop_tokens or not texts[token])
            and (marker := _read_token_bytes(vocab, token, True))
        }
        name = Path(model.model_path).name
        _vocabularies[model] = Vocabulary(
            texts, stop_tokens, special_tokens=special_tokens, name=name
        )
    return _vocabularies[model]


def _read_token_bytes(vocab: object, token: int, special: bool, size: int = 64) -> bytes:
    """Return the bytes of `token`. Those of a control token are empty unless `special` is true.

    If `size` bytes are too few, llama.cpp returns the required size, negated.
    """
    buffer = ctypes.create_string_buffer(size)
    length = llama_cpp.llama_token_to_piece(vocab, token, buffer, size, 0, special)
    return buffer.raw[:length] if length >= 0 else _read_token_bytes(vocab, token, special, -length)


class TableDraftModel(LlamaDraftModel):  # type: ignore[misc]
    """A `draft_model` that drafts from the table of the current completion, if it has one.

    The arguments are those of `fsmruntime.Drafter`. A processor rejects this draft model if the
    model is recurrent or hybrid.
    """

    def __init__(self, *, max_tokens: int = 24, min_chance: float = 0.2) -> None:
        self.settings: dict[str, Any] = {"max_tokens": max_tokens, "min_chance": min_chance}
        # A weak reference to the processor of the latest completion. That processor references the
        # model, which references this object.
        self.processor: Callable[[], TableLogitsProcessor | None] = lambda: None

    def __call__(self, input_ids: NDArray[np.intc], /, **_: Any) -> NDArray[np.intc]:
        processor = self.processor()
        return np.array(processor.propose_draft(input_ids) if processor else [], np.intc)


def _check_draft_model(model: llama_cpp.Llama) -> None:
    """Raise `ValueError` unless a processor can be used with `model.draft_model`."""
    if not isinstance(model.draft_model, TableDraftModel):
        raise ValueError(
            f"draft_model must be a TableDraftModel, not {type(model.draft_model).__name__}: "
            "a processor cannot tell which ids of another draft model were accepted"
        )
    # llama-cpp-python ignores a failed rewind, and keeps the rejected draft in its state.
    handle = model.model
    if llama_cpp.llama_model_is_recurrent(handle) or llama_cpp.llama_model_is_hybrid(handle):
        raise ValueError(
            "a recurrent or hybrid model cannot rewind its state after a rejected draft; "
            "create it with draft_model=None instead of a TableDraftModel"
        )
    if len(model.scores) < model.n_ctx():
        raise ValueError("a model with a draft_model must be created with logits_all=True")


class TableLogitsProcessor:
    """Constrains the completions of `model` with a table, one completion at a time.

    A call continues the current output if its `input_ids` are those of the last call plus one
    allowed text token. Any other call starts a new completion, and its `input_ids` are the prompt.

    With a `TableDraftModel`, the `input_ids` of every call in a forward pass include the whole
    draft. The position is then found by counting calls: llama-cpp-python makes another call only if
    it has sampled the draft's next token.

    Args:
        max_tokens: the completion's `max_tokens`. The output is complete within that many tokens,
            and within the context window if at least `table.min_tokens` of it follow the prompt.

    Attributes:
        matcher: the matcher of the latest output. It lacks the output's last token, which
            llama.cpp does not pass to a processor.

    Raises:
        VocabularyError: `table` was built for a different vocabulary.
        TokenBudgetError: `max_tokens` is less than `table.min_tokens`.
        ValueError: the model's `draft_model` is not supported.
    """

    def __init__(
        self, table: Table, model: llama_cpp.Llama, *, max_tokens: int | None = None
    ) -> None:
        if model.draft_model is not None:
            _check_draft_model(model)
        vocabulary = gguf_vocabulary(model)
        table.check_vocabulary(vocabulary)
        # The model would continue after a stop token that only the table has, so those are masked.
        shared_stop_tokens = np.intersect1d(table.stop_tokens, vocabulary.stop_tokens)
        if not len(shared_stop_tokens):
            raise VocabularyError(
                f"{vocabulary.name} stops at none of the table's stop tokens; "
                f"load the artifact with stop_tokens={list(vocabulary.stop_tokens)}"
            )
        self._table_only_stop_tokens = np.setdiff1d(table.stop_tokens, shared_stop_tokens)
        self._max_tokens = as_budget(max_tokens)
        self._context_length: int = model.n_ctx()
        self._model, self._vocabulary = model, vocabulary
        self._input_ids: NDArray[np.intc] | None = None  # the ids before the last mask
        self._prompt_length = 0
        self._drafter: Drafter | None = None
        self._ids_with_draft = _NO_IDS  # the ids of the current pass, if it verifies a draft
        self._is_draft_pending = False  # true from a draft's proposal until its first mask
        self._row = np.empty(max(table.bitmask_words, -(-len(vocabulary) // 32)), np.int32)
        self.matcher = Matcher(table, max_tokens)

    def __call__(
        self, input_ids: NDArray[np.intc], scores: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        input_ids = self._strip_unverified_draft(input_ids)
        if not (self._is_draft_pending or self._accept_continuation(input_ids)):
            self._begin_completion(input_ids)
        self._input_ids, self._is_draft_pending = input_ids.copy(), False
        return self._mask_scores(scores, self.matcher.tokens_left)

    def _mask_scores(self, scores: NDArray[np.float32], budget: int | None) -> NDArray[np.float32]:
        """Return `scores` with minus infinity for the tokens that are forbidden under `budget`."""
        self.matcher.table.fill_bitmask(self.matcher.state, self._row, budget)
        allowed = unpack_bitmask(self._row)
        allowed[self._table_only_stop_tokens] = False
        allowed = allowed[: len(scores)]
        # If a bias forbids every token that the table allows, the table takes precedence.
        if np.isneginf(scores[allowed]).all():
            scores = np.zeros_like(scores)
        return np.where(allowed, scores, np.float32(-np.inf))

    def propose_draft(self, input_ids: NDArray[np.intc]) -> list[int]:
        """Accept the last of `input_ids` and return a draft. `TableDraftModel` calls this."""
        if self._drafter is None or not self._accept_continuation(input_ids):
            return []
        generated = input_ids[self._prompt_length :].tolist()
        draft = self._drafter.propose(generated, self.matcher.tokens_left)
        draft = draft[: max(self._context_length - len(input_ids), 0)]
        self._input_ids, self._is_draft_pending = input_ids.copy(), True
        self._ids_with_draft = np.concatenate([input_ids, np.array(draft, np.intc)])
        return draft

    def _strip_unverified_draft(self, input_ids: NDArray[np.intc]) -> NDArray[np.intc]:
        """Return `input_ids` without the draft tokens that have not been verified yet."""
        if self._input_ids is None or not np.array_equal(input_ids, self._ids_with_draft):
            self._ids_with_draft, self._is_draft_pending = _NO_IDS, False
            return input_ids
        return input_ids[: len(self._input_ids) + (not self._is_draft_pending)]

    def _begin_completion(self, prompt: NDArray[np.intc]) -> None:
        """Create the matcher, and the drafter if there is a draft model, for a new `prompt`."""
        table = self.matcher.table
        self.matcher = Matcher(table, self._compute_budget(len(prompt)))
        self._prompt_length = len(prompt)
        if draft_model := self._model.draft_model:
            arguments = table, self._vocabulary, self._encode_text, prompt.tolist()
            self._drafter, draft_model.processor = (
                Drafter(*arguments, **draft_model.settings),
                ref(self),
            )

    def _compute_budget(self, prompt_length: int) -> int | None:
        """Return the token budget that `max_tokens` and the context window allow."""
        remaining_context = self._context_length - prompt_length
        return min(self._max_tokens, max(remaining_context, self.matcher.table.min_tokens))

    def _encode_text(self, text: str) -> list[int]:
        tokens: list[int] = self._model.tokenize(text.encode(), add_bos=False)
        return tokens

    def _accept_continuation(self, input_ids: NDArray[np.intc]) -> bool:
        """Accept the last of `input_ids` if it continues the current output; return whether so."""
        return (
            self._input_ids is not None
            and np.array_equal(input_ids[:-1], self._input_ids)
            and self.matcher.accept(int(input_ids[-1]))
            and not self.matcher.is_finished
        )


class _TruncatingProcessor(TableLogitsProcessor):
    """Ignores every token limit, the context window included."""

    def _compute_budget(self, prompt_length: int) -> None:
        return None


class _CompletingProcessor(TableLogitsProcessor):
    """Completes one output within its budget, and records each step's change probability."""

    def __init__(
        self, table: Table, model: llama_cpp.Llama, max_tokens: int | None, temperature: float
    ) -> None:
        super().__init__(table, model, max_tokens=max_tokens)
        self._temperature = temperature
        self.change_probabilities: list[float] = []

    def __call__(
        self, input_ids: NDArray[np.intc], scores: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        limited = super().__call__(input_ids, scores)
        unlimited, within_budget = self._mask_scores(scores, None), ~np.isneginf(limited)
        probability = compute_change_probability(unlimited, within_budget, self._temperature)
        self.change_probabilities.append(probability)
        return limited


def generate(
    model: llama_cpp.Llama,
    table: Table,
    prompt: str | Sequence[Mapping[str, Any]],
    *,
    max_tokens: int | None = None,
    on_token_limit: OnTokenLimit = "truncate",
    logit_bias: Mapping[int, float] | None = None,
    logits_processor: Sequence[llama_cpp.LogitsProcessor] | None = None,
    **settings: Any,
) -> Any:
    """Call `create_completion` on a text, or `create_chat_completion` on messages, under `table`.

    `logit_bias` is applied here, since llama-cpp-python drops every logits processor if it receives
    a bias.

    Args:
        on_token_limit: "truncate" cuts off an output that reaches `max_tokens` or the end of the
            context window. "complete" forces a valid end within the limit, and sets the choice's
            `closed_early` if that changed the output. In both cases `finish_reason` is "length".
        settings: passed to the llama-cpp-python method.
    """
    for parameter in ("grammar", "response_format"):
        if settings.get(parameter) is not None:
            raise ValueError(
                f"{parameter} must be None: it is a second constraint, which conflicts with table"
            )
    processors = llama_cpp.LogitsProcessorList(logits_processor or ())
    if logit_bias:
        bias = np.zeros(model.n_vocab(), np.float32)
        bias[list(map(int, logit_bias))] = list(logit_bias.values())
        processors.append(lambda input_ids, scores: scores + bias)
    create_reply = (
        model.create_completion if isinstance(prompt, str) else model.create_chat_completion
    )
    change_probabilities: list[float] = []
    if parse_on_token_limit(on_token_limit) == "truncate":
        processors.append(_TruncatingProcessor(table, model))
    else:
        default_temperature = inspect.signature(create_reply).parameters["temperature"].default
        temperature = settings.get("temperature", default_temperature)
        # To llama-cpp-python, max_tokens <= 0 means no limit, and temperature < 0 means 1.
        budget = max_tokens if max_tokens and max_tokens > 0 else None
        processor = _CompletingProcessor(
            table, model, budget, 1 if temperature < 0 else temperature
        )
        processors.append(processor)
        change_probabilities = processor.change_probabilities

    def set_finish_fields(reply: dict[str, Any]) -> dict[str, Any]:
        [choice] = reply["choices"]
        if choice["finish_reason"] is not None:
            is_changed = is_output_changed(change_probabilities)
            choice["closed_early"] = is_changed and choice["finish_reason"] != "length"
            if is_changed:
                choice["finish_reason"] = "length"
        return reply

    reply = create_reply(prompt, max_tokens=max_tokens, logits_processor=processors, **settings)
    if isinstance(reply, Iterator):
        return (set_finish_fields(chunk) for chunk in reply)
    return set_finish_fields(reply)
