"""Reads an engine's server-sent events, and turns them into messages for the API server."""

from collections.abc import Callable

import msgspec

from fastdeploy_dp.external.client import EngineError
from fastdeploy_dp.external.engines.base import EngineAdapter, Json
from fastdeploy_dp.ipc.proxy import ProxyOutput, ResponseEnd, ResumeState, StreamChunk, StreamStart
from fastdeploy_dp.ipc.sse import EventTooLarge, SseParser, event_data

DONE = b"data: [DONE]\n\n"
# The finish reasons with which vLLM and FastDeploy end an answer that they have cut short.
ABORT_REASONS = ("abort", "recover_stop")
_ENVELOPE_FIELDS = ("id", "object", "created", "model", "system_fingerprint")  # the same in every event
_NON_TEXT_FIELDS = ("reasoning_content", "reasoning", "tool_calls", "refusal", "audio", "multimodal_content")
_decode = msgspec.json.Decoder(Json).decode
_encode = msgspec.json.Encoder().encode


class IncompleteAnswer(Exception):
    """The engine did not produce the whole answer, but reported no error. Another rank may succeed."""


def encode_event(event: Json) -> bytes:
    return b"data: %b\n\n" % _encode(event)


def response_end(key: int, reason: str | None, usage: Json | None) -> ResponseEnd:
    """A count that is missing from `usage`, or is not an integer, becomes 0."""

    def count(holder: object, name: str) -> int:
        return value if isinstance(holder, dict) and isinstance(value := holder.get(name), int) else 0

    return ResponseEnd(
        key,
        "length" if reason == "length" else "stop",
        count(usage, "prompt_tokens"),
        count(usage and usage.get("prompt_tokens_details"), "cached_tokens"),
        count(usage, "completion_tokens"),
    )


class PassthroughStream:
    """Passes events on unchanged.

    Events that come before the first token, such as the role delta, are held back until that token. Up to
    then the client has received nothing, so the request can still be retried on another rank.

    `has_choices` says that the events are those of a chat or text completion. We do not interpret events of
    other formats, and pass each on at once.
    """

    def __init__(
        self, key: int, adapter: EngineAdapter, emit: Callable[[ProxyOutput], None], *, has_choices: bool
    ) -> None:
        self.event_count = 0
        self.is_complete = False
        self._key = key
        self._adapter = adapter
        self._emit = emit
        self._has_choices = has_choices
        self._parser = SseParser()
        self._held: list[bytes] = []  # events that have not been emitted yet
        self._has_emitted = False
        self._finish_reason: str | None = None
        self._usage: Json | None = None

    def feed(self, data: bytes) -> int:
        """Takes the response's next bytes, and returns the number of events that they completed.

        Raises EngineError for an error event, or IncompleteAnswer.
        """
        earlier = self.event_count
        try:
            raw_events = self._parser.feed(data)
        except EventTooLarge as error:
            raise IncompleteAnswer(str(error)) from None
        for raw in raw_events:
            if not self.is_complete:
                self._parse(raw)
        return self.event_count - earlier

    def _parse(self, raw: bytes) -> None:
        if not (payload := event_data(raw)):
            return  # A keep-alive comment does not count as an event, since a frozen engine may send it.
        if payload.strip() == b"[DONE]":
            self._finish(DONE)
            return
        event = _decode(payload)
        if error := event.get("error"):
            code = error.get("code") if isinstance(error, dict) else None
            raise EngineError(code if isinstance(code, int) and 400 <= code < 600 else 502, payload)
        self.event_count += 1
        choice = choices[0] if (choices := event.get("choices")) else None
        if choice is None or choice.get("finish_reason"):
            self._finish_reason = choice["finish_reason"] if choice else self._finish_reason
            self._usage = self._adapter.usage(event) or self._usage
            if self._finish_reason in ABORT_REASONS:
                raise IncompleteAnswer("the engine aborted the request")
        self._on_event(raw, event, choice)

    def _on_event(self, raw: bytes, event: Json, choice: Json | None) -> None:
        """Gets each event as bytes and parsed, with its first choice. Subclasses override this."""
        self._held += raw, b"\n\n"
        has_token = choice is not None and bool(text_of(choice) or not _has_only_text(choice))
        if has_token or self._has_emitted or not self._has_choices:
            self._has_emitted = True
            self._emit(StreamChunk(self._key, b"".join(self._held), int(has_token), None, []))
            self._held.clear()

    def close(self) -> None:
        """Call this when the HTTP response has ended normally. Some servers and formats send no [DONE]."""
        if not self.is_complete:
            if self._has_choices and not self._finish_reason:
                raise IncompleteAnswer("the stream ended without a finish reason")
            self._finish(b"")

    def _finish(self, last_event: bytes) -> None:
        self.is_complete = True
        self._emit(StreamChunk(self._key, b"".join([*self._held, last_event]), 0, None, []))
        self._emit(response_end(self._key, self._finish_reason, self._usage))


