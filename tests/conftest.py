"""Fixtures that are loaded once for the whole run, and only if a test asks for them."""

import os
from functools import cache
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, settings

from fsmcompile.inspection import BYTE_VOCABULARY
from fsmruntime.vocabulary import Vocabulary
from tests.support.real_tokenizers import HUB_NAMES, load_tokenizer

# Triton reads this when it is imported. Without a GPU, its kernels run in its interpreter.
if not torch.cuda.is_available() and find_spec("triton"):
    os.environ["TRITON_INTERPRET"] = "1"
    from tests.hosts.servers.cpu.vllm_plaincpu_plugin.vllm_plaincpu import interpreter

    interpreter.speed_up_interpreter()

# Every run tries the same examples. `--hypothesis-profile=thorough` tries many new ones.
settings.register_profile(
    "quick",
    max_examples=100,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile(
    "thorough", settings.get_profile("quick"), max_examples=5000, derandomize=False
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def tokenizer_named():
    """Gives the transformers tokenizer for a name in `benchmarks.real_tokenizers.NAMES`."""
    return cache(load_tokenizer)


@pytest.fixture(scope="session")
def vocabulary_named(tokenizer_named):
    """Gives the vocabulary of the tokenizer with that name."""
    return cache(lambda name: Vocabulary.from_tokenizer(tokenizer_named(name)))


@pytest.fixture(scope="session")
def byte_vocabulary():
    """Token `b` is the byte `b`, and token 256 stops."""
    return BYTE_VOCABULARY


@pytest.fixture(scope="session")
def smollm2_model():
    """A small instruction-tuned model, for the tokenizer "smollm2"."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(HUB_NAMES["smollm2"], dtype="float32")
