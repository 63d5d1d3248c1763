"""Lifts a linked byte automaton to a token table.

The stages are the dense rows (`lexemes`, `dense`), the sparse rows (`walk`, `sparse`), the token
classes (`classes`) and the distances (`distances/`).
"""

import numpy as np

from fsmcompile.automata.encoding import FIRST_DIGIT, SYMBOL_COUNT
from fsmcompile.errors import BoundsError, UnsupportedError
from fsmcompile.fragments import fragment
from fsmcompile.fragments.link import LinkedAutomaton
from fsmcompile.tokens.classes import classify_tokens
from fsmcompile.tokens.dense import join_lexemes
from fsmcompile.tokens.distances.tabulation import add_distances
from fsmcompile.tokens.sparse import find_sparse_rows
from fsmcompile.tokens.token_index import IndexRequirements, get_token_index
from fsmruntime.core import layout
from fsmruntime.core.layout import TableArrays
from fsmruntime.metadata import Narrowing
from fsmruntime.vocabulary import Vocabulary


def lift_automaton(
    linked: LinkedAutomaton, vocabulary: Vocabulary, markers: frozenset[str]
) -> tuple[TableArrays, list[Narrowing]]:
    """Return the table of `linked` for `vocabulary`, and the narrowings that lifting introduces.

    Node i of the table is state i of `linked`. A special token whose text is in `markers` is read
    as that text.
    """
    split_bytes = _find_split_bytes(linked)
    reads_token_ids = fragment.has_token_id_edges(linked.edges)
    index = get_token_index(vocabulary, IndexRequirements(split_bytes, markers, reads_token_ids))
    dense = join_lexemes(linked.lexemes, index)
    count_limit, _, fallback, lexeme_state, instruction, _ = linked.states.T

    nodes = np.zeros((len(linked.states), layout.NODE_COLUMNS), np.int32)
    nodes[:, layout.COUNT_LIMIT], nodes[:, layout.INSTRUCTION] = count_limit, instruction
    nodes[:, layout.DENSE_ROW] = dense.dense_row[lexeme_state]
    sources = np.flatnonzero(fallback != fragment.NO_STATE)
    nodes[sources, layout.FALLBACK] = offsets = fallback[sources] - sources
    # A node has all transitions of its fallback, unless it belongs to a name trie over a string's
    # body. In that case the fallback is a later state, and is in a lexeme.
    inherits_all = np.zeros(len(nodes), np.bool_)
    inherits_all[sources] = (offsets < 0) | (lexeme_state[fallback[sources]] == fragment.NO_STATE)

    sparse = find_sparse_rows(linked, index, dense, nodes)
    classes = classify_tokens(index, dense, sparse)
    arrays = TableArrays(
        classes.shared_map,
        classes.class_overrides,
        nodes,
        sparse.targets,
        classes.sparse_offsets,
        classes.entries,
        classes.partitions,
        dense.dense_rows,
        dense.group_steps,
        dense.steps,
        *[nodes[:0]] * 4,  # `add_distances` replaces these.
    )
    if reads_token_ids:
        _check_token_ambiguity(arrays)
    arrays, exceeds_depth, has_disabled_calls = add_distances(
        arrays, linked, dense, classes.override_counts, inherits_all
    )
    has_bounds = arrays.bound_offsets[linked.start] < arrays.bound_offsets[linked.start + 1]
    if nodes[linked.start, layout.MAX_COUNT] < 0 and not has_bounds:
        if exceeds_depth:
            raise BoundsError(
                "every valid output nests deeper than max_depth", remedy="raise max_depth"
            )
        raise _make_missing_bytes_error(linked, vocabulary)

    narrowings = []
    if missing := bytes(sorted(split_bytes - index.single_bytes)):
        detail = f"no token is one of {missing!r} alone, so some outputs may be out of reach"
        narrowings.append(Narrowing("vocabulary", "", detail))
    if has_disabled_calls:
        detail = "a value is left out where some of its branches could not be followed by the rest"
        narrowings.append(Narrowing("branches", "", detail))
    return arrays, narrowings


def _find_split_bytes(linked: LinkedAutomaton) -> frozenset[int]:
    """Return the bytes that can immediately precede an instruction."""
    if len(linked.instructions) == 1:
        return frozenset()
    is_instruction = np.append(linked.states[:, fragment.INSTRUCTION] != 0, False)
    reads_symbol = ~is_instruction[:-1].repeat(np.diff(linked.edge_offsets))
    low, high = linked.edges[is_instruction[linked.edges[:, fragment.TARGET]] & reads_symbol, :2].T
    keys = np.unique((low * SYMBOL_COUNT + high)[low < FIRST_DIGIT]).tolist()
    ranges = (divmod(key, SYMBOL_COUNT) for key in keys)
    return frozenset(byte for low, high in ranges for byte in range(low, high + 1))


def _check_token_ambiguity(arrays: TableArrays) -> None:
    """Raise `UnsupportedError` if some node reads a token both by its id and as text.

    A node with an earlier fallback is in a number, and also reads the tokens of that fallback.
    """
    nodes = arrays.nodes
    row_classes = np.split(arrays.entries[:, layout.CLASS], arrays.sparse_offsets[1:])
    owners = nodes[np.arange(len(nodes)) + np.minimum(nodes[:, layout.FALLBACK], 0)]
    number_rows = np.where(nodes[:, layout.FALLBACK] < 0, nodes[:, layout.SPARSE_ROW], -1)
    rows = np.column_stack((number_rows, owners[:, [layout.SPARSE_ROW, layout.DENSE_ROW]]))
    for number_row, sparse_row, dense_row in np.unique(rows, axis=0).tolist():
        classes = row_classes[sparse_row]
        if number_row >= 0:
            classes = np.sort(np.append(row_classes[number_row], classes))
        ambiguous = classes[1:][classes[1:] == classes[:-1]]
        if dense_row >= 0 and not len(ambiguous):
            partition, offset = arrays.dense_rows[dense_row]
            steps = arrays.group_steps[offset + arrays.partitions[partition, classes]]
            ambiguous = classes[steps != 0]
        if len(ambiguous):
            token = np.flatnonzero(arrays.token_class == ambiguous[0])[0]
            raise UnsupportedError(
                f"it is ambiguous whether token {token} is a named token or a part of the text",
                remedy="exclude its text from the other alternatives, or match it as text",
            )


def _make_missing_bytes_error(linked: LinkedAutomaton, vocabulary: Vocabulary) -> BoundsError:
    """Return an error that lists the bytes that `linked` reads and that no token contains."""
    low, high = linked.edges[:, fragment.LOW], linked.edges[:, fragment.HIGH]
    missing = bytes(
        byte
        for byte in np.setdiff1d(np.arange(0x21, 0x100), vocabulary.data).tolist()
        if np.any((low == byte) & (high == byte))
    )
    detail = f": no token contains any of {missing[:16]!r}" if missing else ""
    return BoundsError(
        f"{vocabulary.name or 'the vocabulary'} cannot spell any valid output{detail}",
        remedy="use a tokenizer that covers every byte",
    )
