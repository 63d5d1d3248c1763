"""The automaton algorithms, compared with simple reference implementations."""

import json
import random
from itertools import pairwise

import numpy as np
import pytest

from fsmcompile.automata.dfa import MAX_CODE_POINT, Dfa
from fsmcompile.automata.encoding import Encoding, encode_dfa
from fsmcompile.automata.minimize import minimize_dfa
from fsmcompile.automata.product import build_product_dfa, subtract_dfa
from fsmcompile.automata.worklist import build_dfa
from fsmcompile.errors import BudgetError
from tests.oracles.languages import STATE_LIMIT, enumerate_texts, get_edges, has_same_arrays

TEXTS = enumerate_texts("abcd", 4)
ANY_TEXT = Dfa.from_lists([[(0, MAX_CODE_POINT, 0)]], [1])
# The code points at which a character's encoding changes form.
ENCODING_BOUNDARIES = [
    0,
    8,
    0xB,
    0xE,
    0x20,
    0x22,
    0x2F,
    0x5C,
    0x80,
    0x800,
    0x1000,
    0xD000,
    0xD800,
    0xE000,
]
ENCODING_BOUNDARIES += [0x10000, 0x10400, 0x40000, 0x100000, MAX_CODE_POINT + 1]


def make_random_dfa(rng, size):
    rows = []
    for _ in range(size):
        bounds = [97, *sorted(rng.sample(range(98, 101), rng.randint(0, 3))), 101]
        row = [(low, end - 1, rng.randrange(size)) for low, end in pairwise(bounds)]
        rows.append([edge for edge in row if rng.random() < 0.8])
    return Dfa.from_lists(rows, rng.choices([0, 0, 0, 1, 7], k=size))


def get_next_state(dfa, state, symbol):
    edges = [] if state is None else get_edges(dfa, state)
    return next((target for low, high, target in edges if low <= symbol <= high), None)


def count_moore_classes(dfa):
    """Return the number of distinct non-empty languages among the states (Moore's algorithm)."""
    classes = {None: 0, **dict(enumerate(dfa.labels.tolist()))}
    for _ in range(len(dfa) + 1):
        classes = {
            state: hash(
                (state_class, *(classes[get_next_state(dfa, state, symbol)] for symbol in b"abcd"))
            )
            for state, state_class in classes.items()
        }
    return len(set(classes.values()) - {classes[None]})


def make_chain_dfa(length, low, high):
    rows = [[(low, high, state + 1)] for state in range(length)]
    return Dfa.from_lists([*rows, []], [1] * (length + 1))


def test_match_text_returns_the_label_reached():
    dfa = Dfa.from_lists([[(0x1F600, 0x1F600, 1), (0xD800, 0xD800, 0)], []], [2, 3])
    assert [dfa.match_text(text) for text in ("", "\ud800😀", "a", "😀😀")] == [2, 3, 0, 0]
    assert dfa.replace_labels([0, 9]).match_text("😀") == 9


def test_build_dfa_builds_the_reachable_states_within_the_state_limit():
    def get_digit_edges(remainder):
        return [
            (48 + digit, 48 + digit, (10 * remainder + digit) % 7) for digit in range(9, -1, -1)
        ]

    dfa = build_dfa(0, get_digit_edges, lambda remainder: remainder == 0, 7)
    assert [n for n in range(500) if dfa.match_text(str(n))] == list(range(0, 500, 7))
    with pytest.raises(BudgetError, match="max_states"):
        build_dfa(0, get_digit_edges, bool, 6)


def test_minimize_keeps_the_language_and_is_minimal_and_canonical():
    rng = random.Random(0)
    for _ in range(300):
        dfa = make_random_dfa(rng, rng.randint(1, 9))
        minimal = minimize_dfa(dfa)
        assert list(map(minimal.match_text, TEXTS)) == list(map(dfa.match_text, TEXTS))
        assert len(minimal) == max(count_moore_classes(minimal), 1)

        # Two copies of each state, with every range split into single symbols.
        rows = [
            [
                (symbol, symbol, target + len(dfa) * rng.randrange(2))
                for low, high, target in get_edges(dfa, state % len(dfa))
                for symbol in range(low, high + 1)
            ]
            for state in range(2 * len(dfa))
        ]
        assert has_same_arrays(minimize_dfa(Dfa.from_lists(rows, [*dfa.labels] * 2)), minimal)


def test_the_empty_language_is_one_state():
    assert has_same_arrays(minimize_dfa(ANY_TEXT.replace_labels([0])), Dfa.from_lists([[]], [0]))


def test_minimize_handles_a_long_chain():
    dfa = make_chain_dfa(200_000, 97, 122)
    assert has_same_arrays(minimize_dfa(dfa), dfa)


def test_product_is_complete_and_returns_every_match_set():
    rng = random.Random(1)
    for count in [0, 1, 2, 3, 4] * 10:
        dfas = [make_random_dfa(rng, 4) for _ in range(count)]
        product, match_sets = build_product_dfa(dfas, STATE_LIMIT)
        assert len(set(match_sets)) == len(match_sets)
        for text in [*TEXTS, "\0a", "a\U0010ffff"]:
            assert match_sets[product.match_text(text) - 1] == tuple(
                n for n, dfa in enumerate(dfas) if dfa.match_text(text)
            )
        widths = product.edges[:, 1] - product.edges[:, 0] + 1
        assert (np.bincount(product.compute_edge_sources(), widths) == MAX_CODE_POINT + 1).all()


