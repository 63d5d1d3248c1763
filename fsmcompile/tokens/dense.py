"""Concatenates the lifted lexemes of one automaton into its dense rows."""

from typing import Final, NamedTuple

import numpy as np

from fsmcompile.automata.dfa import Int32Array
from fsmcompile.fragments.fragment import Lexeme
from fsmcompile.tokens.lexemes import EXIT_ROOT, USE_STEP, LiftedLexeme, lift_lexeme
from fsmcompile.tokens.token_index import TokenIndex
from fsmcompile.tokens.trie import CHILDREN, TOKENS, WALKED_ROWS
from fsmcompile.work import cache_with_work

# Columns of `DenseRows.dense_rows`.
ROW_PARTITION: Final = 0  # the index of the row's lexeme in `lexemes`
ROW_OFFSET: Final = 1  # the start of the row in `group_steps`


class DenseRows(NamedTuple):
    """The concatenated fields of several `LiftedLexeme`s, with offsets instead of counts."""

    lexemes: list[LiftedLexeme]  # those with a wide state; each defines one partition
    dense_row: Int32Array  # [all lexeme states + 1]; the last, for the index NO_STATE, is -1
    dense_rows: Int32Array  # [dense rows, 2]
    group_steps: Int32Array  # flattened; an index into `steps`, or 0
    steps: Int32Array  # row 0 is unused
    use_offsets: Int32Array  # [dense rows + 1]
    uses: Int32Array
    exit_offsets: Int32Array  # [all lexeme states + 1]
    exits: Int32Array
    exit_trie: Int32Array  # [WALKED_ROWS, nodes]
    tokens: Int32Array  # those of the index's trie, and then those of the exit trie


@cache_with_work(maxsize=16)
def join_lexemes(lexemes: tuple[Lexeme, ...], index: TokenIndex) -> DenseRows:
    """Lift each of `lexemes` to the tokens of `index`, and concatenate the results."""
    lifted_lexemes: list[LiftedLexeme] = []
    zero = np.zeros(1, np.int32)
    dense_row, group_steps, use_counts, exit_counts = [], [zero[:0]], [zero], [zero]
    dense_rows: list[tuple[int, int]] = []
    steps, uses = [np.zeros((1, 2), np.int32)], [np.zeros((0, 2), np.int32)]
    exits = [np.zeros((0, 3), np.int32)]
    nodes, tokens = [np.zeros((WALKED_ROWS, 0), np.int32)], [index.trie.tokens]
    step_count, element_count, node_count, token_count = 0, 0, 0, len(index.trie.tokens)
    for lexeme in lexemes:
        lifted = lift_lexeme(lexeme, index)
        if lifted is None:
            dense_row.append(np.full(len(lexeme), -1, np.int32))
            exit_counts.append(np.zeros(len(lexeme), np.int32))
            continue
        dense_row.append(np.where(lifted.dense_row < 0, -1, lifted.dense_row + len(dense_rows)))
        row_offsets = range(
            element_count, element_count + lifted.group_steps.size, lifted.group_steps.shape[1]
        )
        dense_rows += ((len(lifted_lexemes), offset) for offset in row_offsets)
        group_steps.append(np.where(lifted.group_steps, lifted.group_steps + step_count, 0).ravel())
        steps.append(lifted.steps)
        use_counts.append(lifted.use_counts)
        uses.append(_shift_column(lifted.uses, USE_STEP, step_count))
        exit_counts.append(lifted.exit_counts)
        exits.append(_shift_column(lifted.exits, EXIT_ROOT, node_count))
        nodes.append(lifted.exit_trie.nodes[:WALKED_ROWS].copy())
        nodes[-1][CHILDREN] += node_count
        nodes[-1][TOKENS] += token_count
        tokens.append(lifted.exit_trie.tokens)

        lifted_lexemes.append(lifted)
        step_count += len(lifted.steps)
        element_count += lifted.group_steps.size
        node_count += lifted.exit_trie.nodes.shape[1]
        token_count += len(lifted.exit_trie.tokens)
    return DenseRows(
        lifted_lexemes,
        np.concatenate([*dense_row, zero - 1]),
        np.array(dense_rows, np.int32).reshape(-1, 2),
        np.concatenate(group_steps),
        np.concatenate(steps),
        np.concatenate(use_counts).cumsum(dtype=np.int32),
        np.concatenate(uses),
        np.concatenate(exit_counts).cumsum(dtype=np.int32),
        np.concatenate(exits),
        np.concatenate(nodes, axis=1),
        np.concatenate(tokens),
    )


def _shift_column(rows: Int32Array, column: int, offset: int) -> Int32Array:
    """Return a copy of `rows` with `offset` added to `column`."""
    shifted = rows.copy()
    shifted[:, column] += offset
    return shifted
