"""`DeviceRequests` gives the masks that `StagedMatcher` gives on the host, in a bounded step."""

import numpy as np
import pytest
import torch

from fsmcompile import compile_json_schema
from fsmruntime.serving import StagedMatcher
from fsmruntime.torch.arena import Arena
from fsmruntime.torch.request_layout import STEP_DTYPES, StepLayout
from fsmruntime.torch.requests import DeviceRequests
from fsmruntime.torch.residency import TableResidency
from tests.runtime.torch.device_cases import (
    TRITON_DEVICE,
    WorkCounter,
    make_wide_schema,
    needs_triton,
)
from tests.serving.cases import (
    STOP,
    choose_token,
    get_allowed_tokens,
    get_token_id,
    make_constraint,
    make_served_table,
)

WIDTH = STOP + 9
LARGE_CAPACITY = 1 << 24


@pytest.fixture(params=["cpu", pytest.param("triton", marks=needs_triton)])
def backend(request):
    return request.param


class Runner:
    """Keeps the histories of four request indices, as a model runner does."""

    def __init__(self, backend, capacity=LARGE_CAPACITY):
        self.device = TRITON_DEVICE if backend == "triton" else "cpu"
        self.histories = [[] for _ in range(4)]
        self.history = torch.zeros(4, 256, dtype=torch.int32, device=self.device)
        self.lengths = torch.zeros(4, dtype=torch.int32, device=self.device)
        self.requests = DeviceRequests(self.history, self.lengths, (36, WIDTH), capacity, backend)

    def admit_request(self, index, request_constraint, prompt=(7,), output=()):
        self.histories[index] = []
        self.commit_tokens(index, [*prompt, *output])
        self.requests.assign_request(
            index, request_constraint.get_stages() if request_constraint else [], len(prompt)
        )
        self.requests.upload_records()

    def commit_tokens(self, index, tokens):
        self.histories[index] += tokens
        self.lengths[index] = length = len(self.histories[index])
        self.history[index, :length] = torch.tensor(self.histories[index])

    def prepare_step(self, drafts):
        """Return zero logits and their layout, given the draft of each request index."""
        rows = [
            (index, offset, input_token)
            for index, draft in drafts.items()
            for offset, input_token in enumerate([self.histories[index][-1], *draft])
        ]
        indices, offsets, tokens = zip(*rows, strict=True)
        columns = [*drafts], indices, offsets, range(len(rows))[::-1], tokens[::-1]
        tensors = map(torch.Tensor.to, map(torch.tensor, columns), STEP_DTYPES)
        step = StepLayout(*(tensor.to(self.device) for tensor in tensors))
        return torch.zeros(len(rows), WIDTH, device=self.device), step

    def run_step(self, drafts):
        """Return each row's allowed tokens."""
        logits, step = self.prepare_step(drafts)
        if self.requests.is_any_constrained([*drafts]):
            self.requests.mask_logits(logits, step)
        return list_allowed_tokens(logits)


def list_allowed_tokens(logits):
    return [np.flatnonzero(row == 0).tolist() for row in logits.cpu()]


def measure_capacity(backend, *served_tables):
    """Return the bytes of an arena that holds exactly these tables."""
    arena = Arena(torch.device("cpu"), None, backend == "cpu")
    arena.reserve_tables([served_table.table.packed for served_table in served_tables])
    return arena.buffer.nbytes


@pytest.mark.parametrize(("draft_length", "is_capacity_small"), [(0, False), (3, False), (3, True)])
def test_a_device_follows_reordering_preemption_drafts_and_eviction(
    backend, answers, reasonings, draft_length, is_capacity_small
):
    rng, reasoning_tables = np.random.default_rng(0), [None, *reasonings.values(), None]
    # With a small capacity, one request runs at a time, and its tables barely fit.
    largest = sum(
        max(entry.table.nbytes for entry in kind) for kind in (answers, reasonings.values())
    )
    runner = Runner(backend, largest + 4000 if is_capacity_small else LARGE_CAPACITY)
    request_count = 4 if (backend, TRITON_DEVICE) == ("triton", "cpu") else 40
    waiting, running = [], {}
    for number in range(request_count):
        request_constraint = make_constraint(
            answers[number % 4], reasoning_tables[number % 5], number % 6, number % 9
        )
        waiting.append(
            (request_constraint, [7] * (1 + number), [], StagedMatcher(request_constraint))
        )

    while waiting or running:
        if running and rng.random() < 0.1:
            runner.requests.release_request(index := int(rng.choice(list(running))))
            waiting.append(running.pop(index))
        for index in rng.permutation(4).tolist():
            if waiting and index not in running and not (is_capacity_small and running):
                running[index] = waiting.pop(0)
                runner.admit_request(index, *running[index][:3])

        drafts, expected, sampled = {}, [], {}
        for index in rng.permutation(list(running)).tolist()[:3]:
            matcher, tokens = running[index][3], []
            while len(tokens) <= rng.integers(draft_length + 1) and not matcher.is_finished:
                expected.append(get_allowed_tokens(matcher).tolist())
                tokens.append(choose_token(rng, np.array(expected[-1])))
                matcher.accept(tokens[-1])
            drafts[index], sampled[index] = tokens[:-1], tokens[: rng.integers(len(tokens)) + 1]
            matcher.rollback(len(tokens) - len(sampled[index]))
        assert runner.run_step(drafts) == expected
        for index, tokens in sampled.items():
            runner.commit_tokens(index, tokens)
            running[index][2].extend(tokens)
            if running[index][3].is_finished:
                runner.requests.release_request(index)
                del running[index]


