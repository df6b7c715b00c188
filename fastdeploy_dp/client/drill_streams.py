"""The streams of a drill: their kinds, a steady load of them, and their comparison with references.

An external engine resumes each kind in another way. A reference is a response recorded without faults.
"""

import asyncio
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Literal

from fastdeploy_dp.checkpoint.answer_formats import TAGS
from fastdeploy_dp.client.streams import StreamClient, StreamRecord
from fastdeploy_dp.errors import OperationError
from fastdeploy_dp.ipc.openai_wire import CHAT, COMPLETIONS

Kind = Literal["text", "reasoning", "tools", "schema"]
# A model may reason for long before it calls a tool or writes JSON.
CHAT_TOKENS_FACTOR = 8
# A shorter run of equal tokens could be a coincidence.
_MIN_MATCHING_TOKENS = 4
_MAX_REPORTED_FAILURES = 5
# Without this pause, a closed port would get thousands of requests a second.
_PAUSE_AFTER_FAILURE = 0.2
_REFUSALS = (400, 404, 422, 501)  # the statuses with which a server says that it does not offer something

_PROMPTS = (
    "The lighthouse keeper wrote:",
    "To bake bread, first",
    "Rivers bend because",
    "Grüße aus 東京! Today",
)
_QUESTIONS: dict[Kind, str] = {
    "reasoning": "Tell me about Paris.",
    "tools": "Weather in Lima and Rome?",
    "schema": "Describe Oslo as JSON.",
}


def _object_schema(**properties: object) -> dict[str, object]:
    required = list(properties)
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


_TEXT = {"type": "string"}
_WEATHER = _object_schema(city=_TEXT, unit={"type": "string", "enum": ["celsius", "fahrenheit"]})
_CITY = _object_schema(city=_TEXT, summary=_TEXT, stars={"type": "integer"})
_FIELDS: dict[Kind, dict[str, object]] = {
    "reasoning": {},
    "tools": {"tools": [{"type": "function", "function": {"name": "get_weather", "parameters": _WEATHER}}]},
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": _CITY}}},
}


@dataclass(frozen=True)
class DrillRequest:
    """A request whose response is reproducible: greedy if `seed` is None, else sampled with that seed."""

    prompt: str
    max_tokens: int
    seed: int | None = None
    kind: Kind = "text"

    @property
    def path(self) -> str:
        return COMPLETIONS if self.kind == "text" else CHAT

    @property
    def body(self) -> dict[str, object]:
        sampling = {"temperature": 0} if self.seed is None else {"temperature": 1, "seed": self.seed}
        body: dict[str, object] = {"max_tokens": self.max_tokens, **sampling}
        if self.kind == "text":
            return body | {"prompt": self.prompt, "ignore_eos": True, "return_token_ids": True}
        return body | {"messages": [{"role": "user", "content": self.prompt}], **_FIELDS[self.kind]}

    def missing_part(self, record: StreamRecord) -> str | None:
        """What a complete stream lacks to be of this kind, as when the model cannot call tools."""
        # Reasoning that the server leaves in the text must survive a move too.
        if self.kind == "reasoning" and not record.reasoning and not any(tag in record.text for tag in TAGS):
            return "the answer had no reasoning"
        return "the answer had no tool call" if self.kind == "tools" and not record.calls else None

    def defect(self, record: StreamRecord) -> str | None:
        """What is wrong with a complete stream. None if nothing is."""
        match self.kind:
            case "text" if record.token_ids and record.token_ids_differ_from_usage:
                return "usage does not count the tokens that arrived"
            case _ if record.finish_reason == "length":  # JSON may be cut off at max_tokens
                return None
            case "tools" if not all(_is_json(call.arguments) for call in record.calls.values()):
                return "a tool call's arguments were not complete JSON"
            case "schema" if not _is_json(record.text):
                return "the answer was not complete JSON"
        return None


