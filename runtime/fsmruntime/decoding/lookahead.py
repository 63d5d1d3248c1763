"""Lookahead over several tokens: checking a draft, and finding the text that a state forces.

These functions are stateless. Each result agrees with applying the table's masks token by token.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fsmruntime.core.budget import as_budget
from fsmruntime.core.layout import DEAD, FINISHED, NO_BUDGET, Int32Array
from fsmruntime.table import Table
from fsmruntime.vocabulary import Vocabulary

# A tokenizer's encoding function. It must not add special tokens.
Encode = Callable[[str], Sequence[int]]


def advance_within_budget(table: Table, state: int, token: int, budget: int = NO_BUDGET) -> int:
    """Return the state after `token` if the mask of `state` under `budget` allows it, or `DEAD`."""
    if state == FINISHED:
        return FINISHED if token in table.stop_tokens else DEAD
    target = table.advance(state, token)
    fits_budget = table.distance(target) < max(budget, table.distance(state))
    return target if fits_budget else DEAD


def check_draft(
    table: Table,
    state: int,
    draft: Sequence[int],
    rows: Int32Array | None = None,
    budget: int | None = None,
) -> int:
    """Return the length of the longest prefix of `draft` that is allowed from `state`.

    `rows`, of shape [len(draft) + 1, words], receives the mask before each token and the mask after
    the last. The rows after a forbidden token allow only stop tokens. `budget` is the number of
    tokens that may still be generated, including the stop token.
    """
    states, budget = [state], as_budget(budget)
    for token in draft:
        states.append(advance_within_budget(table, states[-1], token, budget - len(states) + 1))
    if rows is not None:
        table.fill_bitmask_batch(states, rows, budget - np.arange(len(states)))
    return len(draft) - states[1:].count(DEAD)


def forced_text(table: Table, state: int, vocabulary: Vocabulary) -> str:
    """Return the complete characters with which every continuation from `state` begins.

    The result is empty if `state` is inside a multibyte character, and ends before a special token.
    """
    return _find_forced_prefix(table, state, vocabulary)[0]


def forced_tokens(
    table: Table, state: int, vocabulary: Vocabulary, encode: Encode, budget: int | None = None
) -> list[int]:
    """Return the leading tokens of `encode(forced_text)` that can be appended without sampling.

    They end before the start of any allowed token that extends past the forced text, such as `":"`
    after a key, so that the model still chooses the token boundary there.
    """
    text, safe_length = _find_forced_prefix(table, state, vocabulary)
    tokens, budget = list[int](), as_budget(budget)
    for token in encode(text):
        state = advance_within_budget(table, state, token, budget - len(tokens))
        if state == DEAD or not 0 < len(vocabulary[token]) <= safe_length:
            break
        tokens.append(token)
        safe_length -= len(vocabulary[token])
    return tokens


class _PendingToken(NamedTuple):
    """The last token of one tokenization of the forced prefix. It may extend past the prefix."""

    start: int  # the token's byte offset in the forced prefix
    text: bytes
    state: int  # the state after the token


def _find_forced_prefix(table: Table, state: int, vocabulary: Vocabulary) -> tuple[str, int]:
    """Return the longest common prefix of all continuations from `state`, and its safe length.

    The safe length is the number of bytes before the start of every token that extends past the
    prefix.

    This simulates all tokenizations in parallel, one byte at a time, as in NFA simulation.
    Invariant: `pending` holds the last token of every allowed tokenization that covers `forced`.
    The prefix grows while all of them agree on the next byte.
    """
    table.check_vocabulary(vocabulary)
    forced = bytearray()
    pending = {_PendingToken(0, b"", state)}
    while True:
        offset = len(forced)
        end_states = {last.state for last in pending if last.start + len(last.text) == offset}
        pending = {last for last in pending if last.start + len(last.text) > offset}
        safe_length = min((last.start for last in pending), default=offset)
        token_lists = [
            _find_tokens_with_common_first_byte(table, end_state, vocabulary)
            for end_state in end_states
        ]
        for end_state, tokens in zip(end_states, token_lists, strict=True):
            pending |= {
                _PendingToken(offset, vocabulary[token], table.advance(end_state, token))
                for token in tokens
            }
        next_bytes = {last.text[offset - last.start] for last in pending}
        if not all(token_lists) or len(next_bytes) > 1:
            break
        forced.append(next_bytes.pop())
    try:
        return forced.decode(), safe_length
    except UnicodeDecodeError as error:
        return forced[: error.start].decode(), min(safe_length, error.start)


def _find_tokens_with_common_first_byte(
    table: Table, state: int, vocabulary: Vocabulary
) -> list[int]:
    """Return the tokens that `state` allows if all are text with one first byte, or else []."""
    tokens = table.allowed_tokens(state)
    starts, ends = vocabulary.offsets.take([tokens, tokens + 1], mode="clip")
    if (starts == ends).any() or np.ptp(vocabulary.data[starts]):
        return []
    return list(map(int, tokens))
