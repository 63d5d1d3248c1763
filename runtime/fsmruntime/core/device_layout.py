"""The buffers of a table and of its shared class map on a device other than the CPU.

A device looks up the class of every token at every step, so a binary search of the class overrides
would be too slow. It uses a two-level page table instead. A *page* holds the classes of
`PAGE_TOKENS` consecutive tokens. The shared class map has every page, as uint16. A table has a
private copy of each page that contains an override, and a *page index* with two int32s for each 32
pages: a bitmap of the private pages, and the number of private pages before these 32. The last page
holds no token, and is used for all token ids that are out of range.

A table whose classes do not fit uint16 has a private copy of every page, as int32.
"""

from itertools import accumulate

import numpy as np

from fsmruntime.core import layout
from fsmruntime.core.layout import Int32Array
from fsmruntime.core.packed import PackedTable
from fsmruntime.core.sharing import SharedClassMap


def build_shared_map_buffer(shared_map: SharedClassMap) -> Int32Array:
    """Return all pages of `shared_map`."""
    return _build_pages(shared_map, np.uint16).view(np.int32).ravel()


def build_table_buffer(packed: PackedTable) -> Int32Array:
    """Return a header, the paged class map, and the sections that `transitions` reads, as int32."""
    tokens, classes = packed.get_class_overrides().T
    class_count = max(len(packed.shared_map.class_sizes), int(classes.max(initial=0)) + 1)
    needs_int32 = class_count > 1 << 16
    pages = _build_pages(packed.shared_map, np.int32 if needs_int32 else np.uint16)
    pages.ravel()[tokens] = classes
    is_private = np.full(len(pages), needs_int32)
    is_private[tokens // layout.PAGE_TOKENS] = True

    page_index = _build_page_index(is_private)
    padding = -(layout.HEADER_SIZE + len(page_index)) % layout.ALIGNMENT_ELEMENTS
    private_pages = pages[is_private].view(np.int32)
    sections = [np.pad(page_index, (0, padding)), private_pages.ravel()]
    sections += map(packed.get_section, range(layout.NODES_OFFSET, layout.ADDRESSES_OFFSET))

    header = packed.buffer[: layout.HEADER_SIZE].copy()
    header[layout.PAGE_INDEX_OFFSET :] = 0
    offsets = accumulate(map(len, sections), initial=layout.HEADER_SIZE)
    header[layout.PAGE_INDEX_OFFSET : layout.ADDRESSES_OFFSET + 1] = list(offsets)
    header[layout.PAGE_COUNT], header[layout.PAGE_ELEMENTS] = len(pages), private_pages.shape[1]
    header[layout.MAPPED_CLASS_COUNT] = class_count
    return np.concatenate((header, *sections))


def _build_pages(shared_map: SharedClassMap, dtype: type[np.integer]) -> np.ndarray:
    """Return the classes of `shared_map` as [pages, PAGE_TOKENS], padded with NEVER_TEXT."""
    page_count = -(-len(shared_map.classes) // layout.PAGE_TOKENS) + 1
    pages = np.full((page_count, layout.PAGE_TOKENS), layout.NEVER_TEXT, dtype)
    pages.ravel()[: len(shared_map.classes)] = shared_map.classes
    return pages


def _build_page_index(is_private: np.ndarray) -> Int32Array:
    """Return the flattened page index, given whether each page is private."""
    groups = np.pad(is_private, (0, -len(is_private) % 32)).reshape(-1, 32)
    bitmaps = np.packbits(groups, bitorder="little").view(np.int32)
    counts = np.bitwise_count(bitmaps.view(np.uint32))
    return np.column_stack((bitmaps, counts.cumsum() - counts)).astype(np.int32).ravel()
