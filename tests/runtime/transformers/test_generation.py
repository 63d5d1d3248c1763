"""End-to-end runs of `model.generate`."""

import json
import re

import jsonschema
import pytest
import torch
import transformers

from fsmcompile import compile_json_schema, compile_regex, regex_automaton, wrap
from fsmruntime import FINISHED, TokenBudgetError, VocabularyError
from fsmruntime.transformers import TableLogitsProcessor, generate, prefix_allowed_tokens_fn
from fsmruntime.transformers.processor import get_vocabulary
from tests.runtime.transformers.conftest import make_tiny_model
from tests.support.samples import SAMPLES
from tests.support.validity import sample_outputs

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "ages": {"type": "array", "items": {"enum": [1, 2]}},
    },
    "required": ["name", "ages"],
}
PHONE = "[0-9]{3}-[0-9]{4}"
COMPLETE = {"on_token_limit": "complete"}
PROMPTS = ["A person, as JSON:", "Call"]


@pytest.fixture(scope="module")
def person(vocabulary_named):
    return compile_json_schema(SCHEMA, vocabulary_named("gpt2"))


@pytest.fixture(scope="module")
def phone(vocabulary_named):
    return compile_regex(PHONE, vocabulary_named("gpt2"))


def check_person(generation):
    assert generation.complete
    assert not generation.dead
    jsonschema.validate(json.loads(generation.text), SCHEMA)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 2, "return_dict_in_generate": True},
        {"num_beams": 2, "do_sample": True},
        {"min_new_tokens": 20, "no_repeat_ngram_size": 1, "do_sample": True},
        {"pad_token_id": 0},
    ],
    ids=str,
)
def test_every_search_gives_each_prompt_its_own_language(model, tokenizer, person, phone, settings):
    outputs = generate(
        model,
        tokenizer,
        [person, phone],
        PROMPTS,
        max_new_tokens=20,
        trace=True,
        **COMPLETE,
        **settings,
    )
    outputs_per_prompt = settings.get("num_return_sequences", 1)
    assert len(outputs) == 2 * outputs_per_prompt
    for output in outputs[:outputs_per_prompt]:
        check_person(output)
        assert output.closed_early
    for output in outputs[outputs_per_prompt:]:
        assert re.fullmatch(PHONE, output.text)
        assert not output.closed_early
    for output in outputs:
        assert [step.token for step in output.trace] == [*output.tokens, tokenizer.eos_token_id]


@pytest.mark.parametrize("drafts", ["assistant", "lookup"])
def test_drafts_change_neither_the_output_nor_its_trace(model, tokenizer, person, drafts):
    settings = {"prompt_lookup_num_tokens": 4}
    if drafts == "assistant":
        settings = {"assistant_model": make_tiny_model(1)}
        settings["assistant_model"].generation_config.assistant_confidence_threshold = 0
    prompt = '{"name":"Al","ages":[1,2]} {"name":"Bo","ages":[]}'
    plain, drafted = (
        generate(
            model, tokenizer, person, prompt, max_new_tokens=16, trace=True, **COMPLETE, **extra
        )[0]
        for extra in ({}, settings)
    )
    check_person(drafted)
    assert drafted.tokens == plain.tokens
    assert [step.first_choice for step in drafted.trace] == [
        step.first_choice for step in plain.trace
    ]


@pytest.mark.parametrize("settings", [{}, {"drafts": False}, {"num_beams": 2}], ids=str)
def test_an_output_that_reaches_the_limit_has_no_value(model, tokenizer, person, settings):
    settings = settings | {"suppress_tokens": [tokenizer.eos_token_id]}
    # The first digits of an integer are valid, but are not the model's answer.
    integer = compile_json_schema({"type": "integer"}, get_vocabulary(tokenizer))
    for table in person, integer:
        (output,) = generate(model, tokenizer, table, "x", max_new_tokens=3, **settings)
        assert (len(output.tokens), output.complete, output.closed_early) == (3, False, False)
        with pytest.raises(ValueError, match=r"max_new_tokens.*on_token_limit"):
            output.value  # noqa: B018


