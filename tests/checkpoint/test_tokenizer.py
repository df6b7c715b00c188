import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdeploy_dp import ConfigError
from fastdeploy_dp.checkpoint.tokenizer import Tokenizer
from harness.tiny_models import EOS, SPECIAL_TOKENS, VOCAB_SIZE, write_tiny_model

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)

WORDS = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "h", "i", "▁a", "▁h", "▁hi"]
ID = {word: number for number, word in enumerate(WORDS)}


def write_sentencepiece(folder):
    """The form of Llama 2 and ERNIE: a space is ▁, a text starts with one, and rare characters are bytes."""
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    start, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    description = {
        "version": "1.0",
        "truncation": {"max_length": 2, "direction": "Right", "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [{"id": ID[word], "content": word, **flags} for word in ("<unk>", "<s>")],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ],
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, text],
            "pair": [start, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [ID["<s>"]], "tokens": ["<s>"]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "byte_fallback": True,
            "vocab": ID,
            "merges": ["▁ a", "▁ h", "▁h i"],
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return folder


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    return Tokenizer(write_tiny_model(tmp_path_factory.mktemp("byte_level")))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return Tokenizer(write_sentencepiece(tmp_path_factory.mktemp("sentencepiece")))


def test_each_byte_level_token_stands_for_its_byte(byte_level):
    assert b"".join(map(byte_level.piece, range(256))) == bytes(range(256))
    assert byte_level.first_piece(ord(" ")) == b" "


def test_special_tokens_are_found_in_text_and_keep_their_spelling(byte_level):
    assert byte_level.encode("a<|im_end|>", add_special_tokens=False) == [ord("a"), EOS]
    assert byte_level.piece(EOS) == b"<|im_end|>"
    assert byte_level.special_ids == set(SPECIAL_TOKENS.values())
    assert byte_level.longest_token == len("<|endoftext|>")


def test_a_token_beyond_the_vocabulary_adds_nothing(byte_level, sentencepiece):
    assert byte_level.piece(VOCAB_SIZE) == sentencepiece.piece(len(WORDS)) == b""


def test_a_word_loses_its_space_only_at_the_start(sentencepiece):
    assert (sentencepiece.piece(ID["▁hi"]), sentencepiece.first_piece(ID["▁hi"])) == (b" hi", b"hi")


def test_a_rare_character_comes_byte_by_byte_and_is_not_truncated(sentencepiece):
    tokens = sentencepiece.encode("hi€", add_special_tokens=True)
    assert list(map(sentencepiece.piece, tokens)) == [b"<s>", b" hi", b"\xe2", b"\x82", b"\xac"]


@quick
@given(
    text=st.text(st.sampled_from(" ahi\n") | st.characters(codec="utf-8", exclude_characters="▁"), min_size=1)
)
def test_the_pieces_of_a_text_join_up_to_it(byte_level, sentencepiece, text):
    for tokenizer in (byte_level, sentencepiece):
        first, *rest = tokenizer.encode(text, add_special_tokens=False)
        assert tokenizer.first_piece(first) + b"".join(map(tokenizer.piece, rest)) == text.encode()


@pytest.mark.parametrize("content", [None, "", "[]", "{}"])
def test_a_missing_or_damaged_file_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(ConfigError, match=r"cannot load .*tokenizer\.json"):
        Tokenizer(tmp_path)
