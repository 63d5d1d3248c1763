"""Lifts a lexeme, such as a string's body, to tokens once for all of its copies.

A state is *wide* if it reads many tokens. One pass over the token trie computes each prefix's
*transition function*, which maps every wide state to the state and the count increment after that
prefix. Tokens with equal functions form a *group*, and a wide state's dense row has one element per
group. A token that leaves the lexeme is inserted into an *exit trie*, keyed by its bytes from the
exit on, and each copy of the lexeme walks that trie separately.
"""

from dataclasses import dataclass
from typing import Final

import numpy as np

from fsmcompile.automata.dfa import BoolArray, Int32Array
from fsmcompile.automata.encoding import SYMBOL_COUNT
from fsmcompile.automata.interning import (
    FULL,
    InternTable,
    get_interned_sequences,
    intern_sequence,
    make_intern_table,
)
from fsmcompile.fragments.flatten import find_edge
from fsmcompile.fragments.fragment import (
    ACTION,
    HIGH,
    INCREMENT_COUNTER,
    KEEP_COUNTER,
    LOW,
    NO_STATE,
    ONCE_PER_TOKEN,
    TARGET,
    Lexeme,
    make_default_states,
)
from fsmcompile.tokens.markers import find_states_reading
from fsmcompile.tokens.scratch import get_scratch_array
from fsmcompile.tokens.token_index import SPAN_START, TokenIndex
from fsmcompile.tokens.trie import (
    DEPTH,
    PARENT,
    SUBTREE,
    SUBTREE_END,
    SYMBOL,
    TokenTrie,
    build_trie,
)
from fsmcompile.tokens.walk import (
    ALL_EDGES,
    SuffixTable,
    WalkBuffers,
    WalkGraph,
    allocate_walk_buffers,
    charge_walks,
    get_max_steps,
    walk_tokens,
)
from fsmcompile.work import cache_with_work, charge_work, get_remaining_work, make_limit_error
from fsmruntime.core.layout import MAX_RUN_LENGTH
from fsmruntime.jit.buffers import generate_capacities
from fsmruntime.jit.decorators import kernel

# A state is wide if its walk visits more trie nodes than this.
_MAX_NARROW_NODES = 2048
# If a lexeme has at most this many states and one is wide, all are treated as wide. Then no copy of
# a string needs walks from the states inside an escape or a multi-byte character.
_MAX_SMALL_LEXEME_STATES = 32
_MAX_FUNCTION_ELEMENTS = 1 << 26
_TRIE_NODE_WORK, _EXTENSION_WORK, _ELEMENT_WORK, _LIVE_STEP_WORK = 25, 5, 30, 200

# Columns of `steps`. A step is a transition that stays in the lexeme and in its run.
STEP_TARGET: Final = 0  # relative to the source state
STEP_INCREMENT: Final = 1
# Columns of `uses`. A use is the occurrence of a step in a dense row.
USE_STEP: Final = 0  # 1 + an index into `steps`
USE_TOKEN_COUNT: Final = 1  # the number of tokens, excluding suffixes, that take the step
# Columns of `exits`. An exit describes the tokens that have equal functions up to their exit.
EXIT_ROOT: Final = 0  # their root in the exit trie
EXIT_STATE: Final = 1  # the state that reads the exit symbol, relative to the source state
EXIT_INCREMENT: Final = 2  # the count increment before the exit symbol
# The value of a transition function at one wide state.
_TARGET, _INCREMENT = range(2)
# Columns of an *exit node*: a trie node of depth 2 or more on whose symbol some state ends its run.
_PARENT_FUNCTION, _NODE = range(2)


@dataclass(frozen=True, eq=False)
class LiftedLexeme:
    """The dense rows and exits of a lexeme's wide states, for one token index."""

    token_group: Int32Array  # [tokens]; group 0 holds the tokens that no wide state reads
    grouped_tokens: Int32Array  # the tokens of groups 1 and higher, sorted by group
    group_spans: Int32Array  # [groups - 1, 2]; the range of each group in `grouped_tokens`
    dense_row: Int32Array  # [lexeme states]; -1 unless the state is wide
    group_steps: Int32Array  # [dense rows, groups]; 1 + an index into `steps`, or 0
    steps: Int32Array  # [steps, 2]
    use_counts: Int32Array  # [dense rows]; the number of `uses` of each row
    uses: Int32Array  # [uses, 2]; sorted by dense row
    exit_counts: Int32Array  # [lexeme states]; the number of `exits` of each state
    exits: Int32Array  # [exits, 3]; sorted by state
    exit_trie: TokenTrie


