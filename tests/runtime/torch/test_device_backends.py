"""Every backend of `DeviceTables` gives the masks and states of the tables themselves."""

import json

import jsonschema
import pytest
import torch

from fsmcompile import compile_json_schema
from fsmruntime.core.layout import FINISHED, MAX_DEVICE_WORDS
from fsmruntime.torch import CapacityError, DeviceTables
from tests.runtime.torch.device_cases import (
    TRITON_DEVICE,
    WorkCounter,
    capture_graph,
    check_backend,
    classify_state,
    compile_table_of_many_classes,
    compile_varied_tables,
    make_small_vocabulary,
    make_wide_schema,
    needs_cuda,
    needs_triton,
    sample_transitions,
)

# The interpreter is slow, so it gets fewer rows.
TRITON_ROWS = 300 if TRITON_DEVICE == "cuda" else 8


@pytest.fixture(scope="module")
def tables():
    return compile_varied_tables(make_small_vocabulary())


def test_the_cases_reach_every_kind_of_transition(tables):
    kinds = [
        classify_state(tables[slot], state) for slot, state, _, _ in sample_transitions(tables, 30)
    ]
    assert len(frozenset().union(*kinds)) == 7


@pytest.mark.parametrize("backend", ["cpu", "indexing"])
def test_backends_agree_with_the_tables(tables, backend):
    check_backend(tables, 300 if backend == "cpu" else 60, "cpu", backend)


def test_indexing_runs_enough_iterations_without_reading_tensors(tables, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    check_backend(tables[-1:] * 2, 15, "cpu", "indexing")


@pytest.mark.parametrize("backend", ["cpu", "indexing"])
def test_backends_agree_on_a_real_vocabulary(vocabulary_named, backend):
    check_backend(compile_varied_tables(vocabulary_named("gpt2")), 25, "cpu", backend)


@pytest.mark.parametrize("backend", ["cpu", "indexing", pytest.param("triton", marks=needs_triton)])
def test_backends_agree_where_classes_do_not_fit_16_bits(backend):
    table = compile_table_of_many_classes()
    assert table.arrays.token_class.max() > 1 << 16
    assert table.allowed_tokens(table.start).tolist() == list(range(table.vocabulary_size - 1))
    check_backend([table] * 2, 1, TRITON_DEVICE if backend == "triton" else "cpu", backend)


@needs_triton
def test_triton_agrees_with_the_tables(tables):
    check_backend(tables, TRITON_ROWS, TRITON_DEVICE, "triton")


@needs_triton
def test_triton_agrees_where_a_wide_state_needs_several_passes():
    table = compile_json_schema(make_wide_schema(2500), make_small_vocabulary())
    assert MAX_DEVICE_WORDS // 2 < table.state_words <= MAX_DEVICE_WORDS
    check_backend([table] * 2, TRITON_ROWS // 4, TRITON_DEVICE, "triton")


@needs_triton
def test_triton_refuses_a_state_that_is_too_wide_for_its_scratch(byte_vocabulary):
    table = compile_json_schema(make_wide_schema(3100), byte_vocabulary)
    with pytest.raises(CapacityError, match='limit of the "triton" backend is 1,023'):
        DeviceTables([table], TRITON_DEVICE, backend="triton")


@needs_triton
def test_a_triton_mask_is_two_launches_and_allocates_nothing(byte_vocabulary):
    schemas = make_wide_schema(1000), {"type": "boolean"}
    tables = [compile_json_schema(schema, byte_vocabulary) for schema in schemas]
    device_tables = DeviceTables(tables, TRITON_DEVICE, backend="triton")
    states, logits = device_tables.start([0, 1, None]), torch.zeros(3, 257, device=TRITON_DEVICE)
    with WorkCounter() as counter:
        device_tables.mask_logits(logits, states)
    assert (counter.launch_count, counter.allocated_bytes) == (2, 0)


@needs_triton
def test_triton_masks_rows_in_chunks_if_their_verdicts_do_not_fit(tables, monkeypatch):
    monkeypatch.setattr("fsmruntime.torch.triton.launches._DEFAULT_VERDICTS_SIZE", 700)
    check_backend(tables[:2], 2, TRITON_DEVICE, "triton")


def test_indexing_masks_rows_in_chunks_of_bounded_size(tables, monkeypatch):
    monkeypatch.setattr("fsmruntime.torch.indexing._MAX_TENSOR_SIZE", 10_000)
    check_backend(tables[:2], 2, "cpu", "indexing")


def test_indexing_never_reads_a_tensor_on_the_host(tables):
    # A meta tensor has no contents, so `.item()` or a branch on one would raise.
    device_tables = DeviceTables(tables, "meta")
    states, tokens = (
        device_tables.start([0, None, 3]),
        torch.zeros(3, dtype=torch.int64, device="meta"),
    )
    device_tables.mask_logits(
        torch.empty(3, 5000, device="meta"), device_tables.advance(states, tokens), 9
    )
    assert device_tables.budget_binds(states, tokens).shape == (3,)


@needs_cuda
@pytest.mark.parametrize("backend", [pytest.param("triton", marks=needs_triton), "indexing"])
def test_backends_agree_on_cuda_with_a_real_vocabulary(vocabulary_named, backend):
    check_backend(compile_varied_tables(vocabulary_named("llama3")), 100, "cuda", backend)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[needs_cuda, needs_triton])])
