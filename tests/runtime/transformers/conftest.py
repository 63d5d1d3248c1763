"""Tiny random models. They prefer no valid output, so validity comes from the masks alone."""

import pytest
import torch
import transformers


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def tokenizer(tokenizer_named):
    return tokenizer_named("gpt2")  # it has no pad token


def make_tiny_model(seed):
    torch.manual_seed(seed)
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, tie_word_embeddings=False)
    config.vocab_size += 47  # logits are wider than the vocabulary
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.fixture(scope="module")
def model():
    return make_tiny_model(0)