@cache_with_work(maxsize=64)
def lift_lexeme(lexeme: Lexeme, index: TokenIndex) -> LiftedLexeme | None:
    """Lift `lexeme` to the tokens of `index`. Return None if it has no wide state."""
    states = make_default_states(len(lexeme), MAX_RUN_LENGTH).astype(np.int32)
    graph = WalkGraph(
        lexeme.edge_offsets, lexeme.edges, states, np.arange(len(lexeme), dtype=np.int32)
    )
    suffixes = SuffixTable(index.trie.tokens, index.spans, index.suffix_ids, np.zeros(0, np.bool_))
    is_wide, buffers = np.zeros(len(lexeme), np.bool_), allocate_walk_buffers(index)
    _find_wide_states(graph, index.trie.nodes, suffixes, buffers, is_wide, get_max_steps())
    charge_walks(buffers)
    # Only a dense row can exclude a special token whose text the lexeme reads.
    excluded_markers = [
        marker
        for marker in index.markers
        if lexeme.markers is not None and marker not in lexeme.markers
    ]
    for marker in excluded_markers:
        all_states = np.ones(len(lexeme), np.bool_)
        is_wide |= find_states_reading(
            lexeme.edge_offsets, lexeme.edges, marker.encode(), all_states
        )
    wide_states = np.flatnonzero(is_wide).astype(np.int32)
    if not len(wide_states):
        return None

    functions, node_functions, exit_nodes = _compute_prefix_functions(lexeme, wide_states, index)
    token_group, sizes = node_functions.take(index.token_nodes), np.zeros(len(functions), np.int32)
    token_group[[index.markers[marker] for marker in excluded_markers]] = 0
    _count_keys(token_group, sizes)
    sizes[0] = 1  # Function 0 always becomes group 0.
    used = sizes.nonzero()[0]
    group_ends = np.cumsum(sizes[used], dtype=np.int32) - 1
    grouped_tokens = np.empty(group_ends[-1], np.int32)
    function_groups = np.cumsum(sizes > 0, dtype=np.int32) - 1
    _group_tokens(token_group, function_groups, np.roll(group_ends, 1), grouped_tokens)

    live_count = np.count_nonzero(functions[..., _TARGET] != NO_STATE)
    charge_work(_ELEMENT_WORK * functions.size + _LIVE_STEP_WORK * int(live_count))
    steps, rows = _intern_steps(
        functions[used].transpose(1, 0, 2), wide_states, index.max_token_length
    )
    row_numbers: dict[bytes, int] = {}
    dense_row = np.full(len(lexeme), -1, np.int32)
    dense_row[wide_states] = [
        row_numbers.setdefault(row.tobytes(), len(row_numbers)) for row in rows
    ]
    group_steps = np.frombuffer(b"".join(row_numbers), np.int32).reshape(len(row_numbers), -1)
    token_counts = sizes[used] - np.bincount(token_group[index.token_count :], minlength=len(used))
    use_counts, uses = _count_step_uses(group_steps, token_counts, len(steps))

    return LiftedLexeme(
        token_group,
        grouped_tokens,
        np.column_stack((group_ends[:-1], group_ends[1:])),
        dense_row,
        group_steps,
        steps,
        use_counts,
        uses,
        *_build_exits(lexeme, wide_states, functions, exit_nodes, index),
    )


