"""The constraint of one server request, and the matcher that applies it to an output.

An output has up to two stages, each with a separate table. A reasoning model is first constrained
by a table of free text that ends in its closing marker. As soon as that table accepts, the output
continues from the start state of the answer's table. One answer table therefore serves every
reasoning format. Each stage may have a token budget, within which the masks complete it.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Final, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fsmruntime.core.layout import NO_BUDGET, Int32Array
from fsmruntime.decoding.matcher import BaseMatcher
from fsmruntime.decoding.token_limit import (
    compute_change_probability,
    compute_mask_pair,
    is_output_changed,
    is_restricted_by_budget,
    unpack_bitmask,
)
from fsmruntime.table import Table

# The reasoning budget whose stage has `end == NO_BUDGET`.
NO_REASONING_BUDGET: Final = NO_BUDGET - 1


@dataclass(frozen=True, eq=False)
class ServedTable:
    """A table, with its serialized artifact for other processes and that artifact's digest."""

    table: Table
    artifact: bytes
    digest: str

    @classmethod
    def from_artifact(cls, table: Table, artifact: bytes) -> Self:
        """Pair `table` with `artifact`, its serialized form, and compute the SHA-256 digest."""
        return cls(table, artifact, hashlib.sha256(artifact).hexdigest())

    @property
    def nbytes(self) -> int:
        return self.table.nbytes + len(self.artifact)


class Stage(NamedTuple):
    """One stage of a constraint as serializable values, which a server sends with the request.

    Attributes:
        end: the output length within which the table must stop, or `NO_BUDGET`. The reasoning
            stage never consumes its stop token, so the answer starts at position `end - 1` at the
            latest.
    """

    digest: str
    artifact: bytes
    end: int


@dataclass(frozen=True)
class RequestConstraint:
    """The tables and token budgets of one request.

    Attributes:
        answer: the table of the answer.
        budget: the maximum length of the whole output, including its stop token. With `NO_BUDGET`,
            the masks ignore the token limit.
        reasoning: the table of the text before the answer. It has one accepting state.
        reasoning_budget: the maximum number of tokens before the answer, including the markers.
        requested_reasoning_budget: the value of `reasoning_budget` without a token limit, if the
            client's thinking budget sets one.
    """

    answer: ServedTable
    budget: int
    reasoning: ServedTable | None = None
    reasoning_budget: int = NO_REASONING_BUDGET
    requested_reasoning_budget: int = NO_REASONING_BUDGET

    @classmethod
    def from_stages(cls, stages: Sequence[Stage], load: Callable[[Stage], ServedTable]) -> Self:
        """Rebuild a constraint from `stages`. `load` returns the table of a stage."""
        first, last = stages[0], stages[-1]
        if len(stages) == 1:
            return cls(load(last), last.end)
        return cls(load(last), last.end, load(first), first.end - 1)

    @property
    def has_limit(self) -> bool:
        """Whether the masks force the output to complete within a token limit."""
        return self.budget != NO_BUDGET

    def remove_limit(self) -> Self:
        """Return a copy without the token limit. The client's thinking budget still applies."""
        return replace(self, budget=NO_BUDGET, reasoning_budget=self.requested_reasoning_budget)

    def get_stages(self) -> list[Stage]:
        """Return the reasoning stage, if there is one, and the answer stage."""
        ends = (self.reasoning, self.reasoning_budget + 1), (self.answer, self.budget)
        return [Stage(served.digest, served.artifact, end) for served, end in ends if served]


class Cursor(NamedTuple):
    """The values that determine the mask of one step."""

    position: int
    state: int
    is_reasoning: bool


