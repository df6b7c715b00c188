"""The response to one request for an external engine, from its dispatch to its ending."""

import asyncio
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Receive

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.http.record import TokenCounts
from fastdeploy_dp.gateway.http.request import ModelRequest
from fastdeploy_dp.gateway.http.response import KEEP_ALIVE_INTERVAL, PendingResponse
from fastdeploy_dp.gateway.http.sse import EventStream
from fastdeploy_dp.gateway.proxy.job import ProxyJob, ProxyListener
from fastdeploy_dp.ipc.counters import Column
from fastdeploy_dp.ipc.proxy import FullResponse


class ProxyResponse(PendingResponse):
    def __init__(self, request: ModelRequest, make_job: Callable[[ProxyListener], ProxyJob]) -> None:
        super().__init__()
        self._request = request
        self._job: ProxyJob | None = make_job(self)
        self._stream = EventStream(request.http.scope, request.send)
        self._answer: FullResponse | None = None
        self._tokens: TokenCounts | None = None  # set when it has ended well

    async def run(self, receive: Receive) -> Response | None:
        """Sends a stream itself, and returns any other answer. Raises ApiError before any of it is sent."""
        job = self._job
        assert job
        watcher = asyncio.create_task(self._watch_for_disconnect(receive))
        try:
            job.dispatcher.submit(job)
            # The headers wait as long as they can, so that a refusal by the engine keeps its status code.
            await self._wait_for_news(KEEP_ALIVE_INTERVAL)
            while not (job.is_streamed or self._is_complete or job.has_sent):
                await self._wait_for_news(KEEP_ALIVE_INTERVAL)
            headers = {} if job.rank is None else {"x-dp-rank": str(job.rank)}
            if not job.has_sent and (answer := self._answer):
                return Response(answer.body, answer.status, headers | {"content-type": answer.content_type})
            if not job.has_sent and self._error:
                raise self._error
            if job.protection:
                headers["x-dp-failover"] = job.protection
            await self._stream.open(headers)
            await self._stream_until_complete()
            await self._send_last_events()
            await self._end_stream()
            return None
        finally:
            watcher.cancel()
            self._end_jobs(Column.ENDED_ABORT)
            error = self._error
            if error and self._answer and self._answer.status < 500:
                error = ApiError(error.status, "the engine refused it")  # its message may quote the prompt
            self._request.record.note_jobs([job], self._tokens or TokenCounts(None, None, job.tokens), error)
            self._job = None  # it refers back to this object, and the cycle would hold the body

    async def _send_last_events(self) -> None:
        if self._answer:  # the engine did not stream after all
            self._send_events(b"data: %b\n\n" % self._answer.body.replace(b"\n", b" "))

    def on_events(self, data: bytes) -> None:
        if not self._error and not self._stream.write(data):  # `_send_events`, with one call less per token
            self._on_backlog()

    def on_full_response(self, response: FullResponse) -> None:
        self._answer = response

    def on_end(self, tokens: TokenCounts) -> None:
        self._tokens = tokens
        self._wakeup.set()

    def _end_jobs(self, ending: Column) -> None:
        if job := self._job:
            job.dispatcher.finish(job, ending)

    @property
    def _is_complete(self) -> bool:
        return self._error is not None or self._tokens is not None
