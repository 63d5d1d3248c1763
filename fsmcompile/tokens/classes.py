"""Class refinement: computes the token equivalence classes of a table by partition refinement.

The inputs are the dense and sparse rows, over tokens. The outputs are each token's class, and the
same rows over classes. Invariant: two tokens of one class have the same transition in every row,
and their suffixes are in the same class.

The splitters (see `refinement`) are the groups of each lexeme, and the sets of tokens to which one
sparse row gives one transition. The lexemes that read much of the vocabulary are applied first.
Their partition is the *shared class map*, which is cached for later tables. Each token that another
splitter moves out of its shared class is a *class override*. So the cost of a table is proportional
to the tokens that its other rows read, not to the vocabulary.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fsmcompile.automata.dfa import Int32Array
from fsmcompile.automata.interning import InternTable, intern_sequence, make_intern_table
from fsmcompile.fragments.records import Record, RecordArray, count_fields
from fsmcompile.tokens.dense import DenseRows
from fsmcompile.tokens.lexemes import LiftedLexeme
from fsmcompile.tokens.refinement import NO_SPAN, PARENT, SPLITTER, PartitionRefinement
from fsmcompile.tokens.sparse import SparseRows
from fsmcompile.tokens.token_index import NO_SUFFIX, TEXT, TokenIndex
from fsmcompile.tokens.walk import TOKEN_TRANSITION
from fsmcompile.work import charge_work
from fsmruntime.core.layout import (
    CLASS,
    COUNT_INCREMENT,
    ENTRY_WIDTH,
    RESET_COUNT,
    SLOT,
    SUFFIX_CLASS,
    Int64Array,
)
from fsmruntime.core.sharing import SharedClassMap
from fsmruntime.jit.decorators import kernel, kernel_helper

# A lexeme that reads more tokens than this is part of the shared class map.
_MAX_OVERRIDES_PER_LEXEME = 4096
_TRANSITION_WORK, _TOKEN_WORK = 150, 10


class TokenClasses(NamedTuple):
    """The fields of `TableArrays` that depend on the classes, and the number of overrides."""

    shared_map: SharedClassMap
    class_overrides: Int32Array
    override_counts: Int32Array  # [classes]; the number of tokens that are overridden to the class
    partitions: Int32Array
    sparse_offsets: Int32Array
    entries: Int32Array


def classify_tokens(index: TokenIndex, dense: DenseRows, sparse: SparseRows) -> TokenClasses:
    """Partition the tokens of `index` into classes, and rewrite `dense` and `sparse` for them."""
    shared_lexemes = frozenset(
        lexeme for lexeme in dense.lexemes if len(lexeme.grouped_tokens) > _MAX_OVERRIDES_PER_LEXEME
    )
    special_tokens = _find_special_tokens(index, sparse.transitions)
    shared_map, shared_class, shared_representatives = _build_shared_map(
        shared_lexemes, special_tokens, index
    )
    shared_count = len(shared_map.class_sizes)
    refinement = PartitionRefinement(shared_class, len(shared_representatives))
    _split_by_groups(
        refinement, (lexeme for lexeme in dense.lexemes if lexeme not in shared_lexemes)
    )
    first_sparse_class = len(refinement.history)
    rows = _split_by_transitions(refinement, dense.tokens, sparse)

    moved, token_class = refinement.get_moved_tokens(), refinement.token_class
    if len(shared_representatives) > shared_count:
        # These classes contain only suffixes, so the shared map does not have them.
        moved = np.union1d(moved, np.flatnonzero(shared_class >= shared_count)).astype(np.int32)
    representatives, leaves = refinement.renumber_classes(moved, shared_count)
    moved = moved[: moved.searchsorted(np.int32(index.token_count))]
    overrides, override_classes = np.empty((len(moved), 2), np.int32), token_class.take(moved)
    overrides[:, 0], overrides[:, 1] = moved, override_classes
    class_count = shared_count + len(leaves)
    override_counts = np.bincount(override_classes, minlength=class_count).astype(np.int32)

    partitions = np.zeros((len(dense.lexemes), class_count), np.int32)
    for partition, lexeme in zip(partitions, dense.lexemes, strict=True):
        partition[shared_count:] = lexeme.token_group.take(representatives)
        if lexeme in shared_lexemes:
            partition[TEXT:shared_count] = lexeme.token_group.take(
                shared_representatives[TEXT:shared_count]
            )

    # A counting sort by row: the first pass counts the entries, and the second writes them.
    ancestry = refinement.history, first_sparse_class, leaves, shared_count
    offsets, entries = np.zeros(len(sparse.row_offsets) + 1, np.int32), np.zeros((0, 0), np.int32)
    _list_entries(*ancestry, sparse.transitions, rows, token_class, offsets[2:], entries)
    entries = np.empty((offsets.cumsum(out=offsets)[-1], ENTRY_WIDTH), np.int32)
    _list_entries(*ancestry, sparse.transitions, rows, token_class, offsets[1:], entries)
    return TokenClasses(shared_map, overrides, override_counts, partitions, offsets[:-1], entries)


def _find_special_tokens(index: TokenIndex, transitions: RecordArray) -> tuple[int, ...]:
    """Return the tokens without bytes that some of `transitions` read by their ids."""
    positions = index.special_positions
    if not len(positions):
        return ()
    starts = np.bincount(positions.searchsorted(transitions["start"]), minlength=len(positions) + 1)
    ends = np.bincount(positions.searchsorted(transitions["end"]), minlength=len(positions) + 1)
    is_read = np.cumsum(starts - ends)[:-1] > 0
    return tuple(index.trie.tokens[positions[is_read]].tolist())


@lru_cache(maxsize=32)
def _build_shared_map(
    lexemes: frozenset[LiftedLexeme], special_tokens: tuple[int, ...], index: TokenIndex
) -> tuple[SharedClassMap, Int32Array, Int32Array]:
    """Return the map for `lexemes`, the class of each token and suffix, and a member of each class.

    `special_tokens` are treated as text, because a token of class NEVER_TEXT cannot be overridden.
    """
    refinement = PartitionRefinement(index.token_class, TEXT + 1)
    token_class = refinement.token_class
    token_class[list(special_tokens)] = TEXT
    _split_by_groups(refinement, lexemes)
    text_tokens = np.arange(len(token_class), dtype=np.int32)[token_class >= TEXT]
    text_representatives, _ = refinement.renumber_classes(text_tokens, TEXT)
    representatives = np.append(np.zeros(TEXT, np.int32), text_representatives)
    shared_map = SharedClassMap.from_classes(token_class[: index.token_count])
    return shared_map, token_class, representatives


def _split_by_groups(refinement: PartitionRefinement, lexemes: Iterable[LiftedLexeme]) -> None:
    """Refine by every token group of `lexemes`."""
    for lexeme in lexemes:
        tokens, spans = lexeme.grouped_tokens, lexeme.group_spans
        heads = np.arange(len(spans), dtype=np.int32)
        next_spans = np.full(len(spans), NO_SPAN, np.int32)
        refinement.split_classes(tokens, spans, heads, next_spans, len(tokens))


def _split_by_transitions(
    refinement: PartitionRefinement, tokens: Int32Array, sparse: SparseRows
) -> Int32Array:
    """Refine by each set of `tokens` that has one transition in one row of `sparse`.

    Two transitions are equal only if their suffixes are in the same class. Refining can split the
    classes of suffixes too, so it is repeated to a fixed point. Return each transition's row.
    """
    transitions, offsets = sparse.transitions, sparse.row_offsets
    rows = np.arange(len(offsets) - 1, dtype=np.int32).repeat(offsets[1:] - offsets[:-1])
    # A transition starts with its token range, so it also serves as a span.
    spans = transitions.view(np.int32).reshape(-1, count_fields(TOKEN_TRANSITION))
    sizes = transitions["end"] - transitions["start"]
    heads, next_spans = np.empty_like(rows), np.empty_like(rows)
    key = np.empty(ENTRY_WIDTH, np.int32)

    def build_splitters(selected: Int64Array) -> tuple[int, int]:
        """Fill `heads` and `next_spans`, and return the numbers of splitters and of tokens."""
        token_count = int(sizes.take(selected).sum())
        charge_work(_TRANSITION_WORK * len(selected) + _TOKEN_WORK * token_count)
        table = make_intern_table(len(selected), len(selected) * len(key))
        splitter_count = _link_equal_transitions(
            transitions, rows, selected, refinement.token_class, table, key, heads, next_spans
        )
        return splitter_count, token_count

    has_suffix = transitions["suffix"] != NO_SUFFIX
    splitter_count, total_size = build_splitters((~has_suffix).nonzero()[0])
    refinement.split_classes(tokens, spans, heads[:splitter_count], next_spans, total_size)
    suffixed, first_suffix_class = has_suffix.nonzero()[0], len(refinement.history)
    splitter_count = 0
    while len(suffixed) and (counts := build_splitters(suffixed))[0] > splitter_count:
        splitter_count, total_size = counts
        # This round's splitters supersede those of earlier rounds, which must not yield entries.
        refinement.history[first_suffix_class:, SPLITTER] = NO_SPAN
        refinement.split_classes(tokens, spans, heads[:splitter_count], next_spans, total_size)
    return rows


@kernel_helper
def _write_entry(
    entry: Int32Array, entry_class: int, transition: Record, token_class: Int32Array
) -> None:
    """Write `transition` in the format of a row of `TableArrays.entries`."""
    entry[CLASS], entry[SLOT] = entry_class, transition.target
    entry[COUNT_INCREMENT], entry[RESET_COUNT] = transition.count_increment, transition.reset_count
    entry[SUFFIX_CLASS] = 0 if transition.suffix == NO_SUFFIX else token_class[transition.suffix]


@kernel
def _link_equal_transitions(
    transitions: RecordArray,
    rows: Int32Array,
    selected: Int64Array,
    token_class: Int32Array,
    table: InternTable,
    key: Int32Array,
    heads: Int32Array,
    next_spans: Int32Array,
) -> int:
    """Link the `selected` transitions that are equal and in one row, and return the list count.

    `table` interns the distinct transitions, and `key` is scratch space for one of them.
    """
    list_count = 0
    for index in selected:
        _write_entry(key, rows[index], transitions[index], token_class)
        number = intern_sequence(table, key, True)
        next_spans[index] = heads[number] if number < list_count else NO_SPAN
        heads[number], list_count = index, max(list_count, number + 1)
    return list_count


@kernel
def _list_entries(
    history: Int32Array,
    first_sparse_class: int,
    leaves: Int32Array,
    first_class: int,
    transitions: RecordArray,
    rows: Int32Array,
    token_class: Int32Array,
    cursors: Int32Array,
    entries: Int32Array,
) -> None:
    """Give each class an entry in every row whose splitter created it or one of its ancestors.

    Class `first_class + i` is row `leaves[i]` of `history`, in which the rows from
    `first_sparse_class` on were created by sparse rows. `cursors` has each row's next index in
    `entries`. If `entries` is empty, only `cursors` is advanced.
    """
    for leaf in range(len(leaves)):
        ancestor = leaves[leaf]
        while ancestor >= first_sparse_class:
            span, ancestor = history[ancestor, SPLITTER], history[ancestor, PARENT]
            if span == NO_SPAN:
                continue
            entry = cursors[rows[span]]
            cursors[rows[span]] += 1
            if len(entries):
                _write_entry(entries[entry], first_class + leaf, transitions[span], token_class)
