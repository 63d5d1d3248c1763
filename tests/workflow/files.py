"""Input files for the workflow tests."""

import json
from pathlib import Path

from fsmcompile.inputs import Origin

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


def write_file(path, contents):
    """Write `contents` to `path`, as JSON unless it is bytes or text. Return `path` as a str."""
    if not isinstance(contents, str | bytes):
        contents = json.dumps(contents, indent=2)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return str(path)


def read_directory(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def make_numbered_origins(count, offset=0):
    """Return `count` origins named s0, s1, ..., each accepting only its index plus `offset`."""
    return [
        Origin(f"s{index}", f"s{index}", value={"const": index + offset}) for index in range(count)
    ]


def save_tokenizer(directory, merges=(("a", "b"), ("{", '"'))):
    """Save a byte-level BPE tokenizer with the stop token <eos> and the special token <call>."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import TokenizersBackend

    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(
        models.BPE({piece: token for token, piece in enumerate(pieces)}, list(merges))
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    backend.add_special_tokens(["<eos>", "<call>"])
    TokenizersBackend(tokenizer_object=backend, eos_token="<eos>").save_pretrained(directory)
    return str(directory)
