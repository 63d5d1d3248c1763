"""Vocabularies hold exactly the bytes that each tokenizer's reference implementation gives."""

import json
import pickle
import shutil
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from sentencepiece import SentencePieceProcessor
from tokenizers import AddedToken, Tokenizer, decoders, models

from fsmruntime.errors import VocabularyError
from fsmruntime.vocabulary import Vocabulary
from tests.support.real_tokenizers import find_packaged_file, load_llama_encoding


def make_bpe(pieces, decoder, **options):
    """Return a tokenizer with `pieces` and then the special token `</s>`."""
    tokenizer = Tokenizer(
        models.BPE({piece: token for token, piece in enumerate(pieces)}, [], **options)
    )
    tokenizer.decoder = decoder
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer


def read_vocabulary(tokenizer):
    return Vocabulary.from_tokenizer(tokenizer, stop_tokens=[tokenizer.token_to_id("</s>")])


def save_tokenizer(tokenizer, directory, **config):
    tokenizer.save(str(directory / "tokenizer.json"))
    config = {"tokenizer_class": "TokenizersBackend", "eos_token": "</s>", **config}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))


def test_layout():
    vocabulary = Vocabulary(
        [b"ab", None, b"c", b"", b"<a>", b"."], [5, 1, 5], special_tokens={"<a>": 4}
    )
    assert len(vocabulary) == 6
    assert (
        list(vocabulary)
        == [vocabulary[token] for token in range(6)]
        == [b"ab", b"", b"c", *[b""] * 3]
    )
    assert vocabulary.data.tobytes() == b"abc"
    assert vocabulary.offsets.tolist() == [0, 2, 2, 3, 3, 3, 3]
    assert (vocabulary.data.dtype, vocabulary.offsets.dtype) == ("uint8", "int32")
    assert vocabulary.stop_tokens == (1, 5)
    assert vocabulary.decode([2, 4, 0, 5]) == b"cab"


@pytest.mark.parametrize("token", [-1, 257])
def test_ids_outside_the_vocabulary(byte_vocabulary, token):
    with pytest.raises(IndexError):
        byte_vocabulary[token]
    with pytest.raises(VocabularyError, match=f"stop token {token} is outside"):
        Vocabulary(list(byte_vocabulary), [token])


def test_a_stop_token_is_required():
    with pytest.raises(VocabularyError, match="no stop token"):
        Vocabulary([b"a"], [])


def test_immutable_even_in_another_process():
    original = Vocabulary([b"a", None], [1], special_tokens={"</s>": 1}, name="tiny")
    copy = pickle.loads(pickle.dumps(original))
    assert (copy.fingerprint, repr(copy)) == (original.fingerprint, repr(original))
    assert copy.special_tokens == {"</s>": 1}
    assert len(weakref.WeakSet([original, copy])) == 2
    assert not copy.data.flags.writeable
    assert not copy.offsets.flags.writeable
    with pytest.raises(AttributeError):
        copy.stop_tokens = (0,)
    with pytest.raises(TypeError):
        copy.special_tokens["a"] = 0


def test_fingerprint_covers_exactly_the_text_tokens():
    def compute_fingerprint(*tokens):
        return Vocabulary([*tokens, None], [len(tokens)]).fingerprint

    assert compute_fingerprint(b"a", b"bc") == compute_fingerprint(b"a", b"bc", None, None)
    different = [(), (b"a", b"bc"), (b"ab", b"c"), (b"a", None, b"bc"), (b"a", b"bd"), (b"abc",)]
    assert len({compute_fingerprint(*tokens) for tokens in different}) == len(different)


def test_llama_agrees_with_tiktoken(vocabulary_named):
    encoding, vocabulary = load_llama_encoding("llama3"), vocabulary_named("llama3")
    assert list(vocabulary) == encoding.decode_tokens_bytes(range(128_000)) + [b""] * 256
    direct = Vocabulary.from_tokenizer(encoding, stop_tokens=vocabulary.stop_tokens)
    assert list(direct) == list(vocabulary)
    assert direct.special_tokens == vocabulary.special_tokens


def test_tekken_agrees_with_mistral_common(vocabulary_named):
    oracle = Tekkenizer.from_file(find_packaged_file("tekken"))
    texts = [oracle.id_to_byte_piece(token) for token in range(1000, oracle.n_words)]
    assert list(vocabulary_named("tekken")) == [b""] * 1000 + texts


def test_mistral_agrees_with_sentencepiece(vocabulary_named):
    oracle = SentencePieceProcessor(model_file=str(find_packaged_file("mistral")))
    letter = oracle.piece_to_id("a")

    def get_token_bytes(token):
        if oracle.is_control(token) or oracle.is_unknown(token):
            return b""
        if oracle.is_byte(token):
            return bytes([token - oracle.piece_to_id("<0x00>")])
        return oracle.decode([letter, token])[1:].encode()

    assert list(vocabulary_named("mistral")) == [
        get_token_bytes(token) for token in range(len(oracle))
    ]


@pytest.mark.parametrize("name", ["gpt2", "smollm2", "t5"])
def test_every_token_agrees_with_decoding_after_a_letter(name, tokenizer_named, vocabulary_named):
    backend, vocabulary = tokenizer_named(name).backend_tokenizer, vocabulary_named(name)
    letter = backend.token_to_id("a")
    decoded = backend.decode_batch([[letter, token] for token in range(len(vocabulary))])
    assert [(b"a" + text).decode(errors="replace") for text in vocabulary] == decoded


