"""The index of a vocabulary that token walks use: tries of its tokens and their suffixes.

An instruction can occur in the middle of a token, after a *split byte*. The bytes of the token
after the instruction are its *suffix*. Suffixes get ids after those of the tokens, and are walked
and assigned to classes exactly as tokens are.
"""

from dataclasses import dataclass
from typing import Final, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fsmcompile.automata.dfa import Int32Array
from fsmcompile.automata.encoding import FIRST_DIGIT, encode_token_ids
from fsmcompile.tokens.trie import SYMBOL, TOKENS, TokenTrie, build_trie
from fsmruntime.core.layout import NEVER_TEXT, STOP, Int64Array
from fsmruntime.vocabulary import Vocabulary

# The initial class of all text tokens, before refinement.
TEXT: Final = 2
NO_SUFFIX: Final = -1

# Columns of `TokenIndex.spans`.
SPAN_START: Final = 0
SPAN_END: Final = 1

# The split bytes of JSON. Every token index has the suffixes after these.
JSON_SPLIT_BYTES: Final = frozenset(b'",[]{}')
# An index that needs any other split byte has all of these too, so most grammars share one index.
_GRAMMAR_SPLIT_BYTES: Final = JSON_SPLIT_BYTES | frozenset(b"():;<=>?")
_MAX_CACHED_INDEXES = 4


@dataclass(frozen=True, eq=False)
class TokenIndex:
    """All suffixes, and all tokens except the stop tokens, as strings of automaton symbols.

    Attributes:
        symbols: the bytes of all tokens, followed by the digits of their ids if those are read.
        spans: [tokens and suffixes, 2]; the start and end of each one's bytes in `symbols`.
        suffix_ids: [symbols]; the suffix from that position to the token's end, or NO_SUFFIX.
        token_class: [tokens and suffixes]; NEVER_TEXT, STOP or TEXT.
        trie: the tokens and suffixes. If ids are read, it has a token under its id too.
        suffix_trie: only the suffixes.
        token_nodes: [tokens and suffixes]; the node of `trie` at which each one's bytes end, or -1.
        special_positions: the ascending indices in `trie.tokens` of the tokens without bytes.
        max_token_length: the maximum number of symbols of any token.
        token_count: the number of tokens, which is also the id of the first suffix.
        single_bytes: the bytes that are tokens by themselves.
        markers: the id of each special token that is indexed as text, keyed by that text.
    """

    symbols: Int32Array
    spans: Int32Array
    suffix_ids: Int32Array
    token_class: Int32Array
    trie: TokenTrie
    suffix_trie: TokenTrie
    token_nodes: Int64Array
    special_positions: Int64Array
    max_token_length: int
    token_count: int
    single_bytes: frozenset[int]
    markers: dict[str, int]


class IndexRequirements(NamedTuple):
    """What an automaton requires of a token index.

    Attributes:
        split_bytes: the bytes that can precede an instruction.
        markers: the texts of the special tokens that the automaton reads as text.
        reads_token_ids: whether it reads any token by its id.
    """

    split_bytes: frozenset[int] = frozenset()
    markers: frozenset[str] = frozenset()
    reads_token_ids: bool = False


_indexes: WeakKeyDictionary[Vocabulary, dict[IndexRequirements, TokenIndex]] = WeakKeyDictionary()


def get_token_index(vocabulary: Vocabulary, requirements: IndexRequirements) -> TokenIndex:
    """Return an index that meets `requirements`, from an LRU cache for `vocabulary`."""
    split_bytes = (
        JSON_SPLIT_BYTES
        if requirements.split_bytes <= JSON_SPLIT_BYTES
        else requirements.split_bytes | _GRAMMAR_SPLIT_BYTES
    )
    cache, key = _indexes.setdefault(vocabulary, {}), requirements._replace(split_bytes=split_bytes)
    index = cache.pop(key, None) or _build_token_index(vocabulary, key)
    _indexes[vocabulary] = dict([*cache.items(), (key, index)][-_MAX_CACHED_INDEXES:])
    return index


