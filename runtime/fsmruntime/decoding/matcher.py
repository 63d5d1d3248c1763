"""Matchers: objects that hold the state history of one output.

A matcher accepts exactly the tokens that its mask allows, so its state is never `DEAD`, and with a
budget it can always reach a stop token within that budget. It stores one integer for each token,
and shares its table with other matchers.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fsmruntime.core.budget import as_budget
from fsmruntime.core.layout import DEAD, FINISHED, Int32Array
from fsmruntime.decoding import lookahead
from fsmruntime.decoding.token_limit import is_restricted_by_budget
from fsmruntime.table import Table
from fsmruntime.vocabulary import Vocabulary


class BaseMatcher:
    """The state history and the step operations of `Matcher` and `serving.StagedMatcher`.

    `budget` is the output length, including the stop token, within which `table` must stop. A
    subclass may replace the table, the budget and the last state between two tokens.

    Attributes:
        table: the table that constrains the next token.
    """

    __slots__ = ("_budget", "_states", "table")

    def __init__(self, table: Table, budget: int) -> None:
        self.table = table
        self._budget = budget
        self._states = [table.start]  # Element i is the state after i tokens.

    @property
    def state(self) -> int:
        """The state after the last accepted token."""
        return self._states[-1]

    @property
    def position(self) -> int:
        """The number of accepted tokens."""
        return len(self._states) - 1

    @property
    def tokens_left(self) -> int:
        """The remaining budget, which includes the stop token."""
        return self._budget - len(self._states) + 1

    @property
    def is_finished(self) -> bool:
        """Whether a stop token was accepted."""
        return self._states[-1] == FINISHED

    def fill_bitmask(self, row: Int32Array) -> None:
        """Write the mask of the next token into `row`, as `Table.fill_bitmask` does."""
        states = self._states  # This method and `accept` inline `tokens_left`, for speed.
        self.table.fill_bitmask(states[-1], row, self._budget - len(states) + 1)

    def accept(self, token: int) -> bool:
        """Advance by `token` and return True if the mask allows it; otherwise change nothing."""
        states = self._states
        tokens_left = self._budget - len(states) + 1
        state = lookahead.advance_within_budget(self.table, states[-1], token, tokens_left)
        if state == DEAD:
            return False
        states.append(state)
        return True

    def rollback(self, count: int = 1) -> None:
        """Undo the last `count` accepted tokens."""
        if not 0 <= count <= self.position:
            raise ValueError(
                f"count must be between 0 and the number of accepted tokens, {self.position}; "
                f"got {count}"
            )
        del self._states[len(self._states) - count :]


class Matcher(BaseMatcher):
    """Tracks the state of one output in one table.

    With a `budget`, the output is complete within that many tokens, including its stop token.

    Raises:
        TokenBudgetError: `budget` is less than `table.min_tokens`.
    """

    __slots__ = ()

    def __init__(self, table: Table, budget: int | None = None) -> None:
        BaseMatcher.__init__(self, table, as_budget(budget))
        table.check_budget(self._budget)

    def __repr__(self) -> str:
        return f"<Matcher: {self.position:,} tokens into {self.table!r}>"

    @property
    def is_accepting(self) -> bool:
        """Whether the text so far is a complete, valid output."""
        return self.table.is_accepting(self.state)

    def closed_early(self) -> bool:
        """Return whether the budget restricted the mask of any accepted token.

        This recomputes the masks, starting with the last.
        """
        return any(
            is_restricted_by_budget(self.table, self._states[position], self._budget - position)
            for position in reversed(range(self.position))
        )

    def allowed_tokens(self) -> NDArray[np.intp]:
        """Return the mask of the next token as ascending token ids."""
        return self.table.allowed_tokens(self.state, self.tokens_left)

    def fork(self) -> Self:
        """Return an independent matcher with the same history."""
        clone = type(self)(self.table, self._budget)
        clone._states = self._states.copy()
        return clone

    __copy__ = fork

    def check_draft(self, draft: Sequence[int], rows: Int32Array | None = None) -> int:
        """Return the length of the allowed prefix of `draft`; see `fsmruntime.check_draft`."""
        return lookahead.check_draft(self.table, self.state, draft, rows, self.tokens_left)

    def forced_text(self, vocabulary: Vocabulary) -> str:
        """Return the text that must come next; see `fsmruntime.forced_text`."""
        return lookahead.forced_text(self.table, self.state, vocabulary)

    def jump_forward(self, vocabulary: Vocabulary, encode: lookahead.Encode) -> list[int]:
        """Accept and return the tokens that need no sampling; see `fsmruntime.forced_tokens`."""
        tokens = lookahead.forced_tokens(
            self.table, self.state, vocabulary, encode, self.tokens_left
        )
        return [token for token in tokens if self.accept(token)]
