"""The pushdown construction: determinizes recursive rules into a recursive state machine.

It is the subset construction with procedure summaries, as for visibly pushdown automata (Alur and
Madhusudan), except that the call and return points are states of the rules and not input symbols.

Input: the DFA of each recursive rule, the entry and exit states that `brackets.py` chose, and the
depth limit.

Output: one `ProcedureDfa` for the root, and one for each procedure.

Invariant: each state is a *subset* of *items*. An item is a stack of rule states, with the *origin*
state at which its procedure was entered. After a text, the subset holds exactly the stacks that the
grammar can have within the depth limit, without the parts that are suspended in callers.

- A rule call pushes a state on an item's stack.
- If every item is inside a called rule, and one is at an entry state, the subset calls a procedure.
  The tops of the stacks are its start subset, and the parts below are suspended in the caller.
- As soon as an item finishes its bottom rule or reaches an exit state, the procedure returns
  through a port that identifies its subset. The caller resumes each suspended stack with the
  returned items whose origin was that stack's top.

Recursion without a bracket stays on the items' stacks, up to the depth limit. That can produce very
many subsets, so an attempt has a work limit.

The transitions of a subset depend only on its tops, so they are cached for each set of tops. Most
of a grammar is fixed text, in which the tops only advance. No subset is created for the states
within such a *forced prefix*.
"""

from collections.abc import Iterable
from heapq import heappop, heappush
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple

from fsmcompile.automata.dfa import Edge
from fsmcompile.automata.nfa import FIRST_MARKER, MARKER_STEP
from fsmcompile.grammar.brackets import Brackets
from fsmcompile.grammar.notation import ROOT
from fsmcompile.grammar.procedures import (
    ACCEPT_LABEL,
    FIRST_CALL_LABEL,
    FIRST_RETURN_LABEL,
    ProcedureDfa,
    Range,
)
from fsmcompile.grammar.rules import RuleDfa, find_finishing_states
from fsmcompile.work import WorkLimitError, charge_work, limit_attempt

Stack = tuple[int, ...]  # the top is last
Item = tuple[int, Stack]  # the origin and the stack
Subset = frozenset[Item]
# The tops that read a symbol, each with the stack that replaces it.
_Transitions = tuple[tuple[int, Stack], ...]

_BOTTOM_STATE = 0  # the state below the root's
# An attempt may use this much of the work limit, plus an amount for each edge of the rules.
_ATTEMPT_WORK, _ATTEMPT_WORK_PER_EDGE = 100_000_000, 62_000
_STEP_WORK, _SCAN_WORK = 300, 50


class TooAmbiguousError(Exception):
    """The attempt exceeded its work limit, or a rule calls itself before it reads input."""


class _Successor(NamedTuple):
    """The result of some transitions: a forced prefix, and the stacks that replace each top."""

    prefix: list[Range]
    stacks: dict[int, list[Stack]]


def determinize_rules(
    bodies: dict[int, RuleDfa], brackets: Brackets, depth: int
) -> list[ProcedureDfa[Subset]]:
    """Return the procedures of the rules `bodies`, with the root first.

    Raises:
        TooAmbiguousError: the construction fails with `brackets` at `depth`.
    """
    edge_count = sum(len(body.dfa.edges) for body in bodies.values())
    try:
        with limit_attempt(_ATTEMPT_WORK + _ATTEMPT_WORK_PER_EDGE * edge_count):
            return _PushdownConstruction(bodies, brackets, depth).build_procedures()
    except WorkLimitError:
        raise TooAmbiguousError from None


