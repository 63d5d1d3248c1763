"""Times a serving step, from the last tokens to masked logits, beside the peers' best batch calls.

    python -m benchmarks logits [--batches 1 64 256] [--dtypes bfloat16] [--device cuda]
                                [--maskbench DIRECTORY]

Rows follow different schemas, at different positions in their answers. The schemas are those of
`samples`, or 40 of MaskBench that every engine passes. Engines take turns at running through the
steps, and every step gets new logits. The peers make bitmasks on the CPU, and each is timed with
both of the kernels that they offer for applying one. llguidance's needs a C++ compiler, for
`torch.compile`. On the CPU everything has one thread.

On CUDA, tokens and logits are on the device, and the peers get all the cores. A time is by the
host's clock, from an idle device until it is idle again. The time of each of our kernels on the
device follows. A peer that is not installed is left out.
"""

import argparse
import json
import os
import random
from functools import partial, reduce
from importlib import import_module
from importlib.util import find_spec
from itertools import groupby, pairwise, product
from operator import itemgetter
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import torch

from benchmarks.compiler.replay import replay_tokens
from benchmarks.support.engines import ENGINES
from fsmruntime.core.states import as_words
from fsmruntime.torch import DeviceTables
from tests.runtime.torch.device_cases import capture_graph, make_device_state, make_states_tensor
from tests.support.real_tokenizers import load_tokenizer
from tests.support.samples import SAMPLES

WARM_STEPS = 3
MAX_SAMPLES = 40
MAX_FILE_BYTES = 20_000  # XGrammar takes many seconds to compile a larger schema.
PROFILED_KERNELS = "advance_states", "judge_states", "mask_tokens", "fill_"


def make_our_step(tables, rows, logits, graph=False):
    """`rows` has each row's sample and the tokens so far. Returns a function of the last tokens."""
    device_tables = DeviceTables(tables, logits.device)
    host_states = [
        make_device_state(sample, reduce(tables[sample].advance, prefix, tables[sample].start))
        for sample, prefix in rows
    ]
    states = make_states_tensor(host_states, device_tables)

    def run_step(tokens):
        nonlocal states
        states = device_tables.advance(states, tokens)
        device_tables.mask_logits(logits, states)

    if not graph:
        return run_step
    last_tokens = states.new_zeros(len(states))

    def step_in_place():
        states.copy_(next_states := device_tables.advance(states, last_tokens))
        device_tables.mask_logits(logits, next_states)

    replay_graph = capture_graph(step_in_place)
    states.copy_(make_states_tensor(host_states, device_tables))

    def replay_step(tokens, keep_alive=step_in_place):
        last_tokens.copy_(tokens)
        replay_graph()

    return replay_step


def make_glrmask_filler(compiled, rows, bitmask, threads):
    """GLRMask has no batch call."""
    states = [compiled[sample].start() for sample, _ in rows]
    for state, (_, prefix) in zip(states, rows, strict=True):
        state.commit_tokens(prefix)
    lines = list(bitmask.numpy())

    def fill_bitmask(tokens):
        for state, token, line in zip(states, tokens, lines, strict=True):
            state.commit_token(token)
            state.fill_mask(line)

    return fill_bitmask


def make_llguidance_filler(compiled, rows, bitmask, threads):
    import llguidance.torch

    matchers = [compiled[sample].deep_copy() for sample, _ in rows]
    for matcher, (_, prefix) in zip(matchers, rows, strict=True):
        matcher.consume_tokens(prefix)
    executor, numbered = llguidance.LLExecutor(threads), [(m, n) for n, m in enumerate(matchers)]

    def fill_bitmask(tokens):
        executor.consume_token_par(list(zip(matchers, tokens, strict=True)))
        llguidance.torch.fill_next_token_bitmask_par(executor, numbered, bitmask)

    return fill_bitmask


def make_xgrammar_filler(compiled, rows, bitmask, threads):
    import xgrammar

    matchers = [xgrammar.GrammarMatcher(compiled[sample]) for sample, _ in rows]
    for matcher, (_, prefix) in zip(matchers, rows, strict=True):
        for token in prefix:
            matcher.accept_token(token)
    batch = xgrammar.BatchGrammarMatcher(threads)

    def fill_bitmask(tokens):
        batch.batch_accept_token(matchers, tokens)
        batch.batch_fill_next_token_bitmask(matchers, bitmask)

    return fill_bitmask


