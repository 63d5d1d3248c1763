"""Advances one request through its stages, in a kernel. An extension for `bind_backend`.

`record` and `cursor` point to the request's rows in the arrays of `request_layout`.
"""

from fsmruntime.core import layout
from fsmruntime.core.transitions import Lanes, load_header, load_value, load_word, select_value
from fsmruntime.torch import arena, request_layout
from fsmruntime.torch.states import advance_state, find_table, load_state, set_word, store_state


def read_token(
    buffer: Lanes, directory: Lanes, record: Lanes, words: Lanes, head: Lanes, token: Lanes
) -> Lanes:
    """Return the head after `token`. The answer starts as soon as the reasoning is accepted."""
    head = advance_state(find_table(buffer, directory, head), words, head, token)
    starts_answer = head == load_word(record, request_layout.REASONING_ACCEPTING_STATE)
    if starts_answer | (head <= layout.FINISHED):
        head = select_value(
            starts_answer, load_word(record, request_layout.ANSWER_START_STATE), head
        )
        load_state(find_table(buffer, directory, head), words, head, words, 1, 1)
    return head


def read_history(
    buffer: Lanes,
    directory: Lanes,
    record: Lanes,
    cursor: Lanes,
    words: Lanes,
    history: Lanes,
    length: Lanes,
) -> None:
    """Advance `cursor` to the end of `history[:length]`, from the prompt's end if it is stale."""
    generation = load_word(record, request_layout.GENERATION)
    is_stale = load_word(cursor, request_layout.CURSOR_GENERATION) != generation
    head = select_value(
        is_stale, load_word(record, request_layout.START_STATE), load_word(cursor, 0)
    )
    prompt_length = load_word(record, request_layout.PROMPT_LENGTH)
    position = select_value(
        is_stale, prompt_length, load_word(cursor, request_layout.CURSOR_POSITION)
    )
    stored_words = select_value(is_stale, 1, layout.MAX_DEVICE_WORDS)
    load_state(find_table(buffer, directory, head), words, head, cursor, 1, stored_words)
    while (position < length) & (head != arena.UNCONSTRAINED):
        head = read_token(buffer, directory, record, words, head, load_value(history, position))
        position += 1
    table = find_table(buffer, directory, head)
    store_state(table, words, head, cursor, load_header(table, layout.STATE_WORDS))
    set_word(cursor, request_layout.CURSOR_POSITION, position)
    set_word(cursor, request_layout.CURSOR_GENERATION, generation)


def read_drafts(
    buffer: Lanes,
    directory: Lanes,
    record: Lanes,
    cursor: Lanes,
    words: Lanes,
    tokens: Lanes,
    row_token_indices: Lanes,
    row: Lanes,
    row_offset: Lanes,
) -> Lanes:
    """Put the state of `row` in `words`, and return its head and its token budget.

    That state follows from `cursor` by the request's first `row_offset` draft tokens.
    """
    head = load_word(cursor, 0)
    load_state(find_table(buffer, directory, head), words, head, cursor, 1, layout.MAX_DEVICE_WORDS)
    draft_row = row - row_offset + 1
    while (draft_row <= row) & (head != arena.UNCONSTRAINED):
        token = load_value(tokens, load_word(row_token_indices, draft_row))
        head = read_token(buffer, directory, record, words, head, token)
        draft_row += 1
    reasoning_slot = load_word(record, request_layout.REASONING_ACCEPTING_STATE) >> arena.SLOT_SHIFT
    is_reasoning = head >> arena.SLOT_SHIFT == reasoning_slot
    end_column = select_value(is_reasoning, request_layout.REASONING_END, request_layout.ANSWER_END)
    position = load_word(cursor, request_layout.CURSOR_POSITION) + row_offset
    return head, load_word(record, end_column) - position
