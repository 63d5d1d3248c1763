"""Counts forward passes, and times whole answers, with table drafts and with other methods.

    python -m benchmarks drafts [--dtype float32] [--split "held out"] [--methods drafts ...]

The requests are in `requests.jsonl`. Decoding is greedy, at batch size 1, and the methods alternate
on each request. A time includes the prefill, but not compiling the schema. In float32, drafts run
linear layers through oneDNN, so every method except "plain" also uses oneDNN.
"""

import argparse
import json
from collections import defaultdict
from functools import partial
from pathlib import Path
from time import perf_counter, process_time

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.correctness.answers import MODEL
from fsmcompile import Vocabulary, compile_json_schema
from fsmruntime.transformers import generate
from fsmruntime.transformers.speculation import OneDnnLinear

MAX_TOKENS = 200
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def generate_with_table(model, tokenizer, request, **settings):
    settings |= {"max_new_tokens": MAX_TOKENS, "do_sample": False}
    return generate(model, tokenizer, request["table"], request["chat"], **settings)[0].text


@torch.no_grad()
def generate_with_llguidance(model, tokenizer, request, layout):
    """Generate with llguidance's masks, appending its forced tokens to each forward pass."""
    from llguidance import LLMatcher

    grammar = LLMatcher.grammar_from_json_schema(request["schema"], overrides=layout)
    matcher, tokens, cache = LLMatcher(request["llguidance"], grammar), [], None
    pending_tokens = tokenizer.apply_chat_template(
        request["chat"], add_generation_prompt=True
    ).input_ids
    while len(tokens) < MAX_TOKENS:
        matcher.consume_tokens(forced_tokens := matcher.compute_ff_tokens())
        tokens += forced_tokens
        if matcher.is_stopped():
            break
        output = model(
            torch.tensor([pending_tokens + forced_tokens]), cache=cache, logits_to_keep=1
        )
        scores, cache = output.logits[0, -1].float().numpy(), output.cache
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(scores)]
        pending_tokens = [int(np.where(allowed, scores, -np.inf).argmax())]
        matcher.consume_tokens(pending_tokens)
        tokens += pending_tokens
    return tokenizer.decode(tokens, skip_special_tokens=True)


def wrap_with_onednn(method, **settings):
    def run_method(model, *arguments):
        if model.dtype != torch.float32:
            return method(model, *arguments, **settings)
        with OneDnnLinear():
            return method(model, *arguments, **settings)

    return run_method


METHODS = {
    "plain": partial(generate_with_table, drafts=False),
    "plain-onednn": wrap_with_onednn(generate_with_table, drafts=False),
    "drafts": generate_with_table,
    "prompt-lookup": wrap_with_onednn(generate_with_table, prompt_lookup_num_tokens=10),
    "llguidance": wrap_with_onednn(generate_with_llguidance, layout=None),
    "llguidance-one-line": wrap_with_onednn(generate_with_llguidance, layout=ONE_LINE),
}


def measure_methods(model, tokenizer, request, method_names):
    """Yield each method's name, its (passes, wall seconds, CPU seconds), and its text."""
    for name in method_names:
        passes = []
        hook = model.register_forward_pre_hook(lambda *_, calls=passes: calls.append(None))
        wall, cpu = perf_counter(), process_time()
        text = METHODS[name](model, tokenizer, request)
        yield name, (len(passes), perf_counter() - wall, process_time() - cpu), text
        hook.remove()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--split", choices=["held out", "tuning"], default="held out")
    parser.add_argument("--methods", nargs="+", choices=[*METHODS][1:], default=[*METHODS][1:])
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=arguments.dtype)
    vocabulary, shared_fields = Vocabulary.from_tokenizer(tokenizer), {}
    if any(name.startswith("llguidance") for name in arguments.methods):
        import llguidance.hf

        shared_fields["llguidance"] = llguidance.hf.from_tokenizer(tokenizer)
    lines = (Path(__file__).parents[1] / "requests.jsonl").read_text(encoding="utf-8").splitlines()
    requests = [
        request | shared_fields
        for request in map(json.loads, lines)
        if request["split"] == arguments.split
    ]
    for request in requests:
        request["table"] = compile_json_schema(request["schema"], vocabulary)
    generate(
        model, tokenizer, requests[0]["table"], "Warm up.", max_new_tokens=MAX_TOKENS, max_time=1
    )

    totals = defaultdict(lambda: np.zeros(5))
    for request in requests:
        results = list(measure_methods(model, tokenizer, request, ["plain", *arguments.methods]))
        for name, costs, text in results:
            totals[request["kind"], name] += (*costs, text == results[0][2], 1)
    print(f"{MODEL}, {arguments.dtype}, {torch.get_num_threads()} thread(s)\n")
    print("| Requests | Method | Passes | Fewer | Seconds | Faster | By CPU time | Same text |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for (kind, name), total in totals.items():
        passes, wall, _, same_count, count = total
        pass_ratio, speedup, cpu_speedup = totals[kind, "plain"][:3] / total[:3]
        print(
            f"| {kind} | {name} | {passes:.0f} | {pass_ratio:.2f} | {wall:.1f} | {speedup:.2f} "
            f"| {cpu_speedup:.2f} | {same_count:.0f} of {count:.0f} |"
        )


if __name__ == "__main__":
    main()
