"""Token classes from the paged class map of `device_layout`. An extension for `bind_backend`."""

from fsmruntime.core import layout
from fsmruntime.core.transitions import (
    Lanes,
    as_int32,
    get_shared_map_offset,
    load_element,
    load_header,
    load_value,
    select_value,
)


def count_bits(bits: Lanes) -> Lanes:
    """Return the population count of a value of at most 31 bits."""
    bits = bits - (bits >> 1 & 0x55555555)
    bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333)
    return ((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24 & 0xFF


def find_page(table: Lanes, page: Lanes) -> Lanes:
    """Return the index of the first element of `page`, which may lie in the shared class map."""
    entry, bit = 2 * (page >> 5), page & 31
    bitmap = load_element(table, layout.PAGE_INDEX_OFFSET, entry)
    earlier_pages = bitmap ^ (bitmap >> bit << bit)
    rank = load_element(table, layout.PAGE_INDEX_OFFSET, entry + 1) + count_bits(earlier_pages)
    private_offset = load_header(table, layout.PAGES_OFFSET) + rank * load_header(
        table, layout.PAGE_ELEMENTS
    )
    shared_offset = get_shared_map_offset(table) + page * layout.SHARED_PAGE_ELEMENTS
    return select_value(bitmap >> bit & 1 != 0, private_offset, shared_offset)


def lookup_token_class(table: Lanes, token: Lanes) -> Lanes:
    """Replaces `transitions.lookup_token_class`."""
    is_known = (token >= 0) & (token < load_header(table, layout.TOKEN_COUNT))
    last_page = load_header(table, layout.PAGE_COUNT) - 1
    token = as_int32(select_value(is_known, token, last_page * layout.PAGE_TOKENS))
    is_wide = load_header(table, layout.PAGE_ELEMENTS) != layout.SHARED_PAGE_ELEMENTS
    index = token % layout.PAGE_TOKENS
    page_offset = find_page(table, token // layout.PAGE_TOKENS)
    value = load_value(table, page_offset + select_value(is_wide, index, index >> 1))
    return select_value(is_wide, value, value >> 16 * (index & 1) & 0xFFFF)
