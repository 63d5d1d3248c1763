"""Partition refinement of tokens, in time linear in the total size of the splitting sets.

The inputs are an initial partition and a sequence of token sets, the *splitters*. The output is
the coarsest refinement of the partition in which every splitter is a union of classes.

A splitter moves its members of each class to a new class, which records the old class as its
parent. Invariant: a token is in a splitter exactly if that splitter created the token's class or
one of its ancestors. So the splitters that contain a class can be listed without its tokens.
"""

from typing import Final

import numpy as np

from fsmcompile.automata.dfa import Int32Array
from fsmruntime.jit.decorators import kernel

# Columns of `PartitionRefinement.history`.
PARENT: Final = 0
SPLITTER: Final = 1  # the first span of the splitter that created the class
_LAST_CHILD: Final = 2  # the last class that was split off this one; initially the class itself
NO_SPAN: Final = -1

# The first columns of `spans`: a range of indices in `tokens`.
START: Final = 0
END: Final = 1


class PartitionRefinement:
    """A partition of tokens that is being refined.

    Attributes:
        token_class: each token's current class.
        history: [classes, 3]; every class created so far, most of which have become empty.
    """

    def __init__(self, token_class: Int32Array, class_count: int) -> None:
        """Start from a copy of `token_class`, which has `class_count` classes."""
        self.token_class, self.history = token_class.copy(), np.zeros((class_count, 3), np.int32)
        self._initial_count = class_count
        self._moved_tokens = [self.token_class[:0]]

    def split_classes(
        self,
        tokens: Int32Array,
        spans: Int32Array,
        heads: Int32Array,
        next_spans: Int32Array,
        total_size: int,
    ) -> None:
        """Refine the partition by splitters that have `total_size` tokens in total.

        A splitter is a linked list of `spans`, each a range in `tokens`. The list starts at an
        element of `heads`, and follows `next_spans` until NO_SPAN.
        """
        class_count = len(self.history)
        history = np.empty((class_count + total_size, 3), np.int32)
        history[:class_count] = self.history
        moved_tokens = np.empty(total_size, np.int32)
        class_count, moved_count = _split_classes(
            self.token_class, history, class_count, self._initial_count,
            tokens, spans, heads, next_spans, moved_tokens,
        )  # fmt: skip
        self.history = history[:class_count]
        self._moved_tokens.append(moved_tokens[:moved_count])

    def get_moved_tokens(self) -> Int32Array:
        """Return the tokens that have left their initial classes, in ascending order."""
        return np.sort(np.concatenate(self._moved_tokens))

    def renumber_classes(
        self, tokens: Int32Array, first_number: int
    ) -> tuple[Int32Array, Int32Array]:
        """Number the classes of `tokens` from `first_number`, in order of first occurrence.

        This ends the refinement. Return each renumbered class's first token and row in `history`.
        """
        numbers = np.zeros(len(self.history), np.int32)
        representatives, history_rows = np.empty_like(numbers), np.empty_like(numbers)
        count = _renumber_classes(
            self.token_class, tokens, first_number, numbers, representatives, history_rows
        )
        return representatives[:count], history_rows[:count]


@kernel
def _split_classes(
    token_class: Int32Array,
    history: Int32Array,
    class_count: int,
    initial_count: int,
    tokens: Int32Array,
    spans: Int32Array,
    heads: Int32Array,
    next_spans: Int32Array,
    moved_tokens: Int32Array,
) -> tuple[int, int]:
    """Apply the splitters, and return the new `class_count` and the number of `moved_tokens`.

    `moved_tokens` receives the tokens that leave a class below `initial_count`.
    """
    moved_count = 0
    for head in heads:
        first_new_class, span = class_count, head
        while span != NO_SPAN:
            for index in range(spans[span, START], spans[span, END]):
                token = np.uint32(tokens[np.uint64(index)])
                old_class = np.uint32(token_class[token])
                if history[old_class, _LAST_CHILD] < first_new_class:
                    history[class_count, PARENT], history[class_count, SPLITTER] = old_class, head
                    history[old_class, _LAST_CHILD] = class_count
                    history[class_count, _LAST_CHILD] = class_count
                    class_count += 1
                token_class[token] = history[old_class, _LAST_CHILD]
                if old_class < initial_count:
                    moved_tokens[moved_count] = token
                    moved_count += 1
            span = next_spans[span]
    return class_count, moved_count


@kernel
def _renumber_classes(
    token_class: Int32Array,
    tokens: Int32Array,
    first_number: int,
    numbers: Int32Array,
    representatives: Int32Array,
    history_rows: Int32Array,
) -> int:
    """Return the number of classes of `tokens`. `numbers` is zeroed and maps old classes to new."""
    count = 0
    for token in tokens:
        old_class = np.uint32(token_class[token])
        if numbers[old_class] == 0:
            numbers[old_class] = first_number + count
            representatives[count], history_rows[count] = token, old_class
            count += 1
        token_class[token] = numbers[old_class]
    return count
