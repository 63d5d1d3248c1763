"""Converts DFAs over characters to lexemes over bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

import numpy as np

from fsmcompile.automata.builder import NfaBuilder
from fsmcompile.automata.dfa import MAX_CODE_POINT, BoolArray, Dfa, Int32Array
from fsmcompile.automata.encoding import FIRST_DIGIT, Encoding, encode_dfa
from fsmcompile.automata.minimize import minimize_dfa
from fsmcompile.automata.words import Word, build_word_dfa, exclude_words, truncate_at_label
from fsmcompile.fragments.fragment import (
    ACTION,
    HIGH,
    INCREMENT_COUNTER,
    KEEP_COUNTER,
    LEXEME_STATE,
    LOW,
    ONCE_PER_TOKEN,
    TARGET,
    Fragment,
    Lexeme,
    encode_port,
)


def build_text_lexeme(
    dfa: Dfa,
    encoding: Encoding,
    counted: bool,
    max_states: int,
    exits: Sequence[tuple[int, int]] = (),
    excludes: Sequence[str] = (),
) -> tuple[Lexeme, BoolArray]:
    """Return the lexeme that reads the texts of `dfa`, and which of its states have a label.

    The whole text is one run. If `counted`, the first byte of each character increments the count.
    `exits` is passed to `Lexeme.from_dfa`. The encoded text never contains any of `excludes`,
    although the decoded text can, through an escape.
    """
    encoded, is_boundary = encode_dfa(dfa, encoding, max_states)
    if excludes:
        # Pack `is_boundary` into the labels, so that the product construction preserves it.
        packed = encoded.replace_labels(2 * encoded.labels + is_boundary + 1)
        packed = exclude_words(packed, tuple(tuple(word.encode()) for word in excludes), max_states)
        labels, is_boundary = np.divmod(packed.labels - 1, 2)
        encoded = packed.replace_labels(labels)
    actions = _compute_actions(encoded, np.where(is_boundary & counted, INCREMENT_COUNTER, 0))
    return Lexeme.from_dfa(encoded, actions, exits), encoded.labels != 0


def _compute_actions(encoded: Dfa, state_flags: Int32Array) -> Int32Array:
    """Return each edge's action: KEEP_COUNTER and the `state_flags` of its source state.

    An edge that reads part of a token id ends the run instead.
    """
    is_byte = encoded.edges[:, LOW] < FIRST_DIGIT
    byte_actions = KEEP_COUNTER | state_flags[encoded.compute_edge_sources()]
    return np.where(is_byte, byte_actions, 0).astype(np.int32)


def merge_lexemes(fragments: Sequence[Fragment]) -> list[Fragment]:
    """Return versions of `fragments` that share one lexeme, the disjoint union of theirs.

    Each fragment must consist of one whole lexeme. The vocabulary is then walked once for all of
    them. The lexeme states of the first fragment keep their numbers.
    """
    degrees, edges, states = [np.zeros(1, np.int32)], [], []
    offset = 0
    for fragment in fragments:
        assert fragment.lexeme is not None
        degrees.append(np.diff(fragment.lexeme.edge_offsets))
        edges.append(shifted := fragment.lexeme.edges.copy())
        shifted[shifted[:, TARGET] >= 0, TARGET] += offset
        states.append(fragment.states.copy())
        states[-1][:, LEXEME_STATE] += offset
        offset += len(fragment.lexeme)
    lexeme = Lexeme(np.concatenate(degrees).cumsum(dtype=np.int32), np.concatenate(edges))
    return [
        replace(fragment, states=new_states, lexeme=lexeme)
        for fragment, new_states in zip(fragments, states, strict=True)
    ]


def make_token_counting_lexeme(lexeme: Lexeme) -> Lexeme:
    """Return a version of `lexeme` whose count is the number of tokens that overlap the run."""
    edges = lexeme.edges.copy()
    edges[edges[:, ACTION] & KEEP_COUNTER != 0, ACTION] |= INCREMENT_COUNTER | ONCE_PER_TOKEN
    return Lexeme(lexeme.edge_offsets, edges)


def build_terminated_lexeme(
    dfa: Dfa,
    terminators: tuple[Word, ...],
    counted: bool,
    max_states: int,
    padding: Word = (),
    excluded_prefixes: Mapping[Word, int] = MappingProxyType({}),
) -> Lexeme:
    """Return a lexeme that reads a text of `dfa` up to the first occurrence of a terminator.

    Args:
        dfa: the texts. The lexeme exits through port n - 1 after a text with label n.
        terminators: the words that end the text.
        counted: whether each character increments the count. A terminator then adds
            `count_terminator_characters`.
        max_states: the state limit of the intermediate automata.
        padding: a character that may occur once on each side of the text, and is not part of it.
        excluded_prefixes: words that no text starts with, each with a label. After such a word the
            lexeme exits immediately, through the port of that label.
    """
    # A padded terminator is one character longer, so its second to last character is not counted.
    # Therefore no text may contain such a terminator up to that character.
    uncounted = tuple(padding + word[:-1] for word in terminators if padding and counted)
    dfa, builder = exclude_words(dfa, terminators + uncounted, max_states), NfaBuilder(max_states)
    builder.add_epsilon_edges(0, base := builder.add_dfa(dfa, accepting=False))
    # Determinization keeps the greatest label, so each kind of match gets its own range of labels.
    # In ascending priority they are terminators, padded terminators and excluded prefixes.
    label_count = max([int(dfa.labels.max()), *excluded_prefixes.values()]) + 1
    for label in np.unique(dfa.labels).tolist():
        endings = dict.fromkeys(terminators, label) | {
            padding + word: label_count + label for word in terminators if padding
        }
        for word, rank in endings.items():
            word_start = builder.add_dfa(build_word_dfa(word, rank), accepting=True)
            builder.add_epsilon_edges(base + np.flatnonzero(dfa.labels == label), word_start)
    for word, label in excluded_prefixes.items():
        builder.add_epsilon_edges(
            0, builder.add_dfa(build_word_dfa(word, 2 * label_count + label), accepting=True)
        )
    ranked = truncate_at_label(builder.build_minimal_dfa(), 1)
    labels = ranked.labels % label_count
    is_padded = (ranked.labels // label_count == 1) & (labels != 0) & counted
    terminated = minimize_dfa(ranked.replace_labels(labels + label_count * is_padded))
    encoded, is_boundary = encode_dfa(terminated, Encoding.UTF8, max_states)

    edges = np.column_stack(
        (encoded.edges, _compute_actions(encoded, INCREMENT_COUNTER * (is_boundary & counted)))
    )
    is_padded, labels = np.divmod(encoded.labels[edges[:, TARGET]], label_count)
    is_uncounted = np.isin(edges[:, TARGET], encoded.compute_edge_sources()[is_padded != 0])
    edges[is_uncounted, ACTION] = KEEP_COUNTER
    is_exit = labels != 0
    edges[is_exit, TARGET], edges[is_exit, ACTION] = encode_port(-1) - labels[is_exit], 0
    lexeme = Lexeme(encoded.edge_offsets, edges)
    return _skip_leading_byte(lexeme, *padding) if padding else lexeme


def count_terminator_characters(terminator: Word) -> int:
    """Return how much `terminator` adds to the count of a counted terminated lexeme.

    Every character counts, except a last one of a single byte, whose edge leaves the run.
    """
    return sum(symbol <= MAX_CODE_POINT for symbol in terminator) - (terminator[-1] < 0x80)


def _skip_leading_byte(lexeme: Lexeme, byte: int) -> Lexeme:
    """Return `lexeme` with a new start state, which skips one `byte` without counting it."""
    edges = lexeme.edges.copy()
    edges[edges[:, TARGET] >= 0, TARGET] += 1
    below, above = edges[: lexeme.edge_offsets[1]].copy(), edges[: lexeme.edge_offsets[1]].copy()
    below[:, HIGH], above[:, LOW] = below[:, HIGH].clip(max=byte - 1), above[:, LOW].clip(byte + 1)
    start_edges = np.concatenate((below, [(byte, byte, 1, KEEP_COUNTER)], above), dtype=np.int32)
    start_edges = start_edges[start_edges[:, LOW] <= start_edges[:, HIGH]]
    edge_offsets = np.concatenate(([0], lexeme.edge_offsets + len(start_edges)), dtype=np.int32)
    return Lexeme(edge_offsets, np.concatenate((start_edges, edges)))
