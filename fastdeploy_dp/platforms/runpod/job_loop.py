"""Runs the SDK's job loop, but with our own shutdown.

The SDK's shutdown has no deadline, waits up to 90 s for idle polls, drops a job that the last poll returns,
and stops listening for cancellations.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import ClientError
from runpod.http_client import AsyncClientSession
from runpod.serverless.modules.rp_scale import JobScaler

LAST_POLL_TIMEOUT = 2.0
RETRY_INTERVAL = 1.0


class JobLoop:
    def __init__(self, handler: Callable[..., object], capacity: int) -> None:
        # Keep the capacity constant: after a change, the SDK takes no job until all running ones end.
        config = {"handler": handler, "concurrency_modifier": lambda _: capacity}
        self._sdk = JobScaler({**config, "return_aggregate_stream": True})
        self._sdk_poll, self._sdk.jobs_fetcher = self._sdk.jobs_fetcher, self._poll
        self._taking = True
        self._last_poll_over = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncClientSession() as session:
            parts = self._sdk.get_jobs, self._sdk.run_jobs, self._sdk.monitor_stop_signals
            self._tasks = [asyncio.create_task(part(session)) for part in parts]
            try:
                yield
            finally:
                tasks = [*self._tasks, *self._sdk.jobs_tasks.values()]
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=LAST_POLL_TIMEOUT)

    async def finish(self, *, take_last: bool) -> None:
        """Stops polling for jobs, and returns when every accepted job has posted its result.

        With `take_last`, a poll in progress gets a moment to complete, because it may already carry a job.
        """
        self._taking = False
        last_poll = asyncio.create_task(self._last_poll_over.wait())
        await asyncio.wait([last_poll], timeout=LAST_POLL_TIMEOUT * take_last)
        last_poll.cancel()
        self._tasks[0].cancel()
        await self._sdk.jobs_queue.join()

    async def _poll(self, session: object, count: int) -> Any:
        if not self._taking:
            self._last_poll_over.set()
            await asyncio.Event().wait()  # block until `finish` cancels the polling task
        try:
            return await self._sdk_poll(session, count)
        except ClientError:
            await asyncio.sleep(RETRY_INTERVAL)  # the SDK would try again at once, and flood the log
            raise
