"""The JSON of OpenAI's answers and stream chunks."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any

import msgspec

from fastdeploy_dp.checkpoint.tokenizer import Tokenizer
from fastdeploy_dp.gateway.tokens.choice import Piece, Scored, token_name
from fastdeploy_dp.gateway.tokens.schema import Generation
from fastdeploy_dp.gateway.tokens.tool_calls import Call

Json = dict[str, Any]


def event(content: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(content)


def usage(prompt_tokens: int, completion_tokens: int, cached_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


class Shape(ABC):
    id_prefix: str
    answer_object: str
    chunk_object: str

    def __init__(self, request: Generation, model_name: str, tokenizer: Tokenizer) -> None:
        self._request = request
        self._tokenizer = tokenizer
        self._envelope = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.chunk_object if request.stream else self.answer_object,
            "created": int(time.time()),
            "model": model_name,
        }

    def body(self, pieces: list[Piece]) -> Json:
        return {**self._envelope, "choices": [self._choice(piece) for piece in pieces]}

    def around_text(self, index: int) -> tuple[bytes, bytes]:
        """The event of a piece with nothing but text: what comes before that JSON string, and after it."""
        before, _, after = event(self.body([Piece(index, "?")])).rpartition(b'"?"')
        return before, after

    def opening(self, prompts: list[list[int]]) -> list[Json]:
        """Chunks that come before any token."""
        return []

    def _choice(self, piece: Piece) -> Json:
        choice = {
            "index": piece.index,
            **self._content(piece),
            "logprobs": self._logprobs(piece.scored) if piece.scored else None,
            "finish_reason": "tool_calls" if piece.has_called and piece.finish == "stop" else piece.finish,
        }
        if self._request.return_token_ids:
            choice["token_ids"] = piece.token_ids
        return choice

    @abstractmethod
    def _content(self, piece: Piece) -> Json: ...

    @abstractmethod
    def _logprobs(self, scored: list[Scored]) -> Json: ...


class ChatShape(Shape):
    id_prefix, answer_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def body(self, pieces: list[Piece]) -> Json:
        body = super().body(pieces)
        if self._request.return_token_ids and not self._request.stream:
            body["prompt_token_ids"] = pieces[0].prompt
        return body

    def opening(self, prompts: list[list[int]]) -> list[Json]:
        # All at once, since the SDK needs each choice's first chunk in index order.
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        chunks = [{**self._envelope, "choices": [{"index": index, **role}]} for index in range(len(prompts))]
        if self._request.return_token_ids:
            chunks[0]["prompt_token_ids"] = prompts[0]
        return chunks

    def _content(self, piece: Piece) -> Json:
        calls = {"tool_calls": [self._call(call) for call in piece.calls]} if piece.calls else {}
        if self._request.stream:
            return {"delta": {"content": piece.text, **calls}}
        return {"message": {"role": "assistant", "content": piece.text or (None if calls else ""), **calls}}

    def _call(self, call: Call) -> Json:
        shape: Json = {"index": call.index} if self._request.stream else {}
        if not call.name:  # the SDK would join a repeated id or name to the first
            return {**shape, "function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return {**shape, "id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}

    def _logprobs(self, scored: list[Scored]) -> Json:
        return {"content": [s.details for s in scored]}


class CompletionShape(Shape):
    id_prefix, answer_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _content(self, piece: Piece) -> Json:
        if self._request.return_token_ids and piece.prompt:
            return {"text": piece.text, "prompt_token_ids": piece.prompt}
        return {"text": piece.text}

    def _logprobs(self, scored: list[Scored]) -> Json:
        return {
            "tokens": [token_name(self._tokenizer, s.token) for s in scored],
            "token_logprobs": [s.logprob for s in scored],
            "top_logprobs": [s.details for s in scored],
            "text_offset": [s.offset for s in scored],
        }
