"""The methods of a loaded table, with the kinds of argument that callers pass."""

import copy
import inspect
import json
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from fsmcompile import CompileError, compile_choice, compile_json_schema, compile_regex, wrap
from fsmruntime import (
    DEAD,
    FINISHED,
    Matcher,
    Table,
    TokenFilter,
    Vocabulary,
    check_draft,
    forced_tokens,
)
from fsmruntime.kernels import scalar
from tests.support.walks import sample_texts
from tests.test_docs import ROOT


@pytest.fixture(scope="module")
def table(byte_vocabulary):
    return compile_regex(r"[0-9]{2}(ab)*", byte_vocabulary)


def test_token_t_is_bit_t_of_the_row(table):
    row = np.full(table.bitmask_words + 2, -1, np.int32)
    table.fill_bitmask(table.start, row)
    assert row.tolist() == [0, 0x3FF << 16] + [0] * 9


def test_batches_equal_single_calls(table):
    one = table.advance(table.start, ord("1"))
    states = np.array([table.start, one, table.advance(one, ord("2")), DEAD, FINISHED])
    tokens = [ord("5"), ord("a"), 256, 1, 1]
    assert table.advance_batch(states, tokens).tolist() == [one, DEAD, FINISHED, DEAD, FINISHED]
    rows, row = np.empty((5, 9), np.int32), np.empty(9, np.int32)
    table.fill_bitmask_batch(states, rows)
    for state, expected in zip(states, rows, strict=True):
        table.fill_bitmask(state, row)
        assert np.array_equal(row, expected)
    assert table.advance_batch([], []).shape == (0,)


def test_the_steps_behave_as_python_methods(table):
    one, row = table.advance(table.start, 49), np.empty(9, np.int32)
    assert table.advance(token=49, state=table.start) == table.advance(table.start, token=49) == one
    assert pickle.loads(pickle.dumps(table.advance))(table.start, 49) == one
    assert table.distance(state=one) == table.distance(one) == 2
    assert list(inspect.signature(table.fill_bitmask).parameters) == ["state", "row", "budget"]
    two = table.advance(one, 49)
    for keywords, letter_bits in (
        ({"budget": 2}, 0),
        ({"budget": 3}, 2),
        ({"budget": None}, 2),
        ({}, 2),
    ):
        assert table.fill_bitmask(two, row, **keywords) is None
        assert row[3] == letter_bits
        table.fill_bitmask(two, row=row, **keywords)
        assert row[3] == letter_bits
    for method in (table.advance, table.distance, table.fill_bitmask):
        for arguments, keywords in (((), {}), ((one, row, 1, 1), {}), ((one, row), {"limit": 1})):
            with pytest.raises(TypeError, match="argument"):
                method(*arguments, **keywords)
    with pytest.raises(TypeError):
        Table.__new__(Table).advance(2, 49)


def test_a_subclass_may_override_a_step(table):
    class ShiftedTable(Table):
        __slots__ = ("extra",)

        def advance(self, state, token):
            return super().advance(state, token + 1)

    shifted = ShiftedTable(table.arrays, table.start, table.metadata)
    assert shifted.advance(shifted.start, 47) == shifted.advance(shifted.start, np.int8(47)) != DEAD


def test_steps_keep_no_reference(byte_vocabulary):
    table, row = compile_regex("a+", byte_vocabulary), np.empty(9, np.int32)
    reference, before = weakref.ref(table), (sys.getrefcount(None), sys.getrefcount(row))
    for budget in [5, np.int8(5)] * 1000:
        table.fill_bitmask(table.start, row, budget)
    assert abs(sys.getrefcount(None) - before[0]) < 500
    assert sys.getrefcount(row) == before[1]
    del table
    assert reference() is None


@pytest.mark.parametrize(
    ("constant", "error", "subject"),
    [
        ("_ARRAY_DATA", 1, "an array's data"),
        ("_ARRAY_DTYPE", -1, "an array's dtype"),
        ("_ARRAY_NDIM", -1, "an array's ndim"),
        ("_ARRAY_FLAGS", -10, "an array's flags"),
        ("_ARRAY_SHAPE", 1, "an array's shape"),
        ("TUPLE_ITEMS_OFFSET", 8, "a tuple's items"),
    ],
)
def test_an_unexpected_object_layout_is_reported(monkeypatch, constant, error, subject):
    scalar.verify_object_layouts()
    monkeypatch.setattr(scalar, constant, getattr(scalar, constant) + error)
    with pytest.raises(ImportError, match=f"with numpy {np.__version__}: {subject}"):
        scalar.verify_object_layouts()


def test_the_text_dump_is_as_documented():
    vocabulary = Vocabulary([b"a", b"b", b"ab", b"bb", None], [4])
    table = compile_regex("ab*", vocabulary)
    page = (ROOT / "docs" / "format.md").read_text(encoding="utf-8")
    assert f"```text\n{table.to_text(vocabulary)}\n```" in page
    assert "class 3: 0 2\n" in table.to_text()


def test_the_text_dump_shows_instructions_bounds_and_dense_rows(vocabulary_named):
    properties = {"a": {"type": "string", "maxLength": 9}, "b": {"type": "null"}}
    schema = {"type": "object", "properties": properties}
    table = compile_json_schema(schema, vocabulary_named("gpt2"))
    text = table.to_text()
    assert text.count("\nnode ") == table.state_count
    for expected in ("instruction bit_offset=", "guard_start=", "suffix_class=", "  classes ["):
        assert expected in text
    assert "count_limit=9" in text


