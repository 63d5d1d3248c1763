"""Speculative decoding with a table's drafts, as a `custom_generate` loop of `model.generate`.

One forward pass scores a whole draft. Tokens are then chosen one at a time, with the same
processors and random numbers as in transformers' built-in loop, until one differs from the draft.
So a draft determines only which logits are precomputed, never which token is chosen.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import Cache, DynamicCache, GenerationConfig, GenerationMixin
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

# Maps the generated tokens and the remaining budget, or None, to a draft.
Propose = Callable[[list[int], int | None], list[int]]


def can_verify_drafts(model: Any) -> bool:
    """Return whether `model` reads plain token ids, and can drop a draft from its cache."""
    for name in ("generate", "prepare_inputs_for_generation"):
        if getattr(getattr(model, name), "__func__", None) is not getattr(GenerationMixin, name):
            return False
    if model.config.is_encoder_decoder:
        return False
    layers = {type(layer) for layer in DynamicCache(config=model.config).layers}
    is_attention = layers <= {DynamicLayer, DynamicSlidingWindowLayer}
    return is_attention and model._supports_default_dynamic_cache()


def make_speculative_loop(
    propose: Propose, budget: int | None, streamer: Any = None
) -> Callable[..., Tensor]:
    """Return a `custom_generate` loop for one unpadded prompt.

    `streamer` is a parameter because transformers does not pass it to a custom loop.
    """

    def run_loop(
        model: Any,
        input_ids: Tensor,
        logits_processor: Callable[[Tensor, Tensor], Tensor],
        stopping_criteria: Callable[[Tensor, None], Tensor],
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Tensor:
        tokens: list[int] = []
        max_new_tokens = generation_config.max_new_tokens
        for logits in _iterate_logits(
            model, model_kwargs, input_ids, tokens, max_new_tokens, budget, propose
        ):
            scores = logits_processor(
                input_ids, logits.to(input_ids.device, torch.float32, copy=True)
            )
            if generation_config.do_sample:
                token = torch.multinomial(scores.softmax(1), 1)
            else:
                token = scores.argmax(1, keepdim=True)
            input_ids = torch.cat([input_ids, token], 1)
            tokens.append(int(token))
            if streamer is not None:
                streamer.put(token[0].cpu())
            if stopping_criteria(input_ids, None).all():
                break
        if streamer is not None:
            streamer.end()
        return input_ids

    return run_loop


def _iterate_logits(
    model: Any,
    model_kwargs: Mapping[str, Any],
    prompt_ids: Tensor,
    tokens: list[int],
    max_new_tokens: int,
    budget: int | None,
    propose: Propose,
) -> Iterator[Tensor]:
    """Yield the logits that follow `tokens`. The caller appends one token after each yield."""
    # A cache without a config keeps entries outside a sliding window, so it can always be cropped.
    cache, prompt = DynamicCache(), prompt_ids[0].tolist()
    [cache_name] = (name for name, value in model_kwargs.items() if isinstance(value, Cache))
    max_length = len(prompt) + max_new_tokens
    context_length = min(
        getattr(model.config, "max_position_embeddings", None) or max_length, max_length
    )
    while True:
        sequence, cached_length = prompt + tokens, cache.get_seq_length()
        draft = propose(tokens, None if budget is None else budget - len(tokens))
        draft = draft[: max(context_length - len(sequence), 0)]
        inputs = {
            "input_ids": torch.tensor([sequence[cached_length:] + draft], device=model.device),
            "position_ids": torch.arange(
                cached_length, len(sequence) + len(draft), device=model.device
            )[None],
            "logits_to_keep": len(draft) + 1,
        }
        model_inputs = {
            name: value for name, value in inputs.items() if name in ("input_ids", *model_kwargs)
        }
        with OneDnnLinear() if _is_slow_for_few_rows(model) else nullcontext():
            logits = model(**model_inputs, **{cache_name: cache}, use_cache=True).logits
        for unverified_count in range(len(draft), -1, -1):
            yield logits[:, -unverified_count - 1]
            if unverified_count and tokens[-1] != draft[-unverified_count]:
                cache.crop(-unverified_count)
                break


def _is_slow_for_few_rows(model: Any) -> bool:
    """Return whether `model` multiplies float32 matrices with MKL, and oneDNN is available.

    MKL can take twice as long for a few rows as for one row, and oneDNN does not.
    """
    backends: Any = torch.backends
    uses_mkl = model.device.type == "cpu" and backends.mkl.is_available()
    is_float32 = model.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return bool(
        uses_mkl and is_float32 and backends.mkldnn.is_available() and backends.mkldnn.enabled
    )


class OneDnnLinear(TorchFunctionMode):
    """Runs this thread's plain float32 linear layers with oneDNN."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keyword_arguments: Any = None
    ) -> Any:
        if function is nn.functional.linear and not keyword_arguments:
            rows, weight, *bias = arguments
            if type(weight) is nn.Parameter and rows.is_cpu and rows.dtype == torch.float32:
                return function(rows.to_mkldnn(), weight, *bias).to_dense()
        return function(*arguments, **(keyword_arguments or {}))
