"""What every answer shares, whichever engine makes it: one ending, and a stream that is kept alive."""

import asyncio
from abc import ABC, abstractmethod

import msgspec
from starlette.types import Receive

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.sse import MAX_BACKLOG_BYTES, EventStream
from fastdeploy_dp.ipc.counters import Column

KEEP_ALIVE_INTERVAL = 5.0


class Reply(ABC):
    _stream: EventStream

    def __init__(self) -> None:
        self._error: ApiError | None = None
        self._attention = asyncio.Event()

    @abstractmethod
    def _end_jobs(self, ending: Column) -> None: ...

    @property
    @abstractmethod
    def _over(self) -> bool: ...

    def on_failure(self, error: ApiError) -> None:
        self._give_up(error, Column.ENDED_ERROR)

    def _give_up(self, error: ApiError, ending: Column) -> None:
        if not self._over:
            self._error = error
            self._end_jobs(ending)
            self._attention.set()

    async def _notice_leaving(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._give_up(ApiError(499, "the client left"), Column.ENDED_ABORT)

    async def _next_event(self, timeout: float) -> None:
        timer = asyncio.get_running_loop().call_later(timeout, self._attention.set)
        try:
            await self._attention.wait()
        finally:
            timer.cancel()
        self._attention.clear()

    def _send_events(self, data: bytes) -> None:
        """For the code that receives tokens: it never waits."""
        if not self._error and not self._stream.write(data):
            self._on_backlog()

    def _on_backlog(self) -> None:
        self._attention.set()
        if self._stream.is_open and len(self._stream.backlog) > MAX_BACKLOG_BYTES and not self._error:
            self._error = ApiError(408, "the client read this stream too slowly")
            # Not from here: the dispatcher is in the middle of delivering to one of the jobs.
            asyncio.get_running_loop().call_soon(self._end_jobs, Column.ENDED_ABORT)

    async def _keep_stream_open(self) -> None:
        self._keep_alive()
        try:
            while not self._over:  # the timer need not wake this task: every ending does
                await self._stream.flush()
                await self._attention.wait()
                self._attention.clear()
        finally:
            self._timer.cancel()

    def _keep_alive(self) -> None:
        if not (self._stream.was_written or self._over):
            self._send_events(b": waiting\n\n")
        self._stream.was_written = False
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_INTERVAL / 2, self._keep_alive)

    async def _end_stream(self) -> None:
        if self._error:
            self._stream.write(b"data: %b\n\n" % msgspec.json.encode(self._error.body()))
        await self._stream.flush()
        # After an error the response is left unfinished, and the server cuts the connection: some
        # clients skip error events, and would take a clean end for a whole answer.
        if not self._error:
            await self._stream.close()
