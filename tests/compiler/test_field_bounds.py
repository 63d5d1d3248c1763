"""Linking rejects an instruction that can write outside its field, and keys do not repeat."""

from typing import Any

import pytest
from pydantic import BaseModel

from fsmcompile import compile_json_schema
from fsmcompile.fragments.field_bounds import FieldOverflowError
from fsmcompile.fragments.fragment import NO_STATE, FragmentBuilder
from fsmcompile.fragments.instructions import Instruction
from fsmcompile.fragments.link import link_fragment
from tests.support.walks import accepts_bytes

SUCCEEDS, FAILS = True, False


def link_instruction(instruction, outcomes):
    """Link a fragment that owns 3 bits, and runs `instruction` after each byte."""
    builder = FragmentBuilder()
    builder.bit_count = 3
    start = builder.add_state(accepting=True)
    targets = [start if succeeds else NO_STATE for succeeds in outcomes]
    builder.add_edge(start, ord("a"), builder.add_instruction(instruction, *targets))
    return link_fragment(builder.build_fragment(start))


@pytest.mark.parametrize(
    ("instruction", "outcomes"),
    [
        (Instruction(2, clear_mask=1, addend=1), [SUCCEEDS]),
        (Instruction(1, clear_mask=3, addend=2), [SUCCEEDS]),
        (Instruction(read_mask=7, base=6, successor_count=2, addend=1), [SUCCEEDS, FAILS]),
        (Instruction(read_mask=7, successor_count=2, addend=-1), [FAILS, SUCCEEDS]),
    ],
)
def test_assignments_and_bounded_increments_are_linked(instruction, outcomes):
    assert link_instruction(instruction, outcomes).memory_bits == 3


@pytest.mark.parametrize(
    ("instruction", "outcomes"),
    [
        pytest.param(Instruction(addend=1), [SUCCEEDS], id="no field"),
        pytest.param(Instruction(read_mask=7, addend=1), [SUCCEEDS], id="no bound"),
        pytest.param(Instruction(read_mask=7, addend=-1), [SUCCEEDS], id="no lower bound"),
        pytest.param(
            Instruction(read_mask=7, base=7, successor_count=2, addend=1),
            [SUCCEEDS, FAILS],
            id="off by 1",
        ),
        pytest.param(
            Instruction(read_mask=7, successor_count=2, addend=1),
            [FAILS, SUCCEEDS],
            id="wrong successor fails",
        ),
        pytest.param(
            Instruction(read_mask=5, base=1, successor_count=2, addend=1),
            [SUCCEEDS, FAILS],
            id="noncontiguous mask",
        ),
        pytest.param(Instruction(clear_mask=1, addend=2), [SUCCEEDS], id="value too wide"),
        pytest.param(Instruction(3, clear_mask=1, addend=1), [SUCCEEDS], id="beyond the fragment"),
        pytest.param(Instruction(2, clear_mask=3), [SUCCEEDS], id="partly beyond the fragment"),
    ],
)
def test_a_write_outside_the_field_is_rejected(instruction, outcomes):
    with pytest.raises(FieldOverflowError, match="outside its field"):
        link_instruction(instruction, outcomes)


class OptionalCount(BaseModel):
    a: int = 0


class RequiredCount(BaseModel):
    a: int


@pytest.mark.parametrize("model", [OptionalCount, RequiredCount])
def test_a_key_that_is_free_in_one_branch_does_not_repeat(model, byte_vocabulary):
    table = compile_json_schema(model | dict[str, Any], byte_vocabulary)
    for text in ['{"a":[]}', '{"a":1,"z":[]}', '{"z":1,"a":{"a":[]}}']:
        assert accepts_bytes(table, text), text
    for text in ['{"a":[],"a":[]]}', '{"a":[],"a":[]}', '{"a":1,"a":1}', '{"z":1,"a":1,"a":1}']:
        assert not accepts_bytes(table, text), text
