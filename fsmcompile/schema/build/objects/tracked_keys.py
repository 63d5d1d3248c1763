"""Tracks required keys in memory bits where automaton states for them would grow exponentially.

A state with a `TrackedKeySet` does not record which of those keys are present. That is sound only
for a key that every branch requires with the same value constraint, and that affects no formula.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from fsmcompile.schema.build.branches import Branch
from fsmcompile.schema.build.objects.positions import ObjectBranch, iter_affected_literals
from fsmcompile.schema.logic.constraint import Constraint
from fsmcompile.schema.logic.formula import FALSE, TRUE


class TrackedKeySet:
    """Required keys and their value constraints, in prerequisite order if there is one."""

    def __init__(self, values: dict[str, Constraint]) -> None:
        self.values = values
        self.keys = list(values)
        self.indices = {key: index for index, key in enumerate(values)}

    def count_prerequisites(self, branch: ObjectBranch, key: str) -> int:
        """Return how many keys of this set must precede `key` in `branch`."""
        unordered = branch.position.unordered
        if not unordered.has_prerequisites:
            return 0
        rank = unordered.ranks.get(key, len(unordered.required))
        return bisect_left(self.keys, rank, key=unordered.ranks.__getitem__)


class TrackingResult(NamedTuple):
    """The keys that move to the memory, with their value constraints, and the updated branches."""

    values: tuple[tuple[str, Constraint], ...]
    branches: tuple[ObjectBranch, ...]  # with those keys removed from `missing_required`


def move_keys_to_memory(
    branches: Sequence[ObjectBranch], has_tracked_sets: bool
) -> TrackingResult | None:
    """Select the keys to track before `branches` read a key; return None if none saves states."""
    positions = [branch.position for branch in branches]
    first = positions[0]
    if not all(position.missing_required for position in positions):
        return None
    has_optional = any(
        next(position.iter_optional_keys(), None) is not None for position in positions
    )
    if first.unordered.has_prerequisites and (has_tracked_sets or not has_optional):
        return None  # The required keys form a chain, which needs few states.

    # With prerequisites, the last key is not tracked, so the state after it implies all others.
    missing_keys = []
    for position in positions:
        keys = position.unordered.decode_required_keys(position.missing_required)
        missing_keys.append(keys[:-1] if position.unordered.has_prerequisites else keys)
    common = set(missing_keys[0]).intersection(*missing_keys[1:])
    values = {key: first.unordered.fields[key].value for key in missing_keys[0] if key in common}
    for branch in branches:
        fields, is_trivial = branch.position.unordered.fields, branch.formulas == (TRUE,)
        values = {
            key: value
            for key, value in values.items()
            if fields[key].value is value
            and (is_trivial or not any(iter_affected_literals(branch, key)))
        }
    if first.unordered.has_prerequisites and any(
        [key for key in keys if key in values] != [*values] for keys in missing_keys
    ):
        return None
    has_others = has_optional or any(
        position.additional.allowed is not FALSE for position in positions
    )
    if len(values) < (1 if has_others else 3):
        return None

    def remove_tracked_keys(branch: ObjectBranch) -> ObjectBranch:
        position = branch.position
        tracked_mask = sum(1 << position.unordered.ranks[key] for key in values)
        return Branch(
            branch.query_index,
            position._replace(missing_required=position.missing_required ^ tracked_mask),
            branch.formulas,
        )

    return TrackingResult(tuple(values.items()), tuple(map(remove_tracked_keys, branches)))