def test_an_index_that_is_assigned_again_forgets_its_table(backend, answers):
    runner, request_constraint = Runner(backend), make_constraint(answers[3], None, 0, 0)
    runner.admit_request(0, request_constraint)
    runner.run_step({0: []})
    runner.admit_request(0, None)
    runner.admit_request(1, request_constraint)
    assert not runner.requests.is_any_constrained([0])
    assert runner.run_step({0: [], 1: []}) == [[*range(WIDTH)], [ord("t")]]


def test_rows_after_a_forbidden_or_missing_draft_token_allow_only_a_stop(backend, answers):
    runner = Runner(backend)
    runner.admit_request(0, make_constraint(answers[3], None, 0, 0))
    assert runner.run_step({0: [ord("t"), -1, ord("u")]}) == [
        [ord("t")],
        [ord("r")],
        [STOP],
        [STOP],
    ]


def test_a_table_that_does_not_fit_stops_only_its_own_request(backend, answers):
    runner = Runner(backend, measure_capacity(backend, answers[3]))
    runner.admit_request(0, make_constraint(answers[3], None, 0, 0))
    runner.admit_request(1, make_constraint(answers[2], None, 0, 0))
    for _ in range(2):
        assert runner.run_step({1: [], 0: []}) == [[STOP], [ord("t")]]


def test_tables_in_use_are_compacted_to_make_room(backend, vocabulary):
    """The large table fits only if the free ranges around the running request's table merge."""
    texts = "a" * 30, "b" * 30, "c" * 30, "d" * 50
    first, running, last, large = (
        make_served_table(compile_json_schema({"const": text}, vocabulary)) for text in texts
    )
    runner = Runner(backend, measure_capacity(backend, first, running, last))
    for index, answer in enumerate([first, running, last]):
        runner.admit_request(index, make_constraint(answer, None, 0, 0), output=[ord('"')])
    assert runner.run_step({1: []}) == [[ord("b")]]
    runner.requests.release_request(0)
    runner.requests.release_request(2)
    runner.admit_request(3, make_constraint(large, None, 0, 0), output=[ord('"')])
    assert runner.run_step({1: [], 3: []}) == [[ord("b")], [ord("d")]]


def test_a_fragmented_arena_keeps_most_of_its_idle_tables(vocabulary):
    """Every third table is in use, so no number of evictions frees a range for the large one."""
    texts = [*(f"{number:020}" for number in range(60)), "a" * 150]
    *small, large = (
        make_served_table(compile_json_schema({"const": text}, vocabulary)) for text in texts
    )
    arena = Arena(torch.device("cpu"), measure_capacity("triton", *small), False)
    residency = TableResidency(arena)
    stages = [make_constraint(answer, None, 0, 0).get_stages()[0] for answer in (*small, large)]
    resident_tables = [residency.acquire_table(stage, False) for stage in stages[:-1]]
    for index, stage in enumerate(stages[:-1]):
        if index % 3:
            residency.release_table(stage.digest)
    residency.acquire_table(stages[-1], False)
    evicted = [table.slot for table in resident_tables if not arena.directory[table.slot]]
    assert 2 < len(evicted) <= 12
    assert all(slot % 3 for slot in evicted)


@needs_triton
@pytest.mark.parametrize("draft_length", [0, 8])
def test_a_triton_step_is_at_most_four_launches_and_allocates_nothing(
    vocabulary, answers, reasonings, draft_length
):
    """The requests are wide, about to answer, unconstrained, and resumed after long reasoning."""
    wide = make_served_table(compile_json_schema(make_wide_schema(1000), vocabulary))
    assert wide.table.state_words > 300
    reasoning_limits = make_constraint(answers[0], reasonings["added"], 200, 30)
    requests = [
        (make_constraint(wide, None, 0, 30), [*b'{"child":{"k1":true,"k'], [*b'10":true']),
        (
            reasoning_limits,
            [get_token_id("<think>")],
            [*b"a", get_token_id("</think>"), *b'{"a":"'],
        ),
        (None, [], [*b"anything"]),
        (reasoning_limits, [get_token_id("<think>"), *b"a" * 60], [*b"thinking"]),
    ]
    runner, expected = Runner("triton"), []
    for index, (request_constraint, output, draft) in enumerate(requests):
        runner.admit_request(index, request_constraint, output=output)
        for length in range(draft_length + 1):
            if matcher := request_constraint and StagedMatcher(request_constraint):
                assert all(map(matcher.accept, output + draft[:length]))
            expected.append(get_allowed_tokens(matcher).tolist() if matcher else [*range(WIDTH)])
    drafts = {index: request[2][:draft_length] for index, request in enumerate(requests)}
    runner.run_step({index: [] for index in range(3)})
    logits, step = runner.prepare_step(drafts)
    with WorkCounter() as counter:
        runner.requests.assign_request(3, reasoning_limits.get_stages(), 1)
        runner.requests.upload_records()
        runner.requests.mask_logits(logits, step)
    assert (counter.launch_count, counter.allocated_bytes) == (4, 0)
    assert list_allowed_tokens(logits) == expected


@needs_triton
def test_a_new_table_is_uploaded_before_a_triton_step_without_waiting(answers):
    runner = Runner("triton")
    runner.admit_request(0, None)
    logits, step = runner.prepare_step({0: []})
    with WorkCounter() as admission:
        runner.requests.assign_request(0, make_constraint(answers[3], None, 0, 0).get_stages(), 1)
        runner.requests.upload_records()
    with WorkCounter() as masking:
        runner.requests.mask_logits(logits, step)
    assert (admission.allocated_bytes, masking.launch_count) == (0, 3)
    assert list_allowed_tokens(logits) == [[ord("t")]]
