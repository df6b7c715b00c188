"""Passes on a stream that is not a chat or text completion, such as one of the Responses or Messages API.

Such a stream cannot be resumed. Its opening events are held back until output follows, so that a request
that was only queued can still go to another rank.
"""

from fastdeploy_dp.external.client import EngineClient
from fastdeploy_dp.external.engines.base import Json
from fastdeploy_dp.external.failover.transcript import SentEvents
from fastdeploy_dp.external.streams.events import Deliver, Ending, IncompleteAnswer, is_done, parse_event
from fastdeploy_dp.ipc.sse import EVENT_END, SseParser

# An engine's HTTP server may send these before its model has done anything.
_OPENING_EVENTS = frozenset(
    """response.created response.queued response.in_progress response.output_item.added
    response.content_part.added message_start content_block_start ping""".split()  # noqa: SIM905
)


class OtherFormatRelay:
    def __init__(self, engine: EngineClient, sent: SentEvents, deliver: Deliver) -> None:
        self.has_begun = False  # whether the engine has generated anything
        self._engine = engine
        self._sent = sent
        self._deliver = deliver
        self._parser = SseParser()
        self._held = b""
        self._usage: Json = {}
        self._reached_limit = False
        sent.protect("none")

    def feed(self, data: bytes) -> bool:
        """Takes the response's next bytes, and returns True at its end. Raises as `parse_event` does."""
        for raw in self._parser.feed(data):
            if is_done(raw):
                self._held += raw + EVENT_END
                return True
            if event := parse_event(raw):
                self._add(raw, event)
        return False

    def _add(self, raw: bytes, event: Json) -> None:
        kind = event.get("type") or ""
        self._held += raw + EVENT_END
        self._usage |= openai_usage(event) or self._engine.adapter.usage(event) or {}
        self._reached_limit |= kind == "response.incomplete" or (
            kind == "message_delta" and event["delta"].get("stop_reason") == "max_tokens"
        )
        if kind not in _OPENING_EVENTS:
            self.has_begun = True
            self._engine.progress_count += 1
        if self.has_begun:
            is_token = kind.endswith((".delta", "block_delta")) or bool(event.get("content"))
            self._sent.has_any = True
            self._deliver(self._held, int(is_token))
            self._held = b""

    def close(self) -> Ending:
        """Call this when the HTTP response has ended normally."""
        if not self.has_begun:
            raise IncompleteAnswer("the stream ended before any output")
        return Ending.of("length" if self._reached_limit else "stop", self._usage, self._held)

    def cancel(self) -> None:
        return


def openai_usage(holder: Json) -> Json:
    """The token counts in an event or answer of the Responses or Messages API, under the names of chat."""
    inner = holder.get("response") or holder.get("message")
    usage = (inner if isinstance(inner, dict) else holder).get("usage") or {}
    counts: Json = {}
    if "input_tokens" in usage:
        read = usage.get("cache_read_input_tokens") or 0  # Messages does not count these as input
        counts["prompt_tokens"] = usage["input_tokens"] + read
        cached = read or (usage.get("input_tokens_details") or {}).get("cached_tokens")
        counts["prompt_tokens_details"] = {"cached_tokens": cached}
    if "output_tokens" in usage:
        counts["completion_tokens"] = usage["output_tokens"]
    return counts
