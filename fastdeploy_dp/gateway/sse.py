"""Writes server-sent events straight from the code that receives tokens.

Waking a task for each token would cost more than all the rest of the token's path.
"""

from starlette.types import Message, Send

MAX_BACKLOG_BYTES = 8 << 20


def _body(data: bytes, *, more: bool = True) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}


class EventStream:
    def __init__(self, send: Send) -> None:
        self.is_open = False
        self.backlog = bytearray()  # written before the headers, or while the client was not reading
        self._send = send
        self._flushing = False

    async def open(self, headers: dict[str, str]) -> None:
        headers = {
            "content-type": "text/event-stream; charset=utf-8",
            "cache-control": "no-cache",
            "x-accel-buffering": "no",
            **headers,
        }
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": encoded})
        self.is_open = True

    def write(self, data: bytes) -> bool:
        """Never waits. False if the data went to the backlog, for `flush` to send."""
        if self.is_open and not self.backlog and not self._flushing:
            # The server's send suspends only when the socket is full, and before it has written anything.
            attempt = self._send(_body(data)).__await__()
            try:
                next(attempt)
            except StopIteration:
                return True
            attempt.close()
        self.backlog += data
        return False

    async def flush(self) -> None:
        self._flushing = True
        while self.backlog:
            data, self.backlog = bytes(self.backlog), bytearray()
            await self._send(_body(data))
        self._flushing = False

    async def close(self) -> None:
        await self._send(_body(b"", more=False))
