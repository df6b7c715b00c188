"""Bounds what a connection may cost before it has made a request, or after it has stopped reading."""

import asyncio
import socket

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEADER_TIMEOUT = 75.0
MAX_HEADER_BYTES = 64 << 10
UNREAD_TIMEOUT = 300


def limit_unread_time(listener: socket.socket) -> None:
    """Has the kernel drop a connection whose client takes nothing for this long. Connections inherit it."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_TIMEOUT * 1000)


class BoundedConnection(HttpToolsProtocol):
    _deadline: asyncio.TimerHandle | None = None  # set while headers are awaited
    _header_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._deadline:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The request's headers are over {MAX_HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        self._await_headers()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._stop_waiting()
        super().on_headers_complete()

    def _await_headers(self) -> None:
        if not self._deadline:
            self._header_bytes = 0
            self._deadline = self.loop.call_later(HEADER_TIMEOUT, self.transport.close)

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
