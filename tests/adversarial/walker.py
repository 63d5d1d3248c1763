"""Random walks that favour repeated keys and items, limits, and tokens that cross brackets.

A walk follows one strategy for a few tokens, and then picks another:

- "phrase" spells one of the source's phrases, such as a key. A walk uses few, so they repeat.
- "copy" spells earlier text again, from a delimiter on.
- "run" repeats the last token, which reaches the limits on lengths, digits, whitespace and depth.
- "open", "close" and "cross" prefer tokens by the brackets in them.
- "class" has no preference.
"""

import re

import numpy as np

from fsmruntime import DEAD, FINISHED, Vocabulary

_PUNCTUATION = [*'{}[]()",: \n1a', "}", "]", ")", '"', '":', "[]", "{}", '"a":', '"b":', "null"]
_DELIMITER = re.compile(rb"[,{\[(>]")
_STRATEGY_WEIGHTS = {
    "phrase": 14,
    "copy": 3,
    "run": 1,
    "open": 1,
    "close": 1,
    "cross": 1,
    "class": 3,
}
_MAX_TOKEN_BYTES = 24


def build_crossing_vocabulary(samples, rng):
    """Every byte, random substrings of the byte strings `samples`, and runs of punctuation."""
    tokens = {"".join(rng.choices(_PUNCTUATION, k=rng.randint(2, 5))).encode() for _ in range(150)}
    tokens |= {"".join(rng.choices("]})", k=rng.randint(2, 4))).encode() for _ in range(20)}
    tokens |= {text * count for text in (b"a", b"1", b" ", b"[", b"(") for count in (2, 3, 7)}
    for sample in filter(None, samples):
        starts = rng.choices(range(len(sample)), k=60)
        tokens |= {sample[start : start + rng.randint(2, _MAX_TOKEN_BYTES)] for start in starts}
    tokens = sorted(tokens | {bytes([byte]) for byte in range(256)})
    return Vocabulary([*tokens, None], [len(tokens)])


class AdversarialWalker:
    """Walks one table, and asserts at each step what the table promises of its masks.

    `vocabulary` must have a token for every byte.
    """

    def __init__(self, table, vocabulary, rng):
        self._table, self._rng = table, rng
        self._texts = list(vocabulary)
        self._token_ids = {text: token for token, text in enumerate(self._texts) if text}
        self._classes = table.arrays.token_class
        opening, closing = self._count_bytes(b"[{(<"), self._count_bytes(b"]})/")
        self._is_preferred = {
            "open": opening > closing,
            "close": closing > opening,
            "cross": opening + closing > 1,
        }

    def _count_bytes(self, members):
        return np.array([sum(map(text.count, members)) for text in self._texts])

    def generate_text(self, phrases, step_count, is_budgeted):
        """The bytes of one finished output, which favours the byte strings `phrases`.

        If `is_budgeted`, the budget is `step_count` more than `min_tokens`. Otherwise the first
        `step_count` tokens have no budget, and the rest have the tightest one.
        """
        table, rng = self._table, self._rng
        state, text, token = table.start, b"", None
        budget = table.min_tokens + step_count if is_budgeted else None
        strategy, strategy_steps, planned_text = "class", 0, b""
        while True:
            if budget is None and (step_count := step_count - 1) < 0:
                budget = table.distance(state)
            allowed = self._get_checked_mask(state, budget, text)
            if strategy_steps <= 0 and not planned_text:
                [strategy] = rng.choices([*_STRATEGY_WEIGHTS], _STRATEGY_WEIGHTS.values())
                planned_text = self._plan_text(strategy, state, text, phrases, len(allowed))
                strategy_steps = rng.choice([2, 9, 35] if strategy == "run" else [1, 1, 3])
            if planned_text:
                preferred, strategy_steps = self._get_prefix_tokens(planned_text, allowed), 0
            elif strategy in self._is_preferred:
                preferred = allowed[self._is_preferred[strategy][allowed]]
            else:
                preferred = allowed[allowed == token] if strategy == "run" else allowed
            token = self._choose_by_class(preferred if len(preferred) else allowed)
            if self._ends_output(state, token) and rng.random() < 0.9 and len(allowed) > 1:
                strategy_steps, planned_text = 0, b""
                continue
            strategy_steps = strategy_steps - 1 if len(preferred) else 0
            planned_text = planned_text[len(self._texts[token]) :] if len(preferred) else b""

            state = table.advance(state, token)
            if state == FINISHED:
                return text
            text += self._texts[token]
            assert state != DEAD, f"a token in the mask is refused: {text!r}"
            if budget is not None:
                budget -= 1
                assert table.distance(state) <= budget, f"the budget is missed: {text!r}"

    def _get_checked_mask(self, state, budget, text):
        """The allowed tokens. Without a budget, they must be those that `advance` accepts."""
        table = self._table
        allowed = table.allowed_tokens(state, budget)
        assert len(allowed), f"the mask is empty: {text!r}"
        if budget is None:
            accepted = [
                token for token in range(len(self._texts)) if table.advance(state, token) != DEAD
            ]
            assert allowed.tolist() == accepted, f"the mask and advance differ: {text!r}"
        return allowed

    def _ends_output(self, state, token):
        """Whether only a stop token can follow `token`."""
        allowed = self._table.allowed_tokens(self._table.advance(state, token))
        return allowed.tolist() == list(self._table.stop_tokens)

    def _plan_text(self, strategy, state, text, phrases, allowed_count):
        """The text that `strategy` spells next; empty if it spells none."""
        rng = self._rng
        if strategy == "copy":
            offsets = [match.start() for match in _DELIMITER.finditer(text)][-8:]
            candidates = [text[offset + skip :][:80] for offset in offsets for skip in (0, 1)]
        elif strategy != "phrase":
            return b""
        elif allowed_count > 100:
            return self._find_text_ending(state)
        else:
            candidates = list(phrases)
        rng.shuffle(candidates)
        for candidate in candidates:
            length = self._count_accepted_bytes(state, candidate)
            if length == len(candidate) or length > 3:
                return candidate[:length]
        return b""

    def _find_text_ending(self, state):
        """Within a string or free text, a shortest way out of it."""
        table, ending = self._table, b""
        while len(table.allowed_tokens(state)) > 100 and not table.is_accepting(state):
            tokens = table.allowed_tokens(state, table.distance(state)).tolist()
            assert tokens, "the mask is empty under the tightest budget"
            token = min(tokens, key=lambda token: len(self._texts[token]))
            state, ending = table.advance(state, token), ending + self._texts[token]
            if len(ending) > _MAX_TOKEN_BYTES:
                break
        return ending

    def _count_accepted_bytes(self, state, text):
        for index in range(len(text)):
            state = self._table.advance(state, self._token_ids[text[index : index + 1]])
            if state == DEAD:
                return index
        return len(text)

    def _get_prefix_tokens(self, text, allowed):
        prefixes = (text[:length] for length in range(1, min(len(text), _MAX_TOKEN_BYTES) + 1))
        tokens = {self._token_ids.get(prefix) for prefix in prefixes}
        return np.array(sorted(tokens.intersection(allowed.tolist())), np.intp)

    def _choose_by_class(self, tokens):
        """Pick a token class uniformly and then a token, so that structure is as likely as text."""
        classes = self._classes[tokens]
        chosen_class = self._rng.choice(sorted(set(classes.tolist())))
        return self._rng.choice(tokens[classes == chosen_class].tolist())
