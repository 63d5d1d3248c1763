"""Simple reference functions for inspecting the language of a `Dfa`."""

from itertools import product

import numpy as np

STATE_LIMIT = 1_000_000


def enumerate_texts(alphabet, max_length):
    """Return every text over `alphabet` of at most `max_length` characters."""
    return [
        "".join(chars)
        for length in range(max_length + 1)
        for chars in product(alphabet, repeat=length)
    ]


def get_edges(dfa, state):
    return dfa.edges[dfa.edge_offsets[state] : dfa.edge_offsets[state + 1]].tolist()


def has_same_arrays(one, other):
    return all(
        np.array_equal(getattr(one, name), getattr(other, name))
        for name in ("edge_offsets", "edges", "labels")
    )


def sample_text(dfa, rng, stop_probability=0.15):
    """Return a random text, without surrogates, that the minimal `dfa` accepts."""
    state, text = 0, ""
    while True:
        edges = get_edges(dfa, state)
        if dfa.labels[state] and (not edges or rng.random() < stop_probability):
            return text
        low, high, target = rng.choice(edges)
        code_point = rng.choice([low, high, rng.randint(low, high)])
        if not 0xD800 <= code_point <= 0xDFFF:
            state, text = target, text + chr(code_point)