PEERS = {
    "glrmask": make_glrmask_filler,
    "llguidance": make_llguidance_filler,
    "xgrammar": make_xgrammar_filler,
}
PEERS = {peer: masks for peer, masks in PEERS.items() if find_spec(peer)}
KERNELS = {
    peer: import_module(module).apply_token_bitmask_inplace
    for peer, module in (("llguidance", "llguidance.torch"), ("xgrammar", "xgrammar"))
    if peer in PEERS
}


def make_peer_step(masks, compiled, rows, logits, apply):
    shape = len(logits), -(-logits.shape[1] // 32)
    bitmask = torch.zeros(shape, dtype=torch.int32, pin_memory=logits.is_cuda)
    fill = masks(compiled, rows, bitmask, os.cpu_count() if logits.is_cuda else 1)

    def run_step(tokens):
        fill(tokens.tolist())
        apply(logits, bitmask.to(logits.device, non_blocking=True))

    return run_step


def make_bitmask_steps(compiled, rows, width):
    """For each engine, a maker of steps that end at the bitmasks."""
    bitmask = torch.zeros(len(rows), -(-width // 32), dtype=torch.int32)

    def make_our_batch_step():
        """A batch call serves one table, so each table's rows are adjacent."""
        groups, first = [], 0
        for sample, group in groupby(rows, itemgetter(0)):
            table = compiled["ours"][sample]
            states = [reduce(table.advance, prefix, table.start) for _, prefix in group]
            span = slice(first, first := first + len(states))
            words = as_words(states, table.state_words, table.start)
            batch = words if table.state_words > 1 else words[:, 0]
            groups.append((table, batch, span, bitmask.numpy()[span]))

        def run_step(tokens):
            tokens = tokens.numpy()
            for table, states, span, lines in groups:
                states[:] = table.advance_batch(states, tokens[span])
                table.fill_bitmask_batch(states, lines)

        return run_step

    def make_peer_batch_step(peer):
        fill = PEERS[peer](compiled[peer], rows, bitmask, 1)
        return lambda tokens: fill(tokens.tolist())

    makers = {"ours": make_our_batch_step} | {
        peer: partial(make_peer_batch_step, peer) for peer in PEERS
    }
    return makers | {"fill_": lambda: lambda tokens: bitmask.fill_(-1)}


def time_steps(step, tokens, logits, checked):
    """The seconds of each warm step through `tokens[:-1]`, which is [steps, rows]."""
    new_logits, times = torch.randn_like(logits), []
    wait = torch.cuda.synchronize if logits.is_cuda else lambda: None
    for last, following in pairwise(tokens):
        logits.copy_(new_logits)
        wait()
        start = perf_counter()
        step(last)
        wait()
        times.append(perf_counter() - start)
        if checked and logits.gather(1, following[:, None]).isneginf().any():
            raise AssertionError("a token of a valid answer is masked")
    return times[WARM_STEPS:]


def choose_rows(answers, logits, step_count):
    """Return each row's sample and prefix, and the next tokens as [step_count + 1, rows]."""
    rng = np.random.default_rng(0)
    rows, tokens = [], []
    for row in range(len(logits)):
        sample = row * len(answers) // len(logits)
        first = int(rng.integers(len(answers[sample]) - step_count))
        rows.append((sample, answers[sample][:first]))
        tokens.append(answers[sample][first : first + step_count + 1])
    return rows, torch.tensor(tokens, device=logits.device).T.contiguous()


def profile_kernels(tables, rows, tokens, logits):
    """Return the median seconds that each of our kernels and `fill_` take on the device."""
    step, times = make_our_step(tables, rows, logits), {}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        time_steps(step, tokens, logits, checked=False)
        time_steps(lambda _: logits.fill_(-torch.inf), tokens, logits, checked=False)
    for event in profile.events():
        if (name := "fill_" if "FillFunctor" in event.name else event.name) in PROFILED_KERNELS:
            times.setdefault(name, []).append(event.device_time / 1e6)
    return {name: median(seconds) for name, seconds in times.items()}


def measure_engines(compiled, rows, tokens, logits, rounds, bitmasks_only):
    """Median seconds for a step of each engine."""
    makers = {"ours": partial(make_our_step, compiled["ours"], rows, logits)}
    if logits.is_cuda:
        makers["ours, as a graph"] = partial(makers["ours"], graph=True)
    for (peer, masks), (kernel, apply) in product(PEERS.items(), KERNELS.items()):
        name = f"{peer}, {kernel}'s kernel"
        makers[name] = partial(make_peer_step, masks, compiled[peer], rows, logits, apply)
    makers["fill_"] = lambda: lambda tokens: logits.fill_(-torch.inf)
    if bitmasks_only:
        makers, logits = make_bitmask_steps(compiled, rows, logits.shape[1]), logits[:, :0]

    times = {name: [] for name in makers}
    for _, (name, make_step) in product(range(rounds), makers.items()):
        times[name] += time_steps(
            make_step(), tokens, logits, name != "fill_" and not bitmasks_only
        )
    return {name: median(seconds) for name, seconds in times.items()}


def print_times(times):
    peers = [seconds for name, seconds in times.items() if name.startswith(tuple(PEERS))]
    for name, seconds in times.items():
        line = f"  {name:32}{1e6 * seconds:10,.1f}"
        if name.startswith("ours"):
            line += f"  {min(peers) / seconds:.1f}x as fast as the best peer," if peers else ""
            line += f" in {seconds / times['fill_']:.2f}x the time of fill_"
        print(line)


def read_maskbench(directory):
    """Yield each schema with its first valid instance, in a fixed random order."""
    paths = sorted(Path(directory).glob("*.json"))
    random.Random(0).shuffle(paths)
    for path in paths:
        case = json.loads(path.read_bytes())
        instances = [test["data"] for test in case.get("tests", []) if test["valid"]]
        if instances and path.stat().st_size < MAX_FILE_BYTES:
            yield case["schema"], instances[0]


def compile_samples(candidates, tokenizer, min_tokens):
    """Return each engine's compiled schemas and the answers' tokens, for those that all pass."""
    row = np.zeros(-(-len(tokenizer) // 32), np.int32)
    engines = {name: ENGINES[name](tokenizer, row) for name in ("ours", *PEERS)}
    compiled, answers = {name: [] for name in engines}, []
    for schema, answer in candidates:
        tokens = tokenizer.encode(json.dumps(answer, ensure_ascii=False), add_special_tokens=False)
        if len(tokens) < min_tokens:
            continue
        try:
            results = {name: engine.compile(schema) for name, engine in engines.items()}
            if not all(
                replay_tokens(engines[name], results[name], tokens, row, []) for name in engines
            ):
                continue
        except Exception:  # Each engine refuses in its own way.
            continue
        answers.append(tokens)
        for name, result in results.items():
            compiled[name].append(result)
        if len(answers) == MAX_SAMPLES:
            break
    return compiled, answers


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 64, 256])
    dtypes = ["float32", "float16", "bfloat16"]
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=["float32"])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokenizer", default="llama3", help="a name or a directory")
    parser.add_argument("--maskbench", help="a directory of MaskBench's files")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--bitmasks", action="store_true", help="stop at the bitmasks")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    tokenizer = load_tokenizer(arguments.tokenizer)
    candidates = [(sample.schema, sample.answer) for sample in SAMPLES]
    if arguments.maskbench:
        candidates = read_maskbench(arguments.maskbench)
    compiled, answers = compile_samples(candidates, tokenizer, arguments.steps + 1)

    title = torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU, one thread"
    print(f"{title}; {len(answers)} schemas; {len(tokenizer):,} logits a row; median µs a step")
    for dtype, row_count in product(arguments.dtypes, arguments.batches):
        shape = row_count, len(tokenizer)
        logits = torch.empty(shape, dtype=getattr(torch, dtype), device=arguments.device)
        rows, tokens = choose_rows(answers, logits, arguments.steps)
        print(f"\n{dtype}, batch {row_count}")
        print_times(
            measure_engines(compiled, rows, tokens, logits, arguments.rounds, arguments.bitmasks)
        )
        if logits.is_cuda:
            times = profile_kernels(compiled["ours"], rows, tokens, logits)
            print("  on the device:", *(f"{name} {1e6 * times[name]:.1f}" for name in times))


if __name__ == "__main__":
    main()
