"""`DeviceTables` as a server uses it: slots, memory, budgets and bad arguments."""

import itertools
import pickle
import re

import pytest
import torch

import fsmruntime
from fsmcompile import Vocabulary, compile_json_schema, compile_regex
from fsmruntime import DEAD, FINISHED, TokenBudgetError, VocabularyError
from fsmruntime.torch import UNCONSTRAINED, CapacityError, DeviceTables
from tests.runtime.torch.device_cases import (
    FORM,
    INVOICE,
    compile_varied_tables,
    make_device_state,
    make_small_vocabulary,
    make_states_tensor,
    sample_transitions,
)

STOP = 256


@pytest.fixture(scope="module")
def digits(byte_vocabulary):
    return compile_regex("[0-9]{2,40}", byte_vocabulary)


@pytest.fixture(scope="module")
def letters(byte_vocabulary):
    return compile_regex("[ab]{2}", byte_vocabulary)


@pytest.fixture(scope="module")
def invoice(byte_vocabulary):
    return compile_json_schema(INVOICE, byte_vocabulary)


@pytest.fixture(params=["cpu", "indexing"])
def backend(request):
    return request.param


def list_allowed_tokens(device_tables, states, budgets=None, width=257):
    logits = torch.zeros(len(states), width)
    device_tables.mask_logits(logits, states, budgets)
    return [row.isfinite().nonzero().flatten().tolist() for row in logits]


def test_each_row_follows_its_own_table_or_none(digits, letters, backend):
    device_tables = DeviceTables([digits, letters], backend=backend)
    states = device_tables.start([0, 1, None, 1])
    assert states[0] == digits.start
    assert list_allowed_tokens(device_tables, states) == [
        [*b"0123456789"],
        [*b"ab"],
        [*range(257)],
        [*b"ab"],
    ]
    for tokens in (b"1axx", b"2bxa", [STOP] * 4, b"xxxx"):
        states = device_tables.advance(states, torch.tensor([*tokens], dtype=torch.int32))
    assert states.tolist() == [FINISHED, FINISHED, UNCONSTRAINED, DEAD]
    assert list_allowed_tokens(device_tables, states[[0, 1, 3]]) == [[STOP]] * 3


def test_tables_come_and_go_while_other_rows_carry_on(digits, letters, invoice, backend):
    device_tables = DeviceTables(backend=backend)
    first, second = device_tables.add(digits), device_tables.add(letters)
    states = device_tables.start([first, second])
    assert list_allowed_tokens(device_tables, states)[1] == [*b"ab"]
    device_tables.evict(first)
    states = torch.cat(
        [states, device_tables.start([device_tables.add(invoice), device_tables.add(letters)])]
    )
    assert len(device_tables) == 3
    assert list_allowed_tokens(device_tables, states) == [[STOP], [*b"ab"], [*b"\n\r {"], [*b"ab"]]
    assert device_tables.advance(states, torch.tensor([*b"1a{a"])).eq(DEAD).tolist() == [1, 0, 0, 0]
    with pytest.raises(IndexError, match="slot 0 holds no table"):
        device_tables.start([first])


def test_states_are_widened_for_a_wider_table(letters, byte_vocabulary, backend):
    form = compile_json_schema(FORM, byte_vocabulary)
    device_tables = DeviceTables([letters], backend=backend)
    states = device_tables.start([0])
    slot = device_tables.add(form)
    with pytest.raises(ValueError, match=r"states must be \[1, 2\].*widen"):
        device_tables.advance(states, torch.tensor([*b"a"]))
    states = torch.cat([device_tables.widen(states), device_tables.start([slot])])
    for byte in b'{"k69":true,"k6':
        states = device_tables.advance(states, torch.tensor([ord("a"), byte]))
    assert list_allowed_tokens(device_tables, states) == [[STOP], [*b'"012345678']]
    with pytest.raises(CapacityError, match="2 words, and state_words is 1"):
        DeviceTables([form], state_words=1)
    assert DeviceTables([letters], state_words=3).start([0]).shape == (1, 3)


def test_the_free_ranges_of_evicted_tables_merge(invoice, letters):
    count = invoice.nbytes // letters.own_nbytes + 2
    capacity = letters.own_nbytes * (count + 2) + letters.packed.shared_map.buffer.nbytes
    device_tables = DeviceTables([letters] * (count + 1), capacity=capacity)
    for slot in [*range(0, count, 2), *range(1, count, 2)]:
        device_tables.evict(slot)
    states = device_tables.start([device_tables.add(invoice), count])
    assert list_allowed_tokens(device_tables, states) == [[*b"\n\r {"], [*b"ab"]]


