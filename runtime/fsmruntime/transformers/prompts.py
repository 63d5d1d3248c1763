"""Encodes texts and chats as a padded batch, and detects a reasoning block left open by each."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

# Plain text, or messages for the tokenizer's chat template.
Prompt = str | Sequence[Mapping[str, Any]]

# The arguments of `generate` that are forwarded to the chat template under the same names.
TEMPLATE_ARGUMENTS: Final[Sequence[str]] = (
    "tools",
    "documents",
    "enable_thinking",
    "reasoning_effort",
)

# The opening and closing markers of the reasoning block, for the model families that have one.
_REASONING_MARKERS: Final = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|START_THINKING|>": "<|END_THINKING|>",
}


class EncodedPrompt(NamedTuple):
    """A prompt's tokens and, if it ends by opening a reasoning block, the marker that closes it."""

    tokens: list[int]
    reasoning_end: str | None


def as_batch(prompts: Any) -> list[Prompt]:
    """Return `prompts` as a list, in which a single text or a single chat is one element."""
    batch: list[Any] = [prompts] if isinstance(prompts, str) else list(prompts)
    return [batch] if any(isinstance(element, Mapping) for element in batch) else batch


def encode_prompt(
    tokenizer: Any, prompt: Prompt, template_arguments: Mapping[str, Any], opens_reasoning: bool
) -> EncodedPrompt:
    """Tokenize `prompt`, after applying the chat template if it is a chat.

    Some templates, such as Qwen3's, expect the model to open the reasoning block, which a schema
    would forbid. If `opens_reasoning` and `enable_thinking` are true, the opening marker is
    appended to the prompt.
    """
    if isinstance(prompt, str):
        if template_arguments:
            raise ValueError(
                f"the chat template's arguments ({', '.join(template_arguments)}) need a chat, "
                "but a prompt is plain text"
            )
        text = prompt
    else:
        text = _render_chat(tokenizer, prompt, template_arguments, opens_reasoning)
    tokens = tokenizer.encode(text, add_special_tokens=isinstance(prompt, str))
    if not tokens:
        raise ValueError("a prompt is empty")
    closing_markers = (
        end for start, end in _REASONING_MARKERS.items() if text.rstrip().endswith(start)
    )
    return EncodedPrompt(tokens, next(closing_markers, None))


def _render_chat(
    tokenizer: Any, chat: Prompt, arguments: Mapping[str, Any], opens_reasoning: bool
) -> str:
    """Return the text of `chat`, and warn of `arguments` that the template does not use."""
    settings = {"add_generation_prompt": not arguments.get("continue_final_message"), **arguments}
    text: str = tokenizer.apply_chat_template(chat, tokenize=False, **settings)
    template = tokenizer.get_chat_template(arguments.get("chat_template"), arguments.get("tools"))
    for name in TEMPLATE_ARGUMENTS:
        if arguments.get(name) and name not in template:
            warnings.warn(f"this tokenizer's chat template ignores {name}", stacklevel=2)
    if opens_reasoning and arguments.get("enable_thinking"):
        for start, end in _REASONING_MARKERS.items():
            if end in template and not text.rstrip().endswith((start, end)):
                return f"{text}{start}\n"
    return text


def pad_prompts(
    model: PreTrainedModel, prompts: Sequence[EncodedPrompt], pad_token: int
) -> dict[str, Tensor]:
    """Return `input_ids` and `attention_mask` for `prompts`, padded with `pad_token`.

    The tokenizer is not used, since it may have no pad token or may pad on the wrong side.
    """
    rows = [torch.tensor(prompt.tokens, dtype=torch.int64) for prompt in prompts]
    side = "right" if model.config.is_encoder_decoder else "left"
    input_ids = pad_sequence(rows, True, pad_token, side)
    attention_mask = pad_sequence([torch.ones_like(row) for row in rows], True, 0, side)
    return {
        "input_ids": input_ids.to(model.device),
        "attention_mask": attention_mask.to(model.device),
    }
