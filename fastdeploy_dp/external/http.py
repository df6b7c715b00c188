"""A small HTTP client on httptools, which hands a stream's bytes to a callback as they arrive.

General-purpose clients wake a task for each piece of a stream. That would cost more CPU time than everything
else that we do for a token.
"""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple, cast
from urllib.parse import quote, urlsplit

import httptools

# Engines close a connection that is idle for 5 s. We close it sooner, so that no request is sent just then.
KEEP_ALIVE = 2.0

# Gets the next bytes of an event stream. It returns True to stop reading the response.
OnEvents = Callable[[bytes], bool]
# Opens a connection to the server for this protocol. Raises OSError.
Connect = Callable[[asyncio.Protocol], Awaitable[None]]


class HttpResponse(NamedTuple):
    status: int
    content_type: str
    body: bytes | None  # None if it was an event stream, which went to the callback instead


async def connect_to(url: str, protocol: asyncio.Protocol) -> None:
    parts = urlsplit(url)
    secure = parts.scheme == "https"
    host, port = parts.hostname or "", parts.port or (443 if secure else 80)
    loop = asyncio.get_running_loop()
    transport, _ = await loop.create_connection(lambda: protocol, host, port, ssl=secure or None)
    if host != "127.0.0.1":  # or a firewall might drop the connection while a long answer is computed
        sock = transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)


class HttpClient:
    """Ignores HTTP_PROXY and follows no redirects. It has no timeouts; cancel a request to disconnect."""

    def __init__(self, url: str, headers: dict[str, str], connect: Connect | None = None) -> None:
        self._url = urlsplit(url)
        self._connect = connect or partial(connect_to, url)
        self._headers = {"host": self._url.netloc.encode("idna").decode(), **headers}
        self._idle: dict[_HttpConnection, asyncio.TimerHandle] = {}

    async def request(
        self, method: str, path: str, headers: dict[str, str], body: bytes, on_events: OnEvents | None = None
    ) -> HttpResponse:
        """Raises OSError, or whatever `on_events` raises."""
        fields = {**self._headers, **headers, "content-length": len(body)}
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        head = f"{method} {quote(self._url.path, safe='/%')}{path} HTTP/1.1\r\n{lines}\r\n"
        connection = await self._get_connection()
        try:
            return await connection.send(head.encode() + body, on_events)
        finally:
            if connection.is_reusable:
                self._idle[connection] = asyncio.get_running_loop().call_later(
                    KEEP_ALIVE, self._drop, connection
                )
            else:
                connection.transport.abort()

    async def _get_connection(self) -> "_HttpConnection":
        while self._idle:
            connection, expiry = self._idle.popitem()
            expiry.cancel()
            if not connection.transport.is_closing():
                return connection
        await self._connect(connection := _HttpConnection())
        return connection

    def _drop(self, connection: "_HttpConnection") -> None:
        self._idle.pop(connection).cancel()
        connection.transport.abort()

    def close(self) -> None:
        for connection in list(self._idle):
            self._drop(connection)


class _HttpConnection(asyncio.Protocol):
    """Carries one request at a time. The parser calls the attributes whose names begin with `on_`."""

    __slots__ = (
        "_headers",
        "_is_between_chunks",
        "_is_complete",
        "_is_stream",
        "_on_events",
        "_parser",
        "_pieces",
        "_response",
        "_status",
        "is_reusable",
        "on_body",
        "transport",
    )

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)
        self._response: asyncio.Future[HttpResponse] = asyncio.get_running_loop().create_future()
        self._response.cancel()  # a future that is done means that no response is expected
        self.is_reusable = False

    def send(self, request: bytes, on_events: OnEvents | None) -> "asyncio.Future[HttpResponse]":
        self._on_events, self._is_stream = on_events, False
        self._status, self._headers = 0, dict[bytes, bytes]()
        self._is_complete = self.is_reusable = self._is_between_chunks = False
        self._response = asyncio.get_running_loop().create_future()
        if self.transport.is_closing():
            raise ConnectionError("the connection was closed")
        self.transport.write(request)
        return self._response

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()
        is_events = self._headers.get(b"content-type", b"").startswith(b"text/event-stream")
        self._is_stream = self._status == 200 and is_events

    def on_chunk_header(self) -> None:
        self._is_between_chunks = False

    def on_chunk_complete(self) -> None:
        self._is_between_chunks = True

    def on_message_complete(self) -> None:
        self._is_complete, self.is_reusable = True, self._parser.should_keep_alive()

    def data_received(self, data: bytes) -> None:
        if self._response.done():
            return self.transport.abort()
        try:
            size, _, rest = data.partition(b"\r\n") if self._is_between_chunks else (b"", b"", b"")
            if self._on_events and len(rest) > 2 and size == b"%x" % (len(rest) - 2):
                wants_no_more = self._on_events(rest[:-2])  # exactly one chunk, as nearly always
            else:
                wants_no_more = self._parse(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            return self._fail(ConnectionError(f"the answer is not HTTP: {error}"))
        except Exception as error:
            return self._fail(error)
        return self._finish() if wants_no_more or self._is_complete else None

    def _parse(self, data: bytes) -> bool:
        """Returns what `on_events` does, if this is a stream."""
        self._parser.feed_data(data)
        self._is_between_chunks &= self._is_stream and data.endswith(b"\r\n")
        if not (self._is_stream and self._on_events):
            return False
        events = b"".join(self._pieces)
        self._pieces.clear()
        return self._on_events(events)

    def connection_lost(self, error: Exception | None) -> None:
        if self._response.done():
            return
        if (
            self._status
            and not error
            and not self._headers.keys() & {b"content-length", b"transfer-encoding"}
        ):
            self._finish()  # a body without a stated length ends when the connection closes
        else:
            self._fail(error or ConnectionError("the connection was closed"))

    def _finish(self) -> None:
        body = None if self._is_stream and self._on_events else b"".join(self._pieces)
        content_type = self._headers.get(b"content-type", b"text/plain").decode("ascii", "ignore")
        self._pieces.clear()
        # This object and its parser refer to each other, so they are freed late. Let the request go now.
        self._on_events = None
        self._response.set_result(HttpResponse(self._status, content_type, body))

    def _fail(self, error: Exception) -> None:
        self.is_reusable, self._on_events = False, None
        self._response.set_exception(error)
