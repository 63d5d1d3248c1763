"""Real completions of SmolLM2, converted to GGUF by llama.cpp's own script."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from huggingface_hub import snapshot_download
from llama_cpp import Llama, LogitsProcessorList
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from fsmcompile import compile_json_schema, compile_regex, regex_automaton, wrap
from fsmruntime import TokenBudgetError, Vocabulary, VocabularyError
from fsmruntime.llama_cpp import TableDraftModel, TableLogitsProcessor, generate, gguf_vocabulary
from tests.support.real_tokenizers import HUB_NAMES


def convert_to_gguf(model_directory, path):
    """Run llama.cpp's converter, whose source `scripts/test-hosts` puts in the environment."""
    script = Path(sys.prefix, "source", "vendor", "llama.cpp", "convert_hf_to_gguf.py")
    arguments = [model_directory, "--outfile", path, "--outtype", "q8_0"]
    subprocess.run([sys.executable, script, *arguments], check=True)


@pytest.fixture(scope="session")
def gguf():
    path = Path(sys.prefix, "smollm2.gguf")
    if not path.exists():
        files = ["config.json", "model.safetensors", "tokenizer*.json", "special_tokens_map.json"]
        convert_to_gguf(snapshot_download(HUB_NAMES["smollm2"], allow_patterns=files), path)
    return path


@pytest.fixture(scope="session")
def model(gguf):
    return Llama(str(gguf), n_ctx=256, n_threads=1, n_threads_batch=1, verbose=False)


def run_completion(model, processor, prompt, **settings):
    processors = LogitsProcessorList([processor])
    [choice] = model(prompt, logits_processor=processors, **settings)["choices"]
    assert choice["finish_reason"] == "stop"
    return choice["text"]


def test_a_gguf_has_its_tokenizers_vocabulary(gguf, vocabulary):
    loaded_vocabulary = gguf_vocabulary(gguf)
    assert loaded_vocabulary.fingerprint == vocabulary.fingerprint
    assert loaded_vocabulary.special_tokens == vocabulary.special_tokens
    assert set(loaded_vocabulary.stop_tokens) >= set(vocabulary.stop_tokens)
    with pytest.raises(VocabularyError):
        gguf_vocabulary(__file__)


def test_sampled_invoices_are_valid_in_a_tight_budget(
    model, vocabulary, invoice_schema, check_invoice
):
    table = compile_json_schema(invoice_schema, vocabulary)
    budget = table.min_tokens + 10
    processor = TableLogitsProcessor(table, model, max_tokens=budget)
    for seed, prompt in enumerate(["An invoice:", "An invoice:", "Tell me a story."]):
        check_invoice(run_completion(model, processor, prompt, max_tokens=budget, seed=seed))
        assert processor.matcher.closed_early()


def test_a_processor_serves_a_prompt_that_holds_its_last_output(model, vocabulary):
    processor = TableLogitsProcessor(compile_regex(" [0-9]{4}", vocabulary), model)
    prompt = "The year was"
    for _ in range(3):
        prompt += (text := run_completion(model, processor, prompt))
        assert re.fullmatch(" [0-9]{4}", text)


def test_the_context_window_is_a_budget_too(model, vocabulary):
    processor = TableLogitsProcessor(compile_regex(r"[a-z ]+\d", vocabulary), model)
    assert re.fullmatch(r"[a-z ]+\d", run_completion(model, processor, " a" * 248, max_tokens=None))


def read_completion(reply, stream):
    """Return the text of `reply`, and the choice that has the finish reason."""
    choices = [chunk["choices"][0] for chunk in (reply if stream else [reply])]
    return "".join(choice["text"] for choice in choices), choices[-1]


@pytest.mark.parametrize("stream", [False, True])
def test_generate_marks_an_output_only_if_the_limit_changed_it(model, vocabulary, stream):
    table = compile_regex(r" [0-9]+\.", vocabulary)
    prompt = "The amount is 1250000. Again, the amount is"
    for max_tokens, on_token_limit, expected in [
        (1, "truncate", (" ", "length", False)),
        (5, "truncate", (" 1250", "length", False)),
        (10, "truncate", (" 1250000.", "stop", False)),
        (5, "complete", (" 12.", "length", True)),
        (10, "complete", (" 1250000.", "stop", False)),
    ]:
        settings = {"max_tokens": max_tokens, "temperature": 0, "stream": stream}
        reply = generate(model, table, prompt, on_token_limit=on_token_limit, **settings)
        text, choice = read_completion(reply, stream)
        assert (text, choice["finish_reason"], choice["closed_early"]) == expected


def test_by_default_generate_is_cut_off_by_the_context_window(model, vocabulary):
    table = compile_regex(r"[a-z ]+\d", vocabulary)
    [choice] = generate(model, table, " a" * 248, temperature=0)["choices"]
    assert choice["finish_reason"] == "length" and re.fullmatch("[a-z ]+", choice["text"])


