"""Caches the recognizers of arrays and objects, and resolves recursion by fixed-point iteration.

A container becomes a procedure if it reaches a recursive reference or is very large. The outcomes
of a recursive container are a least fixed point, computed with a worklist. While the container is
being built, a call to it has only the outcomes known so far, and is provisional. When it gains
outcomes, its callers are marked stale and rebuilt.

Invariant: a procedure's outcomes only grow, and keep their port numbers.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from fsmcompile.fragments.fragment import FragmentBuilder, PortMap, Procedure
from fsmcompile.schema.build.queries import Outcome, Recognizer

BuildFunction = Callable[[], Recognizer | None]

# A larger container always becomes a procedure. Smaller ones may be outlined later.
_MAX_INLINED_STATES = 100_000
# Containers at a greater depth go on the worklist, which bounds Python's recursion depth.
_MAX_BUILD_DEPTH = 24


@dataclass(eq=False)
class _ContainerEntry:
    """The build state of one container.

    Attributes:
        recognizer: the recognizer that is returned to callers.
        is_final: whether `recognizer` can no longer change.
        callers: the entries that received a provisional `recognizer`.
        provisional_values: the provisional recognizers of member values, during the current build.
    """

    build: BuildFunction
    procedure: Procedure
    recognizer: Recognizer | None = None
    ports: PortMap[Outcome] = field(default_factory=lambda: PortMap(()))
    is_final: bool = False
    callers: dict["_ContainerEntry", None] = field(default_factory=dict)
    provisional_values: dict[Hashable, Recognizer | None] = field(default_factory=dict)


class ContainerCache:
    """Builds each container once. `depth` and `always_deeper` are passed to each `Procedure`."""

    def __init__(self, depth: int, always_deeper: bool) -> None:
        self._procedure_arguments = depth, always_deeper
        self._entries: dict[Hashable, _ContainerEntry] = {}
        self._final_values: dict[Hashable, Recognizer | None] = {}
        self._build_stack: list[_ContainerEntry] = []
        self._stale: dict[_ContainerEntry, None] = {}
        self._provisional_count = 0  # how many times a provisional recognizer was returned

    def build_to_fixed_point(self, build: BuildFunction) -> Recognizer | None:
        """Return the result of `build` once the outcomes of all containers have converged."""
        root = _ContainerEntry(build, Procedure(*self._procedure_arguments))
        self._stale[root] = None
        while self._stale:
            entry = next(reversed(self._stale))
            if entry is root:
                recognizer = self._call_build_function(root)
            else:
                self._build_entry(entry)
        for entry in self._entries.values():
            entry.is_final = True
        return recognizer

    def get_or_build_value(self, key: Hashable, build: BuildFunction) -> Recognizer | None:
        """Return the recognizer of the value `key`, calling `build` on a cache miss.

        A provisional recognizer is cached only until the current container's build ends.
        """
        if key in self._final_values:
            return self._final_values[key]
        if self._build_stack and key in self._build_stack[-1].provisional_values:
            self._provisional_count += 1
            return self._build_stack[-1].provisional_values[key]
        count_before, recognizer = self._provisional_count, build()
        if count_before == self._provisional_count:
            self._final_values[key] = recognizer
        else:
            self._build_stack[-1].provisional_values[key] = recognizer
        return recognizer

    def get_or_build_container(self, key: Hashable, build: BuildFunction) -> Recognizer | None:
        """Return the recognizer of the container `key`, which may still be provisional."""
        entry = self._entries.get(key)
        if entry is None:
            entry = self._entries[key] = _ContainerEntry(
                build, Procedure(*self._procedure_arguments)
            )
            self._stale[entry] = None
            if len(self._build_stack) <= _MAX_BUILD_DEPTH:
                self._build_entry(entry)
        if not entry.is_final:
            self._provisional_count += 1
            entry.callers[self._build_stack[-1]] = None
        return entry.recognizer

    def _call_build_function(self, entry: _ContainerEntry) -> Recognizer | None:
        del self._stale[entry]
        self._build_stack.append(entry)
        try:
            return entry.build()
        except Exception:  # The caller may recover and request this container again.
            self._stale[entry] = None
            raise
        finally:
            self._build_stack.pop().provisional_values.clear()

    def _build_entry(self, entry: _ContainerEntry) -> None:
        count_before, recognizer = self._provisional_count, self._call_build_function(entry)
        entry.is_final = count_before == self._provisional_count and not entry.callers
        if recognizer is None:
            return
        old_port_count, builder = len(entry.ports.keys), FragmentBuilder()
        if (
            entry.is_final
            and not old_port_count
            and recognizer.fragment.size <= _MAX_INLINED_STATES
        ):
            entry.recognizer = recognizer
            return

        exits = [entry.ports[outcome] for outcome in recognizer.outcomes]
        entry.procedure.body = builder.build_fragment(
            builder.enter_fragment(recognizer.fragment, exits)
        )
        if len(outcomes := entry.ports.keys) > old_port_count:
            entry.recognizer = Recognizer(entry.procedure.make_stub(len(outcomes)), outcomes)
            self._stale |= entry.callers
