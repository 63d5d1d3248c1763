"""The memory instructions of one object, with a bit for each tracked or non-repeatable key."""

from collections.abc import Iterable

from fsmcompile.fragments.fragment import NO_STATE, FragmentBuilder
from fsmcompile.fragments.instructions import (
    NO_OBLIGATION,
    RESERVE,
    Instruction,
    group_bits_by_window,
    make_all_bits_test,
    make_test_and_set,
)
from fsmcompile.schema.build.objects.states import KeyEffect, ObjectState
from fsmcompile.schema.build.objects.tracked_keys import TrackedKeySet


class KeyMemory:
    """Assigns bits and obligations to the keys of `states`, and adds instructions to `builder`."""

    def __init__(self, builder: FragmentBuilder, states: Iterable[ObjectState]) -> None:
        self._builder = builder
        self._first_obligations: dict[TrackedKeySet, int] = {}
        self._guarded_keys: dict[str, None] = {}
        self._addresses: dict[object, int] = {}
        tracked_keys: dict[str, None] = {}
        obligation_count = 0
        for state in states:
            for key_set in state.tracked_sets:
                if key_set not in self._first_obligations:
                    self._first_obligations[key_set] = obligation_count
                    obligation_count += len(key_set.keys)
                    tracked_keys.update(dict.fromkeys(key_set.keys))
            for key, transition in state.named_transitions.items():
                if transition and transition.effect.may_repeat and not transition.effect.releases:
                    self._guarded_keys[key] = None
        self._bits = {key: bit for bit, key in enumerate(tracked_keys | self._guarded_keys)}
        builder.bit_count = len(self._bits)

    def get_key_instructions(self, key: str, effect: KeyEffect, address: int) -> int:
        """Return the address of the instructions that follow `key` and continue at `address`."""
        if (key, effect, address) not in self._addresses:
            self._addresses[key, effect, address] = self._add_key_instructions(key, effect, address)
        return self._addresses[key, effect, address]

    def _add_key_instructions(self, key: str, effect: KeyEffect, address: int) -> int:
        """Add the instructions for `effect`. The tests run first, so that they form one guard."""
        add_instruction, bit = self._builder.add_instruction, self._bits.get(key, 0)
        releases = (
            self._first_obligations[effect.releases] + effect.releases.indices[key]
            if effect.releases
            else NO_OBLIGATION
        )
        sets_bit = not effect.may_repeat and (
            key in self._guarded_keys or effect.releases is not None
        )
        update = Instruction(bit, clear_mask=sets_bit, addend=sets_bit)
        if key_set := effect.reserves:
            reservation = update._replace(
                role=RESERVE, releases=releases, reservation_bit=self._bits[key_set.keys[0]]
            )
            address = add_instruction(
                reservation._replace(
                    first_obligation=self._first_obligations[key_set],
                    obligation_count=len(key_set.keys),
                ),
                address,
            )
        elif sets_bit:
            address = add_instruction(update, address)
        if effect.prerequisite is not None:
            address = add_instruction(
                make_all_bits_test(self._bits[effect.prerequisite], 1), NO_STATE, address
            )
        return (
            add_instruction(make_test_and_set(bit, releases), address, NO_STATE)
            if effect.may_repeat
            else address
        )

    def get_closing_instructions(
        self, tracked_sets: tuple[TrackedKeySet, ...], address: int
    ) -> int:
        """Return the address of the instructions after the closing brace.

        They test that all keys of `tracked_sets` are present, clear every bit, and continue at
        `address`.
        """
        if (tracked_sets, address) not in self._addresses:
            required_masks = group_bits_by_window(
                self._bits[key] for key_set in tracked_sets for key in key_set.keys
            )
            entry = address
            for bit_offset, mask in sorted(
                group_bits_by_window(self._bits.values()).items(),
                key=lambda window: window[0] in required_masks,
            ):
                if bit_offset in required_masks:
                    entry = self._builder.add_instruction(
                        make_all_bits_test(bit_offset, required_masks[bit_offset], mask),
                        NO_STATE,
                        entry,
                    )
                else:
                    entry = self._builder.add_instruction(
                        Instruction(bit_offset, clear_mask=mask), entry
                    )
            self._addresses[tracked_sets, address] = entry
        return self._addresses[tracked_sets, address]