def test_a_captured_step_follows_tables_that_come_and_go(tables, device):
    words = max(table.state_words for table in tables)
    device_tables = DeviceTables(tables[:1], device, capacity=1 << 24, state_words=words)
    states = device_tables.start([0])
    tokens = torch.zeros_like(states[:, 0])
    logits = torch.zeros(1, tables[0].vocabulary_size, device=device)

    def run_step():
        states.copy_(device_tables.advance(states, tokens))
        device_tables.mask_logits(logits.zero_(), states)

    # A capture fails if the step waits for the device.
    replay = capture_graph(run_step) if device == "cuda" else run_step
    for table in tables:
        token, slot = int(table.allowed_tokens(table.start)[-1]), device_tables.add(table)
        states.copy_(device_tables.start([slot]))
        tokens.fill_(token)
        replay()
        expected = table.allowed_tokens(table.advance(table.start, token))
        assert logits[0].isfinite().nonzero().flatten().tolist() == expected.tolist()
        device_tables.evict(slot)
        replay()
        assert logits[0].isfinite().nonzero().flatten().tolist() == [*tables[0].stop_tokens]


@needs_triton
@torch.inference_mode()
def test_a_real_model_generates_valid_output_through_triton(
    smollm2_model, tokenizer_named, vocabulary_named
):
    tokenizer, vocabulary = tokenizer_named("smollm2"), vocabulary_named("smollm2")
    properties = {"name": {"type": "string", "maxLength": 9}, "age": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": ["name", "age"]}
    table = compile_json_schema(schema, vocabulary)
    device_tables = DeviceTables([table], TRITON_DEVICE, backend="triton")
    states, state = device_tables.start([0]), table.start
    prompt, output = tokenizer.encode("Ann is 31 years old. As JSON:"), []
    for budget in range(24, 0, -1):
        logits = smollm2_model(torch.tensor([prompt + output])).logits[:, -1].to(TRITON_DEVICE)
        device_tables.mask_logits(logits, states, budget)
        allowed_tokens = logits[0].isfinite().nonzero().flatten().tolist()
        assert allowed_tokens == table.allowed_tokens(state, budget).tolist()
        output.append(int(logits.argmax()))
        states = device_tables.advance(states, logits.argmax(1))
        state = table.advance(state, output[-1])
        assert states.tolist() == [state]
        if state == FINISHED:
            break
    assert state == FINISHED
    jsonschema.validate(json.loads(vocabulary.decode(output[:-1])), schema)