class ResumableStream(PassthroughStream):
    """Also reports the text and the token ids of what it emits, so that another rank can resume the stream.

    It emits only at points from which the stream could be resumed. So an event without text is held until
    the next event that has some, and the event with the finish reason is held until the stream ends.

    The ids are removed from the events, unless the client asked for them too.
    """

    def __init__(
        self, key: int, adapter: EngineAdapter, emit: Callable[[ProxyOutput], None], *, client_wants_ids: bool
    ) -> None:
        super().__init__(key, adapter, emit, has_choices=True)
        self._client_wants_ids = client_wants_ids
        self._prompt_ids: list[int] | None = None
        self._held_ids: list[int] = []  # the token ids of the held events
        self._generated_tokens = self._emitted_tokens = 0  # both count this attempt only

    def _on_event(self, raw: bytes, event: Json, choice: Json | None) -> None:
        if choice is None:
            self._held += raw, b"\n\n"
            return
        self._record_tokens(event, choice)
        self._held.append(raw + b"\n\n" if self._client_wants_ids else encode_event(event))
        text, only_text = text_of(choice), _has_only_text(choice)
        if (text or not only_text) and not self._finish_reason:
            if not self._has_emitted:
                self._has_emitted = True
                envelope = {name: event[name] for name in _ENVELOPE_FIELDS if name in event}
                self._emit(StreamStart(self._key, ResumeState(envelope, self._prompt_ids)))
            # Resuming is impossible after reasoning or a tool call, or if the server sent no token ids.
            self._emit_held(text if only_text and self._generated_tokens else None)

    def _record_tokens(self, event: Json, choice: Json) -> None:
        tokens = self._adapter.pop_token_ids(event, choice)
        self._prompt_ids = tokens.prompt or self._prompt_ids
        self._held_ids += tokens.ids
        self._generated_tokens = tokens.total or self._generated_tokens + len(tokens.ids)

    def _emit_held(self, text: str | None) -> None:
        """`text` is the text of the held events, or None if the stream cannot be resumed after them."""
        new_tokens = self._generated_tokens - self._emitted_tokens
        self._emit(StreamChunk(self._key, b"".join(self._held), new_tokens, text, self._held_ids))
        self._held, self._held_ids, self._emitted_tokens = [], [], self._generated_tokens

    def _finish(self, last_event: bytes) -> None:
        self.is_complete = True
        self._held.append(last_event)
        self._emit_held(None)
        usage = self._usage or {"prompt_tokens": len(self._prompt_ids or ())}
        self._emit(response_end(self._key, self._finish_reason, usage))


def text_of(choice: Json) -> str:
    delta = choice.get("delta")
    return (choice.get("text") if delta is None else delta.get("content")) or ""


def _has_only_text(choice: Json) -> bool:
    delta = choice.get("delta")
    return not delta or (len(delta) == 1 and "content" in delta) or not any(map(delta.get, _NON_TEXT_FIELDS))
