"""Deterministic automata over integer symbols: code points and tokens, or bytes.

State 0 is the start state. There is no dead state: a symbol without an edge is rejected. Every
array is C-contiguous int32, so that each kernel is compiled once.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fsmruntime.jit.decorators import kernel, kernel_helper

Int32Array = NDArray[np.int32]
BoolArray = NDArray[np.bool_]
Edge = tuple[int, int, int]

# The fields of an `Edge`, and the columns of an array of edges.
LOW, HIGH, TARGET = range(3)
EDGE_WIDTH = 3

MAX_CODE_POINT = 0x10FFFF
# An edge may match a token by its id instead of its text. Such a *named token* with id t is the
# symbol FIRST_TOKEN + t.
FIRST_TOKEN = MAX_TOKENS = 1 << 21


@dataclass(frozen=True, eq=False)
class Dfa:
    """An immutable automaton in compressed sparse row form, compared and hashed by identity.

    Attributes:
        edge_offsets: [states + 1]; state s has the edges `edge_offsets[s]:edge_offsets[s + 1]`.
        edges: [edges, EDGE_WIDTH]; the symbols from LOW to HIGH, inclusive, lead to the state
            TARGET. The ranges of one state are disjoint and ascending.
        labels: [states]; 0 for a rejecting state. Any other value accepts, and identifies what
            was matched.
    """

    edge_offsets: Int32Array
    edges: Int32Array
    labels: Int32Array

    @classmethod
    def from_lists(cls, rows: Iterable[Iterable[Edge]], labels: Sequence[int]) -> "Dfa":
        """Build a DFA from each state's edges, in any order, and each state's label."""
        sorted_rows = [sorted(row) for row in rows]
        edge_offsets = np.fromiter(accumulate(map(len, sorted_rows), initial=0), np.int32)
        edges = np.fromiter(chain.from_iterable(chain.from_iterable(sorted_rows)), np.int32)
        return cls(edge_offsets, edges.reshape(-1, EDGE_WIDTH), np.array(labels, np.int32))

    @classmethod
    def from_edges(cls, sources: Int32Array, edges: Int32Array, labels: Int32Array) -> "Dfa":
        """Build a DFA from `edges` and their source states. A state's edges keep their order."""
        edge_offsets = np.zeros(len(labels) + 1, np.int32)
        edge_offsets[1:] = np.bincount(sources, minlength=len(labels)).cumsum()
        return cls(edge_offsets, edges.take(sources.argsort(kind="stable"), axis=0), labels)

    def __len__(self) -> int:
        return len(self.labels)

    def list_edges(self, state: int) -> list[Edge]:
        """Return the edges of `state`, in ascending order."""
        begin, end = self.edge_offsets[state], self.edge_offsets[state + 1]
        edges: list[Edge] = self.edges[begin:end].tolist()
        return edges

    def compute_edge_sources(self) -> Int32Array:
        """Return the source state of each edge."""
        return np.arange(len(self), dtype=np.int32).repeat(
            self.edge_offsets[1:] - self.edge_offsets[:-1]
        )

    def replace_labels(self, labels: ArrayLike) -> "Dfa":
        """Return a DFA with the same edges and with `labels`, one for each state."""
        return Dfa(self.edge_offsets, self.edges, np.array(labels, np.int32))

    def match_text(self, text: str) -> int:
        """Return the label that the code points of `text` reach, or 0 if `text` is rejected."""
        symbols = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.int32)
        return _match_symbols(self.edge_offsets, self.edges, self.labels, symbols)


@kernel_helper
def find_edge(
    edge_offsets: Int32Array, edges: Int32Array, state: np.int32, symbol: np.int32
) -> int:
    """Return the first edge of `state` whose HIGH is at least `symbol`, by binary search.

    Returns `edge_offsets[state + 1]` if there is none.
    """
    begin, end = edge_offsets[state], edge_offsets[state + 1]
    while begin < end:
        middle = (begin + end) >> 1
        if edges[middle, HIGH] < symbol:
            begin = middle + 1
        else:
            end = middle
    return int(begin)


@kernel
def _match_symbols(
    edge_offsets: Int32Array, edges: Int32Array, labels: Int32Array, symbols: Int32Array
) -> int:
    """Return the label that `symbols` reach from state 0, or 0 if an edge is missing."""
    state = np.int32(0)
    for index in range(len(symbols)):
        edge = find_edge(edge_offsets, edges, state, symbols[index])
        if edge == edge_offsets[state + 1] or symbols[index] < edges[edge, LOW]:
            return 0
        state = edges[edge, TARGET]
    return int(labels[state])