def test_a_stale_state_is_harmless_once_its_slot_is_reused(invoice, letters, backend, monkeypatch):
    device_tables = DeviceTables([invoice], backend=backend)
    monkeypatch.setattr("fsmruntime.torch.arena.MAX_TABLES", 1)
    with pytest.raises(CapacityError, match="slots"):
        device_tables.add(letters)
    device_tables.evict(0)
    assert device_tables.add(letters) == 0
    stale = torch.arange(invoice.state_count)
    assert list_allowed_tokens(device_tables, stale) == [
        letters.allowed_tokens(s).tolist() for s in stale
    ]


def test_memory_stays_close_to_what_the_tables_take(invoice):
    device_tables = DeviceTables(itertools.repeat(invoice, 20))
    fixed = DeviceTables().nbytes + invoice.packed.shared_map.buffer.nbytes
    assert device_tables.nbytes - fixed <= 21 * invoice.own_nbytes
    for count in range(21, 100):
        device_tables.add(invoice)
        assert device_tables.nbytes - fixed <= 1.1 * (count + 1) * invoice.own_nbytes


def test_a_fixed_capacity_is_reused_and_never_exceeded(invoice, letters):
    device_tables = DeviceTables([invoice, letters], capacity=invoice.own_nbytes * 3 // 2)
    size = device_tables.nbytes
    with pytest.raises(CapacityError, match="evict a table"):
        device_tables.add(invoice)
    device_tables.evict(0)
    states = device_tables.start([device_tables.add(invoice), 1])
    assert list_allowed_tokens(device_tables, states) == [[*b"\n\r {"], [*b"ab"]]
    assert device_tables.nbytes == size


def test_a_shared_class_map_stays_while_a_table_has_it_and_no_longer(backend):
    pairs = [bytes(pair) for pair in itertools.product(range(35, 127), repeat=2)]
    vocabulary = Vocabulary([*pairs, None], [len(pairs)])
    first, *others = (compile_regex(f"[{character}-~]*", vocabulary) for character in "#$%&")
    assert len({table.packed.shared_map for table in (first, *others)}) == 4
    device_tables = DeviceTables([first], backend=backend)
    sizes = set()
    for table in others:
        evicted, remaining = device_tables.add(table), device_tables.add(table)
        device_tables.evict(evicted)
        spare = device_tables.add(others[0])
        logits = torch.zeros(1, len(vocabulary))
        device_tables.mask_logits(logits, device_tables.start([remaining]))
        assert logits[0].isfinite().nonzero()[:, 0].tolist() == [*table.allowed_tokens(table.start)]
        device_tables.evict(remaining)
        device_tables.evict(spare)
        sizes.add(device_tables.nbytes)
    assert max(sizes) < min(sizes) + 2 * first.packed.shared_map.buffer.nbytes


def test_tables_made_in_inference_mode_can_change_outside_it(digits, letters):
    with torch.inference_mode():
        device_tables = DeviceTables([digits])
    assert list_allowed_tokens(
        device_tables, device_tables.start([device_tables.add(letters)])
    ) == [[*b"ab"]]


def test_an_empty_batch_is_a_step_like_any_other(digits, backend):
    device_tables = DeviceTables([digits], backend=backend)
    states = device_tables.start([])
    assert list_allowed_tokens(device_tables, device_tables.advance(states, states)) == []


def test_every_row_finishes_within_its_own_budget(digits, invoice, backend):
    device_tables = DeviceTables([digits, invoice], backend=backend)
    budgets = torch.tensor([3, 9, invoice.min_tokens, invoice.min_tokens + 9])
    states = device_tables.start([0, 0, 1, 1], budgets)
    closed_early, outputs = torch.zeros(4, dtype=torch.bool), []
    generator = torch.Generator().manual_seed(0)
    for spent in range(budgets.max()):
        logits = torch.rand(4, 257, generator=generator)
        logits[:, STOP] = -1  # a model that never wants to stop
        device_tables.mask_logits(logits, states, budgets - spent)
        closed_early |= device_tables.budget_binds(states, budgets - spent)
        outputs.append(logits.argmax(1))
        states = device_tables.advance(states, outputs[-1])
        assert states[budgets <= spent + 1].eq(FINISHED).all()
    assert closed_early.all()
    assert re.fullmatch(rb"[0-9]{8}", bytes(torch.stack(outputs)[:8, 1].tolist()))


def test_a_mask_is_unchanged_unless_the_budget_binds():
    tables = compile_varied_tables(make_small_vocabulary())
    device_tables, transitions = DeviceTables(tables), list(sample_transitions(tables, 100))
    states = make_states_tensor(
        [make_device_state(slot, state) for slot, state, _, _ in transitions], device_tables
    )
    budgets = torch.tensor([budget for _, _, budget, _ in transitions])
    limited, unlimited = torch.zeros(2, len(transitions), tables[0].vocabulary_size)
    device_tables.mask_logits(limited, states, budgets)
    device_tables.mask_logits(unlimited, states)
    narrowed = (limited != unlimited).any(1)
    assert narrowed.any()
    assert torch.equal(device_tables.budget_binds(states, budgets), narrowed)
    assert not device_tables.budget_binds(states, 1000).any()
    assert not device_tables.budget_binds(
        make_states_tensor([DEAD, FINISHED, UNCONSTRAINED], device_tables), 0
    ).any()


def test_a_budget_under_the_minimum_is_refused_at_the_start(digits):
    with pytest.raises(TokenBudgetError, match=r"budget of 2 .* at least 3") as caught:
        DeviceTables([digits]).start([None, 0], budgets=[0, 2])
    assert pickle.loads(pickle.dumps(caught.value)).min_tokens == 3


def test_a_table_of_another_vocabulary_is_refused(digits):
    other = Vocabulary([*(bytes([255 - byte]) for byte in range(256)), None], [STOP])
    with pytest.raises(VocabularyError, match="tokens differ"):
        DeviceTables([digits, compile_regex("a", other)])


def test_tables_may_differ_in_their_stop_tokens(digits, backend, tmp_path):
    digits.save(tmp_path / "digits.npz")
    wider = fsmruntime.load(tmp_path / "digits.npz", stop_tokens=[300])
    device_tables = DeviceTables([digits, wider], backend=backend)
    states, ones = device_tables.start([0, 1]), torch.tensor([*b"11"])
    states = device_tables.advance(device_tables.advance(states, ones), ones)
    assert list_allowed_tokens(device_tables, states, 1, width=301) == [[STOP], [STOP, 300]]


def test_logits_may_lack_only_columns_that_no_table_uses(backend):
    table = compile_regex("a+", Vocabulary([None, b"a", b"aa", *[None] * 99], [0]))
    device_tables = DeviceTables([table], backend=backend)
    assert list_allowed_tokens(device_tables, device_tables.start([0]), width=3) == [[1, 2]]
    with pytest.raises(VocabularyError, match="2 columns, but the tables use token 2"):
        list_allowed_tokens(device_tables, device_tables.start([0]), width=2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": torch.zeros(2, 257, dtype=torch.float64)}, TypeError, "float32"),
        ({"logits": torch.zeros(257)}, ValueError, r"\[rows, tokens\]"),
        ({"logits": torch.zeros(2, 257, device="meta")}, ValueError, "on cpu, not .* on meta"),
        ({"logits": torch.zeros(3, 257)}, ValueError, r"states must be \[3\]"),
        ({"logits": torch.zeros(257).expand(2, 257)}, ValueError, "share their memory"),
        ({"logits": torch.zeros(2, 1).expand(2, 257)}, ValueError, "share their memory"),
        ({"states": torch.zeros(2)}, TypeError, "states must be int64"),
        ({"states": torch.zeros(2, dtype=torch.int32)}, TypeError, "states must be int64"),
        ({"states": torch.zeros(2, 2, dtype=torch.int64)}, ValueError, r"states must be \[2\]"),
        ({"states": torch.zeros(2, dtype=torch.int64, device="meta")}, ValueError, "on meta"),
        ({"budgets": torch.tensor([9])}, ValueError, r"budgets must be \[2\]"),
    ],
)
def test_bad_arguments_are_refused(digits, change, error, message):
    device_tables = DeviceTables([digits])
    arguments = {"logits": torch.zeros(2, 257), "states": device_tables.start([0, 0])}
    with pytest.raises(error, match=message):
        device_tables.mask_logits(**arguments | change)


@pytest.mark.parametrize(("device", "name"), [("cpu", "numba"), ("meta", "cpu")])
def test_a_backend_that_cannot_serve_is_refused(device, name):
    with pytest.raises(ValueError, match="backend"):
        DeviceTables([], device, backend=name)
