"""Turns tokens into text as they arrive, holding back half characters.

This state lives in the API server, so a request that moves to another rank keeps it.
"""

import codecs

from fastdeploy_dp.checkpoint.tokenizer import Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, *, skip_special: bool, starts_text: bool) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special else frozenset()
        self._at_start = starts_text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        if token in self._skipped:
            return ""
        piece = self._tokenizer.first_piece(token) if self._at_start else self._tokenizer.piece(token)
        self._at_start = False
        return self._decoder.decode(piece)

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)
