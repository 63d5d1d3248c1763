"""XGrammar as an oracle for structural tags, on a small vocabulary that both engines share."""

import json
import re

import numpy as np
import xgrammar

from fsmcompile import Vocabulary

# Multi-character tokens, which span the boundaries between the parts of a reply.
WORDS = ['">', '",', '":', '"}', "}}", "</", ">\n", "\n<", "><", "null", "true", "12", "é", "ab"]
MARKER = re.compile(r'<\|"\|>|<[^<>"\s]+>|\uff5cDSML\uff5c|\]<\]minimax\[>\[')


def iter_strings(value):
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from iter_strings(child)
    elif isinstance(value, str):
        yield value


def build_marker_vocabulary(texts, marker_kind):
    """Return a vocabulary for `texts`, and its token strings.

    `marker_kind` makes the markers in `texts` "special" tokens, "added" tokens or plain "text".
    """
    markers = sorted({marker for text in texts for marker in MARKER.findall(text)} - {"<eos>"})
    characters = sorted({*map(chr, range(32, 127)), *"\n\t", *"".join(texts)})
    tokens = ["<eos>", *characters, *WORDS, *(markers if marker_kind != "text" else ())]
    special = ["<eos>", *(markers if marker_kind == "special" else ())]
    special_ids = {token: tokens.index(token) for token in special}
    return Vocabulary([token.encode() for token in tokens], [0], special_tokens=special_ids), tokens


def tokenize_greedily(text, tokens):
    """Return the token ids of `text` by longest match among `tokens`."""
    pattern = "|".join(map(re.escape, sorted(tokens[1:], key=len, reverse=True)))
    return [tokens.index(token) for token in re.findall(pattern, text)]


class XGrammarOracle:
    def __init__(self, tag, tokens):
        info = xgrammar.TokenizerInfo([token.encode() for token in tokens], stop_token_ids=[0])
        compiler = xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False)
        self._grammar, self._tokens = compiler.compile_structural_tag(json.dumps(tag)), tokens

    def is_accepted(self, tokens):
        matcher = xgrammar.GrammarMatcher(self._grammar)
        return all(map(matcher.accept_token, [*tokens, 0]))

    def sample_tokens(self, rng, phrases, max_tokens=400):
        """Return a random reply that is biased towards `phrases`, or None at `max_tokens`."""
        matcher, reply = xgrammar.GrammarMatcher(self._grammar), []
        bitmask = xgrammar.allocate_token_bitmask(1, len(self._tokens))
        while len(reply) < max_tokens:
            if rng.random() < 0.3 and matcher.accept_token(0):
                return reply
            if rng.random() < 0.6:
                for index in rng.permutation(len(phrases)):
                    accepted_count = next(
                        (
                            position
                            for position, token in enumerate(phrases[index])
                            if not matcher.accept_token(token)
                        ),
                        None,
                    )
                    if accepted_count is None:
                        reply += phrases[index]
                        break
                    matcher.rollback(accepted_count)
                else:
                    index = None
                if index is not None:
                    continue
            matcher.fill_next_token_bitmask(bitmask)
            bits = np.unpackbits(bitmask.numpy().view(np.uint8), bitorder="little")
            allowed = np.flatnonzero(bits[1 : len(self._tokens)]) + 1
            if not len(allowed):
                return reply
            visible = [token for token in allowed if self._tokens[token].strip()]
            reply.append(int(rng.choice(visible if visible and rng.random() < 0.9 else allowed)))
            assert matcher.accept_token(reply[-1])
        return None
