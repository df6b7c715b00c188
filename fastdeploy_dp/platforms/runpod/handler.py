"""The handler that RunPod's SDK calls for each job. It forwards the job to the deployment over HTTP."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from itertools import cycle
from typing import Any

import aiohttp
import msgspec

from fastdeploy_dp.ipc.sse import EventTooLarge, SseParser
from fastdeploy_dp.platforms.runpod.chunks import ParsedEvent, as_chunks, as_text, read_event
from fastdeploy_dp.platforms.runpod.job_input import JobError, JobRequest, read_input
from fastdeploy_dp.platforms.runpod.settings import RunPodOptions

ATTEMPTS = 3
CONNECT_TIMEOUT = 60.0
# RunPod reportedly accepts 1 MB per output. With this much buffered, we stop reading until it is posted.
MAX_BATCH_CHARACTERS = 200_000


class _ResponseBuffer:
    """The part of one job's response that has arrived but has not been passed to the SDK yet."""

    def __init__(self) -> None:
        self.body: object = None  # the response, if it is not a stream
        self.changed = asyncio.Event()
        self._events: list[ParsedEvent] = []
        self._size = 0
        self._taken = asyncio.Event()

    async def add(self, event: ParsedEvent) -> None:
        if self._events and self._size + len(event.text) > MAX_BATCH_CHARACTERS:
            self._taken.clear()
            await self._taken.wait()
        self._events.append(event)
        self._size += len(event.text)
        self.changed.set()

    def take(self) -> list[ParsedEvent]:
        events, self._events, self._size = self._events, [], 0
        self.changed.clear()
        self._taken.set()
        return events


class JobHandler:
    """Use it with `async with`. The SDK calls `outputs` if streaming is on, and `output` if not."""

    def __init__(self, urls: Sequence[str], model: str, api_key: str | None, options: RunPodOptions) -> None:
        self._urls = cycle(urls)
        self._model = model
        self._options = options
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            # No read timeout: the deployment itself detects a rank that is stuck or dead.
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        )

    async def __aenter__(self) -> "JobHandler":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def output(self, job: dict[str, Any]) -> object:
        """The job's only output. Use this only with streaming off."""
        (only,) = [output async for output in self.outputs(job)]
        return only

    async def outputs(self, job: dict[str, Any]) -> AsyncIterator[object]:
        """Yields the complete response, or the pieces of a stream. An error is always the last output."""
        try:
            request = read_input(job.get("input"), self._model, streaming=self._options.streaming)
        except JobError as error:
            yield error.output()
            return
        buffer = _ResponseBuffer()
        fetching = asyncio.create_task(self._fetch_with_timeout(request, buffer))
        fetching.add_done_callback(lambda _: buffer.changed.set())
        # If the job is cancelled while the SDK posts an output, this generator stays suspended and is never
        # closed. So cancel the request when the job's task ends.
        if job_task := asyncio.current_task():
            job_task.add_done_callback(lambda _: fetching.cancel())
        while True:
            finished = fetching.done()
            if events := buffer.take():
                for output in [as_text(events)] if request.raw_events else as_chunks(events):
                    yield output
            elif finished:
                break
            else:
                await buffer.changed.wait()
        if failure := fetching.result():
            yield failure.output()
        elif buffer.body is not None:
            yield buffer.body

    async def _fetch_with_timeout(self, request: JobRequest, buffer: _ResponseBuffer) -> JobError | None:
        timeout = self._options.request_timeout
        try:
            await asyncio.wait_for(self._fetch(request, buffer), timeout)
        except JobError as error:
            return error
        except aiohttp.ClientError as error:
            return JobError(502, f"the connection to the deployment failed ({type(error).__name__}); retry")
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            return JobError(502, f"the engine's answer is not JSON: {error}")
        except EventTooLarge as error:
            return JobError(502, f"the engine's stream cannot be read: {error}")
        except asyncio.TimeoutError:
            return JobError(
                504, f"the job took over {timeout:g} s; lower max_tokens, or raise --request-timeout"
            )
        return None

    async def _fetch(self, request: JobRequest, buffer: _ResponseBuffer) -> None:
        async with await self._send(request) as response:
            if response.status != 200:
                raise _error(response.status, await response.text(errors="replace"))
            if response.content_type == "text/event-stream":
                await _read_events(response, buffer)
            else:
                buffer.body = msgspec.json.decode(await response.read())

    async def _send(self, request: JobRequest, attempts: int = ATTEMPTS) -> aiohttp.ClientResponse:
        method, url = "GET" if request.body is None else "POST", next(self._urls) + request.route
        try:
            return await self._session.request(method, url, json=request.body, allow_redirects=False)
        except aiohttp.ClientConnectionError:
            # An API server died before it answered. Its replacement inherits the listening socket, so a retry
            # waits there until it is up.
            if attempts == 1:
                raise
            return await self._send(request, attempts - 1)


async def _read_events(response: aiohttp.ClientResponse, buffer: _ResponseBuffer) -> None:
    """Needs no check for [DONE], because the deployment cuts the connection of an incomplete stream."""
    parser = SseParser()
    async for piece in response.content.iter_any():
        for event in filter(None, map(read_event, parser.feed(piece))):
            if event.chunk and event.chunk.get("error"):
                raise _error(502, json.dumps(event.chunk))
            await buffer.add(event)


def _error(status: int, body: str) -> JobError:
    try:
        fields = json.loads(body)["error"]
        return JobError(status, fields["message"], fields)
    except (ValueError, LookupError, TypeError):
        return JobError(status, body[:2000])
