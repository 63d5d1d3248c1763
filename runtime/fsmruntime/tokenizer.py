"""Extracts the bytes of each token from the tokenizers of other libraries.

A token's bytes are those that it adds in the middle of a text. They come from its piece and the
steps of the tokenizer's decoder, never from `decode()`, which replaces partial characters and drops
a leading space. A decoder under which a token's text depends on its neighbours is rejected.

No tokenizer library is imported until a tokenizer is read, and a tokenizer's own code is never run.
"""

import json
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from fsmruntime.errors import VocabularyError

if TYPE_CHECKING:
    from tiktoken import Encoding
    from tokenizers import Tokenizer
    from transformers import TokenizersBackend

# Byte-level BPE encodes a printable Latin-1 byte as itself, and the others as U+0100 and onwards.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_UNPRINTABLE = sorted(set(range(0x100)) - _PRINTABLE)
# Translates that alphabet to Latin-1, and leaves every other character outside Latin-1.
_BYTE_LEVEL = [code if code in _PRINTABLE else 0xFFFD for code in range(0x100)] + _UNPRINTABLE

_FALLBACK_PIECE = re.compile(rb"<0x([0-9A-Fa-f]{2})>")

# The errors that transformers raises for missing files, damaged files and missing converters.
_LOAD_ERRORS = (OSError, ValueError, KeyError, TypeError, ImportError)


class TokenizerContents(NamedTuple):
    """A tokenizer's tokens, as the arguments of `Vocabulary`."""

    tokens: list[bytes]
    stop_tokens: list[int]
    special_tokens: dict[str, int]
    name: str


def split_revision(location: str) -> tuple[str, str | None]:
    """Return the name and the revision in `location`, or None for no revision.

    A Hub name may end in `@` and a commit, a tag or a branch. A path is returned unchanged.
    """
    if os.path.exists(location) or location.startswith((".", os.sep)):
        return location, None
    name, _, revision = location.partition("@")
    return name, revision or None


def read_tokenizer(tokenizer: Any) -> TokenizerContents:
    """Read a name, a directory, or a tokenizer of transformers, tokenizers or tiktoken."""
    name = os.fspath(tokenizer) if isinstance(tokenizer, str | os.PathLike) else None
    if name is not None:
        tokenizer = _load_tokenizer(name)
    if hasattr(tokenizer, "backend_tokenizer"):
        return _read_transformers(tokenizer, name or tokenizer.name_or_path)
    if hasattr(tokenizer, "get_added_tokens_decoder"):
        return _read_tokenizers(tokenizer, name="")
    if hasattr(tokenizer, "token_byte_values"):
        return _read_tiktoken(tokenizer)
    if hasattr(tokenizer, "IS_MISTRAL_TOKENIZER"):  # vLLM's wrapper
        tokenizer = tokenizer.transformers_tokenizer
    if hasattr(getattr(tokenizer, "tokenizer", None), "instruct_tokenizer"):
        return _read_mistral(tokenizer.tokenizer.instruct_tokenizer.tokenizer)
    raise VocabularyError(
        f"cannot read a tokenizer of type {type(tokenizer).__name__}; give a name, a directory "
        "or an object backed by the tokenizers or tiktoken library, or pass its tokens to "
        "Vocabulary()"
    )


def _load_tokenizer(name: str) -> object:
    from transformers import AutoTokenizer

    if os.path.isfile(name) or (name.startswith((".", os.sep)) and not os.path.isdir(name)):
        raise VocabularyError(
            f"cannot load the tokenizer {name!r}: it is not a directory; "
            "give the directory that holds its files, or a name on the Hugging Face Hub"
        )
    path, revision = split_revision(name)
    try:
        return AutoTokenizer.from_pretrained(
            path, revision=revision, trust_remote_code=False, mistral_format=False
        )
    except Exception as error:
        # The tokenizers library has no error class: it reports a bad file as a bare `Exception`.
        if type(error) is not Exception and not isinstance(error, _LOAD_ERRORS):
            raise
        reason = " ".join(str(error).split())
        raise VocabularyError(f"cannot load the tokenizer {name!r}: {reason}") from error


def _read_transformers(tokenizer: "TokenizersBackend", name: str) -> TokenizerContents:
    contents = _read_tokenizers(tokenizer.backend_tokenizer, name)
    stops = [tokenizer.eos_token_id, *_read_generation_stop_tokens(name)]
    ids = range(len(contents.tokens))
    return contents._replace(
        stop_tokens=[token for token in stops if token is not None and token in ids]
    )


def _read_generation_stop_tokens(name: str) -> list[int | None]:
    """Return the stop tokens in the generation config of the model `name`, if it has one."""
    from transformers import GenerationConfig

    path, revision = split_revision(name)
    try:
        stops = GenerationConfig.from_pretrained(path, revision=revision or "main").eos_token_id
    except OSError:
        return []
    return [*stops] if isinstance(stops, list) else [stops]


