"""Answers jobs by asking the deployment."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from itertools import cycle
from typing import Any

import aiohttp
import msgspec

from fastdeploy_dp.ipc.sse import EventTooLarge, SseParser
from fastdeploy_dp.platforms.runpod.chunks import Event, as_chunks, as_text, read_event
from fastdeploy_dp.platforms.runpod.job_input import Call, JobError, read_input
from fastdeploy_dp.platforms.runpod.settings import WorkerOptions

ATTEMPTS = 3
CONNECT_TIMEOUT = 60.0
# RunPod is said to take 1 MB per output. Past this much, reading waits for the last output to be posted.
MAX_BATCH_CHARACTERS = 200_000


class _Answer:
    """What has arrived for one job and has not been passed on."""

    def __init__(self) -> None:
        self.whole: object = None
        self.news = asyncio.Event()
        self._events: list[Event] = []
        self._size = 0
        self._taken = asyncio.Event()

    async def add(self, event: Event) -> None:
        if self._events and self._size + len(event.text) > MAX_BATCH_CHARACTERS:
            self._taken.clear()
            await self._taken.wait()
        self._events.append(event)
        self._size += len(event.text)
        self.news.set()

    def take(self) -> list[Event]:
        events, self._events, self._size = self._events, [], 0
        self.news.clear()
        self._taken.set()
        return events


class Handler:
    """Use with `async with`. The SDK calls `outputs` or `output`."""

    def __init__(self, urls: Sequence[str], model: str, api_key: str | None, options: WorkerOptions) -> None:
        self._urls = cycle(urls)
        self._model = model
        self._options = options
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            # The deployment has deadlines for a rank that is stuck or gone.
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        )

    async def __aenter__(self) -> "Handler":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def output(self, job: dict[str, Any]) -> object:
        """With streaming off there is exactly one."""
        (only,) = [output async for output in self.outputs(job)]
        return only

    async def outputs(self, job: dict[str, Any]) -> AsyncIterator[object]:
        """A whole response, or the pieces of a stream. A failure is the last output."""
        try:
            call = read_input(job.get("input"), self._model, streaming=self._options.streaming)
        except JobError as error:
            yield error.output()
            return
        answer = _Answer()
        asking = asyncio.create_task(self._ask_in_time(call, answer))
        asking.add_done_callback(lambda _: answer.news.set())
        # A job that is cancelled while the SDK posts an output leaves this generator suspended, not closed.
        if job_task := asyncio.current_task():
            job_task.add_done_callback(lambda _: asking.cancel())
        while True:
            over = asking.done()
            if events := answer.take():
                for output in [as_text(events)] if call.raw_events else as_chunks(events):
                    yield output
            elif over:
                break
            else:
                await answer.news.wait()
        if failure := asking.result():
            yield failure.output()
        elif answer.whole is not None:
            yield answer.whole

    async def _ask_in_time(self, call: Call, answer: _Answer) -> JobError | None:
        timeout = self._options.request_timeout
        try:
            await asyncio.wait_for(self._ask(call, answer), timeout)
        except JobError as error:
            return error
        except aiohttp.ClientError as error:
            return JobError(502, f"the connection to the deployment failed ({type(error).__name__}); retry")
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            return JobError(502, f"the engine's answer is not JSON: {error}")
        except EventTooLarge as error:
            return JobError(502, f"the engine's stream cannot be read: {error}")
        except asyncio.TimeoutError:
            return JobError(504, f"the job took over {timeout:g} s; ask for less, or raise --request-timeout")
        return None

    async def _ask(self, call: Call, answer: _Answer) -> None:
        async with await self._send(call) as response:
            if response.status != 200:
                raise _error(response.status, await response.text(errors="replace"))
            if response.content_type == "text/event-stream":
                await _read_events(response, answer)
            else:
                answer.whole = msgspec.json.decode(await response.read())

    async def _send(self, call: Call, attempts: int = ATTEMPTS) -> aiohttp.ClientResponse:
        method, url = "GET" if call.body is None else "POST", next(self._urls) + call.route
        try:
            return await self._session.request(method, url, json=call.body, allow_redirects=False)
        except aiohttp.ClientConnectionError:
            # An API server died before it answered. The next finds us waiting at the same socket.
            if attempts == 1:
                raise
            return await self._send(call, attempts - 1)


async def _read_events(response: aiohttp.ClientResponse, answer: _Answer) -> None:
    """The deployment ends a stream cleanly only if it is whole."""
    parser = SseParser()
    async for piece in response.content.iter_any():
        for event in filter(None, map(read_event, parser.feed(piece))):
            if event.chunk and event.chunk.get("error"):
                raise _error(502, json.dumps(event.chunk))
            await answer.add(event)


def _error(status: int, body: str) -> JobError:
    try:
        fields = json.loads(body)["error"]
        return JobError(status, fields["message"], fields)
    except (ValueError, LookupError, TypeError):
        return JobError(status, body[:2000])
