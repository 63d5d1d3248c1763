"""Builds the recognizers of JSON objects.

Each state that `ObjectStateExplorer` finds becomes a whitespace state, a key trie and value calls.
"""

import math
from collections.abc import Sequence

from fsmcompile.automata.graph import find_coreachable_nodes
from fsmcompile.automata.words import Word, convert_to_word
from fsmcompile.fragments.fragment import (
    INSIDE_MEMBER,
    MEMBER_BOUNDARY,
    NO_STATE,
    UNLIMITED_SET_BITS,
    Fragment,
    PortMap,
    encode_port,
    relocate_edges,
)
from fsmcompile.fragments.name_tries import EMPTY_VERSION, TrieFallback, TrieName, build_name_tries
from fsmcompile.schema.build.context import BuildContext
from fsmcompile.schema.build.objects.key_memory import KeyMemory
from fsmcompile.schema.build.objects.plans import ObjectPlan, build_plans
from fsmcompile.schema.build.objects.positions import KeyOrder
from fsmcompile.schema.build.objects.states import (
    KeyTransition,
    ObjectState,
    ObjectStateExplorer,
    TooManyStatesError,
)
from fsmcompile.schema.build.punctuation.delimiters import Punctuation
from fsmcompile.schema.build.queries import Outcome, Recognizer, TypedQuery
from fsmcompile.schema.build.strings import encode_key
from fsmcompile.schema.logic.constraint import OBJECT
from fsmcompile.schema.logic.formula import FALSE, get_conjuncts
from fsmcompile.schema.logic.literals import MaxSize

_ORDER_DESCRIPTIONS = {
    KeyOrder.REQUIRED: "a key waits for the required keys declared before it",
    KeyOrder.DECLARED: "keys come in declared order",
}
# The limit on an object's key transitions in all states: a constant, plus an amount per named key.
_BASE_TRANSITION_LIMIT, _TRANSITIONS_PER_KEY = 2000, 8
_ADDRESSES_PER_STEP = 1500
_KEY_STATES = 20  # the states of one additional key and the whitespace around it


def build_object_recognizer(
    context: BuildContext, queries: tuple[TypedQuery, ...], terminators: tuple[Word, ...] = ()
) -> Recognizer | None:
    """Build the recognizer for the text after an opening brace; None if no object is valid.

    With `terminators`, it reads the members and then one of them. An empty terminator is the end of
    the output, where no instruction can run, so required keys cannot be tracked in the memory.
    """
    plans = [(query, plan) for query in queries for plan in build_plans(context, query)]
    if len(plans) == 1:
        _check_max_properties(context, plans[0][1])
    default_order = KeyOrder[
        (context.bounds.order if len(plans) > 1 else context.options.property_order).upper()
    ]
    first_order = (
        KeyOrder.DECLARED
        if context.is_memoryless
        else context.key_orders.get(queries, default_order)
    )
    max_transitions = _BASE_TRANSITION_LIMIT + _TRANSITIONS_PER_KEY * sum(
        len(plan.fields) for _, plan in plans
    )
    for order in list(KeyOrder)[first_order:]:
        explorer = ObjectStateExplorer(
            context,
            order,
            math.inf if order is KeyOrder.DECLARED else max_transitions,
            () not in terminators,
        )
        try:
            start = explorer.explore_states(
                tuple({explorer.make_start_branch(*pair): None for pair in plans})
            )
            break
        except TooManyStatesError:
            context.key_orders[queries] = order + 1
    _report_order(context, order, [plan for _, plan in plans])
    final_states = (state for state in explorer.states if state.outcome)
    successors = {
        state: state.iter_successors() for state in explorer.states if _can_emit_tracked_keys(state)
    }
    live = find_coreachable_nodes(filter(successors.__contains__, final_states), successors)
    states = [state for state in explorer.states if state in live]
    return (
        _ObjectFragmentBuilder(context, states, terminators).build_recognizer(start)
        if start in live
        else None
    )


def _can_emit_tracked_keys(state: ObjectState) -> bool:
    """Return False if `state` allows a tracked key for which no value is valid."""
    return all(
        state.named_transitions[key]
        or not any(branch.position.are_prerequisites_met(key) for branch in state.branches)
        for key_set in state.tracked_sets
        for key in key_set.keys
    )