def test_tensors_serve_as_arguments(table):
    rows = torch.zeros(2, 9, dtype=torch.int32)
    table.fill_bitmask(torch.tensor(table.start), rows[0])
    table.fill_bitmask_batch(torch.tensor([table.start]), rows[1:])
    assert rows[:, 1].tolist() == [0x3FF << 16] * 2
    assert table.advance(table.start, torch.tensor(48)) == table.advance(table.start, 48)


@pytest.mark.parametrize("state", [-1, 10**6, 2**40, 2**63 - 1])
def test_a_state_out_of_range_is_dead(table, state):
    assert table.advance(state, 48) == DEAD
    assert table.allowed_tokens(state).tolist() == [256]
    assert not table.is_accepting(state)


@pytest.mark.parametrize("token", [-1, 257, 2**40])
def test_a_token_out_of_range_is_rejected(table, token):
    assert table.advance(table.start, token) == DEAD


def test_a_wrong_row_is_an_error(table):
    for row in (np.zeros(9, np.int64), np.zeros(18, np.int32)[::2], np.zeros((1, 9), np.int32)):
        with pytest.raises(TypeError, match="int32"):
            table.fill_bitmask(table.start, row)
    with pytest.raises(ValueError, match="too short"):
        table.fill_bitmask(table.start, np.zeros(8, np.int32))
    with pytest.raises(ValueError, match="one token for each row"):
        table.advance_batch([table.start] * 3, [1, 2])
    with pytest.raises(ValueError, match=r"rows has 2 rows.*len\(states\)=3, len\(budgets\)=1"):
        table.fill_bitmask_batch([table.start] * 3, np.zeros((2, 9), np.int32))
    with pytest.raises(ValueError, match=r"len\(states\)=2, len\(budgets\)=3"):
        table.fill_bitmask_batch([table.start] * 2, np.zeros((2, 9), np.int32), [5, 5, 5])


def test_a_budget_restricts_the_mask_only_when_it_is_tight(byte_vocabulary):
    table = compile_choice(["no", "yes"], byte_vocabulary)
    assert table.min_tokens == 3
    allowed = [
        bytes(table.allowed_tokens(table.start, budget).tolist()) for budget in (1, 3, 4, 100)
    ]
    assert allowed == [b"n", b"n", b"ny", b"ny"]


def test_rows_that_would_be_copied_are_rejected(table):
    rows = [np.full(9, -1, np.int32)]
    with pytest.raises(TypeError, match="one int32 array"):
        table.fill_bitmask_batch([table.start], rows)
    with pytest.raises(TypeError, match="one int32 array"):
        check_draft(table, table.start, [], rows)


def test_a_fraction_is_no_token_or_budget(table):
    for call in (table.advance, table.allowed_tokens):
        with pytest.raises(TypeError):
            call(table.start, 49.9)
    with pytest.raises(TypeError):
        table.advance_batch([table.start], [49.9])


def test_none_is_no_budget(table, byte_vocabulary):
    start, digits = table.start, [*b"0123456789"]
    assert table.allowed_tokens(start, None).tolist() == digits
    assert Matcher(table, None).allowed_tokens().tolist() == digits
    assert TokenFilter(table, byte_vocabulary, budget=None).ask_token([], 48)
    assert check_draft(table, start, b"12abab", np.empty((7, 9), np.int32), None) == 6
    matcher = Matcher(compile_regex("ab", byte_vocabulary))
    assert forced_tokens(matcher.table, matcher.state, byte_vocabulary, str.encode, None) == [
        *b"ab"
    ]


def test_a_copied_matcher_is_independent(table):
    matcher = Matcher(table)
    assert copy.copy(matcher).accept(48)
    assert matcher.state == table.start


def test_batches_of_wide_states_equal_single_calls(byte_vocabulary):
    keys = [f"k{index}" for index in range(80)]
    schema = {"type": "object", "properties": {key: {"type": "null"} for key in keys}}
    wide = compile_json_schema(schema, byte_vocabulary)
    assert wide.state_words > 1
    state, batch = wide.start, [wide.start]
    rows, row = np.empty((1, 9), np.int32), np.empty(9, np.int32)
    for byte in json.dumps(dict.fromkeys(reversed(keys))).encode():
        state, batch = wide.advance(state, byte), wide.advance_batch(batch, [byte])
        wide.fill_bitmask(state, row)
        wide.fill_bitmask_batch(batch, rows)
        assert wide.integers(batch) == [state] and np.array_equal(rows[0], row)
    assert wide.is_accepting(state)


def test_threads_share_a_table(table, byte_vocabulary):
    with ThreadPoolExecutor(4) as pool:
        concurrent = list(
            pool.map(lambda seed: sample_texts(table, byte_vocabulary, 20, seed), range(8))
        )
    assert concurrent == [sample_texts(table, byte_vocabulary, 20, seed) for seed in range(8)]


def test_a_wrong_argument_is_named(byte_vocabulary, tmp_path):
    table = compile_regex("a", byte_vocabulary)
    with pytest.raises(TypeError, match=r"not str; make one with Vocabulary\.from_tokenizer"):
        compile_regex("a", "openai-community/gpt2")
    with pytest.raises(TypeError, match=r"expected an Automaton.*not Table"):
        wrap(table, prefix="a")
    with pytest.raises(CompileError, match="is a path, not a schema"):
        compile_json_schema(tmp_path / "a.json", byte_vocabulary)
    with pytest.raises(FileNotFoundError, match=r"absent.a\.npz'$"):
        table.save(tmp_path / "absent" / "a.npz")
