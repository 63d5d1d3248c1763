"""The meaning of `on_token_limit` in every host, and tests of a token limit's effect on an output.

Under "truncate" the mask ignores the limit. Under "complete" the limit is the mask's budget.

A budget *restricts* a mask if it forbids a token that the table allows, which happens near the end
of most outputs. It *changes* an output only if the model would have chosen such a token.
"""

from collections.abc import Iterable
from typing import Final, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from fsmruntime.core.layout import NO_BUDGET, Int32Array
from fsmruntime.table import Table

OnTokenLimit = Literal["truncate", "complete"]

# The maximum number of tokens reserved for the answer, in addition to its minimum length.
_ANSWER_RESERVE: Final = 256
# A sampled output counts as unchanged if the probability of a change is below this.
_NEGLIGIBLE_PROBABILITY: Final = 1e-3


def parse_on_token_limit(value: object, parameter: str = "on_token_limit") -> OnTokenLimit:
    """Return `value` if it is valid, or raise a `ValueError` that names `parameter`."""
    choices: tuple[OnTokenLimit, ...] = get_args(OnTokenLimit)
    if value not in choices:
        raise ValueError(f'{parameter} must be "truncate" or "complete", not {value!r:.100}')
    return choices[choices.index(value)]


def compute_reasoning_share(spare_tokens: int) -> int:
    """Return how many of `spare_tokens` the reasoning may use.

    `spare_tokens` is the token limit minus the reasoning markers and the shortest valid answer.
    That answer closes every value early, so half of `spare_tokens`, but at most `_ANSWER_RESERVE`,
    are reserved for the answer.
    """
    return max(spare_tokens // 2, spare_tokens - _ANSWER_RESERVE)


def compute_mask_pair(
    table: Table, state: int, budget: int, baseline_budget: int = NO_BUDGET
) -> tuple[Int32Array, Int32Array]:
    """Return the bitmasks of `state` under `budget` and under the larger `baseline_budget`."""
    word_count = table.bitmask_words
    mask, baseline_mask = np.empty(word_count, np.int32), np.empty(word_count, np.int32)
    table.fill_bitmask(state, mask, budget)
    table.fill_bitmask(state, baseline_mask, baseline_budget)
    return mask, baseline_mask


def is_restricted_by_budget(
    table: Table, state: int, budget: int, baseline_budget: int = NO_BUDGET
) -> bool:
    """Return whether `budget` forbids a token that `state` allows under `baseline_budget`.

    `DeviceTables.budget_binds` is the same test for a batch of states on a device.
    """
    mask, baseline_mask = compute_mask_pair(table, state, budget, baseline_budget)
    return mask.tobytes() != baseline_mask.tobytes()  # Faster than `np.array_equal`.


def compute_change_probability(
    scores: NDArray[np.float32], within_budget: NDArray[np.bool_], temperature: float
) -> float:
    """Return the probability that a step without the budget would choose a token that it forbids.

    Args:
        scores: [tokens]; the logits, with minus infinity where the table alone forbids a token.
        within_budget: [tokens]; the mask under the budget.
        temperature: the sampling temperature, or 0 for greedy search.
    """
    best_token = scores.argmax()
    if temperature == 0 or not np.isfinite(scores[best_token]):
        return float(not within_budget[best_token])
    weights = np.exp((scores.astype(np.float64) - scores[best_token]) / temperature)
    return float(weights[~within_budget].sum() / weights.sum())


def is_output_changed(change_probabilities: Iterable[float]) -> bool:
    """Return whether a budget changed an output, from each step's `compute_change_probability`."""
    return sum(change_probabilities) >= _NEGLIGIBLE_PROBABILITY


def unpack_bitmask(row: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Return the bitmask `row` as one boolean for each token."""
    return np.unpackbits(row.view(np.uint8), bitorder="little").view(np.bool_)
