"""Stateless queries for a sampler that stores only its list of generated tokens.

Each query replays those tokens, with one lookup for each, so it does not depend on earlier calls.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from fsmruntime.core.budget import as_budget
from fsmruntime.core.layout import DEAD
from fsmruntime.decoding.lookahead import advance_within_budget
from fsmruntime.errors import VocabularyError
from fsmruntime.table import Table
from fsmruntime.vocabulary import Vocabulary


class TokenFilter:
    """Reports which tokens may follow the generated `tokens`, which exclude the prompt.

    After a stop token or a forbidden token, only stop tokens may follow.

    Args:
        vocabulary: the model's vocabulary, against which `table` is checked.
        width: the number of logits, if it differs from the vocabulary's size.
        budget: the maximum number of tokens in an output, including its stop token.
    """

    def __init__(
        self,
        table: Table,
        vocabulary: Vocabulary,
        *,
        width: int | None = None,
        budget: int | None = None,
    ) -> None:
        table.check_vocabulary(vocabulary)
        table.check_budget(budget)
        self._table = table
        self._budget = as_budget(budget)
        self._width = len(vocabulary) if width is None else width
        if vocabulary.decode(range(self._width, len(vocabulary))) or not any(
            token < self._width for token in table.stop_tokens
        ):
            raise VocabularyError(
                f"width={self._width:,} excludes tokens that the table needs; the vocabulary has "
                f"{len(vocabulary):,} tokens"
            )

    def get_blocklist(self, tokens: Sequence[int]) -> list[int]:
        """Return the ids below `width` that may not follow `tokens`, in ascending order."""
        allowed = self._table.allowed_tokens(
            self._compute_state(tokens), self._budget - len(tokens)
        )
        blocked = np.ones(self._width, np.bool_)
        blocked[allowed[allowed < self._width]] = False
        blocklist: list[int] = np.flatnonzero(blocked).tolist()
        return blocklist

    def ask_token(self, tokens: Sequence[int], token: int) -> bool:
        """Return whether `token` may follow `tokens`."""
        state = self._compute_state(tokens)
        if state == DEAD:
            return token in self._table.stop_tokens
        return advance_within_budget(self._table, state, token, self._budget - len(tokens)) != DEAD

    def _compute_state(self, tokens: Sequence[int]) -> int:
        return reduce(self._table.advance, tokens, self._table.start)
