"""Explores the states of an object and their key transitions, by subset construction.

The input is one start branch for each `ObjectPlan`, and the output is a graph of `ObjectState`. A
state records its branches and their residual formulas. It does not record which other keys are
present: such a key is a self-loop, and a memory bit prevents it from repeating.

In declared order, a state accepts its next key and every key that is accepted after skipping that
one. It stores one transition and a link to its skip state, so the construction is linear in the
number of keys. A chain of skip states ends at a base state, which accepts the unordered keys and
the additional keys.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from fsmcompile.schema.build.branches import (
    Branch,
    IfValue,
    ValueTransition,
    build_value_transition,
    compute_closing_outcome,
)
from fsmcompile.schema.build.context import BuildContext
from fsmcompile.schema.build.objects.plans import ObjectPlan, PlannedField
from fsmcompile.schema.build.objects.positions import (
    KeyOrder,
    MinNamedKeys,
    ObjectBranch,
    ObjectPosition,
    OrderedFields,
    UnorderedFields,
    advance_branch,
    derive_by_key,
    evaluate_on_close,
    match_key,
)
from fsmcompile.schema.build.objects.tracked_keys import (
    TrackedKeySet,
    TrackingResult,
    move_keys_to_memory,
)
from fsmcompile.schema.build.queries import Outcome, TypedQuery
from fsmcompile.schema.build.strings import StringClasses, Valuation, make_string_valuation
from fsmcompile.schema.logic.constraint import Constraint, intersect_constraints
from fsmcompile.schema.logic.formula import FALSE, Formula, evaluate_formula, make_disjunction
from fsmcompile.schema.logic.literals import AllProperties, HasKey, MinSize, SomeProperty

_MIN_PROPERTIES_DETAIL = "undeclared keys may repeat, so only one counts towards minProperties"
_LAST_KEY_DETAIL = "undeclared keys may repeat, so only the last can be the exception to a rule"

ObjectBranches = tuple[ObjectBranch, ...]
PendingBranches = list[tuple[Constraint, ObjectBranch]]


class TooManyStatesError(Exception):
    """The object exceeds its transition limit, and must be built with a stricter key order."""


@dataclass(eq=False, slots=True)
class ObjectState:
    """A set of branches, with the transitions on the keys that may follow.

    Attributes:
        tracked_sets: the sets of required keys that the memory tracks.
        optional_count: the number of optional keys read while `minProperties` is unmet, else None.
        outcome: the outcome if the object ends here.
        named_transitions: for each key that differs from `skip_state`, its transition, or None to
            reject the key.
        key_classes: at a base state that accepts additional keys, their equivalence classes.
        additional_transitions: the transition for each of those classes.
    """

    branches: ObjectBranches
    tracked_sets: tuple[TrackedKeySet, ...]
    optional_count: int | None
    outcome: Outcome
    named_transitions: dict[str, "KeyTransition | None"] = field(default_factory=dict)
    skip_state: "ObjectState | None" = None
    key_classes: StringClasses | None = None
    additional_transitions: list["KeyTransition | None"] = field(default_factory=list)

    def iter_successors(self) -> Iterator["ObjectState"]:
        for transition in (*self.named_transitions.values(), *self.additional_transitions):
            yield from transition.targets if transition else ()
        if self.skip_state:
            yield self.skip_state


class KeyEffect(NamedTuple):
    """The memory tests and updates of a named key.

    Attributes:
        may_repeat: whether only a memory bit prevents the key from repeating.
        prerequisite: a tracked key that must already be present.
        reserves: the set whose tracking, and token reservation, this key starts.
        releases: the tracked set that contains this key.
    """

    may_repeat: bool = False
    prerequisite: str | None = None
    reserves: TrackedKeySet | None = None
    releases: TrackedKeySet | None = None


class KeyTransition(NamedTuple):
    """The value after a key, the target state at each of its ports, and the memory effect."""

    value: ValueTransition[ObjectPosition]
    targets: list[ObjectState]
    effect: KeyEffect


class ObjectStateExplorer:
    """Explores one object's states, and raises `TooManyStatesError` beyond `max_transitions`."""

    def __init__(
        self, context: BuildContext, order: KeyOrder, max_transitions: float, can_track_keys: bool
    ) -> None:
        self._can_track_keys = can_track_keys
        self.states: list[ObjectState] = []
        self._context = context
        self._order = order
        self._remaining_transitions = max_transitions
        self._interned_states: dict[object, ObjectState] = {}
        self._ordered_fields: dict[tuple[PlannedField, OrderedFields | None], OrderedFields] = {}
        self._unordered: dict[object, UnorderedFields] = {}
        self._tracking_results: dict[tuple[ObjectBranches, bool], TrackingResult | None] = {}
        self._tracked_sets: dict[object, TrackedKeySet] = {}
        self._keys: set[str] = set()

    def make_start_branch(self, query: TypedQuery, plan: ObjectPlan) -> ObjectBranch:
        self._keys.update(object_field.key for object_field in plan.fields)
        ordered, unordered_fields = None, []
        for object_field in reversed(plan.fields):
            if object_field.declared and self._order is KeyOrder.DECLARED:
                node = OrderedFields(
                    object_field,
                    ordered,
                    object_field.required or bool(ordered and ordered.has_required),
                )
                ordered = self._ordered_fields.setdefault((object_field, ordered), node)
            else:
                unordered_fields.append(object_field)
        fields = tuple(reversed(unordered_fields))
        formulas = plan.formulas if self._order is KeyOrder.SEQUENCED else ()
        tested_keys = frozenset(
            literal.key
            for formula in formulas
            for literal in formula.literals
            if isinstance(literal, HasKey)
        )
        unordered = self._unordered.setdefault(
            (fields, tested_keys), UnorderedFields(fields, self._order, tested_keys)
        )
        missing_required = (1 << len(unordered.required)) - 1
        return Branch(
            query.query_index,
            ObjectPosition(ordered, unordered, missing_required, frozenset(), plan.additional),
            plan.formulas,
        )

    def explore_states(self, branches: ObjectBranches) -> ObjectState:
        """Find all states that are reachable from `branches`, and return the start state."""
        start = self._intern_state(branches, (), 0)
        for state in self.states:
            self._context.charge_steps(len(state.branches))
            if node := next(
                filter(None, (branch.position.ordered for branch in state.branches)), None
            ):
                key = node.field.key
                state.named_transitions[key] = self._read_key(state, state.branches, key)
                remaining = tuple(_skip_key(state.branches, key))
                state.skip_state = self._intern_state(remaining, (), state.optional_count)
            else:
                self._expand_base(state)
        return start

    def _intern_state(
        self,
        branches: ObjectBranches,
        tracked_sets: tuple[TrackedKeySet, ...],
        optional_count: int | None,
    ) -> ObjectState:
        if optional_count is not None and not any(map(_has_unmet_min_properties, branches)):
            optional_count = None
        key = frozenset(branches), tracked_sets, optional_count
        if key not in self._interned_states:
            outcome = compute_closing_outcome(
                (branch for branch in branches if branch.position.can_close), evaluate_on_close
            )
            self._interned_states[key] = state = ObjectState(
                branches, tracked_sets, optional_count, outcome
            )
            self.states.append(state)
        return self._interned_states[key]

    def _make_transition(
        self,
        pending: PendingBranches,
        tracked_sets: tuple[TrackedKeySet, ...],
        optional_count: int | None,
        effect: KeyEffect,
        key: str | None = None,
    ) -> KeyTransition | None:
        """Return the transition on the value that `pending` constrains, or None if none is valid.

        `optional_count` is incremented in each target that has a branch in which `key` is optional.
        """
        value = build_value_transition(self._context, pending)
        if value is None:
            return None
        targets = []
        for branches in value.successors:
            target_count = optional_count
            if optional_count is not None and key is not None:
                target_count = optional_count + any(
                    _is_optional(branch, key) for branch in branches
                )
            targets.append(self._intern_state(branches, tracked_sets, target_count))
        return KeyTransition(value, targets, effect)

    def _expand_base(self, state: ObjectState) -> None:
        """Add the transitions of the base state `state`, for its unordered and additional keys."""
        # For each key, the branches that accept it as a named key in this state.
        branches_by_key: dict[str, list[ObjectBranch]] = {}
        optional_keys = set()
        for branch in state.branches:
            optional_keys.update(keys := list(branch.position.iter_optional_keys()))
            for key in keys + branch.position.get_next_required_keys():
                branches_by_key.setdefault(key, []).append(branch)
        open_branches = [
            branch for branch in state.branches if branch.position.accepts_additional_keys
        ]
        if open_branches:
            allowed = [branch.position.additional.allowed for branch in open_branches]
            tests = [test for branch in open_branches for test in _iter_key_tests(branch)]
            # Keys that only earlier states in the skip chain accept must also fit the count limit.
            state.key_classes = StringClasses(
                self._context, make_disjunction(allowed), allowed + tests, self._keys
            )
            for valuation in state.key_classes.valuations:
                pending = list(self._read_additional_key(open_branches, valuation))
                state.additional_transitions.append(
                    self._make_transition(
                        pending, state.tracked_sets, state.optional_count, KeyEffect()
                    )
                )
            branches_by_key = {key: [] for key in state.key_classes.names} | branches_by_key

        key_count = len(branches_by_key) + sum(len(key_set.keys) for key_set in state.tracked_sets)
        literal_count = sum(
            len(formula.literals) for branch in state.branches for formula in branch.formulas
        )
        self._context.charge_steps(key_count * (4 + len(open_branches) + literal_count) // 8)
        self._remaining_transitions -= (
            key_count * (1 + literal_count / 8) + sum(map(len, branches_by_key.values())) / 2
        )
        if self._remaining_transitions < 0:
            raise TooManyStatesError
        for key_set in state.tracked_sets:
            state.named_transitions.update(
                (key, self._read_tracked_key(state, key_set, key)) for key in key_set.keys
            )
        for key, branches in branches_by_key.items():
            if key not in state.named_transitions:
                branches = (
                    list(dict.fromkeys(branches + open_branches)) if open_branches else branches
                )
                transition = self._read_key(state, branches, key)
                count = state.optional_count
                is_exhausted = count is not None and count >= len(optional_keys)
                state.named_transitions[key] = (
                    None
                    if transition and transition.effect.may_repeat and is_exhausted
                    else transition
                )

    def _read_tracked_key(
        self, state: ObjectState, key_set: TrackedKeySet, key: str, reserves: bool = False
    ) -> KeyTransition | None:
        """Return the transition on `key` of `key_set`, which leaves every branch unchanged."""
        if not any(branch.position.are_prerequisites_met(key) for branch in state.branches):
            return None
        index = key_set.count_prerequisites(state.branches[0], key)
        effect = KeyEffect(
            not reserves,
            key_set.keys[index - 1] if index else None,
            key_set if reserves else None,
            key_set,
        )
        pending = [(key_set.values[key], branch) for branch in state.branches]
        return self._make_transition(pending, state.tracked_sets, state.optional_count, effect)

    def _read_key(
        self, state: ObjectState, branches: Sequence[ObjectBranch], key: str
    ) -> KeyTransition | None:
        """Return the transition of `branches` on `key`, or None if none of them accepts it.

        `matches` are the branches that name `key`, and `open_branches` accept it as an additional
        key.
        """
        matches, open_branches = [], []
        for branch in branches:
            position = branch.position
            if key_match := match_key(branch, key):
                matches.append((branch, key_match))
            elif position.accepts_additional_keys and key not in position.additional.named:
                open_branches.append(branch)
        if matches and open_branches and self._context.bounds.prunes_branches:
            detail = "a key that some branches declare rules out the other branches"
            self._context.record_narrowing("branches", detail, "max_states")
            open_branches = []
        tracked_sets, reserves, optional_count = state.tracked_sets, None, state.optional_count

        if (
            matches
            and not open_branches
            and (
                tracking := self._try_track_keys(
                    tuple(branch for branch, _ in matches), bool(tracked_sets)
                )
            )
        ):
            reserves = self._tracked_sets.setdefault(
                tracking.values, TrackedKeySet(dict(tracking.values))
            )
            tracked_sets = (*tracked_sets, reserves)
            if key in reserves.values:
                return self._read_tracked_key(
                    self._intern_state(tracking.branches, tracked_sets, optional_count),
                    reserves,
                    key,
                    True,
                )
            matches = [
                (branch, key_match)
                for branch in tracking.branches
                if (key_match := match_key(branch, key))
            ]
        pending = [(key_match.value, key_match.branch) for _, key_match in matches]
        pending += (
            self._read_additional_key(open_branches, make_string_valuation(key))
            if open_branches
            else ()
        )
        if not pending:
            return None

        prerequisite = None
        for key_set in state.tracked_sets:
            if count := min(
                key_set.count_prerequisites(branch, key)
                for branch in (*(branch for branch, _ in matches), *open_branches)
            ):
                prerequisite, tracked_sets = (
                    key_set.keys[count - 1],
                    tracked_sets if count < len(key_set.keys) else (),
                )
        if matches:
            may_repeat = not any(key_match.is_new for _, key_match in matches)
        else:
            # The distance search cannot rely on a guarded key, so a key that may be needed is left
            # unguarded.
            may_repeat = optional_count is None and not any(
                map(_is_matching_key_required, open_branches)
            )
        return self._make_transition(
            pending,
            tracked_sets,
            optional_count,
            KeyEffect(may_repeat, prerequisite, reserves),
            key,
        )

    def _try_track_keys(
        self, branches: ObjectBranches, has_tracked_sets: bool
    ) -> TrackingResult | None:
        if not (self._can_track_keys and branches[0].position.missing_required):
            return None
        if (branches, has_tracked_sets) not in self._tracking_results:
            self._tracking_results[branches, has_tracked_sets] = move_keys_to_memory(
                branches, has_tracked_sets
            )
        return self._tracking_results[branches, has_tracked_sets]

    def _read_additional_key(
        self, branches: Iterable[ObjectBranch], valuation: Valuation
    ) -> Iterator[tuple[Constraint, ObjectBranch]]:
        """Yield the value constraint and successor of each branch that accepts an additional key.

        `valuation` evaluates string literals on that key.
        """
        for branch in branches:
            node, additional, skipped = branch.position.ordered, branch.position.additional, []
            while node and not node.field.required:
                skipped.append(node.field)
                node = node.tail
            if node or not evaluate_formula(additional.allowed, valuation):
                continue
            branch = advance_branch(branch, branch.position._replace(ordered=None), skipped)
            branch = branch.rewrite_formulas(partial(derive_by_key, None, valuation))
            for literal in (literal for formula in branch.formulas for literal in formula.literals):
                if isinstance(literal, MinNamedKeys):
                    self._context.record_narrowing("repeats", _MIN_PROPERTIES_DETAIL)
                elif isinstance(literal, IfValue) and isinstance(literal.then, SomeProperty):
                    self._context.record_narrowing("repeats", _LAST_KEY_DETAIL)
            values = (
                rule.value
                for rule in additional.rules
                if not evaluate_formula(rule.exempt, valuation)
            )
            yield intersect_constraints(values), branch


def _has_unmet_min_properties(branch: ObjectBranch) -> bool:
    literals = (literal for formula in branch.formulas for literal in formula.literals)
    return any(isinstance(literal, MinSize | MinNamedKeys) for literal in literals)


def _is_matching_key_required(branch: ObjectBranch) -> bool:
    """Return whether a formula of `branch` requires some key from a set, which may be finite."""
    return any(
        isinstance(literal, SomeProperty)
        for formula in branch.formulas
        for literal in formula.literals
    )


def _is_optional(branch: ObjectBranch, key: str) -> bool:
    """Return whether `key` is an optional key that `branch` still accepts after reading it."""
    object_field = branch.position.unordered.fields.get(key)
    return (
        object_field is not None and not object_field.required and key not in branch.position.seen
    )


def _skip_key(branches: ObjectBranches, key: str) -> Iterator[ObjectBranch]:
    """Yield `branches` after those whose next ordered key is `key` have skipped it."""
    for branch in branches:
        node = branch.position.ordered
        if not (node and node.field.key == key):
            yield branch
        elif not node.field.required:
            branch = advance_branch(
                branch, branch.position._replace(ordered=node.tail), [node.field]
            )
            if branch.formulas[0] is not FALSE:
                yield branch


def _iter_key_tests(branch: ObjectBranch) -> Iterator[Formula]:
    yield from (rule.exempt for rule in branch.position.additional.rules)
    for formula in branch.formulas:
        for literal in formula.literals:
            if isinstance(literal, AllProperties | SomeProperty):
                yield literal.exempt if isinstance(literal, AllProperties) else literal.keys