def _report_order(context: BuildContext, order: KeyOrder, plans: Sequence[ObjectPlan]) -> None:
    """Record the narrowing for `order`. One stricter than `property_order` is always recorded."""
    is_stricter = order.name.lower() != context.options.property_order
    if order is KeyOrder.SEQUENCED:
        context.record_narrowing(
            "sequence", "the optional keys that other keys depend on come in declared order"
        )
    elif is_stricter and not context.is_memoryless:
        context.record_narrowing(
            "sequence", f"{_ORDER_DESCRIPTIONS[order]}, as the branches depend on too many keys"
        )
    elif order is not KeyOrder.ANY and any(_is_restricted_by_order(plan, order) for plan in plans):
        if is_stricter:
            context.record_narrowing(
                "sequence", f"{_ORDER_DESCRIPTIONS[order]} in the listed items of uniqueItems"
            )
        else:
            context.record_narrowing("order", _ORDER_DESCRIPTIONS[order], "property_order")


def _is_restricted_by_order(plan: ObjectPlan, order: KeyOrder) -> bool:
    non_final_fields = plan.fields if plan.additional.allowed is not FALSE else plan.fields[:-1]
    return any(
        field.declared if order is KeyOrder.DECLARED else field.required
        for field in non_final_fields
    )


def _check_max_properties(context: BuildContext, plan: ObjectPlan) -> None:
    """Fail early if `maxProperties` would unroll too many copies of an additional property."""
    counts = [
        conjunct.size
        for conjunct in get_conjuncts(plan.formulas[0])
        if isinstance(conjunct, MaxSize)
    ]
    if counts and plan.additional.allowed is not FALSE:
        context.check_state_limit(min(counts) * _KEY_STATES, "lower maxProperties")


def _get_search_hint(state: ObjectState) -> int:
    if state.optional_count is not None:
        return MEMBER_BOUNDARY + state.optional_count
    return MEMBER_BOUNDARY + UNLIMITED_SET_BITS if state.tracked_sets else 0


class _KeyTries:
    """The persistent key trie of all states whose skip chains end at the same base state."""

    def __init__(self, fallback: TrieFallback | None) -> None:
        self.fallback = fallback
        self.names: list[TrieName] = []
        self.ports = PortMap(NO_STATE)  # one port for each target address in the object
        self.source_states: dict[int, list[int]] = {}  # whitespace states, by trie version