def test_product_respects_the_state_limit():
    loops = [
        Dfa.from_lists([[(97, 97, (state + 1) % size)] for state in range(size)], [1] * size)
        for size in (7, 11, 13)
    ]
    assert len(build_product_dfa(loops, 1002)[0]) == 1002
    with pytest.raises(BudgetError):
        build_product_dfa(loops, 1001)


def test_subtract_dfa():
    rng = random.Random(2)
    for _ in range(50):
        dfa, excluded = make_random_dfa(rng, 5), make_random_dfa(rng, 5)
        difference = subtract_dfa(dfa, excluded, STATE_LIMIT)
        assert all(
            difference.match_text(text)
            == bool(dfa.match_text(text) and not excluded.match_text(text))
            for text in TEXTS
        )


def list_encodings(char, encoding):
    if encoding is Encoding.UTF8:
        return {char.encode()}
    encodings = {json.dumps(char, ensure_ascii=False)[1:-1].encode()}
    if encoding is Encoding.JSON_ESCAPES:
        units = char.encode("utf-16-be").hex(" ", 2).split()
        for case in (str.lower, str.upper):
            encodings.add("".join(f"\\u{case(unit)}" for unit in units).encode())
        encodings |= {b"\\/"} if char == "/" else set()
    return encodings


def count_paths(dfa, is_boundary, state):
    """Return the number of byte sequences that complete one character from `state`."""
    return sum(
        (high - low + 1) * (1 if is_boundary[target] else count_paths(dfa, is_boundary, target))
        for low, high, target in get_edges(dfa, state)
    )


@pytest.mark.parametrize("encoding", Encoding)
def test_encoding_agrees_with_the_standard_encoders(encoding):
    rng = random.Random(3)
    code_points = [
        code + shift for code in ENCODING_BOUNDARIES for shift in (-65, -2, -1, 0, 1, 2, 64)
    ]
    code_points = sorted({code for code in code_points if 0 <= code <= MAX_CODE_POINT})
    for _ in range(60):
        bounds = sorted({*rng.sample(code_points, 8), rng.randrange(MAX_CODE_POINT)})
        row = [(low, end - 1, rng.randint(1, 2)) for low, end in pairwise(bounds)]
        row = [edge for edge in row if rng.random() < 0.7]
        dfa = Dfa.from_lists([row, [], []], [0, 4, 5])
        encoded, is_boundary = encode_dfa(dfa, encoding, STATE_LIMIT)

        assert encoded.labels[is_boundary].tolist() == [0, 4, 5]
        assert not encoded.labels[~is_boundary].any()
        assert np.diff(encoded.edge_offsets)[~is_boundary].all()
        for code in code_points + bounds:
            if not 0xD800 <= code <= 0xDFFF:
                for data in list_encodings(chr(code), encoding):
                    assert encoded.match_text(data.decode("latin-1")) == dfa.match_text(chr(code))
        if encoding is not Encoding.JSON_ESCAPES:
            codes = sum(
                high - low + 1 - len(range(max(low, 0xD800), min(high + 1, 0xE000)))
                for low, high, _ in row
            )
            assert count_paths(encoded, is_boundary, 0) == codes


@pytest.mark.parametrize("encoding", Encoding)
@pytest.mark.parametrize(
    "data", ["\x80", "\xc0\x80", "\xe0\x80\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80"]
)
def test_malformed_utf8_is_rejected(encoding, data):
    assert not encode_dfa(ANY_TEXT, encoding, STATE_LIMIT)[0].match_text(data)


@pytest.mark.parametrize(
    "data", ['"', "\n", "\\", r"\a", r"\u12", r"\U0041", r"\ud83d", r"\ude00", r"\ud83d\ud83d"]
)
def test_malformed_json_is_rejected(data):
    assert not encode_dfa(ANY_TEXT, Encoding.JSON_ESCAPES, STATE_LIMIT)[0].match_text(data)


def test_free_text_needs_few_states():
    state_counts = [len(encode_dfa(ANY_TEXT, encoding, STATE_LIMIT)[0]) for encoding in Encoding]
    assert state_counts == [8, 14, 20]


def test_all_iterations_of_a_chain_have_the_same_layout():
    encoded, is_boundary = encode_dfa(
        make_chain_dfa(50, 0, MAX_CODE_POINT), Encoding.JSON_ESCAPES, STATE_LIMIT
    )
    assert is_boundary.nonzero()[0].tolist() == list(range(0, 1001, 20))
    encoded.edges[:, 2] -= encoded.compute_edge_sources()
    iterations = encoded.edges.reshape(50, -1)
    assert (iterations == iterations[0]).all()


def test_encoding_respects_the_state_limit():
    with pytest.raises(BudgetError):
        encode_dfa(make_chain_dfa(50, 0, MAX_CODE_POINT), Encoding.UTF8, 400)
