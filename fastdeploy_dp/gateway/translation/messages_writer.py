"""Writes an answer of Anthropic's Messages API."""

import secrets

import msgspec

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.protocols.blocks import AnswerWriter, OutputBlock
from fastdeploy_dp.gateway.protocols.output import Outcome
from fastdeploy_dp.gateway.protocols.typed_events import messages_error, typed_event
from fastdeploy_dp.gateway.translation.chat_request import Json

_DELTA_HEAD = b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":{%b:'
_DELTA_FIELDS = {
    "reasoning": b'"type":"thinking_delta","thinking"',
    "text": b'"type":"text_delta","text"',
    "call": b'"type":"input_json_delta","partial_json"',
}
_encode = msgspec.json.encode


class MessagesWriter(AnswerWriter):
    def __init__(self, model: str, max_tokens: int) -> None:
        super().__init__()
        self._max_tokens = max_tokens
        self._id = f"msg_{secrets.token_hex(16)}"
        self._envelope = {"id": self._id, "type": "message", "role": "assistant", "model": model}
        self._outcome = Outcome()
        self._delta_head = b""

    def begin(self, prompt_tokens: int) -> bytes:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return typed_event({"type": "message_start", "message": self._envelope | empty})

    def keep_alive(self) -> bytes:
        return typed_event({"type": "ping"})

    def extend(self, text: str) -> bytes:
        self._pieces.append(text)
        return self._delta_head + _encode(text) + b"}}\n\n"

    def body(self) -> Json:
        content = [self._content(block, self._id) for block in self._blocks]
        return self._envelope | {"content": content, **self._stop(), "usage": self._usage()}

    def error_events(self, error: ApiError) -> bytes:
        return typed_event(messages_error(error))

    def _block_start(self, block: OutputBlock, index: int) -> bytes:
        self._delta_head = _DELTA_HEAD % (index, _DELTA_FIELDS[block.kind])
        content = self._content(block, signature="")
        return typed_event({"type": "content_block_start", "index": index, "content_block": content})

    def _block_end(self, block: OutputBlock, index: int, *, is_whole: bool) -> bytes:
        stop = typed_event({"type": "content_block_stop", "index": index})
        if block.kind != "reasoning":
            return stop
        # Nothing checks a signature, but some clients do not send a block back without one.
        delta = {"type": "signature_delta", "signature": self._id}
        return typed_event({"type": "content_block_delta", "index": index, "delta": delta}) + stop

    async def _closing_events(self, outcome: Outcome) -> bytes:
        self._outcome = outcome
        last = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return typed_event(last) + typed_event({"type": "message_stop"})

    @staticmethod
    def _content(block: OutputBlock, signature: str) -> Json:
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": signature}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.arguments()}

    def _stop(self) -> Json:
        outcome, sequence = self._outcome, None
        if outcome.finish_reason == "length":
            is_early = 0 < outcome.output_tokens < self._max_tokens
            reason = "model_context_window_exceeded" if is_early else "max_tokens"
        elif outcome.finish_reason == "abort":  # the API has no closer word for an answer that is cut off
            reason = "max_tokens"
        elif outcome.finish_reason == "content_filter":
            reason = "refusal"
        elif outcome.stop_string:
            reason, sequence = "stop_sequence", outcome.stop_string
        else:
            reason = "tool_use" if self._has_call else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        outcome = self._outcome
        return {
            "input_tokens": outcome.prompt_tokens - outcome.cached_tokens,  # the API counts them apart
            "cache_read_input_tokens": outcome.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": outcome.output_tokens,
        }
