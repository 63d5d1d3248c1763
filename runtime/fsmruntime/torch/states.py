"""One device state, in a kernel of numba or Triton. An extension for `bind_backend`.

A kernel holds a state as its `head`, which is its first word with the slot, and as `words`, which
is a copy in scratch memory without the slot. `buffer` and `directory` are those of the arena.
"""

from fsmruntime.core import layout
from fsmruntime.core.transitions import (
    Lanes,
    apply_token,
    flip_word,
    load_header,
    load_word,
    select_value,
)
from fsmruntime.torch import arena


def offset_buffer(buffer: Lanes, offset: Lanes) -> Lanes:
    """A primitive: return a pointer to `buffer[offset]`."""
    return buffer[offset:]


def set_word(words: Lanes, index: Lanes, value: Lanes) -> None:
    flip_word(words, index, load_word(words, index) ^ value)


def get_table_offset(directory: Lanes, head: Lanes) -> Lanes:
    """Return where the state's table starts. An absorbing state has the sink, at offset 0."""
    is_live = head > layout.FINISHED
    return select_value(
        is_live, load_word(directory, select_value(is_live, head >> arena.SLOT_SHIFT, 0)), 0
    )


def find_table(buffer: Lanes, directory: Lanes, head: Lanes) -> Lanes:
    return offset_buffer(buffer, get_table_offset(directory, head))


def load_state(
    table: Lanes, words: Lanes, head: Lanes, source: Lanes, stride: Lanes, source_words: Lanes
) -> None:
    """Fill `words` from `head` and the other words of `source`, which lie `stride` apart.

    Words from `source_words` on, and the spare word, are 0.
    """
    word_count = load_header(table, layout.STATE_WORDS)
    set_word(words, 0, select_value(head < 0, layout.DEAD, head & layout.WORD_MASK))
    for index in range(1, word_count + 1):
        is_stored = index < min(word_count, source_words)
        set_word(
            words, index, load_word(source, index * stride) & layout.WORD_MASK if is_stored else 0
        )


def store_state(
    table: Lanes, words: Lanes, head: Lanes, destination: Lanes, destination_words: Lanes
) -> None:
    """Write a state to `destination`, padded with zeros to `destination_words`."""
    word_count = select_value(head > layout.FINISHED, load_header(table, layout.STATE_WORDS), 1)
    set_word(destination, 0, head)
    for index in range(1, destination_words):
        set_word(destination, index, load_word(words, index) if index < word_count else 0)


def advance_state(table: Lanes, words: Lanes, head: Lanes, token: Lanes) -> Lanes:
    """Update `words` for `token`, and return the new head. If that absorbs, `words` is stale."""
    node = apply_token(table, words, token)
    slot_bits = head >> arena.SLOT_SHIFT << arena.SLOT_SHIFT
    next_head = select_value(node > layout.FINISHED, slot_bits | load_word(words, 0), node)
    return select_value(head == arena.UNCONSTRAINED, head, next_head)
