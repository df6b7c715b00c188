"""Records one OpenAI-style stream: its tokens, their arrival times, and whether it ended properly."""

import time
from itertools import pairwise

import msgspec

from fastdeploy_dp.ipc.sse import EventTooLarge, SseParser, event_data

MAX_EVENT_BYTES = 16 << 20
# vLLM ends an aborted response with one of these finish reasons, and then sends [DONE] as usual.
_ABORT_REASONS = ("abort", "error")


class _ReceivedFunction(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _ReceivedCall(msgspec.Struct):
    index: int = 0
    function: _ReceivedFunction | None = None


class AssembledCall(msgspec.Struct):
    name: str = ""
    arguments: str = ""


class _ReceivedDelta(msgspec.Struct, frozen=True):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ReceivedCall] | None = None


class _ReceivedChoice(msgspec.Struct):
    text: str | None = None
    delta: _ReceivedDelta | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _ReportedPromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class ReportedUsage(msgspec.Struct):
    completion_tokens: int | None = None
    prompt_tokens: int | None = None
    prompt_tokens_details: _ReportedPromptDetails | None = None


class _ReceivedError(msgspec.Struct):
    message: str = "no message"


class _ReceivedChunk(msgspec.Struct):
    choices: list[_ReceivedChoice] | None = None
    usage: ReportedUsage | None = None
    error: _ReceivedError | str | None = None

    @property
    def error_message(self) -> str | None:
        return self.error.message if isinstance(self.error, _ReceivedError) else self.error


_decode_chunk = msgspec.json.Decoder(_ReceivedChunk).decode
_NO_DELTA = _ReceivedDelta()


class BrokenStream(Exception):
    """The server refused the request, or its stream is malformed or incomplete."""


class StreamRecord:
    """What a client received for one request. Times are on the monotonic clock."""

    def __init__(self) -> None:
        self.began = self.ended = time.monotonic()
        self.arrivals: list[float] = []  # the arrival time of each event that carried tokens
        self.token_ids: list[int] = []  # empty unless the server sends ids
        self.text = self.reasoning = ""
        self.calls: dict[int, AssembledCall] = {}  # by index
        self.rank: int | None = None  # that began the stream
        self.failover: str | None = None  # the header x-dp-failover
        self.usage: ReportedUsage | None = None
        self.failure: str | None = None
        self.status: int | None = None
        self.finish_reason: str | None = None
        self._has_done_event = False
        self._parser = SseParser(MAX_EVENT_BYTES)

    @property
    def seconds_since_last_token(self) -> float:
        return time.monotonic() - (self.arrivals[-1] if self.arrivals else self.began)

    @property
    def longest_pause(self) -> float:
        return max(later - earlier for earlier, later in pairwise([self.began, *self.arrivals, self.ended]))

    @property
    def output_tokens(self) -> int:
        """The server's own count if it gives one. Else the number of events, which may be too low."""
        return (self.usage and self.usage.completion_tokens) or len(self.token_ids) or len(self.arrivals)

    @property
    def token_ids_differ_from_usage(self) -> bool:
        return self.usage is None or self.usage.completion_tokens != len(self.token_ids)

    @property
    def whole_output(self) -> str:
        """The reasoning, the text and the tool calls."""
        calls = (f" {call.name} {call.arguments}" for call in self.calls.values())
        return "".join([self.reasoning, self.text, *calls])

    def feed(self, chunk: bytes) -> None:
        """Adds the next bytes of the response body. Raises BrokenStream."""
        now = time.monotonic()
        try:
            events = self._parser.feed(chunk)
        except EventTooLarge as error:
            raise BrokenStream(f"malformed event: {error}") from None
        for event in events:
            self._read_event(event, now)

    def _read_event(self, raw_event: bytes, now: float) -> None:
        if not (data := event_data(raw_event).strip()):
            return
        if self._has_done_event:
            raise BrokenStream("the stream continued after [DONE]")
        if data == b"[DONE]":
            self._has_done_event = True
            return
        try:
            event = _decode_chunk(data)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise BrokenStream(f"malformed event: {error}") from None
        if event.error:
            raise BrokenStream(f"error event: {event.error_message}")
        self.usage = event.usage or self.usage
        for choice in event.choices or ():
            if choice.finish_reason in _ABORT_REASONS:
                raise BrokenStream(f"the stream ended with finish_reason {choice.finish_reason}")
            self.finish_reason = choice.finish_reason or self.finish_reason
            delta = choice.delta or _NO_DELTA
            text = choice.text or delta.content or ""
            reasoning = delta.reasoning or delta.reasoning_content or ""
            for piece in delta.tool_calls or ():
                call = self.calls.setdefault(piece.index, AssembledCall())
                if function := piece.function:
                    call.name += function.name or ""
                    call.arguments += function.arguments or ""
            if text or choice.token_ids or reasoning or delta.tool_calls:
                self.text += text
                self.reasoning += reasoning
                self.token_ids += choice.token_ids or ()
                self.arrivals.append(now)

    def check_complete(self) -> None:
        """Call when the server has closed the stream. Raises BrokenStream if the stream is incomplete."""
        self._read_event(self._parser.finish(), time.monotonic())
        if not self._has_done_event:
            raise BrokenStream("the stream ended without [DONE]")
        if not self.finish_reason:
            raise BrokenStream("the stream had no finish_reason")

    def end(self, failure: str | None) -> None:
        self.ended, self.failure = time.monotonic(), failure


def error_message(body: bytes) -> str:
    """The message in the body of an error response, or else the start of the body."""
    try:
        message = _decode_chunk(body).error_message
    except (msgspec.DecodeError, UnicodeError):
        message = None
    return message or body[:200].decode(errors="replace")
