"""Text dumps of fragments and linked automata, for debugging. The format is not stable.

    automaton = schema_automaton({"type": "boolean"})
    print(dump_fragment(automaton.fragment))
    print(dump_linked_automaton(automaton.link_fragments()))

Each state has one line with its non-default fields, followed by one line for each edge.
"""

from collections.abc import Callable, Iterator, Sequence

from fsmcompile.automata.encoding import FIRST_DIGIT
from fsmcompile.fragments import instructions as roles
from fsmcompile.fragments.fragment import (
    CALL_SHIFT,
    INCREMENT_COUNTER,
    INSIDE_MEMBER,
    KEEP_COUNTER,
    MEMBER_BOUNDARY,
    NO_STATE,
    ONCE_PER_TOKEN,
    PEEK,
    UNLIMITED_SET_BITS,
    Fragment,
    encode_port,
)
from fsmcompile.fragments.instructions import Instruction
from fsmcompile.fragments.link import LinkedAutomaton
from fsmruntime.core.layout import FINISHED

_ROLE_NAMES = {
    getattr(roles, name): name
    for name in (
        *("UPDATE", "TEST", "OBLIGATION_TEST", "LENGTH_TEST", "RESERVE"),
        *("CALL_OUT", "CALL_WITHIN", "CALL_DEEPER", "RETURN", "BOOKKEEPING", "STUB"),
    )
}
_ACTION_NAMES = {
    KEEP_COUNTER: "keep",
    INCREMENT_COUNTER: "increment",
    PEEK: "peek",
    ONCE_PER_TOKEN: "once_per_token",
}


def dump_fragment(root: Fragment) -> str:
    """Return a listing of `root`, as fragment 0, and of each fragment that it uses.

    The address `call2+5` is the state at offset 5 in the fragment's call 2.
    """
    fragments, numbers = [root], {root: 0}

    def number_fragment(fragment: Fragment) -> int:
        if fragment not in numbers:
            numbers[fragment] = len(fragments)
            fragments.append(fragment)
        return numbers[fragment]

    lines = []
    for number, fragment in enumerate(fragments):
        start = _format_address(fragment.to_address(fragment.start))
        header = f"fragment {number}: start={start} size={fragment.size} bits={fragment.bit_count}"
        if procedure := fragment.procedure:
            body = number_fragment(procedure.body)
            header += f" stub of fragment {body}, max_depth={procedure.max_depth}"
        lines.append(header)
        lines += _format_states(fragment, fragment.instructions.__getitem__, 0)
        for index, (callee, exits) in enumerate(fragment.calls):
            targets = ", ".join(map(_format_address, exits))
            lines.append(f"  call{index}: fragment {number_fragment(callee)}, exits [{targets}]")
    return "\n".join(lines)


def dump_linked_automaton(linked: LinkedAutomaton) -> str:
    """Return a listing of the states of `linked` after DEAD and FINISHED.

    The state numbers are also the node numbers of the automaton's table. A stub that linking has
    replaced remains as an unreachable state.
    """

    def get_instruction(index: int) -> Instruction:
        return Instruction(*linked.instructions[index + 1].tolist())

    header = f"start={linked.start} memory_bits={linked.memory_bits} level_bits={linked.level_bits}"
    return "\n".join([header, *_format_states(linked, get_instruction, FINISHED + 1)])


def _format_states(
    automaton: Fragment | LinkedAutomaton,
    get_instruction: Callable[[int], Instruction],
    first_state: int,
) -> Iterator[str]:
    """Yield the lines of the states from `first_state` on."""
    edge_offsets = automaton.edge_offsets.tolist()
    for state in range(first_state, len(automaton.states)):
        edges = automaton.edges[edge_offsets[state] : edge_offsets[state + 1]].tolist()
        row = automaton.states[state].tolist()
        count_limit, accepting, fallback, lexeme_state, instruction, search_hint = row
        if instruction:
            yield f"  {state}: {_format_instruction(get_instruction(instruction - 1))}"
            for index, (_, _, target, _) in enumerate(edges):
                yield f"    successor {index} -> {_format_address(target)}"
            continue
        fields = [
            "accepting" if accepting else "",
            f"count_limit={count_limit}" if count_limit else "",
            f"fallback={_format_address(fallback)}" if fallback != NO_STATE else "",
            f"lexeme_state={lexeme_state}" if lexeme_state != NO_STATE else "",
            _format_search_hint(search_hint),
        ]
        yield " ".join([f"  {state}:", *filter(None, fields)])
        yield from map(_format_edge, edges)


def _format_search_hint(search_hint: int) -> str:
    if search_hint < MEMBER_BOUNDARY:
        return "inside_member" if search_hint == INSIDE_MEMBER else ""
    max_set_bits = search_hint - MEMBER_BOUNDARY
    is_limited = max_set_bits < UNLIMITED_SET_BITS
    return f"member_boundary max_set_bits={max_set_bits}" if is_limited else "member_boundary"


def _format_instruction(instruction: Instruction) -> str:
    if not instruction.obligation_count:  # Linking relocates these fields even if they are unused.
        instruction = instruction._replace(first_obligation=0, reservation_bit=0, max_open_count=1)
    fields = (
        f"{name}={value}"
        for name, value in instruction._asdict().items()
        if name != "role" and value != Instruction._field_defaults[name]
    )
    return " ".join([_ROLE_NAMES[instruction.role], *fields])


def _format_edge(edge: Sequence[int]) -> str:
    low, high, target, action = edge
    symbols = _format_symbol(low) + (f"-{_format_symbol(high)}" if high > low else "")
    flags = (name for flag, name in _ACTION_NAMES.items() if action & flag)
    return " ".join([f"    {symbols} -> {_format_address(target)}", *flags])


def _format_symbol(symbol: int) -> str:
    if symbol >= FIRST_DIGIT:
        return f"id_digit({symbol - FIRST_DIGIT})"
    return repr(bytes([symbol])).removeprefix("b")


def _format_address(address: int) -> str:
    if address < 0:
        return "fail" if address == NO_STATE else f"port{encode_port(address)}"
    call, offset = divmod(address, 1 << CALL_SHIFT)
    return f"call{call - 1}+{offset}" if call else str(offset)
