"""Streams completions for the benchmark and the drill, and records their tokens, timing and ending."""

import time
from collections.abc import Mapping, Sequence
from itertools import pairwise

import aiohttp
import msgspec

from fastdeploy_dp.client.api import ApiClient, ConnectionFailure
from fastdeploy_dp.errors import OperationError
from fastdeploy_dp.ipc.openai_wire import (
    ABORT_REASONS,
    DECODE_ERRORS,
    DONE,
    Message,
    Usage,
    decode_completion,
    error_message,
)
from fastdeploy_dp.ipc.sse import EventTooLarge, SseParser, event_data

MAX_EVENT_BYTES = 16 << 20
_NO_DELTA = Message()


class AssembledCall(msgspec.Struct):
    name: str = ""
    arguments: str = ""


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
        self.usage: Usage | None = None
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
        if data == DONE:
            self._has_done_event = True
            return
        try:
            event = decode_completion(data)
        except DECODE_ERRORS as error:
            raise BrokenStream(f"malformed event: {error}") from None
        if event.error:
            raise BrokenStream(f"error event: {error_message(data)}")
        self.usage = event.usage or self.usage
        for choice in event.choices or ():
            if choice.finish_reason in ABORT_REASONS:
                raise BrokenStream(f"the stream ended with finish_reason {choice.finish_reason}")
            self.finish_reason = choice.finish_reason or self.finish_reason
            delta = choice.delta or _NO_DELTA
            text = choice.text or delta.content or ""
            reasoning = delta.reasoning or delta.reasoning_content or ""
            for piece in delta.tool_calls or ():
                call = self.calls.setdefault(piece.index or 0, AssembledCall())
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


class StreamClient(ApiClient):
    """A stream fails after `token_timeout` seconds without a token."""

    def __init__(
        self,
        urls: Sequence[str],
        model: str,
        *,
        api_key: str | None,
        token_timeout: float,
        fingerprint: str | None = None,
    ) -> None:
        super().__init__(urls, api_key, fingerprint=fingerprint)
        self._model = model
        self._token_timeout = token_timeout

    async def stream(
        self, path: str, body: Mapping[str, object], into: StreamRecord | None = None
    ) -> StreamRecord:
        """Streams one response. A failure is stored in the record, not raised.

        To watch the stream while it runs, pass a record as `into`.
        """
        body = {"model": self._model, **body, "stream": True, "stream_options": {"include_usage": True}}
        record = into or StreamRecord()
        try:
            async with self.open(path, body, silence=self._token_timeout) as response:
                await self._receive(response, record)
            record.check_complete()
        except (BrokenStream, ConnectionFailure) as error:
            record.failure = str(error)
        record.ended = time.monotonic()
        return record

    async def _receive(self, response: aiohttp.ClientResponse, record: StreamRecord) -> None:
        record.status = response.status
        if response.status != 200:
            raise BrokenStream(f"HTTP {response.status}: {error_message(await response.read())}")
        rank = response.headers.get("x-dp-rank", "")
        record.rank = int(rank) if rank.isdecimal() else None
        record.failover = response.headers.get("x-dp-failover")
        async for chunk in response.content.iter_any():
            record.feed(chunk)
            # Keep-alive comments reset the socket's read timeout, so check for tokens here.
            if record.seconds_since_last_token > self._token_timeout:
                raise BrokenStream(f"no token for {self._token_timeout:g} s")


async def first_model(url: str, api_key: str | None, fingerprint: str | None = None) -> str:
    """The first model name in the server's /v1/models. Raises OperationError."""
    async with ApiClient([url], api_key, fingerprint=fingerprint) as client:
        if names := await client.list_models():
            return names[0]
    raise OperationError(f"{url}/v1/models lists no model; check --url, or name one with --model")
