"""Varied tables and states, and the check that a device backend treats them as `Table` does."""

import itertools
import json
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fsmcompile import Options, Vocabulary, compile_choice, compile_json_schema, compile_regex
from fsmruntime import DEAD, FINISHED
from fsmruntime.core import layout
from fsmruntime.torch import UNCONSTRAINED, DeviceTables
from fsmruntime.torch.arena import SLOT_SHIFT

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

INVOICE = json.loads((Path(__file__).parents[3] / "examples/invoice.json").read_text())
KEYS = {"properties": {"ab": {"type": "integer"}, "abba": {"type": "string"}}, "type": "object"}
FORM = {"type": "object", "properties": {f"k{n}": {"const": True} for n in range(70)}}
TREE = {
    "type": "object",
    "properties": {
        "a": {"type": "array", "items": {"$ref": "#"}, "maxItems": 3},
        "b": {"type": "array", "items": {"enum": ["a", "b", 1]}, "uniqueItems": True},
        "ab": {"type": "array", "items": True, "minItems": 3},
        "ba": {"type": "string", "minLength": 17},
    },
    "required": ["ab", "ba"],
}
GARBAGE = [
    -1,
    -(1 << 63),
    (1 << 63) - 1,
    1 << 62,
    (1 << 25) - 1,
    2 | (1 << 48),
    77 << SLOT_SHIFT | 2,
]


def make_small_vocabulary():
    """Bytes, and strings that cross the borders of JSON tokens: 4,931 tokens in all."""
    alphabet = [bytes([byte]) for byte in b'ab1 ":,}']
    strings = (itertools.product(alphabet, repeat=length) for length in (2, 3, 4))
    tokens = [bytes([byte]) for byte in range(256)] + [*map(b"".join, itertools.chain(*strings))]
    return Vocabulary([None, *tokens, None, None], [0, len(tokens) + 2], name="small")


def compile_varied_tables(vocabulary):
    """Between them: fallbacks, dense rows, runs close to their limits, and each use of memory."""
    return [
        compile_json_schema(
            KEYS, vocabulary, Options(extra_properties=True, max_depth=1, max_whitespace=2)
        ),
        compile_json_schema(
            {"type": "array", "items": {"type": "string", "maxLength": 5}}, vocabulary
        ),
        compile_json_schema(INVOICE, vocabulary, Options(max_whitespace=3, max_digits=4)),
        compile_json_schema(
            {
                "type": "array",
                "items": {"type": "string", "maxLength": 3},
                "contains": {"pattern": "ab$"},
            },
            vocabulary,
        ),
        compile_regex(r"(ab|\w{2,6} )+1{0,9}", vocabulary),
        compile_json_schema(FORM, vocabulary, Options(max_whitespace=1)),
        compile_json_schema(TREE, vocabulary, Options(max_whitespace=1, max_depth=2)),
    ]


def make_wide_schema(key_count):
    """Each level of its recursion has a bit for each key, so its states take many words."""
    properties = {f"k{index}": {"type": "boolean"} for index in range(key_count)}
    return {"type": "object", "properties": {"child": {"$ref": "#"}} | properties}


def compile_table_of_many_classes():
    """Each token leads to a state of its own."""
    words = [f"{number:05}" for number in range(66_000)]
    vocabulary = Vocabulary([*map(str.encode, words), None], [len(words)])
    return compile_choice([2 * word for word in words], vocabulary)


def make_device_state(slot, state):
    return state if state in (DEAD, FINISHED) else slot << SLOT_SHIFT | state


def make_states_tensor(states, device_tables):
    """Python integers as the states of a batch."""
    rows = [
        state.to_bytes(8 * device_tables.state_words, "little", signed=True) for state in states
    ]
    words = torch.frombuffer(bytearray().join(rows), dtype=torch.int64).to(device_tables.device)
    return words.view(len(states), -1).squeeze(1)


def sample_transitions(tables, count, seed=0):
    """Yield (slot, state, budget, token) from random walks, for nodes of every kind in turn.

    One token in five is any integer near the vocabulary. The others are of a random allowed class.
    """
    rng = np.random.default_rng(seed)
    for slot, table in enumerate(tables):
        by_kind, state = {}, table.start
        for _ in range(20 * count):
            allowed = table.allowed_tokens(state)
            classes = table.arrays.token_class[allowed]
            token = int(rng.choice(allowed[classes == rng.choice(np.unique(classes))]))
            by_kind.setdefault(classify_state(table, state), []).append((state, token))
            state = after if (after := table.advance(state, token)) != FINISHED else table.start
        for transitions in itertools.islice(itertools.cycle(by_kind.values()), count):
            state, token = transitions[rng.integers(len(transitions))]
            if rng.random() < 0.2:
                token = rng.integers(-2, table.vocabulary_size + 2)
            budget = rng.choice([layout.NO_BUDGET, -3, table.distance(state) + rng.integers(4)])
            yield slot, state, int(budget), int(token)


