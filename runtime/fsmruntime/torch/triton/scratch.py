"""The layout of the kernels' scratch memory, whose size does not depend on any table.

The kernels that read states run a bounded number of programs, each of one warp, which loop over the
rows. A program has `PROGRAM_WORDS` of scratch for copies of its current state: as many as fit that
state's own width, and at least two.

The kernel that judges classes passes a *verdict row* for each row to the kernel that masks logits.
Its first element is the offset of the row's table in units of `ALIGNMENT_ELEMENTS`, or `NO_TABLE`
if the row is unconstrained. From `VERDICTS_OFFSET` on, it has a bit for each class: 1 if allowed.
"""

from typing import Final

from fsmruntime.core.layout import MAX_DEVICE_WORDS

WARP_SIZE: Final = 32
PROGRAM_WORDS: Final = 2 * (MAX_DEVICE_WORDS + 1)

NO_TABLE: Final = -1
VERDICTS_OFFSET: Final = 1


def get_verdict_stride(token_count: int) -> int:
    """Return the elements in a verdict row for any table of `token_count` tokens.

    A shared class map has at most `token_count + 2` classes, and each override adds at most one.
    """
    return VERDICTS_OFFSET + -(-(2 * token_count + 2) // 32)
