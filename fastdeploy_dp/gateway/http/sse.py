"""Writes server-sent events straight from the code that receives tokens.

Waking a task for each token would cost more than all the rest of the token's path, and even the
server's `send` is a large part of it. So an event goes to the transport, framed here as an HTTP chunk.
"""

import asyncio

from starlette.types import Message, Scope, Send

MAX_BACKLOG_BYTES = 8 << 20

# The streams that have data to send. Their system calls are made together, after the callback that wrote the
# data. A system call between two tokens would push the interpreter out of the processor's caches.
_due: list["EventStream"] = []


def _send_due() -> None:
    for stream in _due:
        stream.send_pending()
    _due.clear()


def _body(data: bytes, *, more: bool = True) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}


class EventStream:
    __slots__ = (
        "_flow",
        "_is_direct",
        "_pending",
        "_send",
        "_transport",
        "backlog",
        "is_open",
        "wants_clean_end",
        "was_written",
    )

    def __init__(self, scope: Scope, send: Send) -> None:
        connection = scope["extensions"]["connection"]
        self._transport, self._flow = connection["transport"], connection["flow"]
        self.is_open = False
        self.wants_clean_end = (b"x-dp-clean-end", b"1") in scope.get("headers", ())
        self.was_written = False  # the keep-alive timer clears this, and checks it at its next turn
        self.backlog = bytearray()  # written before the headers, or while the client was not reading
        self._pending = b""
        self._send = send
        self._is_direct = False  # whether a write can go straight to the transport

    async def open(self, headers: dict[str, str]) -> None:
        headers = {
            "content-type": "text/event-stream; charset=utf-8",
            "cache-control": "no-cache",
            "transfer-encoding": "chunked",
            "x-accel-buffering": "no",
            **headers,
        }
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": encoded})
        self.is_open, self._is_direct = True, not self.backlog

    def write(self, data: bytes) -> bool:
        """Never waits. False if the data went to the backlog, for `flush` to send."""
        self.was_written = True
        if self._is_direct and not self._flow.write_paused:
            if not self._pending:
                if not _due:
                    asyncio.get_running_loop().call_soon(_send_due)
                _due.append(self)
            self._pending += data
            return True
        self._is_direct = False
        self.backlog += data
        return False

    def send_pending(self) -> None:
        data, self._pending = self._pending, b""
        if data and not self._transport.is_closing():
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))

    async def flush(self) -> None:
        self.send_pending()
        while self.backlog:
            data, self.backlog = bytes(self.backlog), bytearray()
            await self._send(_body(data))
        self._is_direct = self.is_open

    async def close(self) -> None:
        self.send_pending()
        await self._send(_body(b"", more=False))
