"""Times what constraints add to a decoding step of a large model, and what a draft costs there.

    python -m benchmarks decoding [--batches 1 32 256] [--layers 32] [--device cuda]

The model has the shapes of Llama 3 8B, random weights in bfloat16, and 512 tokens of context. It
leaves out norms and positions, so a real one is a little slower. On CUDA each step is one graph.
"""

import argparse
from statistics import median
from time import perf_counter

import torch
from torch.nn.functional import linear, scaled_dot_product_attention, silu

from benchmarks.support.reports import print_table
from fsmcompile import Vocabulary, compile_json_schema
from fsmruntime.torch import DeviceTables
from tests.runtime.torch.device_cases import capture_graph
from tests.support.real_tokenizers import load_tokenizer
from tests.support.samples import SAMPLES

HIDDEN, INNER, HEAD, KEY_HEADS, CONTEXT = 4096, 14336, 128, 8, 512
DRAFT = 8


class Model:
    def __init__(self, layers, width, rows, device):
        def make_weights(*shape):
            return torch.randn(shape, dtype=torch.bfloat16, device=device) / shape[-1] ** 0.5

        attention = (HIDDEN + 2 * KEY_HEADS * HEAD, HIDDEN), (HIDDEN, HIDDEN)
        shapes = *attention, (2 * INNER, HIDDEN), (HIDDEN, INNER)
        self.layers = [[make_weights(*shape) for shape in shapes] for _ in range(layers)]
        self.caches = [make_weights(2, rows, KEY_HEADS, CONTEXT, HEAD) for _ in range(layers)]
        self.embedding = make_weights(width, HIDDEN)

    def __call__(self, tokens):
        """The logits after `tokens`, which is [rows, length]."""
        hidden, rows = self.embedding[tokens], len(tokens)
        for (project, merge, widen, narrow), cache in zip(self.layers, self.caches, strict=True):
            queries = linear(hidden, project)[..., :HIDDEN].reshape(rows, KEY_HEADS, -1, HEAD)
            attended = scaled_dot_product_attention(queries, *cache[:, :rows])
            hidden = hidden + linear(attended.reshape(hidden.shape), merge)
            gate, value = linear(hidden, widen).chunk(2, -1)
            hidden = hidden + linear(silu(gate) * value, narrow)
        return linear(hidden, self.embedding)


def measure_steps(model, device_tables, rows, steps):
    """Median seconds of a free step, a constrained one, and a free one that verifies a draft."""
    device = device_tables.device
    tokens = torch.zeros(rows, 1 + DRAFT, dtype=torch.int64, device=device)
    states = device_tables.start([row % len(device_tables) for row in range(rows)])

    def run_constrained_step():
        logits = model(tokens[:, :1])[:, 0]
        device_tables.mask_logits(logits, states)
        tokens[:, 0] = logits.argmax(-1)
        states.copy_(device_tables.advance(states, tokens[:, 0]))

    variants = [
        lambda: tokens[:, :1].copy_(model(tokens[:, :1]).argmax(-1)),
        run_constrained_step,
        lambda: tokens.copy_(model(tokens).argmax(-1)),
    ]
    if device.type == "cuda":
        variants = [capture_graph(variant) for variant in variants]
    times, wait = [[] for _ in variants], torch.get_device_module(device).synchronize
    for _ in range(steps):
        for variant, samples in zip(variants, times, strict=True):
            wait()
            start = perf_counter()
            variant()
            wait()
            samples.append(perf_counter() - start)
    return map(median, times)


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokenizer", default="llama3", help="a name or a folder")
    arguments = parser.parse_args()

    vocabulary = Vocabulary.from_tokenizer(load_tokenizer(arguments.tokenizer))
    tables = [compile_json_schema(sample.schema, vocabulary) for sample in SAMPLES]
    device_tables = DeviceTables(tables, arguments.device)
    model = Model(arguments.layers, len(vocabulary), max(arguments.batches), device_tables.device)
    lines = []
    for rows in arguments.batches:
        free, constrained, wide = measure_steps(model, device_tables, rows, arguments.steps)
        added, cost = f"{constrained / free - 1:+.2%}", f"{wide / free:.2f}x"
        lines.append([rows, f"{1e3 * free:.2f}", added, cost])
    print_table(["batch", "free step, ms", "constraints", f"with a draft of {DRAFT}"], lines)


if __name__ == "__main__":
    main()
