"""One request for an external engine, from its dispatch to its one ending."""

import asyncio
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fastdeploy_dp.gateway.dispatcher import Dispatcher
from fastdeploy_dp.gateway.relay.job import RelayJob, RelayOwner
from fastdeploy_dp.gateway.reply import KEEP_ALIVE_INTERVAL, Reply
from fastdeploy_dp.gateway.sse import EventStream
from fastdeploy_dp.ipc.counters import Column
from fastdeploy_dp.ipc.proxy import FullResponse


class RelayExchange(Reply):
    def __init__(
        self, dispatcher: Dispatcher, make_job: Callable[[RelayOwner], RelayJob], scope: Scope, send: Send
    ) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._jobs = [make_job(self)]
        self._stream = EventStream(scope, send)
        self._answer: FullResponse | None = None
        self._summary: str | None = None

    async def run(self, scope: Scope, receive: Receive, *, streamed: bool) -> Response | None:
        """Sends a stream itself, and returns any other answer. Raises ApiError before any of it is sent."""
        (job,) = self._jobs
        leaving = asyncio.create_task(self._notice_leaving(receive))
        try:
            self._dispatcher.submit(job)
            # The headers wait as long as they can, so that the engine's refusal keeps its status.
            await self._next_event(KEEP_ALIVE_INTERVAL)
            while not (streamed or self._over or job.has_sent):
                await self._next_event(KEEP_ALIVE_INTERVAL)
            headers = {} if job.rank is None else {"x-dp-rank": str(job.rank)}
            if not job.has_sent and (answer := self._answer):
                return Response(answer.body, answer.status, headers | {"content-type": answer.content_type})
            if not job.has_sent and self._error:
                raise self._error
            await self._stream.open(headers)
            await self._keep_stream_open()
            if self._answer:  # the engine did not stream after all
                self._send_events(b"data: %b\n\n" % self._answer.body.replace(b"\n", b" "))
            await self._end_stream()
            return None
        finally:
            leaving.cancel()
            self._end_jobs(Column.ENDED_ABORT)
            outcome = f"error={str(self._error)!r}" if self._error else self._summary
            scope["state"]["summary"] = f" rank={job.rank} {outcome}"
            self._jobs.clear()  # the job refers back to this object, and holds the body

    def on_part(self, data: bytes) -> None:
        self._send_events(data)

    def on_whole(self, answer: FullResponse) -> None:
        self._answer = answer

    def on_end(self, summary: str) -> None:
        self._summary = summary
        self._attention.set()

    def _end_jobs(self, ending: Column) -> None:
        for job in self._jobs:
            self._dispatcher.end(job, ending)

    @property
    def _over(self) -> bool:
        return self._error is not None or self._summary is not None
