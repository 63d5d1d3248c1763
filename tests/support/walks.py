"""Walks through a table: along a text, and at random."""

import numpy as np

from fsmruntime import DEAD, FINISHED


def accepts_tokens(table, tokens):
    """Whether the masks allow each token and then a stop. They must agree with `advance`."""
    row = np.empty(table.bitmask_words, np.int32)
    state = table.start
    for token in [*tokens, table.stop_tokens[0]]:
        table.fill_bitmask(state, row)
        state = table.advance(state, token)
        assert bool(row[token >> 5] >> (token & 31) & 1) == (state != DEAD)
        if state == DEAD:
            return False
    return True


def accepts_bytes(table, text):
    """`accepts_tokens`, for a table of the byte vocabulary."""
    return accepts_tokens(table, text.encode())


def check_steering(table, state):
    """Under the tightest budget some token is allowed, and each leads closer to a stop."""
    distance = table.distance(state)
    steered = table.allowed_tokens(state, distance)
    assert len(steered), "a mask is empty"
    classes = np.unique(table.arrays.token_class[steered], return_index=True)[1]
    assert all(table.distance(table.advance(state, token)) < distance for token in steered[classes])


def check_steering_nearby(table, count):
    """`check_steering` for some states, sampled from the successors of the latest ones."""
    rng, states, seen = np.random.default_rng(0), [table.start], {DEAD, FINISHED, table.start}
    tokens = np.unique(table.arrays.token_class, return_index=True)[1]
    while states and (count := count - 1):
        state = states.pop(rng.integers(max(len(states) - 20, 0), len(states)))
        check_steering(table, state)
        new_states = set(table.integers(table.advance_batch([state] * len(tokens), tokens))) - seen
        states += sorted(new_states)
        seen |= new_states


def sample_tokens(table, rng, slack=40):
    """Return the text tokens of a random output, within a budget of `min_tokens + slack`.

    It picks a token class first and then a token, so that structure is as likely as words.
    """
    tokens, state = [], table.start
    for budget in range(table.min_tokens + slack, 0, -1):
        allowed = table.allowed_tokens(state, budget)
        assert len(allowed), "a mask is empty"
        classes = table.arrays.token_class[allowed]
        token = int(rng.choice(allowed[classes == rng.choice(np.unique(classes))]))
        state = table.advance(state, token)
        assert state != DEAD, "a token in the mask is refused"
        if state == FINISHED:
            return tokens
        tokens.append(token)
    raise AssertionError("the output did not stop within its budget")


def sample_texts(table, vocabulary, count, seed=0, slack=40):
    """Seeded random outputs, decoded as strict UTF-8."""
    rng = np.random.default_rng(seed)
    return [vocabulary.decode(sample_tokens(table, rng, slack)).decode() for _ in range(count)]
