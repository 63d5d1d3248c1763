"""Drafts save forward passes and change nothing else. The oracle is transformers' own loop."""

from collections import Counter

import pytest
import torch
import transformers

from fsmcompile import Options, compile_json_schema, compile_regex
from fsmruntime.transformers import generate

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 9}, "tall": {"type": "boolean"}},
    "required": ["name", "tall"],
}
SMALL_CONFIG = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "vocab_size": 50257,
}
SMALL_CONFIG |= {"num_attention_heads": 1, "num_key_value_heads": 1, "initializer_range": 0.5}
SMALL_CONFIG |= {"eos_token_id": 50256}


@pytest.fixture(scope="module")
def table(vocabulary_named):
    return compile_json_schema(SCHEMA, vocabulary_named("gpt2"), Options(max_whitespace=0))


def run_generation(model, *arguments, seed=0, **settings):
    """Return the generations, and the number of input tokens of each forward pass."""
    widths = []
    hook = model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: widths.append(inputs[0].shape[1])
    )
    torch.manual_seed(seed)
    outputs = generate(model, *arguments, **{"max_new_tokens": 30} | settings)
    hook.remove()
    return outputs, widths


def make_answer_bias(tokenizer):
    """Return a bias towards the tokens of one valid answer, so that some drafts are accepted."""
    return [[[token], 3.0] for token in set(tokenizer.encode('{"name":"Al","tall":true}'))]


@pytest.mark.parametrize("kind", ["absolute positions", "sliding window"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repetition_penalty": 1.1, "max_new_tokens": 11},
        {"on_token_limit": "complete", "max_new_tokens": 11},
        {"do_sample": True, "temperature": 0.9, "top_k": 20},
        {"stopping_criteria": [lambda ids, _: torch.tensor([ids.shape[1] > 5])]},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_outputs_and_traces_are_those_without_drafts(model, tokenizer, table, kind, settings):
    if kind == "sliding window":
        config = transformers.MistralConfig(sliding_window=4, **SMALL_CONFIG)
        model = transformers.MistralForCausalLM(config).eval()
    settings = settings | {"trace": True, "sequence_bias": make_answer_bias(tokenizer)}
    saved_pass_count = 0
    for seed, prompt in enumerate(["A person:", "Al is tall", "x y z"]):
        ([plain], plain_passes), ([drafted], passes) = (
            run_generation(model, tokenizer, table, prompt, seed=seed, drafts=drafts, **settings)
            for drafts in (False, True)
        )
        assert (drafted.tokens, drafted.closed_early) == (plain.tokens, plain.closed_early)
        expected = [step.allowed_probability for step in plain.trace]
        assert [step.allowed_probability for step in drafted.trace] == pytest.approx(
            expected, rel=1e-3
        )
        saved_pass_count += len(plain_passes) - len(passes)
    assert saved_pass_count > 0


def test_sampling_keeps_its_distribution(tokenizer, vocabulary_named):
    model = transformers.MistralForCausalLM(transformers.MistralConfig(**SMALL_CONFIG)).eval()
    table = compile_regex("cat", vocabulary_named("gpt2"))
    prompt, expected = tokenizer.encode("x"), {}

    def enumerate_outputs(tokens, state, path_probability):
        if table.is_accepting(state):
            expected[tokens] = path_probability
            return
        allowed = table.allowed_tokens(state).tolist()
        probabilities = model(torch.tensor([[*prompt, *tokens]])).logits[0, -1, allowed].softmax(0)
        for token, probability in zip(allowed, probabilities.tolist(), strict=True):
            enumerate_outputs(
                (*tokens, token), table.advance(state, token), path_probability * probability
            )

    enumerate_outputs((), table.start, 1)
    runs = [
        run_generation(model, tokenizer, table, "x", seed=seed, do_sample=True)
        for seed in range(150)
    ]
    assert all(widths[0] > len(prompt) for _, widths in runs), "a run had no draft"
    counts = Counter(output.tokens for [output], _ in runs)
    assert len(counts) > 1
    assert {tokens: counts[tokens] / 150 for tokens in expected} == pytest.approx(expected, abs=0.1)


def test_a_streamer_gets_each_token_once(model, tokenizer, table):
    streamer = transformers.TextIteratorStreamer(tokenizer, True, 1, skip_special_tokens=True)
    [output], widths = run_generation(model, tokenizer, table, "x", streamer=streamer)
    assert widths[0] > 1 and "".join(streamer) == output.text


def test_a_draft_stays_within_the_context(model, tokenizer, table):
    prompt = " a" * (model.config.n_positions - 1)
    _, widths = run_generation(model, tokenizer, table, prompt, max_time=0)
    assert widths == [model.config.n_positions]


@pytest.mark.parametrize(
    "settings",
    [{"drafts": False}, {"num_beams": 2}, {"use_cache": False}, {"stop_strings": ["?"]}],
    ids=str,
)
def test_other_searches_take_no_drafts(model, tokenizer, table, settings):
    [output], widths = run_generation(model, tokenizer, table, "x", **settings)
    assert output.complete and widths[0] == 1


def test_a_recurrent_model_takes_no_drafts(tokenizer, table):
    config = transformers.MambaConfig(**SMALL_CONFIG)
    [output], widths = run_generation(
        transformers.MambaForCausalLM(config).eval(), tokenizer, table, "x"
    )
    assert output.complete and set(widths) == {1}


def test_a_real_answer_is_the_same_in_under_half_the_passes(
    smollm2_model, tokenizer_named, vocabulary_named
):
    table = compile_json_schema(SCHEMA, vocabulary_named("smollm2"))
    chat = [
        {"role": "user", "content": "Marta is tall. Give her name, and if she is tall, as JSON."}
    ]
    (plain, plain_passes), (drafted, passes) = (
        run_generation(smollm2_model, tokenizer_named("smollm2"), table, chat, drafts=drafts)
        for drafts in (False, True)
    )
    assert drafted == plain and 2 * len(passes) < len(plain_passes)
