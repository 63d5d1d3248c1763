"""Times what the logits processor adds to each token of SmolLM2's `model.generate`.

    python -m benchmarks generation [--batch 8] [--tokens 48] [--rounds 5] [--device cpu]

Constrained and unconstrained runs alternate. Their difference is smaller than the timing noise of
most machines, so the time inside the processor is also measured separately.
"""

import argparse
from statistics import median
from time import perf_counter

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from fsmcompile import Vocabulary, compile_json_schema
from fsmruntime.transformers import TableLogitsProcessor
from tests.support.real_tokenizers import HUB_NAMES, load_tokenizer
from tests.support.samples import SAMPLES


class TimestampProcessor:
    """A logits processor that only records the time of each call."""

    def __init__(self):
        self.times = []

    def __call__(self, input_ids, scores):
        if scores.is_cuda:
            torch.cuda.synchronize()
        self.times.append(perf_counter())
        return scores


def time_steps(model, inputs, token_count, processors):
    """Return the duration of each step, and the part of it in `processors`, in seconds."""
    before, after = TimestampProcessor(), TimestampProcessor()
    model.generate(
        **inputs,
        logits_processor=[before, *processors, after],
        max_new_tokens=token_count,
        eos_token_id=None,  # Every run then has the same number of steps.
    )
    return np.diff(before.times), np.subtract(after.times, before.times)[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    tokenizer = load_tokenizer("smollm2")
    model = AutoModelForCausalLM.from_pretrained(HUB_NAMES["smollm2"], dtype="float32")
    model.to(arguments.device)
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    samples = [SAMPLES[row % len(SAMPLES)] for row in range(arguments.batch)]
    tables = [compile_json_schema(sample.schema, vocabulary) for sample in samples]
    prompts = [f"{sample.request}, as JSON:" for sample in samples]
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    inputs, length = inputs.to(model.device), inputs.input_ids.shape[1]
    processor = TableLogitsProcessor(
        tables, vocabulary, length, max_new_tokens=256, device=model.device
    )

    free, constrained, overhead = [], [], []
    for _ in range(arguments.rounds):
        free.extend(time_steps(model, inputs, arguments.tokens, [])[0])
        steps, processor_times = time_steps(model, inputs, arguments.tokens, [processor])
        constrained.extend(steps)
        overhead.extend(processor_times)
    free, constrained, overhead = (1e3 * median(times) for times in (free, constrained, overhead))
    print(f"SmolLM2, batch {arguments.batch}, {model.device}, {torch.get_num_threads()} thread(s)")
    print(f"  median free step         {free:8.2f} ms")
    print(f"  median constrained step  {constrained:8.2f} ms  {constrained / free - 1:+.2%}")
    print(f"  of which the processor   {overhead:8.2f} ms  {overhead / free:.2%}")


if __name__ == "__main__":
    main()
