"""Tiny models with random weights, which are fast and have no preference for valid JSON."""

import json
import shutil

import torch
from tokenizers import Tokenizer
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, TokenizersBackend

from tests.support.real_tokenizers import HUB_NAMES, find_packaged_file

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_TOKEN_COUNT = 1000
_TEMPLATE = """\
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or '' }}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking is defined and not enable_thinking %}<think>

</think>

{% endif %}"""


def save_weights(directory, logit_count, stop_token):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=logit_count,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        max_position_embeddings=1024,
        eos_token_id=stop_token,
    )
    LlamaForCausalLM(config).save_pretrained(directory)


def save_mistral_model(directory):
    """Save a model whose only tokenizer is Mistral's own file."""
    save_weights(directory, 32768, 2)
    name = "mistral_instruct_tokenizer_240323.model.v3"
    shutil.copy(find_packaged_file("mistral").with_name(name), directory / "tokenizer.model.v3")


def save_tiny_model(directory):
    """Save a model with SmolLM2's first tokens, and Qwen3's markers and `enable_thinking` flag.

    Its tokenizer's last token is text, and has no logit.
    """
    full_tokenizer = AutoTokenizer.from_pretrained(HUB_NAMES["smollm2"]).backend_tokenizer
    tokenizer_json = json.loads(full_tokenizer.to_str())
    model = tokenizer_json["model"]
    pieces = [piece for piece, token in model["vocab"].items() if token < _TOKEN_COUNT]
    pieces = sorted(pieces, key=model["vocab"].get)
    model["vocab"] = {piece: token for token, piece in enumerate(pieces)}
    model["merges"] = [pair for pair in model["merges"] if {*pair, "".join(pair)} <= {*pieces}]
    backend = Tokenizer.from_str(json.dumps(tokenizer_json))
    backend.add_tokens([*MARKERS, "<beyond>"])
    tokenizer = TokenizersBackend(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=_TEMPLATE
    )
    tokenizer.save_pretrained(directory)
    save_weights(directory, len(tokenizer) - 1, tokenizer.eos_token_id)
    return tokenizer
