"""`generate` with a schema or a type: typed values, chat templates and reasoning."""

import dataclasses
import json
import pickle
import subprocess
import sys

import jsonschema
import pytest
from pydantic import BaseModel, ValidationError, field_validator

from fsmcache import Cache
from fsmcompile import CompileError, Options, compile_regex, schema_automaton, wrap
from fsmruntime.transformers import generate

CHAT = [{"role": "user", "content": "Hi"}]
BASE_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.name }} {% endfor %}{{ messages[0].content }}{{ mood }}"
)
# These end as DeepSeek's and Qwen3's templates do.
OPENS_REASONING = BASE_TEMPLATE + "<think>\n{% if enable_thinking is false %}</think>{% endif %}"
MODEL_OPENS_REASONING = (
    BASE_TEMPLATE + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)


class Pet(BaseModel):
    name: str
    legs: list[bool]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("LMFE_COMPILE_CACHE", str(tmp_path))


@pytest.fixture
def run_generation(model, tokenizer, monkeypatch):
    """A function that returns one generation, and the prompt that the model received."""

    def run_generation(source, template=BASE_TEMPLATE, prompt=CHAT, **settings):
        monkeypatch.setattr(tokenizer, "chat_template", template)
        recorded_ids = []
        spy = [lambda ids, scores: recorded_ids.append(ids) or scores]
        settings = {
            "max_new_tokens": 20,
            "on_token_limit": "complete",
            "logits_processor": spy,
        } | settings
        (output,) = generate(model, tokenizer, source, prompt, **settings)
        return output, tokenizer.decode(recorded_ids[0][0])

    return run_generation


def test_each_prompt_gets_a_value_of_its_own_kind(model, tokenizer, vocabulary_named):
    schema = {"type": "array", "items": {"type": "null"}, "minItems": 1}
    year = compile_regex("[0-9]{4}", vocabulary_named("gpt2"))
    constraints = [Pet, list[bool], schema, '{"const": 7}', year, None]
    pet, flags, nulls, seven, digits, unconstrained = generate(
        model, tokenizer, constraints, ["a"] * 6, max_new_tokens=20, on_token_limit="complete"
    )
    assert pet.value == Pet(**json.loads(pet.text))
    assert flags.value == json.loads(flags.text) and isinstance(flags.value, list)
    jsonschema.validate(nulls.value, schema)
    assert (seven.value, digits.value) == (7, digits.text)
    with pytest.raises(ValueError, match="cut short"):
        unconstrained.value  # noqa: B018
    assert pickle.loads(pickle.dumps(pet)).value == pet.value
    assert json.loads(json.dumps(dataclasses.asdict(pet)))["text"] == pet.text


def test_a_source_is_compiled_once_and_with_its_options(run_generation, monkeypatch):
    first, _ = run_generation(Pet, options=Options(max_whitespace=0))
    assert first.text.startswith('{"name":"')
    monkeypatch.setattr(Cache, "put", lambda *arguments: pytest.fail("it was compiled again"))
    assert run_generation(Pet, options=Options(max_whitespace=0))[0] == first


def test_a_validator_fails_only_the_value(run_generation):
    class RejectedPet(Pet):
        @field_validator("name")
        def reject_name(cls, name):
            raise ValueError("no")

    output, _ = run_generation(RejectedPet)
    assert output.complete
    with pytest.raises(ValidationError):
        output.value  # noqa: B018


def test_arguments_reach_the_chat_template(run_generation):
    _, prompt = run_generation(Pet, tools=[{"name": "bark"}], chat_template_kwargs={"mood": "!"})
    assert prompt == "bark Hi!"
    with pytest.warns(UserWarning, match="ignores tools"):
        run_generation(Pet, "{{ messages[0].content }}", tools=[{"name": "bark"}])


@pytest.mark.parametrize(
    ("template", "settings", "closing_marker"),
    [
        (OPENS_REASONING, {}, "</think>"),
        (OPENS_REASONING, {"enable_thinking": False}, None),
        (MODEL_OPENS_REASONING, {}, None),
        (MODEL_OPENS_REASONING, {"enable_thinking": True}, "</think>"),
        (MODEL_OPENS_REASONING, {"enable_thinking": False}, None),
        (BASE_TEMPLATE + "[THINK]", {}, "[/THINK]"),
        (BASE_TEMPLATE, {"prompt": "Hi <think>"}, "</think>"),
        (BASE_TEMPLATE, {"free_until": "So:"}, "So:"),
    ],
)
def test_reasoning_is_separated_from_the_value(run_generation, template, settings, closing_marker):
    output, prompt = run_generation(bool, template, **settings)
    assert output.value is json.loads(output.answer)
    assert output.text == output.reasoning + (closing_marker or "") + output.answer
    assert bool(output.reasoning) == bool(closing_marker)
    assert prompt.count("<think>") - prompt.count("</think>") == (closing_marker == "</think>")


def test_long_reasoning_is_cut_off_or_leaves_tokens_for_the_value(run_generation, tokenizer):
    output, _ = run_generation(str, OPENS_REASONING, max_new_tokens=40, on_token_limit="truncate")
    assert not output.complete and output.reasoning == output.text
    output, _ = run_generation(str, OPENS_REASONING, max_new_tokens=40)
    assert output.closed_early and len(tokenizer.encode(output.value)) > 10


def test_a_table_is_followed_as_it_was_compiled(run_generation, vocabulary_named):
    body = wrap(schema_automaton({"const": [1]}), prefix="<a>", suffix="</a>")
    output, prompt = run_generation(
        body.table(vocabulary_named("gpt2")), MODEL_OPENS_REASONING, enable_thinking=True
    )
    assert (prompt, output.reasoning, output.value) == ("Hi", "", [1])


def test_unsupported_arguments_are_rejected(run_generation, vocabulary_named):
    with pytest.raises(CompileError):
        run_generation({"type": "strnig"})
    with pytest.raises(ValueError, match="need a chat"):
        run_generation(Pet, prompt="Hi", enable_thinking=True)
    with pytest.raises(ValueError, match="a table has its own"):
        run_generation(compile_regex("a", vocabulary_named("gpt2")), options=Options())


def test_generating_with_a_table_never_loads_the_compiler(vocabulary_named, tokenizer, tmp_path):
    compile_regex("a", vocabulary_named("gpt2")).save(tmp_path / "a.npz")
    program = f"""if True:
        import sys, transformers, fsmruntime, fsmruntime.transformers as host
        config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8)
        tokenizer = transformers.AutoTokenizer.from_pretrained({tokenizer.name_or_path!r})
        model, table = transformers.GPT2LMHeadModel(config), fsmruntime.load(sys.argv[1])
        print(host.generate(model, tokenizer, table, "x", max_new_tokens=3)[0].value, *sys.modules)
    """
    command = [sys.executable, "-c", program, tmp_path / "a.npz"]
    value, *loaded = subprocess.check_output(command, text=True).split()
    assert value == "a" and not {"fsmcompile", "fsmcache"} & set(loaded)
