"""Assembles an expression into one fragment: its skeleton, with the embedded parts spliced in.

The result is deterministic. So one byte must determine that an embedded part begins, and the byte
after the part must determine that it has ended. There is one exception: a part may begin within
free text, and the free text then cannot continue with that byte.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from itertools import pairwise
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from fsmcompile.automata.encoding import Encoding
from fsmcompile.automata.limits import make_state_limit_error
from fsmcompile.automata.words import Word
from fsmcompile.composition.expression import EmbeddedFragment, Expression
from fsmcompile.composition.free_text import extract_reusable_lexeme
from fsmcompile.composition.named_tokens import prefer_named_tokens
from fsmcompile.composition.skeleton import Skeleton, build_skeleton
from fsmcompile.errors import UnsatisfiableError, UnsupportedError
from fsmcompile.fragments.fragment import (
    ACCEPTING,
    CALL_SHIFT,
    FALLBACK,
    NO_STATE,
    PEEK,
    SEARCH_HINT,
    TARGET,
    Edge,
    Fragment,
    FragmentCall,
    Lexeme,
    count_total_states,
    encode_port,
    index_edges_by_symbol,
    overlay_edges,
    relocate_edges,
)
from fsmcompile.fragments.outlining import outline_procedures
from fsmcompile.fragments.text import build_text_lexeme
from fsmcompile.grammar.calls import list_calls
from fsmcompile.options import Options
from fsmcompile.work import charge_work
from fsmruntime.metadata import Narrowing

_WHITESPACE = frozenset(b" \t\r\n")
_DIGITS = frozenset(b"0123456789")
_PART_WORK = 60_000  # to splice in one copy of a part, and to link it
_MIN_FREE_TEXT_BYTES = 128  # a state that reads this many bytes is in free text


class AssemblyResult(NamedTuple):
    fragment: Fragment
    narrowings: list[Narrowing]


class _AmbiguousBoundaryError(Exception):
    """One byte cannot determine where one of `parts` begins or ends."""

    def __init__(self, boundary: str, byte: int, *parts: EmbeddedFragment) -> None:
        byte_text = repr(chr(byte)) if byte < 0x80 else "a character"
        self.cause = (
            f"it is ambiguous where this part {boundary}: {byte_text} may be inside or outside it"
        )
        self.parts = parts


def assemble_fragment(
    expression: Expression,
    options: Options,
    stop_words: Mapping[Word, Word] = MappingProxyType({}),
    get_token_text: Callable[[int], Word] = lambda _: (),
) -> AssemblyResult:
    """Return the fragment of `expression`, and the narrowings that assembling it caused.

    `stop_words` and `get_token_text` adapt the fragment to a vocabulary; see `build_skeleton` and
    `prefer_named_tokens`. If a part's boundary is ambiguous, its regular form is tried instead.

    Raises:
        UnsupportedError: it is ambiguous where an embedded part begins or ends.
        UnsatisfiableError: `expression` matches no text.
    """
    ambiguous: set[EmbeddedFragment] = set()
    while True:
        skeleton_dfa, parts = build_skeleton(expression, ambiguous, stop_words, options.max_states)
        dfa = prefer_named_tokens(skeleton_dfa, get_token_text, options.max_states)
        if not dfa.labels.any():
            raise UnsatisfiableError("no text matches the composition of these parts")
        try:
            assembler = _FragmentAssembler(Skeleton(dfa, parts), options.max_states)
            break
        except _AmbiguousBoundaryError as error:
            if not any(part.regular_form for part in error.parts):
                remedy = "separate it from the adjacent parts by a marker, or merge it with them"
                pointer = error.parts[0].pointer
                raise UnsupportedError(error.cause, pointer=pointer, remedy=remedy) from None
            ambiguous.update(error.parts)
    fragment = outline_procedures(assembler.fragment, options.depth)
    if count_total_states(fragment) > options.max_states:
        raise make_state_limit_error(options.max_states)
    narrowings = list(assembler.narrowings)
    if dfa is not skeleton_dfa:
        narrowings.append(Narrowing("marker", "", "no text spells a token where that is named"))
    return AssemblyResult(fragment, narrowings)


class _FragmentAssembler:
    """Splices the embedded parts into a skeleton. The results are `fragment` and `narrowings`."""

    def __init__(self, skeleton: Skeleton, max_states: int) -> None:
        dfa, parts = skeleton
        self.narrowings: dict[Narrowing, None] = {}
        self._text, is_boundary = build_text_lexeme(
            dfa.replace_labels(np.ones(len(dfa))), Encoding.UTF8, False, max_states
        )
        self._rows: dict[int, list[Edge]] = {}  # the edges of the states where a part may begin
        self._parts: dict[int, list[EmbeddedFragment]] = {}
        states = self._text.to_fragment(0).states
        states[is_boundary, ACCEPTING] = dfa.labels

        call_addresses: dict[tuple[EmbeddedFragment, int], int] = {}
        byte_states = np.flatnonzero(is_boundary).tolist()
        for call in list_calls(dfa):
            charge_work(_PART_WORK)
            part, source, target = (
                parts[call.rule],
                byte_states[call.source],
                byte_states[call.target],
            )
            call_address = call_addresses.setdefault(
                (part, target), len(call_addresses) + 1 << CALL_SHIFT
            )
            fragment = part.fragment
            start_edges = (
                fragment.start_edges if part.is_trimmed else fragment.get_edges(fragment.start)
            )
            self._splice_part(source, part, relocate_edges(start_edges, call_address, [target]))
            if fragment.start < len(fragment.states):
                states[source, SEARCH_HINT] |= fragment.states[fragment.start, SEARCH_HINT]
        calls = [
            FragmentCall(
                _add_exit_edges(
                    part, part.fragment, 0, index_edges_by_symbol(self._get_row(target))
                ),
                (target,),
            )
            for part, target in call_addresses
        ]
        text_fragment = _replace_rows(replace(self._text.to_fragment(0), states=states), self._rows)
        self.fragment = extract_reusable_lexeme(replace(text_fragment, calls=calls))

    def _get_row(self, state: int) -> list[Edge]:
        edge_offsets, edges = self._text.edge_offsets, self._text.edges
        return (
            self._rows.get(state) or edges[edge_offsets[state] : edge_offsets[state + 1]].tolist()
        )

    def _splice_part(self, state: int, part: EmbeddedFragment, start_edges: list[Edge]) -> None:
        """Add the `start_edges` of `part` to `state`.

        Whitespace that `state` already reads keeps its edges, unless `part` is free text itself or
        has a regular form.
        """
        row, earlier_parts = self._get_row(state), self._parts.setdefault(state, [])
        existing, added = index_edges_by_symbol(row), index_edges_by_symbol(start_edges)
        preserved_bytes = (
            _WHITESPACE
            if len(added) < _MIN_FREE_TEXT_BYTES and not part.regular_form
            else frozenset()
        )
        for byte in sorted((existing.keys() & added.keys()) - preserved_bytes):
            target, _ = existing[byte]
            is_free_text = len(existing) >= _MIN_FREE_TEXT_BYTES and 0 <= target < len(self._text)
            if part.regular_form or not is_free_text:
                raise _AmbiguousBoundaryError("begins", byte, part, *earlier_parts)
            detail = "free text ends at the first character that can begin this part"
            self.narrowings[Narrowing("ambiguous", part.pointer or "", detail)] = None
        whitespace_edges = [
            (byte, byte, *existing[byte]) for byte in preserved_bytes & existing.keys()
        ]
        self._rows[state] = (
            overlay_edges(row, start_edges + whitespace_edges) if row else start_edges
        )
        earlier_parts.append(part)


def _replace_rows(fragment: Fragment, rows: dict[int, list[Edge]]) -> Fragment:
    """Return `fragment`, which is a single lexeme, with new edges for the states in `rows`."""
    if not rows:
        return fragment
    degrees = np.diff(fragment.edge_offsets)
    pieces: list[np.ndarray] = []
    bounds = [0, *(bound for state in sorted(rows) for bound in (state, state + 1)), len(degrees)]
    for index, (begin, end) in enumerate(pairwise(bounds)):
        if index % 2:
            pieces.append(np.array(rows[begin], np.int64).reshape(-1, 4))
            degrees[begin] = len(rows[begin])
        else:
            pieces.append(fragment.edges[fragment.edge_offsets[begin] : fragment.edge_offsets[end]])
    edge_offsets, edges = np.cumsum([0, *degrees.tolist()], dtype=np.int32), np.concatenate(pieces)
    lexeme_edges = edges.copy()
    lexeme_edges[lexeme_edges[:, TARGET] >= len(degrees), TARGET] = NO_STATE
    assert fragment.lexeme is not None
    lexeme = Lexeme(edge_offsets, lexeme_edges.astype(np.int32), fragment.lexeme.count_limit)
    return replace(fragment, edge_offsets=edge_offsets, edges=edges, lexeme=lexeme)


def _add_exit_edges(
    part: EmbeddedFragment, fragment: Fragment, port: int, following: Collection[int]
) -> Fragment:
    """Return `fragment`, changed to exit through `port` on the `following` symbols once complete.

    A JSON number already falls back to that port. In a text fragment, which is a single lexeme, the
    accepting states get PEEK edges to the port instead. `part` is only used in errors.
    """
    if not following:
        return fragment
    calls = []
    for callee, exits in fragment.calls:
        for callee_port, address in enumerate(exits):
            if address == encode_port(port):
                callee = _add_exit_edges(part, callee, callee_port, following)
        calls.append(FragmentCall(callee, exits))

    edge_offsets, edges, states = fragment.edge_offsets, fragment.edges, fragment.states
    is_accepting, ends_number = states[:, ACCEPTING] != 0, states[:, FALLBACK] == encode_port(port)
    if (is_accepting | ends_number).any():
        continuing_edges = edges[(is_accepting | ends_number).repeat(np.diff(edge_offsets))]
        continuing_symbols = {
            symbol
            for low, high in np.unique(continuing_edges[:, :TARGET], axis=0)
            for symbol in range(low, high + 1)
        }
        if conflicts := sorted(
            continuing_symbols.union(_DIGITS if ends_number.any() else ()).intersection(following)
        ):
            raise _AmbiguousBoundaryError("ends", conflicts[0], part)
    if is_accepting.any() and fragment.lexeme is None:
        cause = "arguments with no closing tag can only end the output"
        raise UnsupportedError(cause, pointer=part.pointer, remedy="put them in a tag with an end")
    if is_accepting.any():
        peek_edges = [(symbol, symbol, encode_port(port), PEEK) for symbol in following]
        rows = {
            state: edges[edge_offsets[state] : edge_offsets[state + 1]].tolist() + peek_edges
            for state in np.flatnonzero(is_accepting).tolist()
        }
        fragment = _replace_rows(replace(fragment, states=states.copy()), rows)
        fragment.states[:, ACCEPTING] = False
    return fragment if calls == list(fragment.calls) else replace(fragment, calls=calls)
