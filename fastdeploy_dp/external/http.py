"""A small HTTP client on httptools, which hands a stream's bytes to a callback as they arrive.

General clients wake a task for each piece, and that costs more than all else that a rank does with a token.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple, cast
from urllib.parse import quote, urlsplit

import httptools

KEEP_ALIVE = 2.0  # engines close an idle connection after 5 s, and a request must not race that

OnEvents = Callable[[bytes], bool]  # returns whether it has had enough


class Answer(NamedTuple):
    status: int
    content_type: str
    body: bytes | None  # None if it was a stream of events


class Client:
    """Proxy variables and redirects are ignored. Deadlines are the caller's; cancelling hangs up."""

    def __init__(self, url: str, headers: dict[str, str]) -> None:
        self._url = urlsplit(url)
        self._headers = {"host": self._url.netloc.encode("idna").decode(), **headers}
        self._idle: dict[_Connection, asyncio.TimerHandle] = {}

    async def request(
        self, method: str, path: str, headers: dict[str, str], body: bytes, on_events: OnEvents | None = None
    ) -> Answer:
        """Raises OSError, or what `on_events` does."""
        fields = {**self._headers, **headers, "content-length": len(body)}
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        head = f"{method} {quote(self._url.path, safe='/%')}{path} HTTP/1.1\r\n{lines}\r\n"
        connection = await self._connection()
        try:
            return await connection.exchange(head.encode() + body, on_events)
        finally:
            if connection.is_reusable:
                self._idle[connection] = asyncio.get_running_loop().call_later(
                    KEEP_ALIVE, self._drop, connection
                )
            else:
                connection.transport.abort()

    async def _connection(self) -> "_Connection":
        while self._idle:
            connection, expiry = self._idle.popitem()
            expiry.cancel()
            if not connection.transport.is_closing():
                return connection
        secure = self._url.scheme == "https"
        host, port = self._url.hostname or "", self._url.port or (443 if secure else 80)
        return (
            await asyncio.get_running_loop().create_connection(_Connection, host, port, ssl=secure or None)
        )[1]

    def _drop(self, connection: "_Connection") -> None:
        self._idle.pop(connection).cancel()
        connection.transport.abort()

    def close(self) -> None:
        for connection in list(self._idle):
            self._drop(connection)


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)
        self._answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._answer.cancel()  # nothing is awaited yet
        self.is_reusable = False

    def exchange(self, request: bytes, on_events: OnEvents | None) -> "asyncio.Future[Answer]":
        self._on_events, self._is_stream = on_events, False
        self._status, self._headers = 0, dict[bytes, bytes]()
        self._is_whole = self.is_reusable = False
        self._answer = asyncio.get_running_loop().create_future()
        if self.transport.is_closing():
            raise ConnectionError("the connection was closed")
        self.transport.write(request)
        return self._answer

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()
        is_events = self._headers.get(b"content-type", b"").startswith(b"text/event-stream")
        self._is_stream = self._status == 200 and is_events

    def on_message_complete(self) -> None:
        self._is_whole, self.is_reusable = True, self._parser.should_keep_alive()

    def data_received(self, data: bytes) -> None:
        if self._answer.done():
            return self.transport.abort()
        try:
            self._parser.feed_data(data)
            has_enough = False
            if self._is_stream and self._on_events:
                has_enough = self._on_events(b"".join(self._pieces))
                self._pieces.clear()
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            return self._fail(ConnectionError(f"the answer is not HTTP: {error}"))
        except Exception as error:
            return self._fail(error)
        return self._finish() if has_enough or self._is_whole else None

    def connection_lost(self, error: Exception | None) -> None:
        if self._answer.done():
            return
        if (
            self._status
            and not error
            and not self._headers.keys() & {b"content-length", b"transfer-encoding"}
        ):
            self._finish()  # it ends with the connection
        else:
            self._fail(error or ConnectionError("the connection was closed"))

    def _finish(self) -> None:
        body = None if self._is_stream and self._on_events else b"".join(self._pieces)
        content_type = self._headers.get(b"content-type", b"text/plain").decode("ascii", "ignore")
        self._pieces.clear()
        self._on_events = None  # the parser and this object form a cycle, which must not hold the request
        self._answer.set_result(Answer(self._status, content_type, body))

    def _fail(self, error: Exception) -> None:
        self.is_reusable, self._on_events = False, None
        self._answer.set_exception(error)