def make_requests(max_tokens: int) -> list[DrillRequest]:
    """Greedy and seeded requests for text. Their lengths differ, so that they do not all end at once."""
    kinds = [(prompt, seed) for number, prompt in enumerate(_PROMPTS, 1) for seed in (None, number)]
    return [
        DrillRequest(prompt, max_tokens - number * max_tokens // (2 * len(kinds)), seed)
        for number, (prompt, seed) in enumerate(kinds)
    ]


def make_chat_requests(max_tokens: int) -> list[DrillRequest]:
    """One of each other kind. Not every model can answer them."""
    return [DrillRequest(question, max_tokens, None, kind) for kind, question in _QUESTIONS.items()]


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


@dataclass(frozen=True)
class DrillResponse:
    request: DrillRequest
    token_ids: tuple[int, ...]
    text: str
    longest_pause: float  # in seconds, including the wait for the first token
    failure: str | None = None
    failover: str | None = None  # the header x-dp-failover
    was_interrupted: bool = False  # its rank was killed or frozen after its first output
    is_unsupported: bool = False  # it failed because the server or the model does not offer its kind


@dataclass(frozen=True)
class ClientImpact:
    """What clients saw of one or more faults. The field names are keys of `drill --json`."""

    requests: int
    failed: int
    tokens_lost: int
    tokens_repeated: int
    changed_texts: int
    longest_pause: float
    failures: tuple[str, ...]  # the first few distinct causes


def token_shift(expected: Sequence[object], received: Sequence[object], *, same_length: bool = True) -> int:
    """The number of tokens that were repeated (positive) or lost (negative).

    Comparing lengths is not enough, because a stream that lost or repeated tokens may still stop at its token
    limit. So we find the first difference, and look for a shift that makes the rest match again. If there is
    none, the result is the difference in length. Without `same_length` it is 0, since a text that differs
    may end anywhere.
    """
    start = next((i for i, (a, b) in enumerate(zip(expected, received, strict=False)) if a != b), None)
    if start is not None:
        for shift in range(1, len(expected)):
            if _start_alike(expected[start + shift :], received[start:]):
                return -shift
            if shift <= start and _start_alike(expected[start - shift :], received[start:]):
                return shift
        if not same_length:
            return 0
    return len(received) - len(expected)


def _start_alike(one: Sequence[object], other: Sequence[object]) -> bool:
    length = min(len(one), len(other))
    return length >= _MIN_MATCHING_TOKENS and tuple(one[:length]) == tuple(other[:length])


def _shift(reference: DrillResponse, response: DrillResponse) -> int:
    """Counts words instead of tokens if the stream has no token ids."""
    if reference.token_ids:
        return token_shift(reference.token_ids, response.token_ids)
    return token_shift(reference.text.split(), response.text.split(), same_length=False)


def compare_responses(
    references: Mapping[DrillRequest, DrillResponse],
    responses: Iterable[DrillResponse],
    *,
    keeps_seeds: bool = True,
) -> ClientImpact:
    """Without `keeps_seeds`, a seeded stream may go on differently, so its text is not compared."""
    pairs = [(references[response.request], response) for response in responses]
    shifts = [_shift(reference, response) for reference, response in pairs]
    failures = [response.failure for _, response in pairs if response.failure]
    return ClientImpact(
        requests=len(pairs),
        failed=len(failures),
        tokens_lost=-sum(count for count in shifts if count < 0),
        tokens_repeated=sum(count for count in shifts if count > 0),
        changed_texts=sum(
            (reference.token_ids, reference.text) != (response.token_ids, response.text)
            for reference, response in pairs
            if not response.failure and (keeps_seeds or response.request.seed is None)
        ),
        longest_pause=max((response.longest_pause for _, response in pairs), default=0.0),
        failures=tuple(dict.fromkeys(failures))[:_MAX_REPORTED_FAILURES],
    )


async def send_request(
    client: StreamClient, request: DrillRequest, into: StreamRecord | None = None
) -> DrillResponse:
    """Streams one answer. A failure is reported in the response, not raised."""
    record = await client.stream(request.path, request.body, into)
    missing = None if record.failure else request.missing_part(record)
    return DrillResponse(
        request,
        tuple(record.token_ids),
        record.whole_output,
        record.longest_pause,
        failure=record.failure or missing or request.defect(record),
        failover=record.failover,
        is_unsupported=bool(missing) or record.status in _REFUSALS,
    )


async def record_references(
    client: StreamClient, requests: Sequence[DrillRequest], *, concurrency: int
) -> tuple[dict[DrillRequest, DrillResponse], dict[Kind, str]]:
    """Each request's response before any fault, and why the kinds that are not offered at all are left out.

    Raises OperationError if a request fails in any other way, or if no kind is left.
    """
    responses = []
    for start in range(0, len(requests), concurrency):
        sending = [send_request(client, request) for request in requests[start : start + concurrency]]
        responses += await asyncio.gather(*sending)
    offered = {each.request.kind for each in responses if not each.is_unsupported}
    skipped: dict[Kind, str] = {}
    for response in responses:
        kind, cause = response.request.kind, response.failure
        if cause and offered and kind not in offered:
            skipped[kind] = cause
        elif cause and cause.startswith("HTTP 401"):
            raise OperationError("the deployment requires an API key; set FD_DP_API_KEY")
        elif cause:
            raise OperationError(f"a {kind} request failed before any fault was injected: {cause}")
    return {each.request: each for each in responses if not each.failure}, skipped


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
