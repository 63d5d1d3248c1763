"""Real tokenizers of every supported kind, for tests and benchmarks.

None needs an account. Some come from the Hugging Face Hub; the others are converted from the files
in their makers' packages, once, and kept in the user's cache directory. transformers is
imported on first use, since that takes seconds.
"""

import shutil
import tempfile
from importlib import import_module
from importlib.resources import files
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

HUB_NAMES = {
    "gpt2": "openai-community/gpt2",  # byte-level BPE, 50k
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",  # byte-level BPE that lacks some bytes, 49k
    "t5": "google/flan-t5-small",  # unigram without byte fallback, 32k
}


def find_packaged_file(name):
    """The maker's own file for a tokenizer that is not taken from the Hub."""
    package, path = {
        "llama3": ("llama_models", "llama3/tokenizer.model"),  # tiktoken, 128k
        "llama4": ("llama_models", "llama4/tokenizer.model"),  # tiktoken, 202k
        "mistral": ("mistral_common", "data/tokenizer.model.v1"),  # SentencePiece, 32k
        "tekken": ("mistral_common", "data/tekken_240911.json"),  # tiktoken, 131k
    }[name]
    return Path(str(files(package) / path))


def load_llama_encoding(name):
    """Meta's own `tiktoken.Encoding` for "llama3" or "llama4"."""
    return import_module(f"llama_models.{name}.tokenizer").Tokenizer.get_instance().model


def _convert_llama(name):
    from transformers import TokenizersBackend
    from transformers.convert_slow_tokenizer import TikTokenConverter

    encoding = load_llama_encoding(name)
    converter = TikTokenConverter(
        vocab_file=str(find_packaged_file(name)),
        pattern=encoding._pat_str,
        extra_special_tokens=sorted(encoding.special_tokens_set, key=encoding.encode_single_token),
    )
    return TokenizersBackend(
        tokenizer_object=converter.converted(),
        bos_token="<|begin_of_text|>",
        eos_token="<|end_of_text|>",
    )


def _convert_mistral(name):
    from transformers import LlamaTokenizer

    with tempfile.TemporaryDirectory() as directory:
        shutil.copy(find_packaged_file(name), Path(directory, "tokenizer.model"))
        return LlamaTokenizer.from_pretrained(directory)


def _convert_tekken(name):
    from transformers.integrations.mistral import convert_tekken_tokenizer

    return convert_tekken_tokenizer(str(find_packaged_file(name)))


_CONVERTERS = {
    "llama3": _convert_llama,
    "llama4": _convert_llama,
    "mistral": _convert_mistral,
    "tekken": _convert_tekken,
}

NAMES = (*HUB_NAMES, *_CONVERTERS)


def locate_tokenizer(name):
    """The Hub name or directory from which one of `NAMES` loads. A directory stands for itself."""
    if name not in _CONVERTERS:
        return HUB_NAMES.get(name, name)
    convert = _CONVERTERS[name]
    directory = user_cache_path("lmfe-compile-tokenizers", ensure_exists=True) / name
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            partial_directory = directory.with_suffix(".draft")
            convert(name).save_pretrained(partial_directory)
            partial_directory.rename(directory)
    return str(directory)


def load_tokenizer(name):
    """The transformers tokenizer for one of `NAMES`."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(locate_tokenizer(name))
