"""`generate`, which turns prompts into constrained texts and typed values in one call."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Final

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from fsmruntime.decoding.drafts import Drafter
from fsmruntime.decoding.token_limit import OnTokenLimit, parse_on_token_limit
from fsmruntime.errors import VocabularyError
from fsmruntime.table import Table
from fsmruntime.transformers import sources
from fsmruntime.transformers.outputs import Generation, OutputEnding, build_generation
from fsmruntime.transformers.processor import get_vocabulary, validate_tables
from fsmruntime.transformers.prompts import (
    TEMPLATE_ARGUMENTS,
    Prompt,
    as_batch,
    encode_prompt,
    pad_prompts,
)
from fsmruntime.transformers.recorder import RecordingProcessor
from fsmruntime.transformers.speculation import can_verify_drafts, make_speculative_loop
from fsmruntime.vocabulary import Vocabulary

# Arguments of `model.generate` that the speculative loop supports, besides the config's fields.
_DRAFT_LOOP_ARGUMENTS: Final = {
    *("generation_config", "logits_processor", "prefix_allowed_tokens_fn"),
    *("stopping_criteria", "streamer"),
}
# Settings that it does not support. They select another loop or cache, or need arguments that
# transformers passes only to its built-in loops.
_DRAFT_INCOMPATIBLE_SETTINGS: Final = (
    *(
        "assistant_early_exit",
        "prompt_lookup_num_tokens",
        "use_mtp",
        "penalty_alpha",
        "dola_layers",
    ),
    *("constraints", "force_words_ids", "cache_implementation", "prefill_chunk_size"),
    *("output_scores", "stop_strings", "token_healing"),
)


def generate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    tables: object,
    prompts: Prompt | Sequence[Prompt],
    *,
    max_new_tokens: int,
    on_token_limit: OnTokenLimit = "truncate",
    trace: bool = False,
    drafts: bool = True,
    options: object = None,
    free_until: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    **generate_kwargs: Any,
) -> list[Generation]:
    """Generate outputs that their tables constrain, in one left-padded batch.

    Args:
        tables: a table, a JSON Schema or a Python type such as a Pydantic class, for all prompts;
            or a list with one for each prompt, in which None leaves a prompt unconstrained. A
            schema or a type is compiled through the cache.
        prompts: a text, a chat (a list of messages), or a list of texts and chats.
        on_token_limit: "truncate" cuts off an output that reaches `max_new_tokens`, which is then
            not `complete`. "complete" forces a valid end within the limit, and sets `closed_early`
            if that changed the output.
        trace: record where the mask overrode the model, at the cost of a softmax for each token.
        drafts: save forward passes by speculative decoding of the tokens that the table makes
            predictable. This applies to greedy search or sampling of a single output, and changes
            its scores only by rounding.
        options: the `fsmcompile.Options` for a schema or a type.
        free_until: the marker that ends the model's reasoning, before a schema's or a type's value.
            The default is the closing marker of the reasoning block that the prompt opens, if any.
        chat_template_kwargs: passed to `tokenizer.apply_chat_template`.
        generate_kwargs: passed to `model.generate`, except that `tools`, `documents`,
            `enable_thinking` and `reasoning_effort` go to the chat template.

    Returns:
        `num_return_sequences` generations for each prompt, in the order of `prompts`.

    Raises:
        CompileError: a schema or a type cannot be enforced.
        VocabularyError: a table was built for a different vocabulary, or a stop token is text.
        TokenBudgetError: `on_token_limit` is "complete", and `max_new_tokens` is less than a
            table's `min_tokens`.
    """
    budget = max_new_tokens if parse_on_token_limit(on_token_limit) == "complete" else None
    batch, vocabulary = as_batch(prompts), get_vocabulary(tokenizer)
    constraints = sources.broadcast_to_prompts(tables, len(batch))
    if not batch:
        return []
    if (options or free_until) and not any(map(sources.is_source, constraints)):
        raise ValueError(
            "options and free_until apply only when tables holds a schema or a type; "
            "a table has its own options and delimiter"
        )
    template_arguments = {
        **{
            name: generate_kwargs.pop(name)
            for name in TEMPLATE_ARGUMENTS
            if name in generate_kwargs
        },
        **(chat_template_kwargs or {}),
    }
    encoded = [
        encode_prompt(tokenizer, prompt, template_arguments, sources.is_source(constraint))
        for prompt, constraint in zip(batch, constraints, strict=True)
    ]
    delimiters = [free_until or prompt.reasoning_end for prompt in encoded]
    prompt_tables = sources.resolve_tables(constraints, delimiters, vocabulary, options)
    prompt_tables = validate_tables(prompt_tables, vocabulary, budget)
    settings = _GenerationSettings(model, generate_kwargs)
    stop_tokens = settings.collect_stop_tokens(prompt_tables) or list(vocabulary.stop_tokens)
    extended_tables = {
        table: _add_stop_tokens(table, stop_tokens, vocabulary)
        for table in set(prompt_tables)
        if table
    }
    prompt_tables = [table and extended_tables[table] for table in prompt_tables]

    pad_token = stop_tokens[0] if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    recorder = RecordingProcessor(
        prompt_tables, vocabulary, budget, settings.get_temperature(), model.device, trace
    )
    arguments = {
        **({"tokenizer": tokenizer} if settings["stop_strings"] else {}),
        **settings.make_decoder_prompt(len(batch)),
        **pad_prompts(model, encoded, pad_token),
        **generate_kwargs,
        "logits_processor": LogitsProcessorList([*(settings["logits_processor"] or ()), recorder]),
        "max_new_tokens": max_new_tokens,
        "eos_token_id": stop_tokens,
        # Padding with a stop token makes a row that stops early end where its padding starts.
        "pad_token_id": stop_tokens[0],
    }
    if drafts and len(batch) == 1 and prompt_tables[0] and settings.can_use_drafts():
        encode = partial(tokenizer.encode, add_special_tokens=False)
        drafter = Drafter(prompt_tables[0], vocabulary, encode, encoded[0].tokens)
        arguments["custom_generate"] = make_speculative_loop(
            drafter.propose, budget, settings["streamer"]
        )
    output = model.generate(**arguments)  # type: ignore[operator]
    sequences = output if isinstance(output, Tensor) else output.sequences

    generations = []
    for row, generated in enumerate(sequences[:, recorder.prompt_length :].tolist()):
        prompt_index, sample_index = divmod(row, len(sequences) // len(batch))
        end = next(
            (index for index, token in enumerate(generated) if token in stop_tokens), len(generated)
        )
        steps = recorder.get_steps(prompt_index, tuple(generated[: end + 1])) if trace else ()
        # A stop string also ends a row without a stop token, but the caller requested that end.
        is_cut_off = end == len(generated) and (
            end >= max_new_tokens or not settings["stop_strings"]
        )
        closed_early = recorder.is_closed_early(
            prompt_index, None if settings.has_beams() else sample_index, end + 1
        )
        ending = OutputEnding(is_cut_off, closed_early)
        table, python_type = (
            prompt_tables[prompt_index],
            sources.get_python_type(constraints[prompt_index]),
        )
        generations.append(
            build_generation(tuple(generated[:end]), ending, table, vocabulary, steps, python_type)
        )
    return generations


class _GenerationSettings:
    """The arguments of `model.generate`, with defaults from the generation configs."""

    def __init__(self, model: PreTrainedModel, arguments: Mapping[str, Any]) -> None:
        self._model = model
        self._arguments = arguments
        if arguments.get("cache_implementation") == "paged":
            raise ValueError('cache_implementation="paged" ignores logits processors')
        if arguments.get("assistant_tokenizer") is not None:
            raise VocabularyError(
                "assistant_tokenizer must be None: an assistant must share the model's tokenizer"
            )

    def __getitem__(self, name: str) -> Any:
        if name in self._arguments:
            return self._arguments[name]
        configs = self._arguments.get("generation_config"), self._model.generation_config
        values = (getattr(config, name, None) for config in configs)
        return next((value for value in values if value is not None), None)

    def collect_stop_tokens(self, tables: Sequence[Table | None]) -> list[int]:
        """Return the sorted union of `eos_token_id` and the stop tokens of `tables`."""
        eos_ids = self["eos_token_id"]
        stop_tokens = set() if eos_ids is None else set(torch.as_tensor(eos_ids).flatten().tolist())
        return sorted(stop_tokens.union(*(table.stop_tokens for table in set(tables) if table)))

    def has_beams(self) -> bool:
        return bool((self["num_beams"] or 1) > 1)

    def get_temperature(self) -> float:
        """Return the sampling temperature, or 0 for greedy search.

        Beam search counts as temperature 1, since it also expands tokens other than the best.
        """
        if self["do_sample"]:
            return float(self["temperature"] or 1)
        return float(self.has_beams())

    def can_use_drafts(self) -> bool:
        """Return whether the speculative loop supports these settings and this model."""
        return (
            self._arguments.keys()
            <= _DRAFT_LOOP_ARGUMENTS | vars(self._model.generation_config).keys()
            and not any(self[name] for name in _DRAFT_INCOMPATIBLE_SETTINGS)
            and (self["num_beams"] or 1) == (self["num_return_sequences"] or 1) == 1
            and self["use_cache"] is not False
            # Processes that share a model's weights must all run the same forward passes.
            and not (torch.distributed.is_available() and torch.distributed.is_initialized())
            and can_verify_drafts(self._model)
        )

    def make_decoder_prompt(self, row_count: int) -> dict[str, Tensor]:
        """Return arguments that put a forced first token, as in BART, in the decoder's prompt.

        That token is not text, so a table would forbid it.
        """
        forced_token = self["forced_bos_token_id"]
        if forced_token is None or not self._model.config.is_encoder_decoder:
            return {}
        return {
            "decoder_input_ids": torch.full((row_count, 1), forced_token, device=self._model.device)
        }


def _add_stop_tokens(table: Table, stop_tokens: Sequence[int], vocabulary: Vocabulary) -> Table:
    """Return `table` extended with `stop_tokens`, none of which may be a text token."""
    for token in stop_tokens:
        if token < len(vocabulary) and vocabulary[token]:
            raise VocabularyError(
                f"stop token {token} is the text {vocabulary[token]!r}, and would truncate outputs"
            )
    return table.with_stop_tokens(stop_tokens)