def _encode_markers_as_text(vocabulary: Vocabulary, markers: dict[str, int]) -> Vocabulary:
    """Return a version of `vocabulary` in which the special tokens `markers` are text tokens."""
    if not markers:
        return vocabulary
    texts = list(vocabulary)
    for marker, token in markers.items():
        texts[token] = marker.encode()
    return Vocabulary(texts, vocabulary.stop_tokens)


def _build_token_index(vocabulary: Vocabulary, requirements: IndexRequirements) -> TokenIndex:
    markers = {marker: vocabulary.special_tokens[marker] for marker in requirements.markers}
    vocabulary = _encode_markers_as_text(vocabulary, markers)
    spans = np.column_stack((vocabulary.offsets[:-1], vocabulary.offsets[1:]))
    lengths, token_count = np.diff(spans)[:, 0], len(spans)
    token_class = np.where(lengths > 0, TEXT, NEVER_TEXT).astype(np.int32)
    token_class[list(vocabulary.stop_tokens)] = STOP
    single_bytes = frozenset(vocabulary.data[spans[lengths == 1, SPAN_START]].tolist())

    ids = np.flatnonzero((token_class != STOP) & requirements.reads_token_ids).astype(np.int32)
    digits = encode_token_ids(ids)
    symbols = np.concatenate((vocabulary.data, digits.ravel()), dtype=np.int32)
    starts = np.arange(len(vocabulary.data), len(symbols), digits.shape[1])
    id_keys = np.column_stack((ids, starts, starts + digits.shape[1]))

    suffix_ids = np.full(len(symbols), NO_SUFFIX, np.int32)
    suffix_spans = _find_suffixes(vocabulary, requirements.split_bytes, suffix_ids)
    spans = np.concatenate((spans, suffix_spans))
    token_class = np.pad(token_class, (0, len(spans) - token_count), constant_values=TEXT)
    text_keys = np.column_stack((np.arange(len(spans)), spans))

    def build_single_trie(*key_arrays: np.ndarray) -> TokenTrie:
        keys = np.concatenate(key_arrays, dtype=np.int32)
        return build_trie(symbols, keys, np.array([0, len(keys)], np.int32))

    trie = build_single_trie(text_keys[token_class == TEXT], id_keys)
    suffix_trie = build_single_trie(text_keys[token_count:])
    max_token_length = int(lengths.max(initial=digits.shape[1]))
    special_positions = np.flatnonzero(token_class[trie.tokens] == NEVER_TEXT)
    return TokenIndex(
        symbols, spans, suffix_ids, token_class, trie, suffix_trie,
        _find_token_nodes(trie, len(spans)), special_positions,
        max_token_length, token_count, single_bytes, markers,
    )  # fmt: skip


def _find_token_nodes(trie: TokenTrie, id_count: int) -> Int64Array:
    """Return `TokenIndex.token_nodes` for `id_count` tokens and suffixes."""
    nodes = np.arange(trie.nodes.shape[1] - 1).repeat(np.diff(trie.nodes[TOKENS]))
    is_text = trie.nodes[SYMBOL].take(nodes) < FIRST_DIGIT
    token_nodes = np.full(id_count, -1)
    token_nodes[trie.tokens[is_text]] = nodes[is_text]
    return token_nodes


def _find_suffixes(
    vocabulary: Vocabulary, split_bytes: frozenset[int], suffix_ids: Int32Array
) -> Int32Array:
    """Fill `suffix_ids`, and return the span of each distinct suffix after one of `split_bytes`."""
    starts = np.flatnonzero(np.isin(vocabulary.data, list(split_bytes))) + 1
    ends = vocabulary.offsets[np.searchsorted(vocabulary.offsets, starts)]
    spans = np.column_stack((starts, ends))[starts < ends].astype(np.int32)
    data, interned = vocabulary.data.tobytes(), dict[bytes, int]()
    numbers = [interned.setdefault(data[start:end], len(interned)) for start, end in spans.tolist()]
    suffix_ids[spans[:, SPAN_START]] = np.array(numbers, np.int32) + len(vocabulary)
    return spans[np.unique(numbers, return_index=True)[1]]