class _PushdownConstruction:
    """The worklists and caches of one attempt. The states of all rules share one numbering."""

    def __init__(self, bodies: dict[int, RuleDfa], brackets: Brackets, depth: int) -> None:
        self._depth = depth
        sizes = (len(body.dfa) for body in bodies.values())
        self._starts = dict(zip(bodies, accumulate(sizes, initial=_BOTTOM_STATE + 1), strict=False))
        nullable: set[int] = set()
        while True:
            finishing = {
                rule: find_finishing_states(body, nullable, can_read=False)
                for rule, body in bodies.items()
            }
            if nullable == (nullable := {rule for rule in bodies if 0 in finishing[rule]}):
                break

        self._edges: list[list[Edge]] = [[]]
        self._finishing_states, self._entries, self._exits = {_BOTTOM_STATE}, set[int](), set[int]()
        for rule, body in bodies.items():
            start, edges = self._starts[rule], body.dfa.edges.tolist()
            for begin, end in pairwise(body.dfa.edge_offsets.tolist()):
                self._edges.append(
                    [(low, high, start + target) for low, high, target in edges[begin:end]]
                )
            self._finishing_states.update(start + state for state in finishing[rule])
            self._entries.update(start + state for state in brackets.entries[rule])
            self._exits.update(start + state for state in brackets.exits[rule])
        return_targets = {
            self._starts[rule] + call.target for rule in bodies for call in bodies[rule].calls
        }
        # Any other top causes no call or return, and does not count towards the depth.
        significant = self._finishing_states | self._entries | self._exits | return_targets
        self._forced_edges = {
            state: edges[0]
            for state, edges in enumerate(self._edges)
            if len(edges) == 1 and edges[0][0] < FIRST_MARKER and state not in significant
        }
        self._forced_paths: dict[int, tuple[list[Range], list[int]]] = {}
        self._unwound_stacks: dict[Stack, list[Stack]] = {}
        self._successors: dict[_Transitions, _Successor] = {}
        self._steps: dict[frozenset[int], list[tuple[list[Range], _Successor]]] = {}
        self._transitions: dict[int, list[tuple[int, int, Stack]] | None] = {}
        self._procedures: dict[frozenset[int], ProcedureDfa[Subset]] = {}
        # The call sites of each procedure: (caller, call state, suspended subset).
        self._callers: dict[
            ProcedureDfa[Subset], list[tuple[ProcedureDfa[Subset], int, Subset]]
        ] = {}
        self._pending_subsets: list[tuple[ProcedureDfa[Subset], Subset]] = []
        # The arguments of `_add_return`: a call site, then a port and its subset.
        self._pending_returns: list[tuple[ProcedureDfa[Subset], int, Subset, int, Subset]] = []

    def build_procedures(self) -> list[ProcedureDfa[Subset]]:
        """Process the worklists until they are empty, and return the procedures."""
        root = self._procedures[frozenset()] = ProcedureDfa(0)
        self._intern_state(
            root, self._compute_closure([(_BOTTOM_STATE, (_BOTTOM_STATE, self._starts[ROOT]))])
        )
        while self._pending_subsets or self._pending_returns:
            if self._pending_returns:
                self._add_return(*self._pending_returns.pop())
            else:
                self._expand_subset(*self._pending_subsets.pop())
        return list(self._procedures.values())

    def _get_transitions(self, state: int) -> list[tuple[int, int, Stack]]:
        """Return (low, high, stack) for each range that `state` can read next.

        `stack` replaces `state` after the symbol. Rule calls are followed into their callees.
        """
        if state not in self._transitions:
            self._transitions[state] = None
            transitions: dict[tuple[int, int, Stack], None] = {}
            for low, high, target in self._edges[state]:
                if low < FIRST_MARKER:
                    transitions[low, high, (target,)] = None
                    continue
                start = self._starts[low]
                transitions.update(
                    ((callee_low, callee_high, (target, *stack)), None)
                    for callee_low, callee_high, stack in self._get_transitions(start)
                )
                if start in self._finishing_states:
                    transitions.update(dict.fromkeys(self._get_transitions(target)))
            charge_work(_STEP_WORK * len(transitions))
            self._transitions[state] = list(transitions)
        if (result := self._transitions[state]) is None:
            raise TooAmbiguousError  # The rule calls itself before it reads input.
        return result

    def _compute_closure(self, items: Iterable[Item]) -> Subset:
        """Return `items` and the items that result from popping their finishing tops."""
        closure, work = [], 0
        for origin, stack in items:
            work += len(stack)
            for unwound in self._unwound_stacks.get(stack) or self._unwind_stack(stack):
                closure.append((origin, unwound))
        charge_work(_STEP_WORK * work + _SCAN_WORK * len(closure))
        return frozenset(closure)

    def _unwind_stack(self, stack: Stack) -> list[Stack]:
        """Return the stacks that represent `stack` in a closure; none if it exceeds the depth.

        States without edges are dropped, except at the bottom.
        """
        charge_work(_STEP_WORK * len(stack))
        stacks: list[Stack] = []
        self._unwound_stacks[stack] = stacks
        stack = (stack[0], *[state for state in stack[1:] if self._edges[state]])
        if len(stack) <= self._depth or max(map(stack.count, stack)) <= self._depth + 1:
            stacks.append(stack)
            while len(stack) > 1 and stack[-1] in self._finishing_states:
                stacks.append(stack := stack[:-1])
        return stacks

    def _intern_state(self, procedure: ProcedureDfa[Subset], subset: Subset) -> int:
        """Return the state of `subset` in `procedure`. A new state is queued for expansion."""
        if subset not in procedure.states:
            procedure.states[subset] = len(procedure.labels)
            procedure.labels.append(0)
            self._pending_subsets.append((procedure, subset))
        return procedure.states[subset]

    def _expand_subset(self, procedure: ProcedureDfa[Subset], subset: Subset) -> None:
        """Make the state of `subset` a return state, a call state, or a state that reads input."""
        state, tops = procedure.states[subset], frozenset(stack[-1] for _, stack in subset)
        bottom_tops = {stack[0] for _, stack in subset if len(stack) == 1}
        is_finished = not bottom_tops.isdisjoint(self._finishing_states)
        if procedure.index and (is_finished or (state and not bottom_tops.isdisjoint(self._exits))):
            procedure.labels[state] = FIRST_RETURN_LABEL + 2 * len(procedure.ports)
            self._pending_returns += (
                (*call_site, len(procedure.ports), subset) for call_site in self._callers[procedure]
            )
            procedure.ports.append(subset)
        elif (
            state
            and tops.isdisjoint(self._finishing_states)
            and not tops.isdisjoint(self._entries)
            and all(self._can_suspend(procedure, stack[:-1]) for _, stack in subset)
        ):
            self._add_call(procedure, state, subset, tops)
        else:
            procedure.labels[state] = ACCEPT_LABEL if is_finished else 0
            for ranges, (prefix, stacks) in self._get_steps(tops):
                charge_work(_STEP_WORK * (len(ranges) + len(prefix)) + _SCAN_WORK * len(subset))
                items = [
                    (origin, stack[:-1] + top)
                    for origin, stack in subset
                    for top in stacks.get(stack[-1], ())
                ]
                if next_subset := self._compute_closure(items):
                    procedure.add_path(
                        state, ranges, prefix, self._intern_state(procedure, next_subset)
                    )

    def _can_suspend(self, procedure: ProcedureDfa[Subset], stack: Stack) -> bool:
        """Return whether `stack` can stay suspended in `procedure` during a call.

        Outside the root, it must have more to read, so that a return never directly causes another.
        """
        return not self._finishing_states.issuperset(stack) if procedure.index else bool(stack)

    def _get_steps(self, tops: frozenset[int]) -> list[tuple[list[Range], _Successor]]:
        """Return the disjoint ranges that `tops` can read, grouped by successor."""
        if tops not in self._steps:
            partition = self._partition_ranges(tops)
            self._steps[tops] = [
                (ranges, self._get_successor(transitions))
                for transitions, ranges in partition.items()
            ]
        return self._steps[tops]

    def _partition_ranges(self, tops: frozenset[int]) -> dict[_Transitions, list[Range]]:
        """Split the ranges that `tops` read into disjoint ones, grouped by their transitions."""
        heap = [
            (low, high, (top, stack))
            for top in tops
            for low, high, stack in self._get_transitions(top)
        ]
        charge_work(_STEP_WORK * len(heap))
        heap.sort()
        ranges: dict[_Transitions, list[Range]] = {}
        while heap:
            low, end, _ = heap[0]
            active, transitions = [], []
            while heap and heap[0][0] == low:
                active.append(heappop(heap))
            if heap:
                end = min(end, heap[0][0] - 1)
            for _, high, transition in active:
                transitions.append(transition)
                if high > end:
                    heappush(heap, (end + 1, high, transition))
            charge_work(_STEP_WORK * len(transitions))
            ranges.setdefault(tuple(transitions), []).append((low, end))
        return ranges

    def _get_successor(self, transitions: _Transitions) -> _Successor:
        """Return the successor of `transitions`, advanced past their common forced prefix."""
        if transitions not in self._successors:
            prefix, end_states = self._find_forced_prefix({stack[-1] for _, stack in transitions})
            successor = self._successors[transitions] = _Successor(prefix, {})
            for top, stack in transitions:
                advanced = (*stack[:-1], end_states[stack[-1]]) if prefix else stack
                successor.stacks.setdefault(top, []).append(advanced)
        return self._successors[transitions]

    def _find_forced_prefix(self, tops: set[int]) -> tuple[list[Range], dict[int, int]]:
        """Return the ranges that all of `tops` must read next, and each top's state after them."""
        if not tops <= self._forced_edges.keys():
            return [], {}
        paths = {top: self._get_forced_path(top) for top in tops}
        prefix, *others = (prefix for prefix, _ in paths.values())
        for other in others:
            pairs = takewhile(lambda pair: pair[0] == pair[1], zip(prefix, other, strict=False))
            prefix = [shared for shared, _ in pairs]
        return prefix, {top: states[len(prefix)] for top, (_, states) in paths.items()}

    def _get_forced_path(self, start: int) -> tuple[list[Range], list[int]]:
        """Return the ranges and the states along the forced edges from `start`."""
        if start not in self._forced_paths:
            ranges, states = self._forced_paths[start] = [], [start]
            while states[-1] in self._forced_edges:
                low, high, target = self._forced_edges[states[-1]]
                ranges.append((low, high))
                states.append(target)
            charge_work(_STEP_WORK * len(ranges))
        return self._forced_paths[start]

    def _add_call(
        self, procedure: ProcedureDfa[Subset], state: int, subset: Subset, tops: frozenset[int]
    ) -> None:
        """Make `state` call the procedure that starts at `tops`, and queue its known returns."""
        if tops not in self._procedures:
            callee = self._procedures[tops] = ProcedureDfa(len(self._procedures))
            self._intern_state(callee, frozenset((top, (top,)) for top in tops))
        callee = self._procedures[tops]
        procedure.labels[state] = FIRST_CALL_LABEL + 2 * callee.index
        self._callers.setdefault(callee, []).append((procedure, state, subset))
        self._pending_returns += (
            (procedure, state, subset, *port) for port in enumerate(callee.ports)
        )

    def _add_return(
        self,
        procedure: ProcedureDfa[Subset],
        state: int,
        suspended: Subset,
        port: int,
        returned: Subset,
    ) -> None:
        """Add the edge from the call state `state` for a return through `port`.

        `suspended` is the caller's subset at the call, and `returned` is the callee's at the port.
        """
        charge_work(_SCAN_WORK * len(suspended) * len(returned))
        items = [
            (origin, stack[:-1] + top)
            for origin, stack in suspended
            for callee_origin, top in returned
            if callee_origin == stack[-1]
        ]
        if next_subset := self._compute_closure(items):
            marker = FIRST_MARKER + MARKER_STEP * port
            procedure.add_path(
                state, [(marker, marker)], [], self._intern_state(procedure, next_subset)
            )