def _read_tiktoken(encoding: "Encoding") -> TokenizerContents:
    tokens = [b""] * encoding.n_vocab
    for text in encoding.token_byte_values():
        tokens[encoding.encode_single_token(text)] = text
    special = {
        name: encoding.encode_single_token(name) for name in sorted(encoding.special_tokens_set)
    }
    stops = [special["<|endoftext|>"]] if "<|endoftext|>" in special else []
    return TokenizerContents(tokens, stops, special, encoding.name)


def _read_mistral(tokenizer: Any) -> TokenizerContents:
    """Read mistral-common's tokenizer, which is Tekken or SentencePiece with byte fallback."""
    ids, special_ids = range(tokenizer.n_words), {*tokenizer.special_ids, tokenizer.unk_id}
    special = {tokenizer.id_to_piece(token): token for token in sorted(special_ids)}
    if hasattr(tokenizer, "id_to_byte_piece"):
        tokens = list(map(tokenizer.id_to_byte_piece, ids))
    else:
        pieces = [tokenizer.id_to_piece(token).encode() for token in ids]
        tokens = list(map(_decode_byte_fallback, _replace_in_tokens(pieces, "\u2581", " ")))
    return TokenizerContents(tokens, [tokenizer.eos_id], special, "")


def _read_tokenizers(tokenizer: "Tokenizer", name: str) -> TokenizerContents:
    label = f"the tokenizer {name!r}" if name else "the tokenizer"
    added = tokenizer.get_added_tokens_decoder()
    special = {entry.content: token for token, entry in sorted(added.items()) if entry.special}
    unknown = _find_unknown_token(tokenizer, label)
    ids = tokenizer.get_vocab().values()
    if len(ids) <= len(special):
        raise VocabularyError(f"{label} has no text tokens; are its files missing?")
    pieces = [tokenizer.id_to_token(token) or "" for token in range(max(ids) + 1)]
    if unknown is not None:
        special[pieces[unknown]] = unknown
    if tokenizer.decoder is None:
        raise VocabularyError(f"{label} has no decoder to say which bytes its tokens stand for")
    decoder = json.loads(tokenizer.decoder.__getstate__())
    return TokenizerContents(_decode_pieces(pieces, decoder, label), [], special, name)


def _find_unknown_token(tokenizer: "Tokenizer", label: str) -> int | None:
    """Return the id of the unknown token, if any. Reject a model that marks word boundaries."""
    model = tokenizer.model
    kind = type(model).__name__
    if kind == "Unigram":
        unknown: int | None = json.loads(model.__getstate__())["unk_id"]
        return unknown
    if kind == "BPE":
        if model.end_of_word_suffix:
            kind = "BPE with an end-of-word suffix"
        elif model.continuing_subword_prefix:
            kind = "BPE with a subword prefix"
        else:
            return tokenizer.token_to_id(model.unk_token) if model.unk_token else None
    raise VocabularyError(
        f"{label} is {kind}, whose tokens do not stand for fixed bytes; "
        "byte-level BPE, SentencePiece BPE and unigram tokenizers are supported"
    )


def _decode_pieces(pieces: list[str], decoder: dict[str, Any], label: str) -> list[bytes]:
    """Apply `decoder`, in its `tokenizer.json` form, to each of `pieces` separately."""
    tokens = [piece.encode() for piece in pieces]
    is_fused = False  # whether later steps see one text rather than tokens
    for step in _flatten_decoder(decoder):
        match step:
            case {"type": "ByteLevel"} if not is_fused:
                tokens = [_decode_byte_level(token) for token in tokens]
                is_fused = True
            case {"type": "ByteFallback"} if not is_fused:
                tokens = [_decode_byte_fallback(token) for token in tokens]
            case {"type": "Metaspace", "replacement": space}:
                tokens = _replace_in_tokens(tokens, space, " ")
            case {"type": "Replace", "pattern": {"String": old}} if len(old) == 1 or not is_fused:
                tokens = _replace_in_tokens(tokens, old, step["content"])
            case {"type": "Fuse"}:
                is_fused = True
            case {"type": "Strip"} if is_fused:
                pass  # It affects only the ends of the whole text.
            case _:
                raise VocabularyError(
                    f"{label} decodes with a {step['type']} step, "
                    "under which tokens do not stand for fixed bytes"
                )
    return tokens


def _flatten_decoder(decoder: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if decoder["type"] == "Sequence":
        for step in decoder["decoders"]:
            yield from _flatten_decoder(step)
    else:
        yield decoder


def _decode_byte_level(piece: bytes) -> bytes:
    try:
        return piece.decode().translate(_BYTE_LEVEL).encode("latin-1")
    except UnicodeError:
        return piece  # An added token with a character outside the alphabet stands for itself.


def _decode_byte_fallback(piece: bytes) -> bytes:
    match = _FALLBACK_PIECE.fullmatch(piece)
    return bytes([int(match[1], 16)]) if match else piece


def _replace_in_tokens(tokens: list[bytes], old: str, new: str) -> list[bytes]:
    pair = old.encode(), new.encode()
    return [token.replace(*pair) for token in tokens]
