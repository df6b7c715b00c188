"""The drill's load: a constant number of streams whose correct responses are known."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

from fastdeploy_dp.client.drill.comparison import DrillResponse
from fastdeploy_dp.client.drill.kinds import DrillRequest, Kind
from fastdeploy_dp.client.stream_client import StreamClient
from fastdeploy_dp.client.stream_record import StreamRecord
from fastdeploy_dp.errors import OperationError

# Without this pause, a closed port would get thousands of requests a second.
_PAUSE_AFTER_FAILURE = 0.2


async def send_request(
    client: StreamClient, request: DrillRequest, into: StreamRecord | None = None
) -> DrillResponse:
    """Streams one answer. A failure is reported in the response, not raised."""
    record = await client.stream(request.path, request.body, into)
    failure = record.failure or request.defect(record)
    ids, text = tuple(record.token_ids), record.whole_output
    return DrillResponse(request, ids, text, record.longest_pause, failure, record.failover)


async def record_references(
    client: StreamClient, requests: Sequence[DrillRequest], *, concurrency: int
) -> tuple[dict[DrillRequest, DrillResponse], dict[Kind, str]]:
    """Each request's response before any fault, and why the kinds that the model cannot answer are left out.

    Raises OperationError if no kind is left.
    """
    responses = []
    for start in range(0, len(requests), concurrency):
        sending = [send_request(client, request) for request in requests[start : start + concurrency]]
        responses += await asyncio.gather(*sending)
    skipped = {response.request.kind: response.failure for response in responses if response.failure}
    references = {
        response.request: response for response in responses if response.request.kind not in skipped
    }
    if not references:
        if (cause := next(iter(skipped.values()))).startswith("HTTP 401"):
            raise OperationError("the deployment requires an API key; set FD_DP_API_KEY")
        raise OperationError(f"a request failed before any fault was injected: {cause}")
    return references, skipped


class SteadyLoad:
    """Keeps `streams` requests open inside `async with`. Leaving the block cancels those still open.

    The streams are divided evenly among the kinds of request.
    """

    def __init__(self, client: StreamClient, requests: Sequence[DrillRequest], streams: int) -> None:
        self._client = client
        self.kinds = list(dict.fromkeys(request.kind for request in requests))[:streams]
        self._requests = {kind: cycle([r for r in requests if r.kind == kind]) for kind in self.kinds}
        self._records: dict[StreamRecord, Kind] = {}  # of the open streams
        self._interrupted: set[StreamRecord] = set()
        self._streams = streams
        self._open: set[asyncio.Task[None]] = set()
        self._responses: list[DrillResponse] = []
        self._running = False

    async def __aenter__(self) -> "SteadyLoad":
        self._running = True
        for kind in islice(cycle(self.kinds), self._streams):
            self._start_stream(kind)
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

    def kinds_by_rank(self) -> dict[int, list[Kind]]:
        """The kind of each open stream that has output."""
        found = defaultdict(list)
        for record, kind in self._records.items():
            if record.rank is not None and record.arrivals:
                found[record.rank].append(kind)
        return found

    def note_fault(self, rank: int) -> None:
        self._interrupted |= {record for record in self._records if record.rank == rank and record.arrivals}

    def _start_stream(self, kind: Kind) -> None:
        task = asyncio.create_task(self._stream(next(self._requests[kind])))
        self._open.add(task)

    async def _stream(self, request: DrillRequest) -> None:
        self._records[record := StreamRecord()] = request.kind
        response = await send_request(self._client, request, record)
        del self._records[record]
        response = replace(response, was_interrupted=record in self._interrupted)
        self._responses.append(response)
        if response.failure:
            await asyncio.sleep(_PAUSE_AFTER_FAILURE)
        # Removed here and not in a done callback: a task that raised must stay in the set, so that `collect`
        # raises its error.
        self._open.discard(asyncio.current_task())
        if self._running:
            self._start_stream(request.kind)
