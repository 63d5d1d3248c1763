"""A small vocabulary with each kind of reasoning marker, and constraints over it."""

import numpy as np

from fsmruntime.serving import RequestConstraint, ServedTable
from fsmserve.reasoning import ReasoningMarkers

WORDS = [b'{"', b'":', b'"}', b'",', b"</", b"think", b">\n", b"<think>", b"</think>", b"<call>"]
SPECIAL = {
    name: 256 + len(WORDS) + index for index, name in enumerate(["<s>", "[THINK]", "[/THINK]"])
}
STOP = 256 + len(WORDS) + len(SPECIAL)


def get_token_id(text):
    return SPECIAL[text] if text in SPECIAL else 256 + WORDS.index(text.encode())


MARKERS = {
    "added": ReasoningMarkers(
        (get_token_id("<think>"),), (get_token_id("</think>"),), (get_token_id("<call>"),)
    ),
    "special": ReasoningMarkers((get_token_id("[THINK]"),), (get_token_id("[/THINK]"),)),
    "text": ReasoningMarkers((), (get_token_id("</"), get_token_id("think"), ord(">"))),
}
SCHEMAS = [
    {"properties": {"a": {"type": "string"}}, "required": ["a"], "type": "object"},
    {"type": "array", "items": {"type": "integer"}, "minItems": 2},
    {
        "properties": {f"k{index}": {"type": "null"} for index in range(70)},
        "type": "object",
    },  # multi-word state
    {"type": "boolean"},
]


def make_served_table(table):
    return ServedTable.from_artifact(table, table.to_bytes())


def make_constraint(answer, reasoning, thinking_tokens, spare_tokens):
    """Return a constraint with `thinking_tokens` of reasoning and `spare_tokens` for the answer."""
    reasoning_budget = reasoning.table.min_tokens - 1 + thinking_tokens if reasoning else 0
    return RequestConstraint(
        answer,
        reasoning_budget + answer.table.min_tokens + spare_tokens,
        reasoning,
        reasoning_budget,
    )


def get_allowed_tokens(matcher):
    matcher.fill_bitmask(row := np.empty(STOP // 32 + 1, np.int32))
    return np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little"))


def choose_token(rng, tokens):
    """Sample from `tokens`. Markers, their parts and stop tokens get half of the probability."""
    marker_tokens = tokens[(tokens >= 256) | (tokens == ord(">"))]
    return int(rng.choice(marker_tokens if len(marker_tokens) and rng.random() < 0.5 else tokens))