def _compute_prefix_functions(
    lexeme: Lexeme, wide_states: Int32Array, index: TokenIndex
) -> tuple[Int32Array, Int32Array, Int32Array]:
    """Return the distinct transition functions, each trie node's function, and the exit nodes.

    The functions have the shape [functions, wide states, 2]. Function 0 maps every state to
    NO_STATE, and is also the last element of the second array, for the node index -1.
    """
    boundaries = np.zeros(SYMBOL_COUNT + 1, np.int32)
    boundaries[lexeme.edges[:, LOW]] = boundaries[lexeme.edges[:, HIGH] + 1] = 1
    symbol_class = np.cumsum(boundaries, dtype=np.int32)
    node_count = index.trie.nodes.shape[1] - 1
    node_functions = get_scratch_array("functions", node_count + 1)
    exit_nodes = get_scratch_array("exit_nodes", node_count, 2)
    node_functions[-1] = 0
    width = 2 * len(wide_states)
    for capacity in generate_capacities(2048 * width, _MAX_FUNCTION_ELEMENTS):
        max_functions = min(capacity // width, node_count) + 2
        table = make_intern_table(max_functions, max_functions * width)
        memo = np.zeros((max_functions, symbol_class[-1] + 1), np.int32)
        max_extensions = get_remaining_work() // (_EXTENSION_WORK * width) + 1
        exit_count, extension_count = _propagate_functions(
            lexeme.edge_offsets, lexeme.edges, lexeme.count_limit, wide_states, symbol_class,
            index.trie.nodes, table, memo, node_functions, exit_nodes,
            np.zeros(width, np.int32), max_extensions,
        )  # fmt: skip
        charge_work(_TRIE_NODE_WORK * node_count + _EXTENSION_WORK * width * extension_count)
        if exit_count != FULL:
            functions = get_interned_sequences(table)[1].reshape(-1, len(wide_states), 2)
            return functions, node_functions, exit_nodes[:exit_count]
    raise make_limit_error(
        f"has {len(wide_states):,} states that each read most of the vocabulary, and together "
        f"distinguish more than {max_functions:,} groups of token prefixes"
    )


def _intern_steps(
    transitions: Int32Array, wide_states: Int32Array, max_increment: int
) -> tuple[Int32Array, Int32Array]:
    """Return the distinct steps of `transitions`, and each wide state's row of `group_steps`.

    `transitions` has the function values, in the shape [wide states, groups, 2].
    """
    is_live = transitions[..., _TARGET] != NO_STATE
    relative_targets = (transitions[..., _TARGET] - wide_states[:, None]).astype(np.int64)
    keys = relative_targets * (max_increment + 1) + transitions[..., _INCREMENT]
    distinct, inverse = np.unique(keys[is_live], return_inverse=True)
    rows = np.zeros(is_live.shape, np.int32)
    rows[is_live] = inverse + 1
    return np.column_stack(np.divmod(distinct, max_increment + 1)).astype(np.int32), rows


def _count_step_uses(
    group_steps: Int32Array, group_sizes: np.ndarray, step_count: int
) -> tuple[Int32Array, Int32Array]:
    """Return `use_counts` and `uses` of `LiftedLexeme`."""
    row, group = np.nonzero(group_steps)
    keys, inverse = np.unique(row * (step_count + 1) + group_steps[row, group], return_inverse=True)
    row, step = np.divmod(keys, step_count + 1)
    uses = np.column_stack((step, np.bincount(inverse, group_sizes[group])))
    return np.bincount(row, minlength=len(group_steps)).astype(np.int32), uses.astype(np.int32)


def _build_exits(
    lexeme: Lexeme,
    wide_states: Int32Array,
    functions: Int32Array,
    exit_nodes: Int32Array,
    index: TokenIndex,
) -> tuple[Int32Array, Int32Array, TokenTrie]:
    """Return `exit_counts`, `exits` and `exit_trie` of `LiftedLexeme`.

    The trie has one root for each function that precedes one of `exit_nodes`.
    """
    function, node = exit_nodes[np.argsort(exit_nodes[:, _PARENT_FUNCTION], kind="stable")].T
    starts, prefix_lengths = index.trie.nodes[SUBTREE, node], index.trie.nodes[DEPTH, node] - 1
    counts = index.trie.nodes[SUBTREE_END, node] - starts
    offsets = np.concatenate(([0], np.cumsum(counts)))
    tokens = index.trie.sorted_tokens[
        np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])
    ]
    spans = index.spans[tokens]
    spans[:, SPAN_START] += np.repeat(prefix_lengths, counts)
    keys = np.column_stack((tokens, spans))
    root_functions, first_nodes = np.unique(function, return_index=True)
    root_offsets = np.append(offsets[first_nodes], offsets[-1]).astype(np.int32)

    exit_edge_sums = np.concatenate(([0], np.cumsum(lexeme.edges[:, ACTION] & KEEP_COUNTER == 0)))
    # The appended element is for the index NO_STATE.
    can_exit = np.append(np.diff(exit_edge_sums[lexeme.edge_offsets]) > 0, False)
    transitions = functions[root_functions].transpose(1, 0, 2)
    state, root = np.nonzero(can_exit[transitions[..., _TARGET]])
    exits = np.column_stack((root, transitions[state, root])).astype(np.int32)
    exits[:, EXIT_STATE] -= wide_states[state]
    exit_counts = np.bincount(wide_states[state], minlength=len(lexeme)).astype(np.int32)
    return exit_counts, exits, build_trie(index.symbols, keys, root_offsets)


@kernel
def _count_keys(keys: Int32Array, counts: Int32Array) -> None:
    """Add the histogram of `keys` to `counts`. `np.bincount` would first copy them to int64."""
    for key in keys:
        counts[np.uint32(key)] += 1


