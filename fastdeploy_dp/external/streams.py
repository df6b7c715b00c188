"""Turns an engine's server-sent events into parts for the API server."""

from collections.abc import Callable

import msgspec

from fastdeploy_dp.external.dialect import Dialect, Json
from fastdeploy_dp.external.server import Refused
from fastdeploy_dp.ipc.proxy import ProxyOutput, ResponseEnd, ResumeState, StreamChunk, StreamStart

MAX_EVENT_BYTES = 64 << 20
DONE = b"data: [DONE]\n\n"
INTERRUPTIONS = ("abort", "recover_stop")  # finish reasons of vLLM and FastDeploy that are no finish
_ENVELOPE = ("id", "object", "created", "model", "system_fingerprint")
_NOT_TEXT = ("reasoning_content", "reasoning", "tool_calls", "refusal", "audio", "multimodal_content")
_decode = msgspec.json.Decoder(Json).decode
_encode = msgspec.json.Encoder().encode


class Interrupted(Exception):
    """The stream stopped short."""


def as_event(chunk: Json) -> bytes:
    return b"data: %b\n\n" % _encode(chunk)


def ending(key: int, reason: str | None, usage: Json | None) -> ResponseEnd:
    def count(holder: object, name: str) -> int:
        return value if isinstance(holder, dict) and isinstance(value := holder.get(name), int) else 0

    return ResponseEnd(
        key,
        "length" if reason == "length" else "stop",
        count(usage, "prompt_tokens"),
        count(usage and usage.get("prompt_tokens_details"), "cached_tokens"),
        count(usage, "completion_tokens"),
    )


class Stream:
    """Passes events on as they are. It holds the opening ones back, so that a retry stays possible."""

    def __init__(
        self, key: int, dialect: Dialect, emit: Callable[[ProxyOutput], None], *, has_choices: bool
    ) -> None:
        self.events = 0
        self.is_complete = False
        self._key = key
        self._dialect = dialect
        self._emit = emit
        self._has_choices = has_choices  # or else it is of a format that we do not follow
        self._rest = b""
        self._held: list[bytes] = []
        self._begun = False
        self._reason: str | None = None
        self._usage: Json | None = None

    def feed(self, data: bytes) -> int:
        """Returns the number of events in it. Raises Refused for an error event, or Interrupted."""
        earlier = self.events
        if b"\r" in (data := self._rest + data):
            data = data.replace(b"\r\n", b"\n")
        *events, self._rest = data.split(b"\n\n")
        if len(self._rest) > MAX_EVENT_BYTES:
            raise Interrupted(f"an event is over {MAX_EVENT_BYTES} bytes")
        for event in events:
            if not self.is_complete:
                self._read(event)
        return self.events - earlier

    def _read(self, event: bytes) -> None:
        if event.startswith(b"data: {") and b"\n" not in event:
            payload = event[6:]
        elif not (payload := b"".join(line[5:] for line in event.split(b"\n") if line.startswith(b"data:"))):
            return  # a comment, which a frozen engine may still send
        elif payload.strip() == b"[DONE]":
            self._finish(DONE)
            return
        chunk = _decode(payload)
        if error := chunk.get("error"):
            code = error.get("code") if isinstance(error, dict) else None
            raise Refused(code if isinstance(code, int) and 400 <= code < 600 else 502, payload)
        self.events += 1
        choice = choices[0] if (choices := chunk.get("choices")) else None
        if choice is None or choice.get("finish_reason"):
            self._reason = choice["finish_reason"] if choice else self._reason
            self._usage = self._dialect.usage(chunk) or self._usage
            if self._reason in INTERRUPTIONS:
                raise Interrupted("the engine aborted the request")
        self._take(event, chunk, choice)

    def _take(self, event: bytes, chunk: Json, choice: Json | None) -> None:
        self._held += event, b"\n\n"
        has_token = choice is not None and bool(text_of(choice) or not is_plain(choice))
        if has_token or self._begun or not self._has_choices:
            self._begun = True
            self._emit(StreamChunk(self._key, b"".join(self._held), int(has_token), None, []))
            self._held.clear()

    def close(self) -> None:
        """The response has ended properly. Some servers and formats have no closing event."""
        if not self.is_complete:
            if self._has_choices and not self._reason:
                raise Interrupted("the stream ended without a finish reason")
            self._finish(b"")

    def _finish(self, last: bytes) -> None:
        self.is_complete = True
        self._emit(StreamChunk(self._key, b"".join([*self._held, last]), 0, None, []))
        self._emit(ending(self._key, self._reason, self._usage))


class TrackedStream(Stream):
    """Also reports its text and ids, and sends a part only where a continuation could follow.

    So events without text wait for the next that has some, and those from the finish on wait for the end.
    """

    def __init__(
        self, key: int, dialect: Dialect, emit: Callable[[ProxyOutput], None], *, keeps_ids: bool
    ) -> None:
        super().__init__(key, dialect, emit, has_choices=True)
        self._keeps_ids = keeps_ids  # the client asked for them too
        self._prompt: list[int] | None = None
        self._ids: list[int] = []
        self._total = self._reported = 0

    def _take(self, event: bytes, chunk: Json, choice: Json | None) -> None:
        if choice is None:
            self._held += event, b"\n\n"
            return
        self._count(chunk, choice)
        self._held.append(event + b"\n\n" if self._keeps_ids else as_event(chunk))
        text, plain = text_of(choice), is_plain(choice)
        if (text or not plain) and not self._reason:
            if not self._begun:
                self._begun = True
                envelope = {name: chunk[name] for name in _ENVELOPE if name in chunk}
                self._emit(StreamStart(self._key, ResumeState(envelope, self._prompt)))
            # A server that ignores our request for ids gives nothing to continue from.
            self._release(text if plain and self._total else None)

    def _count(self, chunk: Json, choice: Json) -> None:
        marks = self._dialect.take_marks(chunk, choice)
        self._prompt = marks.prompt or self._prompt
        self._ids += marks.ids
        self._total = marks.total or self._total + len(marks.ids)

    def _release(self, text: str | None) -> None:
        self._emit(
            StreamChunk(self._key, b"".join(self._held), self._total - self._reported, text, self._ids)
        )
        self._held, self._ids, self._reported = [], [], self._total

    def _finish(self, last: bytes) -> None:
        self.is_complete = True
        self._held.append(last)
        self._release(None)
        usage = self._usage or {"prompt_tokens": len(self._prompt or ())}
        self._emit(ending(self._key, self._reason, usage))


def text_of(choice: Json) -> str:
    delta = choice.get("delta")
    return (choice.get("text") if delta is None else delta.get("content")) or ""


def is_plain(choice: Json) -> bool:
    """Whether it carries nothing but text."""
    delta = choice.get("delta")
    return not delta or (len(delta) == 1 and "content" in delta) or not any(map(delta.get, _NOT_TEXT))
