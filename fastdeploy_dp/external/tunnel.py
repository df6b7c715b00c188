"""Carries HTTP connections from an API server to an engine on another node, as bytes that nobody parses.

The engine listens only on loopback. The bytes travel on the rank's ZMQ socket, which is encrypted.
"""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any, cast

from fastdeploy_dp.external.http import connect_to
from fastdeploy_dp.ipc.proxy import ConnectionEvent, TunnelData

# One engine step produces an event on each of many connections. We wait this many seconds for all of them,
# and send them in one message.
BATCH_WINDOW = 0.001
MAX_BATCH_BYTES = 1 << 20


class TunnelEntrance:
    """The API server's end."""

    def __init__(self, send: Callable[[TunnelData], None]) -> None:
        self._send = send
        self._numbers = itertools.count()
        self.open: dict[int, asyncio.Protocol] = {}

    async def connect(self, protocol: asyncio.Protocol) -> None:
        """If the engine cannot be reached, the protocol learns of that as a lost connection."""
        self.open[number := next(self._numbers)] = protocol
        self.send(number, ConnectionEvent.OPENED)
        protocol.connection_made(_TunnelTransport(self, number))

    def send(self, number: int, item: bytes | ConnectionEvent) -> None:
        self._send(TunnelData([(number, item)]))

    def receive(self, message: TunnelData) -> None:
        for number, item in message.items:
            if (protocol := self.open.get(number)) is None:
                continue
            if isinstance(item, bytes):
                protocol.data_received(item)
            else:
                del self.open[number]
                is_broken = item == ConnectionEvent.BROKEN
                protocol.connection_lost(ConnectionError("the connection broke") if is_broken else None)


class _TunnelTransport(asyncio.Transport):
    def __init__(self, entrance: TunnelEntrance, number: int) -> None:
        super().__init__()
        self._entrance, self._number = entrance, number

    def write(self, data: Any) -> None:
        self._entrance.send(self._number, data)

    def is_closing(self) -> bool:
        return self._number not in self._entrance.open

    def abort(self) -> None:
        if self._entrance.open.pop(self._number, None):
            self._entrance.send(self._number, ConnectionEvent.CLOSED)


class TunnelExit:
    """The rank's end, for one API server."""

    def __init__(self, url: str, send: Callable[[TunnelData], None]) -> None:
        self.url = url
        self._send = send
        self._open: dict[int, _EngineConnection] = {}
        self._batch: list[tuple[int, bytes | ConnectionEvent]] = []
        self._batch_bytes = 0

    def receive(self, message: TunnelData) -> None:
        for number, item in message.items:
            if item == ConnectionEvent.OPENED:
                self._open[number] = _EngineConnection(self, number)
            elif not isinstance(item, bytes):
                if connection := self._open.pop(number, None):
                    connection.abort()
            elif connection := self._open.get(number):
                connection.write(item)

    def send(self, number: int, item: bytes | ConnectionEvent) -> None:
        if isinstance(item, bytes):
            self._batch_bytes += len(item)
        elif not self._open.pop(number, None):
            return
        if not self._batch:
            asyncio.get_running_loop().call_later(BATCH_WINDOW * (len(self._open) > 1), self._flush)
        self._batch.append((number, item))
        if self._batch_bytes > MAX_BATCH_BYTES:
            self._flush()

    def _flush(self) -> None:
        batch, self._batch, self._batch_bytes = self._batch, [], 0
        if batch:
            self._send(TunnelData(batch))

    def close(self) -> None:
        self._batch = []
        while self._open:
            self._open.popitem()[1].abort()


class _EngineConnection(asyncio.Protocol):
    def __init__(self, tunnel: TunnelExit, number: int) -> None:
        self._tunnel, self._number = tunnel, number
        self._transport: asyncio.Transport | None = None
        self._unsent = b""  # until it is connected
        self._connecting = asyncio.create_task(self._connect())

    async def _connect(self) -> None:
        try:
            await connect_to(self._tunnel.url, self)
        except OSError as error:
            self.connection_lost(error)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(self._unsent)
        self._unsent = b""

    def write(self, data: bytes) -> None:
        if self._transport is None:
            self._unsent += data
        elif not self._transport.is_closing():
            self._transport.write(data)

    def data_received(self, data: bytes) -> None:
        self._tunnel.send(self._number, data)

    def connection_lost(self, error: Exception | None) -> None:
        self._tunnel.send(self._number, ConnectionEvent.BROKEN if error else ConnectionEvent.CLOSED)

    def abort(self) -> None:
        self._connecting.cancel()
        if self._transport:
            self._transport.abort()
