"""Host-side validation of a vLLM request's outputs, and detection of changes by the token limit.

The front end has no logits, so it can only determine whether the limit restricted a mask. If it
did, the choice is generated again with the same seed and with masks that ignore the limit. Unless
that gives the same tokens, the choice is marked with the finish reason "length".
"""

from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from vllm.exceptions import GenerationError, VLLMError
from vllm.sampling_params import RequestOutputKind

from fsmruntime.serving import RequestConstraint, StagedMatcher
from fsmruntime.vllm import STAGES_ARGUMENT
from fsmserve.admission import report_output

# Takes `SamplingParams` and a suffix for the request id, and yields the engine's outputs.
Generate = Callable[[Any, str], AsyncGenerator[Any, None]]


class OutputFollower:
    """Tracks the choices of one request. `params` are the engine's `SamplingParams`."""

    def __init__(self, constraint: RequestConstraint, params: Any) -> None:
        self._constraint, self._params = constraint, params
        self._matchers = defaultdict[int, StagedMatcher](lambda: StagedMatcher(constraint))
        self._tokens = defaultdict[int, list[int]](list)

    async def stream_outputs(self, generate: Generate) -> AsyncGenerator[Any, None]:
        """Run the request, and yield its outputs once they are checked and marked."""
        async with aclosing(generate(self._params, "")) as outputs:
            async for output in outputs:
                for choice in self._accept_tokens(output):
                    stages = self._matchers[choice.index].find_changed_stages()
                    if stages and await self._is_reproduced(choice.index, generate):
                        stages = []
                    self._finish_choice(choice, stages)
                yield output

    def mark_output(self, output: Any) -> None:
        """Mark each choice whose mask the limit restricted, without generating it again."""
        for choice in self._accept_tokens(output):
            self._finish_choice(choice, self._matchers[choice.index].find_changed_stages())

    def _accept_tokens(self, output: Any) -> list[Any]:
        """Check the new tokens of `output`, and return the choices that they finish."""
        is_delta = self._params.output_kind is RequestOutputKind.DELTA
        finished_choices = []
        for choice in output.outputs:
            matcher = self._matchers[choice.index]
            new_tokens = choice.token_ids if is_delta else choice.token_ids[matcher.position :]
            if not all(map(matcher.accept, new_tokens)):
                raise GenerationError("the engine generated a token that the constraint forbids")
            self._tokens[choice.index] += new_tokens
            if new_tokens and matcher.is_finished:
                finished_choices.append(choice)
        return finished_choices

    def _finish_choice(self, choice: Any, closed_stages: list[str]) -> None:
        report_output(self._matchers[choice.index], closed_stages)
        if closed_stages:
            choice.finish_reason, choice.stop_reason = "length", None

    async def _is_reproduced(self, index: int, generate: Generate) -> bool:
        """Return whether choice `index` has the same tokens when the masks ignore the limit."""
        expected, params = self._tokens[index], self._params.clone()
        params.n, params.max_tokens = 1, len(expected)
        params.seed = None if params.seed is None else params.seed + index  # as vLLM seeds `n`
        params.output_kind = RequestOutputKind.DELTA
        params.logprobs = params.prompt_logprobs = None
        params.extra_args = params.extra_args | {
            STAGES_ARGUMENT: self._constraint.remove_limit().get_stages()
        }
        params.extra_args.pop("kv_transfer_params", None)  # The remote prefill has been released.
        tokens: list[int] = []
        try:
            async with aclosing(generate(params, f"-unlimited-{index}")) as outputs:
                async for output in outputs:
                    tokens += output.outputs[0].token_ids
                    if tokens != expected[: len(tokens)]:
                        break
        except VLLMError:  # An overloaded engine may reject it. The reply itself is still valid.
            return False
        return tokens == expected
