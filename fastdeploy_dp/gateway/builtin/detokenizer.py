"""Turns tokens into text as they arrive, holding back half characters.

This state lives in the API server, so a request that moves to another rank keeps it.
"""

import codecs
from collections.abc import Iterable

from fastdeploy_dp.checkpoint.tokenizer import Tokenizer


class Detokenizer:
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