class StagedMatcher(BaseMatcher):
    """Tracks the state of one output through the stages of a `RequestConstraint`.

    The inherited table and budget are those of the stage of the next token. Base methods are called
    by name, because `super()` adds about 10% to the time of a step.
    """

    def __init__(self, constraint: RequestConstraint) -> None:
        table, end = _get_stage(constraint, is_reasoning=True)
        BaseMatcher.__init__(self, table, end)
        self._constraint = constraint
        self._unlimited_constraint = (
            constraint.remove_limit() if constraint.has_limit else constraint
        )
        self._answer_position = None if constraint.reasoning else 0
        self._change_probabilities: dict[Cursor, float] = {}  # set by `record_scores`

    @property
    def answer_position(self) -> int | None:
        """The number of tokens before the answer, or None during the reasoning stage."""
        return self._answer_position

    @property
    def cursor(self) -> Cursor:
        """The cursor of the next token."""
        return self._get_cursor(self.position)

    def fill_bitmask(self, row: Int32Array) -> None:
        """Write the mask of the next token into `row`, which may cover only the model's logits."""
        word_count = self.table.bitmask_words
        if len(row) >= word_count:
            BaseMatcher.fill_bitmask(self, row)
        else:
            BaseMatcher.fill_bitmask(self, full_row := np.empty(word_count, np.int32))
            row[:] = full_row[: len(row)]

    def accept(self, token: int) -> bool:
        """Advance as `BaseMatcher.accept` does, and start the answer if the reasoning has ended."""
        if not BaseMatcher.accept(self, token):
            return False
        if self._answer_position is None and self.table.is_accepting(self._states[-1]):
            self._set_answer_position(self.position)
            self._states[-1] = self.table.start
        return True

    def rollback(self, count: int = 1) -> None:
        """Undo the last `count` accepted tokens, which may return to the reasoning stage."""
        BaseMatcher.rollback(self, count)
        if self._answer_position and self.position < self._answer_position:
            self._set_answer_position(None)

    def is_mask_restricted(self, cursor: Cursor) -> bool:
        """Return whether the token limit forbids a token at `cursor`."""
        return self._constraint.has_limit and is_restricted_by_budget(
            *self._get_mask_arguments(cursor)
        )

    def record_scores(
        self, cursor: Cursor, scores: NDArray[np.float32], temperature: float
    ) -> None:
        """Record the probability that the token limit changed the token at `cursor`.

        `scores` are the model's logits before masking. `temperature` is 0 for greedy search.
        """
        masks = compute_mask_pair(*self._get_mask_arguments(cursor))
        limited, unlimited = (unpack_bitmask(mask)[: len(scores)] for mask in masks)
        scores = np.where(unlimited, scores[: len(unlimited)], np.float32(-np.inf))
        probability = compute_change_probability(scores, limited, temperature)
        # Several branches of a draft tree can have the same cursor.
        previous = self._change_probabilities.get(cursor, 0)
        self._change_probabilities[cursor] = max(probability, previous)

    def find_changed_stages(self) -> list[str]:
        """Return the stages, of "reasoning" and "answer", whose text the token limit changed.

        A step with a restricted mask counts as changed, unless `record_scores` showed otherwise.
        """
        if not self._constraint.has_limit:
            return []
        probabilities: dict[str, list[float]] = {"reasoning": [], "answer": []}
        for cursor in filter(self.is_mask_restricted, map(self._get_cursor, range(self.position))):
            stage = "reasoning" if cursor.is_reasoning else "answer"
            probabilities[stage].append(self._change_probabilities.get(cursor, 1))
        return [stage for stage, steps in probabilities.items() if is_output_changed(steps)]

    def _set_answer_position(self, position: int | None) -> None:
        """Switch to the answer stage at `position`, or to the reasoning stage if it is None."""
        self._answer_position = position
        self.table, self._budget = _get_stage(self._constraint, is_reasoning=position is None)

    def _get_cursor(self, position: int) -> Cursor:
        is_reasoning = self._answer_position is None or position < self._answer_position
        return Cursor(position, self._states[position], is_reasoning)

    def _get_mask_arguments(self, cursor: Cursor) -> tuple[Table, int, int, int]:
        """Return the table, the state, and the budgets with and without the limit at `cursor`."""
        position, state, is_reasoning = cursor
        table, end = _get_stage(self._constraint, is_reasoning)
        _, unlimited_end = _get_stage(self._unlimited_constraint, is_reasoning)
        return table, state, end - position, unlimited_end - position


def _get_stage(constraint: RequestConstraint, is_reasoning: bool) -> tuple[Table, int]:
    """Return the table and `Stage.end` of the reasoning, if selected and present, or the answer."""
    if constraint.reasoning and is_reasoning:
        return constraint.reasoning.table, constraint.reasoning_budget + 1
    return constraint.answer.table, constraint.budget
