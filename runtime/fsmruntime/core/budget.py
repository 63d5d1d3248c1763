"""The token budget: how many tokens an output may still take, its stop token included."""

import operator

from fsmruntime.core.layout import NO_BUDGET
from fsmruntime.errors import FsmError


class TokenBudgetError(FsmError, ValueError):
    """The table cannot guarantee a complete output within `budget` tokens."""

    def __init__(self, budget: int, min_tokens: int) -> None:
        super().__init__(budget, min_tokens)
        self.budget = budget
        self.min_tokens = min_tokens

    def __str__(self) -> str:
        return (
            f"a budget of {self.budget} tokens is too small: this table needs at least "
            f"{self.min_tokens}, the stop token included"
        )


def as_budget(budget: int | None) -> int:
    """Return `budget`, which has any integer type or is None for no limit, as an `int`."""
    return NO_BUDGET if budget is None else operator.index(budget)
