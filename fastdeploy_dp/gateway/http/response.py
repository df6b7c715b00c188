"""What all responses share, whatever the engine: exactly one ending, and a stream that stays alive."""

import asyncio
from abc import ABC, abstractmethod

from starlette.types import Receive

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.http.sse import MAX_BACKLOG_BYTES, EventStream
from fastdeploy_dp.gateway.protocols.encoders import error_event
from fastdeploy_dp.ipc.counters import Column

KEEP_ALIVE_INTERVAL = 5.0


class PendingResponse(ABC):
    """The dispatcher's callbacks write to it, and the request's own task waits until it is complete."""

    _stream: EventStream

    def __init__(self) -> None:
        self._error: ApiError | None = None
        self._wakeup = asyncio.Event()  # of the request's task

    @abstractmethod
    def _end_jobs(self, ending: Column) -> None: ...

    @property
    @abstractmethod
    def _is_complete(self) -> bool:
        """Also after an error."""

    def on_failure(self, error: ApiError) -> None:
        self._give_up(error, Column.ENDED_ERROR)

    def _give_up(self, error: ApiError, ending: Column) -> None:
        if not self._is_complete:
            self._error = error
            self._end_jobs(ending)
            self._wakeup.set()

    async def _watch_for_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._give_up(ApiError(499, "the client left"), Column.ENDED_ABORT)

    async def _wait_for_news(self, timeout: float) -> None:
        timer = asyncio.get_running_loop().call_later(timeout, self._wakeup.set)
        try:
            await self._wakeup.wait()
        finally:
            timer.cancel()
        self._wakeup.clear()

    def _send_events(self, data: bytes) -> None:
        """Never waits, so the code that receives tokens can call it."""
        if not self._error and not self._stream.write(data):
            self._on_backlog()

    def _on_backlog(self) -> None:
        self._wakeup.set()
        if self._stream.is_open and len(self._stream.backlog) > MAX_BACKLOG_BYTES and not self._error:
            self._error = ApiError(408, "the client read this stream too slowly")
            # Later, because the dispatcher is in the middle of delivering to one of the jobs.
            asyncio.get_running_loop().call_soon(self._end_jobs, Column.ENDED_ABORT)

    async def _stream_until_complete(self) -> None:
        self._keep_alive()
        try:
            while not self._is_complete:
                await self._stream.flush()
                await self._wakeup.wait()
                self._wakeup.clear()
        finally:
            self._timer.cancel()

    def _keep_alive(self) -> None:
        if not (self._stream.was_written or self._is_complete):
            self._send_events(b": waiting\n\n")
        self._stream.was_written = False
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_INTERVAL / 2, self._keep_alive)

    def _error_events(self, error: ApiError) -> bytes:
        return error_event(error)

    async def _end_stream(self) -> None:
        if self._error:
            self._stream.write(self._error_events(self._error))
        await self._stream.flush()
        # After an error the response is left unfinished, so the server cuts the connection. Some clients
        # skip error events, and would take a clean end for a complete answer. A browser may drop the error
        # event when the connection is cut, so a client can ask for a clean end.
        if not self._error or self._stream.wants_clean_end:
            await self._stream.close()
