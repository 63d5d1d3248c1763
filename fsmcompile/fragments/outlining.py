"""Outlining: turns a fragment into a procedure if its inlined copies would be large."""

from dataclasses import replace

import numpy as np

from fsmcompile.automata.graph import list_postorder
from fsmcompile.fragments.fragment import (
    CALL_SHIFT,
    TARGET,
    Fragment,
    FragmentCall,
    Procedure,
    count_ports,
    find_procedures,
)

# The maximum number of states in all copies of a fragment after the first. A call with several
# ports reserves tokens for its most expensive continuation, which makes token budgets conservative,
# so such a fragment has a much higher limit.
_MAX_INLINED_STATES = 2000
_MAX_INLINED_MULTIPORT_STATES = 20_000
# Only a fragment with more states than this is outlined.
MIN_OUTLINED_SIZE = 64


def outline_procedures(root: Fragment, max_depth: int) -> Fragment:
    """Return a version of `root` that calls its large repeated fragments as procedures.

    The new procedures have `max_depth`. The bodies of existing procedures are replaced in place.
    """
    procedures = [
        procedure
        for procedure in find_procedures(root)
        if procedure.body.size > MIN_OUTLINED_SIZE and not procedure.always_deeper
    ]
    bodies = [root, *(procedure.body for procedure in procedures)]
    if sum(body.size for body in bodies) <= _MAX_INLINED_STATES:
        return root
    order = list_postorder(
        bodies,
        lambda caller: [callee for callee in caller.callees if callee.size > MIN_OUTLINED_SIZE],
        set(),
    )
    copies, outlined = dict.fromkeys(order, 0) | dict.fromkeys(bodies, 1), set()
    for fragment in reversed(order):
        saved_states = (copies[fragment] - 1) * fragment.size if fragment.is_callable else 0
        if saved_states > _MAX_INLINED_MULTIPORT_STATES or (
            saved_states > _MAX_INLINED_STATES and count_ports(fragment) == 1
        ):
            outlined.add(fragment)
            copies[fragment] = 1
        for call in fragment.calls:
            if call.fragment in copies:
                copies[call.fragment] += copies[fragment]

    replacements: dict[Fragment, Fragment] = {}
    for fragment in order:
        if not replacements.keys().isdisjoint(fragment.callees):
            replacements[fragment] = _replace_callees(fragment, replacements)
        if fragment in outlined:
            procedure = Procedure(max_depth)
            procedure.body = replacements.get(fragment, fragment)
            replacements[fragment] = procedure.make_stub(count_ports(fragment))
    for procedure in procedures:
        procedure.body = replacements.get(procedure.body, procedure.body)
    return replacements.get(root, root)


def _replace_callees(fragment: Fragment, replacements: dict[Fragment, Fragment]) -> Fragment:
    """Return `fragment` with `replacements` applied to its callees and to addresses in them."""

    def translate_address(address: int) -> int:
        number, offset = divmod(address, 1 << CALL_SHIFT)
        if number <= 0:
            return address
        callee = fragment.calls[number - 1].fragment
        return address - offset + _translate_offset(callee, offset, replacements)

    edges = fragment.edges.copy()
    call_edges = np.flatnonzero(edges[:, TARGET] >= 1 << CALL_SHIFT)
    edges[call_edges, TARGET] = [
        translate_address(address) for address in edges[call_edges, TARGET].tolist()
    ]
    calls = [
        FragmentCall(replacements.get(callee, callee), tuple(map(translate_address, exits)))
        for callee, exits in fragment.calls
    ]
    start = translate_address(fragment.to_address(fragment.start))
    return replace(fragment, edges=edges, calls=calls, start=start)


def _translate_offset(old: Fragment, offset: int, replacements: dict[Fragment, Fragment]) -> int:
    """Convert a state's `offset` in `old` to its offset in the replacement of `old`."""
    new = replacements.get(old, old)
    if new.procedure:
        return new.start
    if new is old or offset < len(old.states):
        return offset
    number, callee_offset = divmod(old.to_address(offset), 1 << CALL_SHIFT)
    return new.call_offsets[number - 1] + _translate_offset(
        old.calls[number - 1].fragment, callee_offset, replacements
    )