@pytest.mark.parametrize("drafts", [False, True])
def test_an_output_is_marked_only_if_the_limit_changed_it(model, tokenizer, person, drafts):
    expected = tokenizer.encode('{"name":"Al Smith","ages":[1,2]}')
    script = [*expected, tokenizer.eos_token_id]

    def prefer_script(input_ids, scores):
        scores[:, script[min(input_ids.shape[1] - 1, len(expected))]] += 100
        return scores

    settings = {"logits_processor": [prefer_script], "drafts": drafts, **COMPLETE}
    for limit in range(person.min_tokens, len(script) + 3):
        for do_sample in False, True:
            (output,) = generate(
                model, tokenizer, person, "x", max_new_tokens=limit, do_sample=do_sample, **settings
            )
            check_person(output)
            assert output.closed_early == (list(output.tokens) != expected) == (limit < len(script))


def test_a_prompt_without_a_table_is_unconstrained(model, tokenizer, phone):
    inputs = tokenizer(PROMPTS[1], return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=9)[0, 1:].tolist()
    _, unconstrained = generate(
        model, tokenizer, [phone, None], PROMPTS, max_new_tokens=9, trace=True
    )
    assert list(unconstrained.tokens) == expected
    assert not unconstrained.complete
    assert not any(step.overridden for step in unconstrained.trace)


def test_the_trace_shows_where_the_mask_overrode_the_model(model, tokenizer, phone):
    (output,) = generate(model, tokenizer, phone, "Call", max_new_tokens=9, trace=True)
    scores = model(torch.tensor([tokenizer.encode("Call")])).logits[0, -1]
    step = output.trace[0]
    assert (step.first_choice, step.overridden) == (scores.argmax(), True)
    probability = scores.softmax(0)[phone.allowed_tokens(phone.start)].sum().item()
    assert step.allowed_probability == pytest.approx(probability, rel=1e-3)


def test_invalid_outputs_are_not_complete(model, tokenizer, vocabulary_named, phone):
    single_string = compile_regex("a", vocabulary_named("gpt2"))
    beams = generate(
        model, tokenizer, single_string, "x", max_new_tokens=4, num_beams=9, num_return_sequences=9
    )
    assert beams[0].text == "a"
    assert [beam.complete for beam in beams] == [
        beam.text == "a" and not beam.dead for beam in beams
    ]
    (truncated,) = generate(model, tokenizer, phone, "x", max_new_tokens=9, max_time=0)
    assert not truncated.complete


def test_the_stop_tokens_of_the_generation_config_end_an_output(model, tokenizer, phone):
    extra = len(tokenizer) + 5
    settings = {"eos_token_id": [extra], "sequence_bias": [[[extra], 99.0]]}
    (output,) = generate(model, tokenizer, phone, "x", max_new_tokens=9, trace=True, **settings)
    assert output.complete
    assert output.trace[-1].token == extra


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"on_token_limit": "close"}, ValueError, "on_token_limit must be"),
        ({"max_new_tokens": 2, **COMPLETE}, TokenBudgetError, "at least"),
        ({"eos_token_id": 13}, VocabularyError, "would truncate outputs"),
        ({"cache_implementation": "paged"}, ValueError, "ignores logits processors"),
        ({"assistant_tokenizer": object()}, VocabularyError, "share the model's tokenizer"),
        ({"prompts": ["a", "b", "c"]}, ValueError, "2 tables were given for 3 prompts"),
        ({"prompts": ["a", ""]}, ValueError, "a prompt is empty"),
    ],
)
def test_unsupported_arguments_are_rejected(model, tokenizer, phone, settings, error, message):
    with pytest.raises(error, match=message):
        generate(
            model, tokenizer, [phone] * 2, **{"prompts": PROMPTS, "max_new_tokens": 9} | settings
        )


