"""The text dumps of fragments and linked automata."""

from textwrap import dedent

from fsmcompile import Options, schema_automaton
from fsmcompile.automata.encoding import FIRST_DIGIT
from fsmcompile.fragments.dump import dump_fragment, dump_linked_automaton
from fsmcompile.fragments.fragment import (
    INCREMENT_COUNTER,
    KEEP_COUNTER,
    MEMBER_BOUNDARY,
    NO_STATE,
    FragmentBuilder,
    encode_port,
)
from fsmcompile.fragments.instructions import make_test_and_set
from fsmcompile.fragments.link import link_fragment


def build_example_fragment():
    """Return a fragment that calls another, and then tests and sets a bit."""
    word = FragmentBuilder()
    body = word.add_state(count_limit=5)
    word.add_edges(body, [(ord("a"), ord("z"), body, KEEP_COUNTER | INCREMENT_COUNTER)])
    word.add_edge(body, ord("\n"), encode_port(0))

    root = FragmentBuilder()
    root.bit_count = 2
    start = root.add_state(accepting=True, search_hint=MEMBER_BOUNDARY + 1)
    test = root.add_instruction(make_test_and_set(1), start, NO_STATE)
    root.add_edge(start, FIRST_DIGIT + 3, root.enter_fragment(word.build_fragment(body), [test]))
    return root.build_fragment(start)


def test_a_fragment_dump_lists_states_edges_and_calls():
    expected = r"""
        fragment 0: start=0 size=3 bits=2
          0: accepting member_boundary max_set_bits=1
            id_digit(3) -> call0+0
          1: TEST bit_offset=1 read_mask=1 successor_count=2 clear_mask=1 addend=1
            successor 0 -> 0
            successor 1 -> fail
          call0: fragment 1, exits [1]
        fragment 1: start=0 size=1 bits=0
          0: count_limit=5
            'a'-'z' -> 0 keep increment
            '\n' -> port0
    """
    assert dump_fragment(build_example_fragment()) == dedent(expected).strip()


def test_a_linked_dump_has_absolute_states():
    expected = r"""
        start=2 memory_bits=2 level_bits=0
          2: accepting member_boundary max_set_bits=1
            id_digit(3) -> 4
          3: TEST bit_offset=1 read_mask=1 successor_count=2 clear_mask=1 addend=1
            successor 0 -> 2
            successor 1 -> fail
          4: count_limit=5
            'a'-'z' -> 4 keep increment
            '\n' -> 3
    """
    linked = link_fragment(build_example_fragment())
    assert dump_linked_automaton(linked) == dedent(expected).strip()


def test_a_recursive_procedure_is_listed_once_and_links_to_calls_and_returns():
    automaton = schema_automaton({"type": "array", "items": {"$ref": "#"}}, Options(max_depth=2))
    fragment_dump = dump_fragment(automaton.fragment)
    assert fragment_dump.count("STUB") == fragment_dump.count("stub of fragment") == 1
    linked_dump = dump_linked_automaton(automaton.link_fragments())
    assert "STUB" not in linked_dump
    assert all(role in linked_dump for role in ("CALL_OUT", "CALL_DEEPER", "RETURN"))
