"""Turns text into token ids, and tokens back into bytes and text."""

import codecs
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from fastdeploy_dp.checkpoint.answer_formats import TAGS, is_part_of_a_format
from fastdeploy_dp.errors import ConfigError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[int, int]:
    """Maps the code point of each character of a byte-level vocabulary to the byte that it stands for.

    A printable byte is spelled as itself. The others are numbered from U+0100 upward.
    """
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {byte: byte for byte in printable} | dict(enumerate(others, 256))


_BYTE_OF_CHARACTER = _byte_level_alphabet()
_BYTE_LEVEL_CHARACTERS = frozenset(map(chr, _BYTE_OF_CHARACTER))


def _decoder_types(decoder: dict[str, Any] | None) -> Iterator[str]:
    if decoder:
        yield decoder["type"]
        for part in decoder.get("decoders", ()):
            yield from _decoder_types(part)


class Tokenizer:
    """Wraps the `tokenizers` library, before and after its 1.0.

    Raises ConfigError if tokenizer.json is missing or damaged.
    """

    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        try:
            # Raw sections, because parsing the vocabulary here as well would only waste time.
            sections = msgspec.json.decode(path.read_bytes(), type=dict[str, msgspec.Raw])
            description = msgspec.json.encode({**sections, "padding": None, "truncation": None})
            loaded = tokenizers.Tokenizer.from_str(description.decode())
            self._inner = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # the library raises bare Exception
            raise ConfigError(
                f"cannot load {path}: {error}; save the model's fast tokenizer in that folder"
            ) from None
        added = msgspec.json.decode(sections.get("added_tokens", b"null")) or []
        decoders = set(_decoder_types(msgspec.json.decode(sections.get("decoder", b"null"))))
        self.special_ids = frozenset(token["id"] for token in added if token["special"])
        self._added = {token["id"]: token["content"] for token in added}
        self.reasoning_tags = {text: token for token, text in self._added.items() if text in TAGS}
        self.format_ids = [token for token in self.special_ids if is_part_of_a_format(self._added[token])]
        self._byte_level = "ByteLevel" in decoders
        self._byte_fallback = "ByteFallback" in decoders
        self._anchor = self.encode("a", add_special_tokens=False)
        self._pieces: dict[int, bytes] = {}

    @cached_property
    def _spellings(self) -> list[str | None]:
        """How the vocabulary spells each token, by id."""
        return list(map(self._inner.id_to_token, range(self._inner.get_vocab_size())))

    @cached_property
    def longest_token(self) -> int:
        """An upper bound on the number of characters that one token stands for."""
        return max(map(len, filter(None, [*self._spellings, *self._added.values()])))

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Only the batch method releases the GIL in every version of the library.
        return list(self._inner.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)

    def piece(self, token: int) -> bytes:
        """The bytes that a token adds in the middle of a text. They may be only part of a character."""
        piece = self._pieces.get(token)
        if piece is None:
            piece = self._pieces[token] = self._find_piece(token)
        return piece

    def first_piece(self, token: int) -> bytes:
        """Like `piece`, but at the start of a text, where SentencePiece drops the space before a word."""
        piece = self.piece(token)
        return piece[1:] if piece[:1] == b" " and not self._decode([token]).startswith(" ") else piece

    @cached_property
    def whole_texts(self) -> list[str | None]:
        """Each token's `piece` as text, by id. None for a special token, or for part of a character."""
        return [self._whole_text(token) for token in range(len(self._spellings))]

    def _whole_text(self, token: int) -> str | None:
        try:
            return None if token in self.special_ids else self._find_piece(token).decode()
        except UnicodeDecodeError:
            return None

    def _find_piece(self, token: int) -> bytes:
        if token in self._added:
            return str(self._added[token]).encode()
        name = self._spellings[token] if token < len(self._spellings) else self._inner.id_to_token(token)
        if name is None:  # models pad their vocabulary beyond the tokenizer's
            return b""
        if self._byte_level:
            in_alphabet = _BYTE_LEVEL_CHARACTERS.issuperset(name)
            return name.translate(_BYTE_OF_CHARACTER).encode("latin-1") if in_alphabet else name.encode()
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        # Decode it after another token, so that it keeps any leading space.
        return self._decode([*self._anchor, token]).removeprefix(self._decode(self._anchor)).encode()

    def _decode(self, tokens: list[int]) -> str:
        return str(self._inner.decode(tokens, skip_special_tokens=False))


class Detokenizer:
    """Turns tokens into text as they arrive, holding back half characters."""

    __slots__ = ("_at_start", "_half", "_skipped", "_tokenizer", "_whole_texts")

    def __init__(self, tokenizer: Tokenizer, *, skip_special: bool, starts_text: bool) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special else frozenset()
        self._at_start = starts_text
        self._half = b""  # of a character
        self._whole_texts = tokenizer.whole_texts

    def keep(self, tokens: Iterable[int]) -> None:
        """Has these tokens written out even if they are special."""
        self._skipped = self._skipped.difference(tokens)

    def push(self, token: int) -> str:
        whole = self._whole_texts[token] if token < len(self._whole_texts) else None
        if whole is not None and not (self._half or self._at_start):
            return whole
        if token in self._skipped:
            return ""
        piece = self._tokenizer.first_piece(token) if self._at_start else self._tokenizer.piece(token)
        self._at_start = False
        data = self._half + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._half = data[used:]
        return text

    def flush(self) -> str:
        half, self._half = self._half, b""
        return half.decode(errors="replace")