def test_a_chat_goes_through_the_chat_template(model, tokenizer, phone, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", "User: {{ messages[0].content }}")
    chat = [{"role": "user", "content": "Call"}]
    outputs = [
        generate(model, tokenizer, phone, prompt, max_new_tokens=9)
        for prompt in (chat, "User: Call")
    ]
    assert outputs[0] == outputs[1]


def test_a_table_of_another_tokenizer_is_refused(model, tokenizer_named, phone):
    with pytest.raises(VocabularyError, match="build it again"):
        generate(model, tokenizer_named("smollm2"), phone, "x", max_new_tokens=9)


@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}, {"forced_bos_token_id": 2}], ids=str)
def test_encoder_decoder_models(tokenizer_named, vocabulary_named, settings):
    config = transformers.T5Config(
        d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    table = compile_regex(PHONE, vocabulary_named("t5"))
    for output in generate(
        model, tokenizer_named("t5"), table, PROMPTS, max_new_tokens=9, **settings
    ):
        assert re.fullmatch(PHONE, output.text)


def test_both_hooks_give_the_same_beams(model, tokenizer, phone):
    inputs = tokenizer("Call me on", return_tensors="pt")
    processor = TableLogitsProcessor(phone, tokenizer, 3, max_new_tokens=5)
    hook = prefix_allowed_tokens_fn(phone, tokenizer, 3, max_new_tokens=5)
    first, repeated, hooked = (
        model.generate(**inputs, max_new_tokens=5, num_beams=3, **constraint)
        for constraint in [{"logits_processor": [processor]}] * 2
        + [{"prefix_allowed_tokens_fn": hook}]
    )
    assert first.tolist() == repeated.tolist() == hooked.tolist()
    assert processor.states(first).tolist() == [FINISHED]


def test_prompts_passed_as_embeddings(model, tokenizer, phone):
    processor = TableLogitsProcessor(phone, tokenizer, 0)
    output = model.generate(
        inputs_embeds=torch.randn(2, 3, 8), max_new_tokens=9, logits_processor=[processor]
    )
    assert processor.states(output).tolist() == [FINISHED] * 2


def test_pipelines(model, tokenizer, phone):
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
    processor = TableLogitsProcessor(phone, tokenizer, 0)
    settings = {"logits_processor": [processor], "max_new_tokens": 9, "return_full_text": False}
    for prompt in PROMPTS:
        processor.reset(len(tokenizer.encode(prompt)))
        assert re.fullmatch(PHONE, pipeline(prompt, **settings)[0]["generated_text"])
    with pytest.raises(ValueError, match="prompt has changed"):
        pipeline(PROMPTS[0], **settings)


def test_smollm2_is_valid_in_a_padded_batch_with_a_tight_budget(smollm2_model, tokenizer_named):
    tokenizer = tokenizer_named("smollm2")
    outputs = list(sample_outputs(smollm2_model, tokenizer, 4, SAMPLES[1:], do_sample=True))
    assert [problem for _, problem in outputs] == [None] * 4
    assert any(generation.closed_early for generation, _ in outputs)


def test_the_text_has_the_special_tokens_of_a_wrapper(model, tokenizer_named, vocabulary_named):
    vocabulary, marker = vocabulary_named("smollm2"), "<|im_start|>"
    body = wrap(regex_automaton("7"), free_until=marker, special_tokens=vocabulary.special_tokens)
    table, tokenizer = body.table(vocabulary), tokenizer_named("smollm2")
    (output,) = generate(
        model, tokenizer, table, "Hi", max_new_tokens=6, eos_token_id=2, **COMPLETE
    )
    assert output.complete and output.text.split(marker)[1] == "7"


def test_a_stop_string_truncates_one_row_and_adds_no_padding(model, tokenizer, phone):
    settings = {"max_new_tokens": 12, "stop_strings": ["-"], "pad_token_id": 0}
    truncated, _ = generate(model, tokenizer, [phone, None], iter(PROMPTS), **settings)
    assert re.fullmatch("[0-9]{3}-", truncated.text)
    assert (truncated.complete, truncated.dead) == (False, False)
