"""The bytes of every token of a tokenizer.

A text is the concatenation of its tokens' bytes. Special tokens, unused ids and stop tokens have no
bytes, and are never text. A vocabulary is immutable, and has at least one stop token.
"""

import hashlib
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from types import MappingProxyType
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fsmruntime.errors import VocabularyError
from fsmruntime.tokenizer import read_tokenizer


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Vocabulary:
    """A tokenizer's tokens as bytes. Compared and hashed by identity.

    Attributes:
        data: uint8[total], the concatenated bytes of all tokens.
        offsets: int32[V + 1]; token `t` is `data[offsets[t]:offsets[t + 1]]`.
        stop_tokens: the ids that end a text, in ascending order.
        special_tokens: the id of each special token, by its name, such as `</think>`.
        name: the tokenizer's name, for messages and artifacts.
        fingerprint: a digest of the text tokens' ids and bytes, and of nothing else.
    """

    data: NDArray[np.uint8]
    offsets: NDArray[np.int32]
    stop_tokens: tuple[int, ...]
    special_tokens: Mapping[str, int]
    name: str
    fingerprint: str

    def __init__(
        self,
        tokens: Sequence[bytes | None],
        stop_tokens: Iterable[int],
        *,
        special_tokens: Mapping[str, int] = MappingProxyType({}),
        name: str = "",
    ) -> None:
        """Take the bytes or None of each id in `tokens`. Stop and special tokens get no bytes."""
        stops = tuple(sorted(set(map(operator.index, stop_tokens))))
        if not stops:
            raise VocabularyError(
                f"{name or 'the vocabulary'} has no stop token; name one in stop_tokens"
            )
        texts = [token or b"" for token in tokens]
        for kind, ids in (("stop", stops), ("special", special_tokens.values())):
            for token in ids:
                if not 0 <= token < len(texts):
                    raise VocabularyError(
                        f"{kind} token {token} is outside a vocabulary of {len(texts):,} tokens"
                    )
                texts[token] = b""

        data = np.frombuffer(b"".join(texts), np.uint8)
        offsets = np.cumsum([0, *map(len, texts)], dtype=np.int32)
        offsets.flags.writeable = False
        vars(self).update(
            data=data,
            offsets=offsets,
            stop_tokens=stops,
            special_tokens=MappingProxyType(dict(special_tokens)),
            name=name,
            fingerprint=_compute_fingerprint(data, offsets),
        )

    @classmethod
    def from_tokenizer(cls, tokenizer: object, *, stop_tokens: Iterable[int] = ()) -> Self:
        """Read a tokenizer's vocabulary.

        Args:
            tokenizer: a name on the Hugging Face Hub, which may end in `@revision`, a directory,
                a transformers tokenizer, a `tokenizers.Tokenizer` or a `tiktoken.Encoding`.
            stop_tokens: ids that end a text, besides the tokenizer's end-of-sequence token and
                those of its model's `generation_config.json`.

        Raises:
            VocabularyError: `tokenizer` cannot be loaded, or its tokens have no fixed bytes.
        """
        contents = read_tokenizer(tokenizer)
        return cls(
            contents.tokens,
            [*contents.stop_tokens, *stop_tokens],
            special_tokens=contents.special_tokens,
            name=contents.name,
        )

    def decode(self, tokens: Iterable[int]) -> bytes:
        """Return the concatenated bytes of `tokens`."""
        return b"".join(self[token] for token in tokens)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, token: int) -> bytes:
        """Return the bytes of `token`, which are empty if it is never text."""
        if not 0 <= token < len(self):
            raise IndexError(f"token {token} is outside a vocabulary of {len(self):,} tokens")
        return self.data[self.offsets[token] : self.offsets[token + 1]].tobytes()

    def __iter__(self) -> Iterator[bytes]:
        data = self.data.tobytes()
        return (data[start:end] for start, end in pairwise(self.offsets.tolist()))

    def __repr__(self) -> str:
        return f"<Vocabulary {self.name!r}: {len(self):,} tokens, stops at {self.stop_tokens}>"

    def __reduce__(self) -> tuple[Callable[..., Self], tuple[list[bytes], tuple[int, ...]]]:
        """Pickle as the constructor's arguments, so that the unpickled copy is immutable too."""
        constructor = partial(type(self), special_tokens=dict(self.special_tokens), name=self.name)
        return constructor, (list(self), self.stop_tokens)


def _compute_fingerprint(data: NDArray[np.uint8], offsets: NDArray[np.int32]) -> str:
    """Hash the number of tokens up to the last text token, their offsets and their bytes."""
    count = int(np.searchsorted(offsets, len(data)))
    header = np.append(count, offsets[:count]).astype("<i4")
    return hashlib.sha256(header.tobytes() + data.tobytes()).hexdigest()
