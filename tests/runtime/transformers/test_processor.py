"""The logits processor and `prefix_allowed_tokens_fn`, called as transformers calls them."""

import random
from functools import reduce

import pytest
import torch

from fsmcompile import Vocabulary, compile_json_schema, compile_regex
from fsmruntime import DEAD, FINISHED, TokenBudgetError, VocabularyError
from fsmruntime.transformers import TableLogitsProcessor, prefix_allowed_tokens_fn

NUMBER = r"([+-]?((0|[1-9]+)([.][0-9]*)?)|([.][0-9]+))"
STOP = 256


def get_allowed_tokens(processor, rows, width=257):
    scores = torch.zeros(len(rows), width)
    masked = processor(torch.tensor([[*row] for row in rows], dtype=torch.int64), scores)
    assert not scores.any(), "the scores that were passed in have changed"
    return [row.isfinite().nonzero().flatten().tolist() for row in masked]


@pytest.fixture(scope="module")
def number(byte_vocabulary):
    return compile_regex(NUMBER, byte_vocabulary)


@pytest.mark.parametrize("pad", [STOP, ord("7"), ord("x")])
def test_a_finished_row_stays_finished_under_any_padding(number, byte_vocabulary, pad):
    processor = TableLogitsProcessor(number, byte_vocabulary, 1)
    hook = prefix_allowed_tokens_fn(number, byte_vocabulary, 1)
    rows = [[*b">1", STOP, pad, pad, pad], [*b">-12.5"]]
    hook(0, torch.tensor(rows[0][:2]))
    for length in range(3, 7):
        finished, running = get_allowed_tokens(processor, [row[:length] for row in rows])
        assert finished == hook(0, torch.tensor(rows[0][:length])) == [STOP]
        assert ord("1") in running
    assert processor.states(torch.tensor(rows))[0] == FINISHED


@pytest.mark.parametrize("name", ["mistral", "gpt2"])
def test_the_opening_brace_is_kept_after_bos(tokenizer_named, vocabulary_named, name):
    tokenizer, vocabulary = tokenizer_named(name), vocabulary_named(name)
    schema = {"type": "object", "properties": {"a": {"type": "null"}}, "required": ["a"]}
    processor = TableLogitsProcessor(compile_json_schema(schema, vocabulary), tokenizer, 1)
    bos, opening = tokenizer.bos_token_id, list(vocabulary).index(b'{"')
    assert opening in get_allowed_tokens(processor, [[bos]], len(vocabulary))[0]
    (next_tokens,) = get_allowed_tokens(processor, [[bos, opening]], len(vocabulary))
    assert {vocabulary[token][:1] for token in next_tokens} - {b"\\"} == {b"a"}


