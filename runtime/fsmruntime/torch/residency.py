"""Which of a server's tables are in a worker's arena.

A table stays for as long as a request uses it, and after that until its space is needed.
"""

import io
from collections import Counter, OrderedDict
from typing import NamedTuple

from fsmruntime.core.layout import MAX_DEVICE_WORDS
from fsmruntime.serving import Stage
from fsmruntime.table import Table, load
from fsmruntime.torch.arena import SLOT_SHIFT, Arena, CapacityError
from fsmruntime.torch.request_layout import NO_STATE


class ResidentTable(NamedTuple):
    """A table in the arena. Its states are given by their first word, with the slot.

    Attributes:
        accepting_state: the only one of a table of reasoning, and otherwise NO_STATE.
    """

    slot: int
    start_state: int
    accepting_state: int


class TableResidency:
    """A reference-counted LRU cache of the tables in `arena`, by digest."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._tables: dict[str, ResidentTable] = {}
        self._user_counts = Counter[str]()
        self._idle_digests = OrderedDict[str, None]()  # least recently used first

    def acquire_table(self, stage: Stage, is_reasoning: bool) -> ResidentTable:
        """Return the table of `stage`, and keep it until `release_table`. Uploads it if it is new.

        Raises:
            CapacityError: it is too wide, or does not fit beside the tables that are in use.
        """
        if stage.digest not in self._tables:
            table = load(io.BytesIO(stage.artifact))
            if table.state_words > MAX_DEVICE_WORDS:
                raise CapacityError(
                    f"the table's states take {table.state_words:,} words, "
                    f"and the limit is {MAX_DEVICE_WORDS:,}"
                )
            slot = self._add_table(table)
            slot_bits = slot << SLOT_SHIFT
            accepting_state = slot_bits | _find_accepting_state(table) if is_reasoning else NO_STATE
            self._tables[stage.digest] = ResidentTable(
                slot, slot_bits | table.start, accepting_state
            )
        self._idle_digests.pop(stage.digest, None)
        self._user_counts[stage.digest] += 1
        return self._tables[stage.digest]

    def release_table(self, digest: str) -> None:
        self._user_counts[digest] -= 1
        if not self._user_counts[digest]:
            del self._user_counts[digest]
            self._idle_digests[digest] = None

    def _add_table(self, table: Table) -> int:
        try:
            return self._arena.add_table(table.packed)
        except CapacityError:
            self._arena.make_room(table.packed, self._evict_idle_table)
        return self._arena.add_table(table.packed)

    def _evict_idle_table(self) -> bool:
        """Evict the least recently used idle table, and return whether there was one."""
        if not self._idle_digests:
            return False
        digest, _ = self._idle_digests.popitem(last=False)
        self._arena.evict_table(self._tables.pop(digest).slot)
        return True


def _find_accepting_state(table: Table) -> int:
    state = table.start
    while not table.is_accepting(state):
        state = table.advance(state, int(table.allowed_tokens(state, table.distance(state))[0]))
    return state
