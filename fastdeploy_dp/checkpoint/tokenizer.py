"""Text to ids, and ids to the bytes that they stand for."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from fastdeploy_dp.errors import ConfigError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level vocabularies write a visible byte as itself, and the others from U+0100 upward."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + i): byte for i, byte in enumerate(hidden)}


def _decoder_types(decoder: dict[str, Any] | None) -> Iterator[str]:
    if decoder:
        yield decoder["type"]
        for part in decoder.get("decoders", ()):
            yield from _decoder_types(part)


class Tokenizer:
    """Works with `tokenizers` before and after 1.0. Raises ConfigError for a missing or bad file."""

    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        try:
            description = json.loads(path.read_bytes())
            loaded = tokenizers.Tokenizer.from_str(
                json.dumps({**description, "padding": None, "truncation": None})
            )
            self._inner = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # the library raises bare Exception
            raise ConfigError(
                f"cannot load {path}: {error}; save the model's fast tokenizer in that folder"
            ) from None
        added = description.get("added_tokens") or []
        decoders = set(_decoder_types(description.get("decoder")))
        self.special_ids = frozenset(token["id"] for token in added if token["special"])
        vocabulary = self._inner.get_vocab()
        self.longest_token: int = max(map(len, vocabulary))
        self._size = len(vocabulary)
        self._added = {token["id"]: token["content"] for token in added}
        self._alphabet = _byte_level_alphabet() if "ByteLevel" in decoders else None
        self._byte_fallback = "ByteFallback" in decoders
        self._anchor = self.encode("a", add_special_tokens=False)
        self._pieces: dict[int, bytes] = {}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # The batch form is the one that releases the GIL in every version.
        return list(self._inner.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)

    def piece(self, token: int) -> bytes:
        """The bytes that a token adds in the middle of a text; perhaps only part of a character."""
        piece = self._pieces.get(token)
        if piece is None:
            piece = self._pieces[token] = self._find_piece(token)
        return piece

    def first_piece(self, token: int) -> bytes:
        """As `piece`, at the start of a text, where SentencePiece drops the space before a word."""
        piece = self.piece(token)
        return piece[1:] if piece[:1] == b" " and not self._decode([token]).startswith(" ") else piece

    @cached_property
    def whole_texts(self) -> list[str | None]:
        """Each token's `piece` as text, if it is whole characters and the token is not special."""
        return [self._whole_text(token) for token in range(self._size)]

    def _whole_text(self, token: int) -> str | None:
        try:
            return None if token in self.special_ids else self._find_piece(token).decode()
        except UnicodeDecodeError:
            return None

    def _find_piece(self, token: int) -> bytes:
        if token in self._added:
            return str(self._added[token]).encode()
        name = self._inner.id_to_token(token)
        if name is None:  # models pad their vocabulary beyond the tokenizer's
            return b""
        if self._alphabet:
            known = set(name) <= self._alphabet.keys()
            return bytes(map(self._alphabet.__getitem__, name)) if known else name.encode()
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        return self._decode([*self._anchor, token]).removeprefix(self._decode(self._anchor)).encode()

    def _decode(self, tokens: list[int]) -> str:
        return str(self._inner.decode(tokens, skip_special_tokens=False))