def test_a_mask_does_not_depend_on_earlier_calls(number, byte_vocabulary):
    tables = [number, compile_regex(r"(1\.|x)+", byte_vocabulary)]
    processor = TableLogitsProcessor(tables, byte_vocabulary, 1, max_new_tokens=7)
    hook = prefix_allowed_tokens_fn(tables, byte_vocabulary, 1, max_new_tokens=7)
    rng, rows = random.Random(0), [b""] * 6
    assert [hook(prompt, torch.tensor([*b">"])) for prompt in (0, 1)] == get_allowed_tokens(
        processor, [b">"] * 2
    )
    for _ in range(300):
        # Extend by 0 to 2 tokens, reorder or rewind. Rows of different tables are often equal.
        prefix_length = rng.choice([len(rows[0]), len(rows[0]), rng.randint(0, len(rows[0]))]) % 6
        parents = rng.choice([rows, rng.choices(rows, k=6)])
        added_count = rng.choice([0, 1, 1, 1, 2])
        rows = [
            row[:prefix_length] + bytes(rng.choices(b"111.x", k=added_count)) for row in parents
        ]
        if added_count == 2:  # If unmasked tokens end every row, they count as a new prompt.
            rows[0] = b"1" * len(rows[0])
        for index, mask in enumerate(get_allowed_tokens(processor, [b">" + row for row in rows])):
            table, row = tables[index // 3], rows[index]
            state = reduce(table.advance, row, table.start)
            assert mask == table.allowed_tokens(state, 7 - len(row)).tolist()
            assert mask == hook(index // 3, torch.tensor([*b">", *row]))


def test_a_forbidden_token_makes_only_its_row_dead(number, byte_vocabulary):
    processor = TableLogitsProcessor(number, byte_vocabulary, 0)
    assert get_allowed_tokens(processor, [b"", b""])[0] == [*b"+-.0123456789"]
    assert get_allowed_tokens(processor, [b"x", b"0"]) == [[STOP], [ord("."), STOP]]
    assert processor.states(torch.tensor([[*b"x1"]])).tolist() == [DEAD]


def test_a_changed_prompt_raises_until_reset(number, byte_vocabulary):
    processor = TableLogitsProcessor(number, byte_vocabulary, 2)
    first = get_allowed_tokens(processor, [b"ab"])
    for other in (b"ac", b"ac1", b"a"):
        with pytest.raises(ValueError, match="prompt has changed"):
            get_allowed_tokens(processor, [other])
    processor.reset(3)
    with pytest.raises(ValueError, match="prompt_length is 3, but the input has 2"):
        get_allowed_tokens(processor, [b"ab"])
    assert get_allowed_tokens(processor, [b"xyz"]) == first

    hook = prefix_allowed_tokens_fn(number, byte_vocabulary, 2)
    hook(0, torch.tensor([*b"ab"]))
    with pytest.raises(ValueError, match="prompt has changed"):
        hook(0, torch.tensor([*b"ac1"]))


def test_the_table_overrides_a_processor_that_forbids_all_allowed_tokens(number, byte_vocabulary):
    scores = torch.full((2, 257), 2.0)
    scores[:, STOP] = -torch.inf
    processor = TableLogitsProcessor(number, byte_vocabulary, 0, max_new_tokens=2)
    masked = processor(torch.tensor([[*b"1"], [*b"-"]]), scores)
    assert masked[0].isfinite().nonzero().tolist() == [[STOP]]
    assert masked[1, ord("1")] == 2


def test_tables_must_divide_the_batch(number, byte_vocabulary):
    with pytest.raises(ValueError, match="2 tables do not divide a batch of 3"):
        get_allowed_tokens(TableLogitsProcessor([number, None], byte_vocabulary, 0), [b""] * 3)


@pytest.mark.parametrize("make_hook", [TableLogitsProcessor, prefix_allowed_tokens_fn])
def test_invalid_arguments_are_rejected_on_construction(make_hook, number, byte_vocabulary):
    same_size = Vocabulary([*(bytes([255 - byte]) for byte in range(256)), None], [STOP])
    with pytest.raises(VocabularyError, match="tokens differ"):
        make_hook([None, number], same_size, 0)
    with pytest.raises(TokenBudgetError):
        make_hook(number, byte_vocabulary, 0, max_new_tokens=1)
    with pytest.raises(ValueError, match="give a table"):
        make_hook([], byte_vocabulary, 0)


@pytest.mark.parametrize("first_turn", [False, True])
def test_a_prompt_longer_than_prompt_length_is_rejected(number, byte_vocabulary, first_turn):
    processor = TableLogitsProcessor(number, byte_vocabulary, 1)
    hook = prefix_allowed_tokens_fn(number, byte_vocabulary, 1)
    for call in (
        lambda row: get_allowed_tokens(processor, [row]),
        lambda row: hook(0, torch.tensor(row)),
    ):
        for row in [[*b">"], [*b">1"]] if first_turn else []:
            call(row)
        with pytest.raises(ValueError, match="prompt_length is 1, but the input has 9 tokens"):
            call([*b">1", STOP, *b"Again?"] if first_turn else [*b"> Answer:"])


def test_a_step_never_reads_from_the_device(number, byte_vocabulary):
    # A meta tensor has no contents, so `.item()`, `torch.equal` or a branch on one would raise.
    processor = TableLogitsProcessor([number, None], byte_vocabulary, 2, max_new_tokens=5)
    for length in range(2, 5):
        input_ids = torch.empty(4, length, dtype=torch.int64, device="meta")
        assert processor(input_ids, torch.empty(4, 257, device="meta")).shape == (4, 257)


def make_nonblocking_processor(*arguments, **settings):
    """Return a processor that avoids reading tensors, as it does on an accelerator."""
    processor = TableLogitsProcessor(*arguments, **settings)
    processor._can_sync = False
    return processor


def test_nonblocking_steps_follow_reordered_beams(number, byte_vocabulary):
    tables = [number, compile_regex(r"(1\.|x)+", byte_vocabulary)]
    for seed in range(10):
        processor = make_nonblocking_processor(tables, byte_vocabulary, 1, max_new_tokens=7)
        rng, rows = random.Random(seed), [b""] * 6
        for _ in range(7):
            for index, mask in enumerate(
                get_allowed_tokens(processor, [b">" + row for row in rows])
            ):
                table, row = tables[index // 3], rows[index]
                state = reduce(table.advance, row, table.start)
                assert mask == table.allowed_tokens(state, 7 - len(row)).tolist()
            parents = rng.choices(rows[:3], k=3) + rng.choices(rows[3:], k=3)
            rows = [row + bytes(rng.choices(b"111.x")) for row in parents]


def test_a_row_without_a_parent_stops_and_is_replayed_later(number, byte_vocabulary):
    processor = make_nonblocking_processor(number, byte_vocabulary, 1)
    for row in (b">", b">1"):
        get_allowed_tokens(processor, [row])
    assert get_allowed_tokens(processor, [b">23"]) == [[STOP]]
    assert processor.states(torch.tensor([[*b">23", STOP]])).tolist() == [FINISHED]
    assert get_allowed_tokens(processor, [b"<2345"]) == [[STOP]]
    with pytest.raises(ValueError, match="prompt has changed"):
        processor.states(torch.tensor([[*b"<2345", STOP]]))


def test_the_table_overrides_without_synchronizing(number, byte_vocabulary):
    scores = torch.tensor([[-torch.inf], [2.0]]).repeat(1, 257)
    masked = make_nonblocking_processor(number, byte_vocabulary, 0)(
        torch.zeros(2, 0, dtype=torch.int64), scores
    )
    assert masked[:, ord("1")].tolist() == [0, 2] and masked[:, ord("x")].isneginf().all()
