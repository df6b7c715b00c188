"""Bounds how many connections clients may hold, and what each may cost while it makes no progress."""

from __future__ import annotations

import asyncio
import re
import socket
import ssl
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fastdeploy_dp.gateway.body import BodyBudget
from fastdeploy_dp.host import IDLE_CONNECTIONS

STALLED_UPLOAD_SECONDS = 1.0
HANDSHAKE_TIMEOUT = 10.0
HEADER_TIMEOUT = 75.0
MAX_HEADER_BYTES = 64 << 10
UNREAD_TIMEOUT = 300
# Java's client offers HTTP/2 with each request, and the parser drops the body of any that offers an upgrade.
_HTTP2_OFFER = re.compile(rb"(POST (?:[^\r\n]+\r\n){1,100}?)upgrade: ?h2c\r\n", re.IGNORECASE)


class ConnectionLimit:
    """A connection is idle until its request's headers have come, and again once it has its response.

    At the limit, a new connection replaces the one that has been idle longest. Requests may not take the last
    IDLE_CONNECTIONS places. So a new client can always connect, to ask for /health or to be told to retry.
    """

    def __init__(self, limit: int, clock: Callable[[], float]) -> None:
        self.limit = limit
        self._clock = clock
        self.open: set[BoundedConnection] = set()
        self._idle: OrderedDict[BoundedConnection, None] = OrderedDict()  # oldest first
        self._uploading: OrderedDict[BoundedConnection, float] = (
            OrderedDict()
        )  # with the time of its latest data

    def resize(self, limit: int) -> None:
        self.limit = limit
        while len(self.open) > limit:
            # The end of a response may still wait for a slow reader.
            if not (oldest := next((idle for idle in self._idle if not idle.has_unsent_data), None)):
                return
            self._evict(oldest)

    def on_open(self, connection: BoundedConnection) -> None:
        self.open.add(connection)
        self._idle[connection] = None
        self.resize(self.limit)

    def on_request(self, connection: BoundedConnection) -> bool:
        """Whether there is room to serve it. If necessary, a stalled upload makes way."""
        self._idle.pop(connection, None)
        if len(self.open) - len(self._idle) <= self.limit - IDLE_CONNECTIONS:
            return True
        upload, heard = next(iter(self._uploading.items()), (None, 0.0))
        if upload is None or self._clock() - heard < STALLED_UPLOAD_SECONDS:
            return False
        self._evict(upload)
        return True

    def on_partial_body(self, connection: BoundedConnection) -> None:
        if connection in self.open and connection not in self._idle:
            self._uploading[connection] = self._clock()
            self._uploading.move_to_end(connection)

    def on_whole_body(self, connection: BoundedConnection) -> None:
        self._uploading.pop(connection, None)

    def on_idle(self, connection: BoundedConnection) -> None:
        self._uploading.pop(connection, None)
        if connection in self.open:
            self._idle[connection] = None

    def on_close(self, connection: BoundedConnection) -> None:
        self.open.discard(connection)
        self._idle.pop(connection, None)
        self._uploading.pop(connection, None)

    def _evict(self, connection: BoundedConnection) -> None:
        self.on_close(connection)
        connection.evict()


def prepare_listener(listener: socket.socket) -> None:
    """Connections inherit these options. The kernel drops one whose client takes nothing for that long."""
    listener.setblocking(False)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_TIMEOUT * 1000)


class BoundedConnection(HttpToolsProtocol):
    _deadline: asyncio.TimerHandle | None = None  # set while no request is being served
    _header_bytes: int | None = None  # set while headers arrive
    _between_messages = True
    _idle_since = 0.0
    _keep_alive = True  # whether the connection stays open after the request that is arriving

    def __init__(
        self,
        accepted: socket.socket,
        limit: ConnectionLimit,
        body_budget: BodyBudget,
        **arguments: Any,
    ) -> None:
        super().__init__(**arguments)
        self._socket = accepted
        self._limit = limit
        self._body_budget = body_budget

    async def open(self, tls: ssl.SSLContext | None) -> None:
        """It counts towards the limit during its TLS handshake too, as an idle connection."""
        self._limit.on_open(self)
        try:
            await self.loop.connect_accepted_socket(
                lambda: self, self._socket, ssl=tls, ssl_handshake_timeout=HANDSHAKE_TIMEOUT if tls else None
            )
        except OSError:
            self._limit.on_close(self)

    @property
    def has_unsent_data(self) -> bool:
        return self.transport is not None and self.transport.get_write_buffer_size() > 0

    def evict(self) -> None:
        """Closes it at once."""
        if self.transport is not None:
            self.transport.abort()
            return
        with suppress(OSError):  # the event loop owns the socket, and closes it once it reads the end
            self._socket.shutdown(socket.SHUT_RDWR)

    def close_after_request(self) -> None:
        if self.transport is None:
            self.evict()
        else:
            self.shutdown()

    def close_if_idle_for(self, seconds: float) -> None:
        if self._deadline and self.loop.time() - self._idle_since > seconds:
            self.transport.close()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        self._limit.on_close(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._between_messages and (offer := _HTTP2_OFFER.match(data, 0, MAX_HEADER_BYTES)):
            data = offer[1] + data[offer.end() :]
        super().data_received(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The request's headers are over {MAX_HEADER_BYTES} bytes.")
        elif not self._between_messages and not self.pipeline:
            self._limit.on_partial_body(self)

    def on_message_begin(self) -> None:
        self._between_messages, self._header_bytes = False, 0
        super().on_message_begin()
        self.scope["extensions"] = {  # for sse.py, middleware.py and body.py
            "connection": {"transport": self.transport, "flow": self.flow, "body_budget": self._body_budget}
        }

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._stop_waiting()
        self.scope["extensions"]["connection"]["has_room"] = self._limit.on_request(self)  # for middleware.py
        super().on_headers_complete()
        # Closing with a part of the body unread resets the connection, and a client that is still sending, as
        # urllib is, would never see a 413. So `Connection: close` takes effect only once the body has come.
        self._keep_alive, self.cycle.keep_alive = self.cycle.keep_alive, True

    def on_message_complete(self) -> None:
        self._between_messages = True
        self._limit.on_whole_body(self)
        super().on_message_complete()
        if not self._keep_alive:
            self.cycle.keep_alive = False
            if self.cycle.response_complete:
                self.transport.close()

    def on_response_complete(self) -> None:
        # Any byte cancels uvicorn's own timer, even one of a body that has been refused.
        if not self.pipeline and not self.transport.is_closing():
            self._await_request()
            self._limit.on_idle(self)
        super().on_response_complete()  # type: ignore[no-untyped-call, unused-ignore]

    def _await_request(self) -> None:
        self._stop_waiting()
        self._idle_since = self.loop.time()
        self._deadline = self.loop.call_later(HEADER_TIMEOUT, self.transport.close)

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