def classify_state(table, state):
    """Return the names of the traits that `state` has."""
    node_mask, count_offset, count_mask = table.packed.buffer[
        [layout.NODE_MASK, layout.COUNT_BIT_OFFSET, layout.COUNT_MASK]
    ].tolist()
    first = table.packed.buffer[layout.NODES_OFFSET] + (state & node_mask) * layout.NODE_WIDTH
    node = table.packed.buffer[first : first + layout.NODE_WIDTH]
    traits = {
        "later fallback": node[layout.FALLBACK] > 0,
        "earlier fallback": node[layout.FALLBACK] < 0,
        "dense": node[layout.DENSE_ROW] >= 0,
        "near its limit": state >> count_offset & count_mask > max(node[layout.SAFE_COUNT] - 16, 0),
        "guarded": node[layout.MAX_COUNT] < 0,
        "has reserved tokens": state >> int(table.packed.buffer[layout.RESERVED_TOKENS_BIT_OFFSET])
        & int(table.packed.buffer[layout.RESERVED_TOKENS_MASK]),
        "wide": state >> 64,
    }
    return frozenset(name for name in traits if traits[name])


def check_backend(tables, count, device, backend):
    """Masks and states must be the tables' own, bit for bit, for every type and shape of logits."""
    width = tables[0].vocabulary_size + 45
    rows = [(UNCONSTRAINED, 1, 5, np.arange(width), UNCONSTRAINED)]
    rows += [(state, 9, 1 << 40, np.array(tables[0].stop_tokens), DEAD) for state in GARBAGE]
    for slot, state, budget, token in [
        *sample_transitions(tables, count),
        (1, DEAD, 4, 0),
        (1, FINISHED, 4, 9),
    ]:
        table = tables[slot]
        after = make_device_state(slot, table.advance(state, token))
        rows.append(
            (
                make_device_state(slot, state),
                budget,
                token,
                table.allowed_tokens(state, budget),
                after,
            )
        )
    states, budgets, tokens, masks, after = zip(*rows, strict=True)
    allowed = torch.zeros(len(rows), width, dtype=torch.bool)
    for row, mask in enumerate(masks):
        allowed[row, mask] = True

    device_tables = DeviceTables(tables, device, backend=backend)
    budgets, tokens = torch.tensor([*zip(budgets, tokens, strict=True)], device=device).T
    states = make_states_tensor(states, device_tables).repeat_interleave(2, -1)[..., ::2]
    assert torch.equal(
        device_tables.advance(states, tokens), make_states_tensor(after, device_tables)
    )

    # Each kind of logits takes a share of the rows. What surrounds a view must not change.
    kinds = [
        (torch.float32, lambda storage: storage[1:-1, :width]),
        (torch.float16, lambda storage: storage[1:-1, 3 : width + 3]),
        (torch.bfloat16, lambda storage: storage[1:-1, :width]),
        (torch.float32, lambda storage: storage[1:-1, ::2]),
        (torch.float16, lambda storage: storage[1:-1, : width - 3]),
    ]
    for index, (dtype, view) in enumerate(kinds):
        row_slice = slice(index, None, len(kinds))
        storage = torch.randn(len(states[row_slice]) + 2, 2 * width, dtype=dtype)
        storage[:, ::7] = torch.nan
        masked = storage.to(device, copy=True)
        device_tables.mask_logits(view(masked), states[row_slice], budgets[row_slice])
        view(storage).masked_fill_(~allowed[row_slice, : view(storage).shape[1]], -torch.inf)
        assert torch.equal(masked.cpu().view(torch.int16), storage.view(torch.int16))


def capture_graph(step):
    """Return a function that replays `step` as a CUDA graph."""
    step()  # Libraries set themselves up on a first call, which cannot be captured.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


class WorkCounter(TorchDispatchMode):
    """Counts Triton's launches and torch's operations other than views, and what those allocate.

    Pinning a buffer on the host counts as neither. On CUDA, waiting for the device raises.
    """

    launch_count = allocated_bytes = 0

    def __enter__(self):
        from fsmruntime.torch.triton import TritonBackend

        launch = TritonBackend._launch_kernel

        def count_launch(*arguments):
            self.launch_count += 1
            with _disable_current_modes():  # The interpreter copies its arguments.
                launch(*arguments)

        self._exit_stack = ExitStack()
        self._exit_stack.enter_context(
            mock.patch.object(TritonBackend, "_launch_kernel", count_launch)
        )
        if torch.cuda.is_available():
            torch.cuda.set_sync_debug_mode("error")
            self._exit_stack.callback(torch.cuda.set_sync_debug_mode, "default")
        return super().__enter__()

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self._exit_stack.close()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if not function.is_view and "pin" not in function.name():
            self.launch_count += 1
            if isinstance(result, torch.Tensor) and not function._schema.returns[0].alias_info:
                self.allocated_bytes += result.nbytes
        return result