class _ObjectFragmentBuilder:
    """Converts the `live` states of one object to a fragment."""

    def __init__(
        self, context: BuildContext, live: Sequence[ObjectState], terminators: tuple[Word, ...]
    ) -> None:
        self._context = context
        self._live = set(live)
        self._style = context.style
        self._punctuation = Punctuation(context.options, context.style, OBJECT, terminators)
        self._builder = self._punctuation.builder
        self._memory = KeyMemory(self._builder, live)
        self._ports = PortMap[Outcome](())
        self._after_value: dict[ObjectState, int] = {}
        self._pending: list[ObjectState] = []
        self._after_key: dict[int, int] = {}
        self._end_tags: dict[tuple[str, int], int] = {}
        self._closed_tries = _KeyTries(None)
        self._tries = [self._closed_tries]
        self._versions: dict[ObjectState, tuple[_KeyTries, int]] = {}

    def build_recognizer(self, start: ObjectState) -> Recognizer:
        builder = self._builder
        # Without type labels, an empty object that contains whitespace would parse as a string.
        is_spaced = any(start.iter_successors()) or not self._style.repeats_name
        opening_state = self._punctuation.add_opening_state(_get_search_hint(start), is_spaced)
        self._add_closing(start, opening_state)
        self._register_key_source(start, opening_state)
        for state in self._pending:
            source = self._after_value[state]
            self._add_closing(state, source)
            tries, version = self._get_trie_version(state)
            if tries.fallback or version != EMPTY_VERSION:
                if self._style.comma:
                    after_comma = builder.add_whitespace_state(INSIDE_MEMBER)
                    self._punctuation.add_separator(source, after_comma)
                    source = after_comma
                self._register_key_source(state, source)
        for tries in self._tries:
            self._connect_tries(tries)
        return Recognizer(builder.build_fragment(opening_state), self._ports.keys)

    def _add_closing(self, state: ObjectState, source: int) -> None:
        if state.outcome:
            closing = self._memory.get_closing_instructions(
                state.tracked_sets, self._ports[state.outcome]
            )
            self._punctuation.add_terminators(source, closing)

    def _register_key_source(self, state: ObjectState, source: int) -> None:
        tries, version = self._get_trie_version(state)
        tries.source_states.setdefault(version, []).append(source)

    def _get_trie_version(self, state: ObjectState) -> tuple[_KeyTries, int]:
        """Return the trie version for the keys of `state`, built from its base state upwards."""
        chain = []
        link: ObjectState | None = state
        while link and link not in self._versions:
            chain.append(link)
            link = link.skip_state
        tries, version = self._versions[link] if link else self._build_base_trie(chain[-1])
        for link in reversed(chain):
            for key, transition in link.named_transitions.items():
                address = self._add_value(transition, key)
                if transition and address != NO_STATE:
                    address = self._memory.get_key_instructions(key, transition.effect, address)
                address = tries.ports[address]
                if (address != NO_STATE or tries.fallback) and (
                    encoded := encode_key(self._context, key)
                ):
                    tries.names.append(TrieName(encoded, address, version))
                    version = len(tries.names) - 1
            self._versions[link] = tries, version
        return tries, version

    def _build_base_trie(self, state: ObjectState) -> tuple[_KeyTries, int]:
        body = None
        if any(state.additional_transitions) and self._style.additional_key_pattern != "":
            rule = (
                f"matches {self._style.additional_key_pattern}"
                if self._style.additional_key_pattern
                else "cannot be written"
            )
            self._context.record_narrowing("style", f"in this style, an undeclared key {rule}")
        if (
            state.additional_transitions
            and state.key_classes
            and self._style.additional_key_pattern is not None
        ):
            body = state.key_classes.build_body(
                [self._add_value(transition) for transition in state.additional_transitions],
                self._style.key_syntax,
            )
        if body is None:
            return self._closed_tries, EMPTY_VERSION
        tries = _KeyTries(body)
        exits = tuple(tries.ports[address] for address in body.call.exits)
        tries.fallback = body._replace(call=body.call._replace(exits=exits))
        self._tries.append(tries)
        return tries, EMPTY_VERSION

    def _add_value(self, transition: KeyTransition | None, key: str = "") -> int:
        """Return the address after `key`: the value, or the whitespace state before the colon."""
        if transition is None or self._live.isdisjoint(transition.targets):
            return NO_STATE
        exits = [self._get_state_after_value(target) for target in transition.targets]
        if self._style.repeats_name:
            exits = [self._add_end_tag(key, address) for address in exits]
        value = self._builder.enter_fragment(transition.value.fragment, exits)
        if self._style.colon and value not in self._after_key:
            self._after_key[value] = self._builder.add_whitespace_state()
            self._builder.add_delimiter(
                self._after_key[value], convert_to_word(self._style.colon), value
            )
        return self._after_key.get(value, value)

    def _add_end_tag(self, key: str, target: int) -> int:
        """Return an address that reads `key` again in a closing tag, and continues at `target`."""
        if (key, target) not in self._end_tags:
            encoded = (key + self._style.key_close).encode()
            self._end_tags[key, target] = self._builder.add_prefix(encoded, target)
        return self._end_tags[key, target]

    def _get_state_after_value(self, state: ObjectState) -> int:
        if state not in self._live:
            return NO_STATE
        if state not in self._after_value:
            self._after_value[state] = self._builder.add_whitespace_state(_get_search_hint(state))
            self._pending.append(state)
        return self._after_value[state]

    def _connect_tries(self, tries: _KeyTries) -> None:
        addresses = tries.ports.keys
        fallback_sources = tries.source_states.pop(EMPTY_VERSION, [])
        if tries.source_states:
            self._context.charge_steps(
                len(tries.source_states) * len(addresses) // _ADDRESSES_PER_STEP
            )
            fragment, states = build_name_tries(
                tries.names, list(tries.source_states), tries.fallback
            )
            for state, sources in zip(states, tries.source_states.values(), strict=True):
                self._add_key_openings(sources, fragment, addresses, state)
        if fallback_sources and tries.fallback:
            body, exits = tries.fallback.call
            self._add_key_openings(
                fallback_sources,
                body,
                [addresses[encode_port(address)] for address in exits],
                body.start,
            )

    def _add_key_openings(
        self, sources: list[int], trie: Fragment, exits: list[int], root: int
    ) -> None:
        """Connect each whitespace state in `sources` to state `root` of `trie`.

        If the opening delimiter of a key is a prefix of the object's terminator, the key's first
        byte distinguishes the two.
        """
        base, opening = self._builder.add_call(trie, exits), self._style.key_open
        for source in sources:
            if self._style.value_close.startswith(opening):
                edges = relocate_edges(trie.get_edges(root), base, exits)
                self._builder.add_prefixed_edges(source, convert_to_word(opening), edges)
            else:
                self._builder.add_delimiter(source, convert_to_word(opening), base + root)
