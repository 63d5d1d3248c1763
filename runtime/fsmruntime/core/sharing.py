"""Shared class maps and precomputed masks, of which a process holds one copy for all tables.

Both are immutable and interned by their contents. Each is freed with the last table that uses it.
"""

from dataclasses import dataclass, field
from typing import Any, Final
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from fsmruntime.errors import ArtifactError

# A class of at most this many tokens is stored as a token list. A *large* class has a bitmask.
MAX_LISTED_CLASS_SIZE: Final = 512
MAX_TABLE_BYTES: Final = 1 << 31


@dataclass(frozen=True)
class _MaskKey:
    """A mask as a dictionary key. Hashing `bits` would take longer than computing the mask."""

    checksum: int
    bits: bytes = field(hash=False)


class SharedMask:
    """An immutable bitmask, and the address at which kernels read it."""

    def __init__(self, bits: bytes) -> None:
        self.bits = bits
        self.address: int = np.frombuffer(bits, np.uint8).ctypes.data


class SharedClassMap:
    """A map from tokens to classes, by a table's widest lexemes only, such as a string's body.

    It does not depend on keys or on structure, so most tables of a vocabulary have the same one.

    Attributes:
        buffer: `classes` viewed as int32s, which is how a packed table reads them.
        classes: [tokens]; each token's class, in the smallest unsigned type that holds them all.
        class_sizes: [classes]; the number of tokens in each class.
        token_lists: class c has the tokens `token_lists[token_lists[c]:token_lists[c + 1]]`. That
            slice is empty for a large class.
        large_classes: the classes of more than `MAX_LISTED_CLASS_SIZE` tokens, ascending.
        masks: the mask of each large class.
        union_masks: a cache of dense rows' masks. The key is a partition of these classes, and a
            flag for each of its groups that tells whether the mask includes that group.
    """

    def __init__(self, data: bytes, token_count: int, dtype: np.dtype[Any]) -> None:
        self.buffer = np.frombuffer(data, np.int32)
        self.classes: NDArray[np.unsignedinteger] = np.frombuffer(data, dtype, token_count)
        self.class_sizes = np.bincount(self.classes, minlength=2)
        is_large = self.class_sizes > MAX_LISTED_CLASS_SIZE
        self.large_classes = np.flatnonzero(is_large)
        bitmask_words = -(-token_count // 32)
        check_table_size(len(data) + 4 * bitmask_words * len(self.large_classes))

        tokens = np.flatnonzero(~is_large.take(self.classes))
        offsets = np.cumsum(
            np.append(len(self.class_sizes) + 1, np.where(is_large, 0, self.class_sizes))
        )
        sorted_tokens = tokens[np.argsort(self.classes[tokens], kind="stable")]
        self.token_lists = np.concatenate((offsets, sorted_tokens), dtype=np.int32)
        self.token_lists_address: int = self.token_lists.ctypes.data
        self.union_masks: dict[tuple[bytes, bytes], SharedMask] = {}
        masks = np.zeros((len(self.large_classes), 4 * bitmask_words), np.uint8)
        for mask, token_class in zip(masks, self.large_classes.tolist(), strict=True):
            mask[: -(-token_count // 8)] = np.packbits(
                self.classes == token_class, bitorder="little"
            )
        self.masks = intern_masks(masks.view(np.int32))

    @classmethod
    def from_classes(cls, classes: NDArray[Any]) -> "SharedClassMap":
        """Return the interned map in which token t has the non-negative class `classes[t]`."""
        dtype = np.min_scalar_type(int(classes.max(initial=0)))
        data = classes.astype(dtype).tobytes()
        key = data + bytes(-len(data) % 4), len(classes), dtype
        return _class_maps.get(key) or _class_maps.setdefault(key, cls(*key))

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedClassMap.from_classes, (self.classes,)


_masks: Final[WeakValueDictionary[_MaskKey, SharedMask]] = WeakValueDictionary()
_class_maps: Final[WeakValueDictionary[tuple[bytes, int, np.dtype[Any]], SharedClassMap]] = (
    WeakValueDictionary()
)


def intern_masks(rows: NDArray[np.int32]) -> list[SharedMask]:
    """Return the process's single copy of each bitmask in `rows`."""
    keys = map(_MaskKey, rows.sum(axis=1, dtype=np.int32).tolist(), (row.tobytes() for row in rows))
    return [_masks.get(key) or _masks.setdefault(key, SharedMask(key.bits)) for key in keys]


def check_table_size(byte_count: int) -> None:
    """Raise `ArtifactError` if `byte_count` exceeds `MAX_TABLE_BYTES`. Call before allocating."""
    if byte_count > MAX_TABLE_BYTES:
        raise ArtifactError(f"the table needs {byte_count:,} bytes, over the limit of 2 GiB")
