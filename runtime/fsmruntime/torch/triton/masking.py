"""The kernel that gives each token the verdict of its class, and masks its logit.

A thread takes a page of tokens at a time, so its loads and stores are 16 bytes wide. The logits of
a page that is wholly allowed are not touched, and those of a page that is wholly forbidden are not
read. Logits that are strided or not aligned to 16 bytes are stored one by one.
"""

import triton.language as tl

from fsmruntime.core import layout
from fsmruntime.torch.triton import scratch
from fsmruntime.torch.triton.bindings import Value, block, device_function, kernel


@device_function
def _load_classes(table: Value, pages: Value) -> Value:
    """Return [pages, PAGE_TOKENS]; the classes of the tokens of `pages`."""
    pages = tl.minimum(pages, tl.load(table + layout.PAGE_COUNT) - 1)
    page_pointers = tl.multiple_of(table + block.find_page(table, pages), 16)[:, None]
    columns = tl.arange(0, layout.PAGE_TOKENS)[None, :]
    if tl.load(table + layout.PAGE_ELEMENTS) == layout.SHARED_PAGE_ELEMENTS:
        classes = tl.load(page_pointers.to(tl.pointer_type(tl.uint16)) + columns).to(tl.int32)
    else:
        classes = tl.load(page_pointers + columns)
    return classes


@kernel
def mask_tokens(
    buffer: Value,
    verdicts: Value,
    verdict_stride: tl.int64,
    logits: Value,
    row_stride: tl.int64,
    column_stride: tl.int64,
    width: tl.int32,
    block_pages: tl.constexpr,
    constants_hash: tl.constexpr,
) -> None:
    """Write minus infinity over the logit of each token that its verdict row does not allow."""
    verdict_row = verdicts + tl.program_id(0) * verdict_stride
    table_index = tl.load(verdict_row)
    if table_index != scratch.NO_TABLE:
        table = buffer + table_index.to(tl.int64) * layout.ALIGNMENT_ELEMENTS
        pages = tl.program_id(1) * block_pages + tl.arange(0, block_pages)
        classes = _load_classes(table, pages)
        verdict_words = tl.load(verdict_row + scratch.VERDICTS_OFFSET + (classes >> 5))
        is_allowed = verdict_words >> (classes & 31) & 1

        columns = tl.arange(0, layout.PAGE_TOKENS)[None, :]
        row_logits = logits + tl.program_id(0) * row_stride
        is_last = tl.program_id(1) == tl.num_programs(1) - 1
        has_whole_pages = (width % layout.PAGE_TOKENS == 0) | ~is_last
        if has_whole_pages & (column_stride == 1) & (row_logits.to(tl.int64) % 16 == 0):
            page_logits = tl.multiple_of(row_logits + pages * layout.PAGE_TOKENS, 16)
            pointers = page_logits[:, None] + columns
            allowed_count = tl.sum(is_allowed, 1)
            changes = (allowed_count < layout.PAGE_TOKENS) & (pages < width // layout.PAGE_TOKENS)
            values = tl.load(pointers, (changes & (allowed_count > 0))[:, None])
            tl.store(pointers, tl.where(is_allowed != 0, values, float("-inf")), changes[:, None])
        else:
            tokens = pages[:, None] * layout.PAGE_TOKENS + columns
            is_masked = (is_allowed == 0) & (tokens < width)
            tl.store(row_logits + tokens * column_stride, float("-inf"), is_masked)
