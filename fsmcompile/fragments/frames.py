"""Static frame allocation: assigns each procedure its bits in a state's memory.

A *unit* is the root fragment or a procedure, and a *call site* is a call from one unit to another.
A unit's frame holds the index of the call site to which it will return, followed by the bits of
its body. A non-recursive unit has its frame at a fixed offset, after all bits that its callers
have in use. The units of one recursion (a strongly connected component of the call graph) share a
*level* counter, and their frames are shifted by one stride per level.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fsmcompile.automata.graph import find_cyclic_components, list_postorder
from fsmcompile.fragments.fragment import Procedure
from fsmcompile.fragments.instructions import CALL_DEEPER, CALL_OUT, CALL_WITHIN


class CallSite(NamedTuple):
    """A call from the unit `caller` to the unit `callee`."""

    state: int  # the state of the stub
    caller: int
    callee: int
    used_bit_count: int  # the number of bits that the caller's body has in use at the call


@dataclass
class Frame:
    """The location of a unit's bits on level 0.

    Attributes:
        sites: the sites that call the unit, each with the role of its call instruction. With only
            one site, the call is a jump and no site index is stored.
        bit_offset: the offset of the site index.
        outer_bit_offset: the offset of the index of a CALL_OUT site, if it is stored separately.
            The level then determines which index applies, and a frame is often a single bit.
        stride: the number of bits between the frames of consecutive levels.
        level_bit_offset: the offset of the recursion's level counter.
        max_depth: the maximum level.
    """

    sites: list[tuple[CallSite, int]] = field(default_factory=list)
    bit_offset: int = 0
    outer_bit_offset: int | None = None
    stride: int = 0
    level_bit_offset: int = 0
    max_depth: int = 0

    def select_sites(self, outer: bool) -> list[tuple[CallSite, int]]:
        """Return the sites whose index is at `outer_bit_offset` if `outer`, else the others."""
        is_split = self.outer_bit_offset is not None
        return [
            (site, role) for site, role in self.sites if (is_split and role == CALL_OUT) == outer
        ]

    @property
    def body_bit_offset(self) -> int:
        """The offset of the first bit after the site index."""
        return self.bit_offset + (
            count_index_bits(self.select_sites(False)) if len(self.sites) > 1 else 0
        )


def count_index_bits(sites: Sequence[object]) -> int:
    """Return the number of bits, at least 1, of an index into `sites`."""
    return max(len(sites) - 1, 1).bit_length()


def allocate_frames(
    procedures: Sequence[Procedure], sites: Sequence[CallSite], level_bits: int
) -> list[Frame]:
    """Return the frame of the root, which is unit 0, followed by the frames of `procedures`.

    `sites` has all calls between the units, and `level_bits` is the width of a level counter.
    """
    frames = [Frame() for _ in range(1 + len(procedures))]
    incoming: list[list[CallSite]] = [[] for _ in frames]
    callees: list[list[int]] = [[] for _ in frames]
    for site in sites:
        incoming[site.callee].append(site)
        callees[site.caller].append(site.callee)
    order = list_postorder([0], callees.__getitem__, set())[::-1]
    rank = {unit: index for index, unit in enumerate(order)}
    recursions = find_cyclic_components(order, callees.__getitem__)

    body_offsets: dict[int, int] = {}  # of each allocated unit, on its deepest level
    for head in order:
        if head in body_offsets:
            continue
        units = sorted(recursions.get(head, [head]), key=rank.__getitem__)
        members = set(units)
        for unit in units:
            always_deeper = len(incoming[unit]) > 1 and procedures[unit - 1].always_deeper
            for site in incoming[unit]:
                is_deeper = always_deeper or rank[site.caller] >= rank[unit]
                role = CALL_DEEPER if is_deeper else CALL_WITHIN
                frames[unit].sites.append((site, role if site.caller in members else CALL_OUT))
        entries = (site for unit in units for site, role in frames[unit].sites if role == CALL_OUT)
        base = max((body_offsets[site.caller] + site.used_bit_count for site in entries), default=0)
        if head in recursions:
            _allocate_recursive_frames(
                frames, units, base, procedures[head - 1].max_depth, level_bits
            )
        else:
            frames[head].bit_offset = base
        for unit in units:
            frame = frames[unit]
            body_offsets[unit] = frame.body_bit_offset + frame.stride * frame.max_depth
    return frames


def _allocate_recursive_frames(
    frames: list[Frame], units: list[int], base: int, max_depth: int, level_bits: int
) -> None:
    """Allocate the frames of one recursion, starting at the bit offset `base`.

    In `units`, each unit precedes those that it calls on the same level.
    """
    level_offset = base
    for frame in map(frames.__getitem__, units):
        if {role for _, role in frame.sites} == {CALL_OUT, CALL_DEEPER}:
            frame.outer_bit_offset = base
            level_offset = max(level_offset, base + count_index_bits(frame.select_sites(True)))
    stack_offset = level_offset + level_bits
    body_offsets: dict[int, int] = {}

    def find_free_bit(unit: int, call_role: int) -> int:
        """Return the first bit that no call to `unit` with `call_role` has in use."""
        sites = (site for site, role in frames[unit].sites if role == call_role)
        return max(
            (body_offsets[site.caller] + site.used_bit_count for site in sites),
            default=stack_offset,
        )

    for unit in units:
        frames[unit].bit_offset = find_free_bit(unit, CALL_WITHIN)
        body_offsets[unit] = frames[unit].body_bit_offset
    stride = max(find_free_bit(unit, CALL_DEEPER) for unit in units) - stack_offset
    for frame in map(frames.__getitem__, units):
        frame.stride, frame.level_bit_offset, frame.max_depth = stride, level_offset, max_depth
