"""Generate valid outputs without a model, by weighted random walks over a table.

Every allowed token has a nonzero probability, but alphanumeric tokens have the highest weight. Each
step groups the allowed tokens by target state and clamps the total weight of each group. Without
that, the many tokens that continue a string would make its closing quote very unlikely.
"""

from collections.abc import Iterator

import numpy as np

from fsmcompile.inspection.subject import Subject
from fsmruntime import FINISHED

_SLACK_TOKENS = 300  # The token budget is `table.min_tokens` plus this number.
# The weights of alphanumeric tokens, of other printable ASCII tokens, and of all other tokens.
_WORD_WEIGHT, _PUNCTUATION_WEIGHT, _RARE_WEIGHT = 1.0, 0.01, 1e-6
# A target state's weight is the sum of its tokens' weights, clamped to this range unless all of
# its tokens are rare.
_MIN_TARGET_WEIGHT, _MAX_TARGET_WEIGHT = 6.0, 48.0


def sample(subject: Subject, seed: int | None = None) -> Iterator[str]:
    """Yield random valid outputs of `subject` indefinitely. Equal seeds give equal outputs."""
    table, vocabulary, rng = subject.table, subject.vocabulary, np.random.default_rng(seed)
    token_bytes = [*vocabulary, *[b""] * (table.vocabulary_size - len(vocabulary))]
    weights = np.array([_get_token_weight(text) for text in token_bytes])
    for name, token in vocabulary.special_tokens.items():
        token_bytes[token] = name.encode()

    while True:
        state, budget, output = table.start, table.min_tokens + _SLACK_TOKENS, b""
        while True:
            allowed = table.allowed_tokens(state, budget)
            _, representatives, class_indices = np.unique(
                table.arrays.token_class[allowed], True, True
            )
            targets = table.advance_batch([state] * len(representatives), allowed[representatives])
            target_indices = np.unique(targets, return_inverse=True, axis=0)[1].ravel()[
                class_indices
            ]
            weight_sums = np.bincount(target_indices, weights[allowed])
            target_weights = np.where(
                weight_sums < _PUNCTUATION_WEIGHT,
                weight_sums,
                weight_sums.clip(_MIN_TARGET_WEIGHT, _MAX_TARGET_WEIGHT),
            )
            scaled_weights = weights[allowed] * (target_weights / weight_sums)[target_indices]
            index = rng.choice(len(allowed), p=scaled_weights / scaled_weights.sum())
            state, budget = table.advance(state, allowed[index]), budget - 1
            if state == FINISHED:
                break
            output += token_bytes[allowed[index]]
        yield output.decode()


def _get_token_weight(text: bytes) -> float:
    if text.isalnum():
        return _WORD_WEIGHT
    is_plain = all(0x20 < byte < 0x7F and byte != ord("\\") for byte in text)
    return _PUNCTUATION_WEIGHT if is_plain else _RARE_WEIGHT
