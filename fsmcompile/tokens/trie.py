"""Tries of tokens and of token suffixes, in level order.

Nodes are numbered breadth first, siblings are sorted by symbol, and tokens are listed in node
order. So the children of a range of nodes form a range, and so do its tokens. For example, a token
walk processes all three-digit numbers in one step.
"""

from typing import Final, NamedTuple

import numpy as np

from fsmcompile.automata.dfa import Int32Array
from fsmcompile.automata.encoding import SYMBOL_COUNT
from fsmcompile.fragments.records import RecordArray, make_record_type, view_as_records
from fsmruntime.jit.decorators import kernel

# Rows of `TokenTrie.nodes`. A node's children and tokens end where those of the next node start.
SYMBOL: Final = 0
CHILDREN: Final = 1  # the node's first child
TOKENS: Final = 2  # the index in `tokens` of the first token that ends at the node
WALKED_ROWS: Final = 3  # a token walk reads only the rows before this one
PARENT: Final = 3
DEPTH: Final = 4
SUBTREE: Final = 5  # with SUBTREE_END, the range in `sorted_tokens` of the subtree's tokens
SUBTREE_END: Final = 6

# A token, and the range of `symbols` that remains to be inserted for it.
_SPAN = make_record_type(np.int32, "token", "start", "end")


class TokenTrie(NamedTuple):
    """A forest of tries."""

    nodes: Int32Array  # [7, nodes + 1]; the roots come first, and the last column is a sentinel
    tokens: Int32Array  # in node order
    sorted_tokens: Int32Array  # the same tokens, sorted by root and then lexicographically


def build_trie(symbols: Int32Array, spans: Int32Array, root_offsets: Int32Array) -> TokenTrie:
    """Build a forest in which root r holds `spans[root_offsets[r]:root_offsets[r + 1]]`.

    A row of `spans` is a token, and the start and end in `symbols` of its key.
    """
    root_count, records = len(root_offsets) - 1, view_as_records(spans.copy(), _SPAN)
    max_nodes = root_count + 1 + (records["end"] - records["start"]).sum()
    nodes = np.zeros((max_nodes, SUBTREE_END + 1), np.int32)
    nodes[:root_count, SUBTREE] = root_offsets[:-1]
    nodes[:root_count, SUBTREE_END] = root_offsets[1:]
    tokens, buckets = np.empty(len(records), np.int32), np.zeros(SYMBOL_COUNT + 1, np.int32)
    node_count = _insert_spans(
        symbols, records, root_count, nodes, tokens, np.empty_like(records), buckets
    )
    return TokenTrie(nodes[: node_count + 1].T.copy(), tokens, records["token"].copy())


@kernel
def _insert_spans(
    symbols: Int32Array,
    spans: RecordArray,
    node_count: int,
    nodes: Int32Array,
    tokens: Int32Array,
    unsorted: RecordArray,
    buckets: Int32Array,
) -> int:
    """Build the trie by a most-significant-digit radix sort of `spans`, and return the node count.

    `node_count` is initially the number of roots. Each node sorts its spans by their next symbol,
    and each nonempty bucket becomes a child. Bucket 0 holds the spans that have ended, and bucket
    s + 1 those whose next symbol is s. `buckets` starts zeroed, and holds first the sizes and then
    the write positions. Here `nodes` has one row per node, so its unused end is never accessed.
    """
    node, token_count = 0, 0
    while node < node_count:
        nodes[node, CHILDREN], nodes[node, TOKENS] = node_count, token_count
        start, end = nodes[node, SUBTREE], nodes[node, SUBTREE_END]
        min_bucket, max_bucket = SYMBOL_COUNT, 0
        for index in range(start, end):
            span = unsorted[index] = spans[index]
            bucket = symbols[span.start] + 1 if span.start < span.end else 0
            buckets[bucket] += 1
            if bucket:
                min_bucket, max_bucket = min(min_bucket, bucket), max(max_bucket, bucket)
            else:
                tokens[token_count] = span.token
                token_count += 1

        cursor, buckets[0] = start + buckets[0], start
        for bucket in range(min_bucket, max_bucket + 1):
            if buckets[bucket]:
                nodes[node_count, SYMBOL], nodes[node_count, SUBTREE] = bucket - 1, cursor
                nodes[node_count, PARENT], nodes[node_count, DEPTH] = node, nodes[node, DEPTH] + 1
                cursor, buckets[bucket] = cursor + buckets[bucket], cursor
                nodes[node_count, SUBTREE_END] = cursor
                node_count += 1

        for index in range(start, end):
            span = unsorted[index]
            bucket = symbols[span.start] + 1 if span.start < span.end else 0
            advanced = spans[buckets[bucket]]
            advanced.token, advanced.start, advanced.end = span.token, span.start + 1, span.end
            buckets[bucket] += 1
        buckets[0] = 0
        for child in range(nodes[node, CHILDREN], node_count):
            buckets[nodes[child, SYMBOL] + 1] = 0
        node += 1
    nodes[node_count, CHILDREN], nodes[node_count, TOKENS] = node_count, token_count
    return node_count