@pytest.mark.parametrize("name", ["gpt2", "llama3"])
@given(text=st.text().filter(lambda text: "<|" not in text))
def test_encoding_round_trips(name, text, tokenizer_named, vocabulary_named):
    tokens = tokenizer_named(name).encode(text, add_special_tokens=False)
    assert vocabulary_named(name).decode(tokens) == text.encode()


def test_special_tokens_beyond_all_special_ids(vocabulary_named):
    vocabulary = vocabulary_named("smollm2")
    assert sorted(vocabulary.special_tokens.values()) == list(range(17))
    assert vocabulary.stop_tokens == (vocabulary.special_tokens["<|im_end|>"],)


@pytest.mark.parametrize("decoder", [decoders.ByteLevel(), decoders.Metaspace()])
def test_added_tokens_are_the_text_that_they_decode_to(decoder):
    tokenizer = make_bpe(["a"], decoder)
    tokenizer.add_tokens(["<think>", "\n\n", "a é", "<｜tool▁call｜>", "Ġb", "<0x41>"])  # noqa: RUF001
    tokenizer.add_special_tokens([AddedToken("{")])
    vocabulary = read_vocabulary(tokenizer)
    for token in range(len(vocabulary)):
        assert vocabulary.decode([0, token]).decode() == tokenizer.decode([0, token])


def test_unknown_tokens_and_unused_ids_are_never_text():
    unigram = models.Unigram([("▁a", -1.0), ("?", 0.0), ("<0x0A>", -2.0)], 1, byte_fallback=True)
    sparse = models.BPE({"▁a": 0, "?": 1, "<0x0A>": 2, "</s>": 4}, [], unk_token="?")
    for model in (unigram, sparse):
        tokenizer = Tokenizer(model)
        tokenizer.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
        tokenizer.add_special_tokens(["</s>"])
        assert list(read_vocabulary(tokenizer))[:4] == [b" a", b"", b"\n", b""]


@pytest.mark.parametrize(
    ("configured", "stops"), [(None, (0, 3)), (1, (0, 1, 3)), ([2, 9], (0, 2, 3))]
)
def test_stop_tokens_of_tokenizer_model_and_caller(tmp_path, configured, stops):
    save_tokenizer(make_bpe("abc", decoders.ByteLevel()), tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": configured}))
    vocabulary = Vocabulary.from_tokenizer(tmp_path, stop_tokens=[0])
    assert vocabulary.stop_tokens == stops
    assert vocabulary.decode(stops) == b""


@pytest.mark.parametrize(
    ("tokenizer", "message"),
    [
        (Tokenizer(models.WordPiece({"a": 0}, unk_token="a")), "is WordPiece"),
        (Tokenizer(models.WordLevel({"a": 0}, unk_token="a")), "is WordLevel"),
        (make_bpe("a", decoders.ByteLevel(), end_of_word_suffix="</w>"), "end-of-word suffix"),
        (make_bpe("a", decoders.ByteLevel(), continuing_subword_prefix="##"), "subword prefix"),
        (make_bpe("a", decoders.CTC()), "CTC step"),
        (make_bpe("a", decoders.Strip(" ", 1, 0)), "Strip step"),
        (make_bpe("a", None), "no decoder"),
        (make_bpe("", decoders.ByteLevel()), "no text tokens"),
        (42, "of type int"),
        ("./no-such-directory", "not a directory"),
        (__file__, "not a directory"),
        ("no such tokenizer", "cannot load the tokenizer 'no such tokenizer'"),
    ],
)
def test_errors_give_the_reason(tokenizer, message):
    with pytest.raises(VocabularyError, match=message):
        Vocabulary.from_tokenizer(tokenizer, stop_tokens=[0])


@pytest.mark.parametrize("contents", ["", "{}", "[]", '{"added_tokens": [], "model": 1}'])
def test_a_damaged_tokenizer_file_is_rejected(tmp_path, contents):
    save_tokenizer(make_bpe("a", decoders.ByteLevel()), tmp_path)
    (tmp_path / "tokenizer.json").write_text(contents)
    with pytest.raises(VocabularyError, match="cannot load"):
        Vocabulary.from_tokenizer(tmp_path)


def test_custom_tokenizer_code_is_never_run(tmp_path):
    auto_map = {"AutoTokenizer": ["custom.Custom", None]}
    save_tokenizer(
        make_bpe("a", decoders.ByteLevel()), tmp_path, tokenizer_class="Custom", auto_map=auto_map
    )
    (tmp_path / "custom.py").write_text("raise SystemExit")
    with pytest.raises(VocabularyError, match="custom code"):
        Vocabulary.from_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("name", "file"), [("tekken", "tekken.json"), ("mistral", "tokenizer.model.v1")]
)
def test_the_native_mistral_tokenizer_has_the_tokens_of_its_conversion(
    name, file, vocabulary_named, tmp_path
):
    from transformers import MistralCommonBackend

    shutil.copy(find_packaged_file(name), tmp_path / file)
    native = Vocabulary.from_tokenizer(MistralCommonBackend(tmp_path / file))
    converted = vocabulary_named(name)
    assert (native.fingerprint, native.stop_tokens) == (
        converted.fingerprint,
        converted.stop_tokens,
    )