def test_only_the_models_stop_tokens_end_an_output(model, vocabulary):
    def compile_table(stop_tokens):
        return compile_regex("a", Vocabulary(list(vocabulary), stop_tokens))

    processor = TableLogitsProcessor(compile_table([1, 2]), model)
    assert run_completion(model, processor, "a", temperature=100, max_tokens=2) == "a"
    with pytest.raises(VocabularyError, match="stop_tokens"):
        TableLogitsProcessor(compile_table([1]), model)


def test_refusals_come_before_generation(model, vocabulary, impostor, monkeypatch):
    with pytest.raises(VocabularyError):
        TableLogitsProcessor(compile_regex("a", impostor), model)
    renamed = Vocabulary(list(vocabulary), [2], special_tokens={"<call>": 3})
    call = wrap(regex_automaton("a"), prefix="<call>", special_tokens=renamed.special_tokens)
    with pytest.raises(VocabularyError, match="<call>"):
        TableLogitsProcessor(call.table(renamed), model)
    table = compile_regex("a", vocabulary)
    with pytest.raises(TokenBudgetError):
        TableLogitsProcessor(table, model, max_tokens=1)
    monkeypatch.setattr(model, "draft_model", LlamaPromptLookupDecoding())
    with pytest.raises(ValueError, match="draft_model"):
        TableLogitsProcessor(table, model)


def test_a_logit_bias_acts_within_the_table(model, vocabulary):
    table, texts = compile_regex("[0-9]{3}", vocabulary), list(vocabulary)

    def generate_text(bias):
        bias = {texts.index(piece): value for piece, value in bias.items()}
        return generate(model, table, "Hello", logit_bias=bias)["choices"][0]["text"]

    assert generate_text({b"7": 100, b" world": 200}) == "777"
    assert re.fullmatch(
        "[0-9]{3}", generate_text({b"%d" % digit: -float("inf") for digit in range(10)})
    )
    with pytest.raises(ValueError, match="response_format"):
        generate(model, table, [], response_format={"type": "json_object"})


def test_drafts_save_passes_and_keep_to_the_table(
    gguf, vocabulary, invoice_schema, check_invoice, monkeypatch
):
    settings = {"n_ctx": 256, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
    model = Llama(str(gguf), logits_all=True, draft_model=TableDraftModel(), **settings)
    passes, evaluate = [], model.eval
    monkeypatch.setattr(model, "eval", lambda tokens: passes.append(None) or evaluate(tokens))
    keys = {"name": {"type": "string"}, "city": {"type": "string"}, "age": {"type": "integer"}}
    table = compile_json_schema(
        {"properties": keys, "required": [*keys], "type": "object"}, vocabulary
    )
    chat = [
        {"role": "user", "content": "Marta, 41, lives in Oslo. Give name, city and age as JSON."}
    ]
    drafted = generate(model, table, chat, temperature=0)
    assert 2 * len(passes) < drafted["usage"]["completion_tokens"]

    invoice = compile_json_schema(invoice_schema, vocabulary)
    budget = invoice.min_tokens + 10
    processor = TableLogitsProcessor(invoice, model, max_tokens=budget)
    for seed in range(3):
        check_invoice(run_completion(model, processor, "An invoice:", max_tokens=budget, seed=seed))
    passes.clear()
    assert model("Once upon", max_tokens=5)["usage"]["completion_tokens"] == len(passes)
    processor = TableLogitsProcessor(compile_regex("(the same words )+", vocabulary), model)
    assert re.fullmatch(
        "(the same words )+", run_completion(model, processor, " a" * 248, max_tokens=None)
    )

    model.draft_model = None
    assert generate(model, table, chat, temperature=0)["choices"] == drafted["choices"]


def test_a_draft_model_needs_space_for_all_logits(gguf, vocabulary):
    model = Llama(str(gguf), n_ctx=256, n_batch=64, draft_model=TableDraftModel(), verbose=False)
    with pytest.raises(ValueError, match="logits_all=True"):
        TableLogitsProcessor(compile_regex("a", vocabulary), model)


@pytest.mark.parametrize(
    "config",
    [
        transformers.MambaConfig(vocab_size=49152, hidden_size=32, num_hidden_layers=1),
        transformers.Lfm2Config(
            vocab_size=49152,
            hidden_size=64,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=2,
            num_key_value_heads=2,
            layer_types=["conv", "full_attention"],
        ),
    ],
    ids=["recurrent", "hybrid"],
)
def test_a_model_that_cannot_rewind_is_refused_only_with_drafts(config, tokenizer_named, tmp_path):
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tokenizer_named("smollm2").save_pretrained(tmp_path)
    convert_to_gguf(tmp_path, path := tmp_path / "model.gguf")
    settings = {"n_ctx": 64, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
    model = Llama(str(path), logits_all=True, draft_model=TableDraftModel(), **settings)
    table = compile_regex("[0-9]{3}", gguf_vocabulary(model))
    with pytest.raises(ValueError, match="recurrent or hybrid"):
        generate(model, table, "Hello")
    model.draft_model = None
    assert re.fullmatch("[0-9]{3}", generate(model, table, "Hello")["choices"][0]["text"])


def test_the_example(gguf, check_invoice):
    example = Path(__file__).parents[2] / "examples" / "llama_cpp_invoice.py"
    check_invoice(subprocess.check_output([sys.executable, example, gguf]))
