"""The drill's load: a constant number of streams whose correct responses are known."""

import asyncio
from collections.abc import Iterator, Sequence
from itertools import cycle

from fastdeploy_dp.client.drill.comparison import DrillRequest, DrillResponse
from fastdeploy_dp.client.stream_client import StreamClient
from fastdeploy_dp.errors import OperationError

# Without this pause, a closed port would get thousands of requests a second.
_PAUSE_AFTER_FAILURE = 0.2
_PROMPTS = (
    "The lighthouse keeper wrote:",
    "To bake bread, first",
    "Rivers bend because",
    "Grüße aus 東京! Today",
)


def make_requests(max_tokens: int) -> list[DrillRequest]:
    """Greedy and seeded requests. Their lengths differ, so that the streams do not all end at once."""
    kinds = [(prompt, seed) for number, prompt in enumerate(_PROMPTS, 1) for seed in (None, number)]
    return [
        DrillRequest(prompt, max_tokens - number * max_tokens // (2 * len(kinds)), seed)
        for number, (prompt, seed) in enumerate(kinds)
    ]


async def send_request(client: StreamClient, request: DrillRequest) -> DrillResponse:
    """Streams one completion. A failure is reported in the response, not raised."""
    sampling = {"temperature": 0} if request.seed is None else {"temperature": 1, "seed": request.seed}
    body = {"prompt": request.prompt, "max_tokens": request.max_tokens, **sampling}
    record = await client.stream("/v1/completions", {**body, "ignore_eos": True, "return_token_ids": True})
    failure = record.failure
    if not failure and (record.usage is None or record.usage.completion_tokens != len(record.token_ids)):
        failure = "usage does not count the tokens that arrived"
    return DrillResponse(request, tuple(record.token_ids), record.text, record.longest_pause, failure)


async def record_references(
    client: StreamClient, requests: Sequence[DrillRequest], *, concurrency: int
) -> dict[DrillRequest, DrillResponse]:
    """Records each request's response before any fault. Raises OperationError if a request fails."""
    references = {}
    for start in range(0, len(requests), concurrency):
        sending = [send_request(client, request) for request in requests[start : start + concurrency]]
        for response in await asyncio.gather(*sending):
            if response.failure and response.failure.startswith("HTTP 401"):
                raise OperationError("the deployment requires an API key; set FD_DP_API_KEY")
            if response.failure or len(response.token_ids) != response.request.max_tokens:
                cause = response.failure or "it had the wrong number of tokens"
                raise OperationError(f"a request failed before any fault was injected: {cause}")
            references[response.request] = response
    return references


class SteadyLoad:
    """Keeps `streams` requests open inside `async with`. Leaving the block cancels those still open."""

    def __init__(self, client: StreamClient, requests: Sequence[DrillRequest], streams: int) -> None:
        self._client = client
        self._requests: Iterator[DrillRequest] = cycle(requests)
        self._streams = streams
        self._open: set[asyncio.Task[None]] = set()
        self._responses: list[DrillResponse] = []
        self._running = False

    async def __aenter__(self) -> "SteadyLoad":
        self._running = True
        for _ in range(self._streams):
            self._start_stream()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._running = False
        for task in self._open:
            task.cancel()
        await asyncio.gather(*self._open, return_exceptions=True)

    async def collect(self) -> list[DrillResponse]:
        """Waits for the streams that are open now, and returns all responses since the previous call."""
        await asyncio.gather(*self._open)
        responses, self._responses = self._responses, []
        return responses

    async def finish(self) -> list[DrillResponse]:
        """Like `collect`, but starts no new streams."""
        self._running = False
        return await self.collect()

    def _start_stream(self) -> None:
        task = asyncio.create_task(self._stream(next(self._requests)))
        self._open.add(task)

    async def _stream(self, request: DrillRequest) -> None:
        response = await send_request(self._client, request)
        self._responses.append(response)
        if response.failure:
            await asyncio.sleep(_PAUSE_AFTER_FAILURE)
        # Removed here and not in a done callback: a task that raised must stay in the set, so that `collect`
        # raises its error.
        self._open.discard(asyncio.current_task())
        if self._running:
            self._start_stream()