@kernel
def _group_tokens(
    token_group: Int32Array,
    function_groups: Int32Array,
    cursors: Int32Array,
    grouped_tokens: Int32Array,
) -> None:
    """Replace each function in `token_group` by its group, and counting-sort the tokens by group.

    `cursors` has the start of each group in `grouped_tokens`. Group 0 is omitted.
    """
    for token in range(len(token_group)):
        token_group[token] = group = np.uint32(function_groups[np.uint32(token_group[token])])
        if group:
            grouped_tokens[np.uint32(cursors[group])] = token
            cursors[group] += 1


@kernel
def _find_wide_states(
    graph: WalkGraph,
    nodes: Int32Array,
    suffixes: SuffixTable,
    buffers: WalkBuffers,
    is_wide: BoolArray,
    max_steps: int,
) -> None:
    """Set `is_wide` for the states that read many tokens, or have a self-loop within their run."""
    edge_offsets, edges, states, _ = graph
    for state in range(len(states)):
        if buffers.step_count[0] > max_steps:
            return
        for edge in range(edge_offsets[state], edge_offsets[state + 1]):
            if edges[edge, TARGET] == state and edges[edge, ACTION] & KEEP_COUNTER:
                is_wide[state] = True
        if not is_wide[state]:
            transition_count = walk_tokens(
                graph, nodes, suffixes, buffers, 0, state, 0, ALL_EDGES, 0, _MAX_NARROW_NODES
            )
            is_wide[state] = transition_count < 0
        if is_wide[state] and len(states) <= _MAX_SMALL_LEXEME_STATES:
            for other in range(len(states)):
                is_wide[other] = True


@kernel
def _propagate_functions(
    edge_offsets: Int32Array,
    edges: Int32Array,
    count_limit: int,
    wide_states: Int32Array,
    symbol_class: Int32Array,
    nodes: Int32Array,
    table: InternTable,
    memo: Int32Array,
    node_functions: Int32Array,
    exit_nodes: Int32Array,
    extended: Int32Array,
    max_extensions: int,
) -> tuple[int, int]:
    """Fill `node_functions` and `exit_nodes`, from function 1, the identity, at the trie's root.

    An *extension* composes a function with one symbol, and interns the result in `table`. `memo`
    caches it by function and symbol class, as 2 * (1 + the result), plus 1 if some state ends its
    run on the symbol. `extended` is a zeroed scratch array of the size of a function.

    Return the number of exit nodes and of extensions. The first is FULL if `table` is full or
    `max_extensions` is reached.
    """
    _, offsets, values = table
    for is_identity in range(2):
        for index in range(len(wide_states)):
            extended[2 * index + _TARGET] = wide_states[index] if is_identity else NO_STATE
        intern_sequence(table, extended, True)
    node_functions[0], exit_count, extension_count = 1, 0, 0
    for node in range(1, len(node_functions) - 1):
        parent, symbol = np.uint32(nodes[PARENT, node]), nodes[SYMBOL, node]
        function = np.uint32(node_functions[parent])
        column = np.uint32(symbol_class[np.uint32(symbol)])
        result = memo[function, column]
        if result == 0:
            for index in range(0, len(extended), 2):
                state = values[offsets[function] + index + _TARGET]
                edge = -1 if state < 0 else find_edge(edge_offsets, edges, state, symbol)
                extended[index + _TARGET], extended[index + _INCREMENT] = NO_STATE, 0
                if edge >= 0 and edges[edge, ACTION] & KEEP_COUNTER:
                    step = 1 if edges[edge, ACTION] & INCREMENT_COUNTER else 0
                    increment = values[offsets[function] + index + _INCREMENT] + step
                    increment = 1 if edges[edge, ACTION] & ONCE_PER_TOKEN else increment
                    if increment <= count_limit:
                        extended[index + _TARGET] = edges[edge, TARGET]
                        extended[index + _INCREMENT] = increment
                elif edge >= 0:
                    result = 1
            new_function = intern_sequence(table, extended, True)
            extension_count += 1
            if new_function == FULL or extension_count == max_extensions:
                return FULL, extension_count
            result += 2 * (1 + new_function)
            memo[function, column] = result
        node_functions[node] = (result >> 1) - 1
        if result & 1 and parent:
            exit_nodes[exit_count, _PARENT_FUNCTION], exit_nodes[exit_count, _NODE] = function, node
            exit_count += 1
    return exit_count, extension_count
