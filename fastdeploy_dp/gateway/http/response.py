"""The response to a request for a model, whatever the engine and the API.

A source receives the output of the request's jobs, has a writer make events of it, and passes those here.
That all happens in the dispatcher's callbacks. The request's own task only waits for the ending.
"""

import asyncio
from collections.abc import Sequence

from starlette.responses import Response

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.dispatch.dispatcher import Dispatcher
from fastdeploy_dp.gateway.dispatch.job import Job
from fastdeploy_dp.gateway.http.request import ModelRequest, TokenCounts
from fastdeploy_dp.gateway.http.sse import MAX_BACKLOG_BYTES, EventStream
from fastdeploy_dp.gateway.protocols.output import Outcome, Writer
from fastdeploy_dp.ipc.counters import Column

KEEP_ALIVE_INTERVAL = 5.0
MAX_SILENCE = 30.0  # seconds that clients and proxies can be trusted to wait for headers


class ModelResponse:
    """A stream's headers wait `header_delay` seconds for output, so an early failure has its own status."""

    def __init__(
        self,
        request: ModelRequest,
        writer: Writer,
        dispatcher: Dispatcher,
        is_streamed: bool,
        header_delay: float,
    ) -> None:
        self.jobs: Sequence[Job] = ()
        self.outcome = Outcome()
        self.is_streamed = is_streamed
        self.rank: int | None = None  # to report; by default, the first job's
        self.prerequisite: asyncio.Future[None] | None = None  # the headers and the ending wait for it
        self._request = request
        self._writer = writer
        self._dispatcher = dispatcher
        self._header_delay = header_delay
        self._stream = EventStream(request.http.scope, request.send)
        self._has_ended = False
        self._error: ApiError | None = None
        self._ending = Column.ENDED_ABORT  # how its unfinished jobs are counted
        self._wakeup = asyncio.Event()  # of the request's task

    # For the source.

    def write(self, events: bytes) -> None:
        """Never waits, so the code that receives tokens can call it."""
        if not self._error and not self._stream.write(events):
            self._wakeup.set()
            if self._stream.is_open and len(self._stream.backlog) > MAX_BACKLOG_BYTES:
                self.fail(ApiError(408, "the client read this stream too slowly"), Column.ENDED_ABORT)

    def complete(self) -> None:
        self._has_ended = True
        self._wakeup.set()

    def fail(self, error: ApiError, ending: Column = Column.ENDED_ERROR) -> None:
        if not self._has_ended:
            self._error, self._ending = error, ending
            self.complete()
            # Later, because the dispatcher may be in the middle of delivering to one of the jobs.
            asyncio.get_running_loop().call_soon(self._end_jobs)

    # The request's task.

    async def run(self, jobs: Sequence[Job], *, outlives_client: bool = False) -> Response | None:
        """Sends a stream itself, and returns any other answer. Raises ApiError before any of it is sent."""
        self.jobs, jobs[-1].body_bytes = jobs, len(self._request.body)
        watcher = None if outlives_client else asyncio.create_task(self._watch_for_disconnect())
        try:
            if self.is_streamed:
                self._stream.write(self._writer.begin(self.outcome.prompt_tokens))
                self._stream.was_written = False
            for job in jobs:
                self._dispatcher.scheduler.submit(job)
            await self._wait_for_output()
            if self._error and not self._stream.was_written:
                raise self._error
            if self.is_streamed or self._stream.was_written:
                await self._send_stream()
                return None
            return await self._writer.whole_response(self.outcome, self._headers())
        finally:
            if watcher:
                watcher.cancel()
            self._end_jobs()
            self._request.record.note_jobs(jobs, self._token_counts(), self._error and self._error.for_log())
            # Jobs refer back to this object, and the cycle would hold the prompt until a full collection.
            self.jobs = ()

    async def _watch_for_disconnect(self) -> None:
        while (await self._request.http.receive())["type"] != "http.disconnect":
            pass
        self.fail(ApiError(499, "the client left"), Column.ENDED_ABORT)

    async def _wait_for_output(self) -> None:
        """An engine may also stream what was not asked for as a stream, such as a transcription."""
        delay, queue_timeout = self._header_delay, self._dispatcher.cfg.queue_timeout
        if queue_timeout <= MAX_SILENCE and self.jobs[0].link is None:
            delay += queue_timeout  # so that it can still get status 429
        self._timer = asyncio.get_running_loop().call_later(delay, self._stop_waiting, delay)
        try:
            await self._next_news()
            while not (self.is_streamed or self._has_ended or self._stream.was_written):
                await self._next_news()
        finally:
            self._timer.cancel()
        if self.prerequisite:
            await self.prerequisite

    def _stop_waiting(self, waited: float) -> None:
        """Not in a pause, if we can help it: until that ends, we cannot name the weights in the headers."""
        backend = self._dispatcher.backends.get(self.jobs[0].version)
        if backend and backend.pool.is_held(self.jobs[0]) and self.is_streamed and waited < MAX_SILENCE:
            self._timer = asyncio.get_running_loop().call_later(1, self._stop_waiting, waited + 1)
        else:
            self._wakeup.set()

    async def _next_news(self) -> None:
        await self._wakeup.wait()
        self._wakeup.clear()

    async def _send_stream(self) -> None:
        protection = self.jobs[0].protection
        await self._stream.open(self._headers() | ({"x-dp-failover": protection} if protection else {}))
        self._keep_alive()
        try:
            while not self._has_ended:
                await self._stream.flush()
                await self._next_news()
        finally:
            self._timer.cancel()
        if self.prerequisite:
            await self.prerequisite
        error = self._error
        self._stream.write(
            self._writer.error_events(error) if error else await self._writer.end(self.outcome)
        )
        await self._stream.flush()
        # After an error the response is left unfinished, so the server cuts the connection. Some clients
        # skip error events, and would take a clean end for a complete answer. A browser may drop the error
        # event when the connection is cut, so a client can ask for a clean end.
        if not error or self._stream.wants_clean_end:
            await self._stream.close()

    def _keep_alive(self) -> None:
        if not (self._stream.was_written or self._has_ended):
            self.write(self._writer.keep_alive())
        self._stream.was_written = False
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_INTERVAL / 2, self._keep_alive)

    def _end_jobs(self) -> None:
        for job in self.jobs:
            self._dispatcher.finish(job, self._ending)

    def _headers(self) -> dict[str, str]:
        if self.jobs[0].generates:
            weights = self._dispatcher.commit_weights(self.jobs[0])
            self._request.record.weights = weights.name if weights else None
        rank = self.jobs[0].rank if self.rank is None else self.rank
        return {} if rank is None else {"x-dp-rank": str(rank)}

    def _token_counts(self) -> TokenCounts:
        """An external engine counts the prompt only at the end."""
        outcome = self.outcome
        if outcome.prompt_tokens or not self._error:
            return TokenCounts(outcome.prompt_tokens, outcome.cached_tokens, outcome.output_tokens)
        return TokenCounts(None, None, sum(job.output_tokens for job in self.jobs))
