"""Samples SmolLM2 under varied schemas and tight token budgets, and validates every output.

    python -m benchmarks validity [--count 200] [--beams 1]

Batches are left-padded and mix schemas. A batch's token budget exceeds the largest `min_tokens` of
its tables by at most 12.
"""

import argparse
import sys

import torch
from transformers import AutoModelForCausalLM

from tests.support.real_tokenizers import HUB_NAMES, load_tokenizer
from tests.support.validity import sample_outputs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--beams", type=int, default=1)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(HUB_NAMES["smollm2"], dtype="float32")
    settings = {"do_sample": arguments.beams == 1, "num_beams": arguments.beams}
    results = list(sample_outputs(model, load_tokenizer("smollm2"), arguments.count, **settings))
    invalid = [(output, problem) for output, problem in results if problem or not output.complete]
    for output, problem in invalid:
        print(f"{output.text!r}: {problem or 'incomplete'}")
    print(
        f"{len(results) - len(invalid)} of {len(results)} outputs are valid; "
        f"{sum(output.closed_early for output, _ in results)} were closed early, and "
        f"{len({output.text for output, _ in results})} are distinct."
    )
    sys.exit(bool(invalid))


if __name__ == "__main__":
    main()
