"""An incremental parser of server-sent events (SSE).

`SseParser` splits a byte stream into events without looking inside them, so a proxy can forward them as they
are. `event_data` extracts an event's payload when the caller needs it:

    parser = SseParser()
    for chunk in response:
        for event in parser.feed(chunk):
            if data := event_data(event):
                handle(data)
"""

from codecs import BOM_UTF8

MAX_EVENT_BYTES = 64 << 20
EVENT_END = b"\n\n"  # append this to a parsed event to send it on

# Searching bytes for an integer is several times faster than searching for a one-byte string.
_CR, _LF = b"\r\n"


class EventTooLarge(ValueError):
    """An event exceeds the parser's size limit. The rest of the stream cannot be parsed."""


class SseParser:
    """Splits one stream into events, wherever the boundaries of its chunks fall.

    An event is returned with its comments and other fields intact, but without the blank line that ends it.
    Line endings (CRLF, LF or CR) are normalized to LF.
    """

    def __init__(self, max_event_bytes: int = MAX_EVENT_BYTES) -> None:
        self._max_event_bytes = max_event_bytes
        self._partial = bytearray()  # the start of an event whose end has not arrived
        self._ended_with_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """Returns the events that `chunk` completes. Raises EventTooLarge, even for an unfinished event."""
        if self._ended_with_cr or _CR in chunk:
            chunk = self._normalize_line_endings(chunk)
        if partial := self._partial:
            # Search only the new bytes, so that a large event in many chunks takes linear time.
            completes_event = EVENT_END in chunk or (partial[-1] == _LF and chunk.startswith(b"\n"))
            partial += chunk
            if not completes_event:
                self._check_size(partial)
                return []
            chunk = bytes(partial)
            partial.clear()

        events = chunk.split(EVENT_END)
        if len(chunk) > self._max_event_bytes:
            for event in events:
                self._check_size(event.lstrip(b"\n"))
        if rest := events.pop():
            partial += rest.lstrip(b"\n")
        # Extra blank lines between events mean nothing.
        return [event for padded in events if (event := padded.lstrip(b"\n"))]

    def finish(self) -> bytes:
        """Call when the stream has ended. Returns the last event if no blank line followed it, else b""."""
        event = bytes(self._partial).removesuffix(b"\n")
        self._partial.clear()
        return event

    def _normalize_line_endings(self, chunk: bytes) -> bytes:
        if not chunk:
            return chunk
        # A CRLF may be split between two chunks. Its CR has already counted as the line ending.
        if self._ended_with_cr:
            chunk = chunk.removeprefix(b"\n")
        self._ended_with_cr = chunk.endswith(b"\r")
        return chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _check_size(self, event: bytes | bytearray) -> None:
        # A trailing LF is the first half of EVENT_END, not a part of the event.
        if len(event) - event.endswith(b"\n") > self._max_event_bytes:
            raise EventTooLarge(f"an event is larger than {self._max_event_bytes:,} bytes")


def event_data(event: bytes) -> bytes:
    """The values of an event's `data` lines, joined with LF. Empty if it has none, as a comment has."""
    if event[:6] == b"data: " and _LF not in event:
        return event[6:]
    fields = (line.partition(b":") for line in event.removeprefix(BOM_UTF8).split(b"\n"))
    return b"\n".join(value.removeprefix(b" ") for name, _, value in fields if name == b"data")
