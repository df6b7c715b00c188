"""The handler that RunPod's SDK calls: it turns a job into a request, and the response into outputs."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import aiohttp
import msgspec

from fastdeploy_dp.client.api import ApiClient, ConnectionFailure
from fastdeploy_dp.ipc.openai_wire import DECODE_ERRORS, DONE, read_error, with_version
from fastdeploy_dp.ipc.sse import EVENT_END, EventTooLarge, SseParser, event_data

ATTEMPTS = 3
# RunPod reportedly accepts 1 MB per output, and JSON escapes can make a text three times as long.
MAX_OUTPUT_BYTES = 200_000
# A job may only pick one of these routes. If it could supply part of a URL, it could have our API key sent
# elsewhere.
_GET_ROUTES = ("/v1/models", "/health")
_POST_ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/embeddings",
    "/v1/rerank",
    "/v2/rerank",
    "/rerank",
    "/v1/score",
    "/score",
    "/classify",
    "/pooling",
    "/tokenize",
    "/detokenize",
)
_ENVELOPE = ("openai_route", "openai_input")
_SHORTHANDS = {"messages": "/v1/chat/completions", "prompt": "/v1/completions"}
_SHAPES = 'send {"openai_route", "openai_input"}, {"messages", ...} or {"prompt", ...}'


class JobError(Exception):
    """A job's failure, with the fields of an OpenAI error and the HTTP status."""

    def __init__(self, status: int, message: str, fields: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.fields = {"type": kind, **(fields or {}), "message": message, "status": status}

    def output(self) -> dict[str, str]:
        """The output that makes the SDK fail the job. The value is a string, or the SDK would repr() it."""
        return {"error": json.dumps(self.fields)}


@dataclass(frozen=True)
class JobRequest:
    route: str
    body: dict[str, Any] | None  # None for GET
    raw_events: bool  # whether to output a stream as SSE text, instead of as JSON chunks


def read_input(given: object, model: str, *, streaming: bool) -> JobRequest:
    """`model` is the default model name. Raises JobError for an invalid input."""
    if not isinstance(given, dict):
        raise _bad_field("input", f"must be an object; {_SHAPES}")
    named = given.get("openai_route")
    route = with_version(named) if isinstance(named, str) else named
    if route in _GET_ROUTES:
        return JobRequest(route, None, raw_events=True)
    if route is not None and route not in _POST_ROUTES:
        offered = ", ".join((*_POST_ROUTES, *_GET_ROUTES))
        raise _bad_field("openai_route", f"{named!r:.200} is not offered; use one of {offered}")
    body = _body(given)
    if route is None:
        route = _route_for(body)
    elif not body:
        raise _bad_field("openai_input", f"{route} needs the request's body here, as an object")
    body = {**body, "model": body.get("model") or model}
    if not streaming:
        body = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
    return JobRequest(route, body, raw_events=named is not None)


def _body(given: dict[str, Any]) -> dict[str, Any]:
    """The input's `openai_input`, or else its other fields."""
    if (body := given.get("openai_input")) not in (None, {}):
        if not isinstance(body, dict):
            raise _bad_field("openai_input", "must be the request's body, as an object")
        return body
    body = {name: value for name, value in given.items() if value is not None and name not in _ENVELOPE}
    # RunPod's own vLLM worker takes sampling parameters nested like this.
    if not isinstance(nested := body.pop("sampling_params", {}), dict):
        raise _bad_field("sampling_params", "must be an object")
    return {**nested, **body}


def _route_for(body: dict[str, Any]) -> str:
    for field, route in _SHORTHANDS.items():
        if body.get(field) is not None:
            return route
    raise _bad_field("input", f"has no openai_route, messages or prompt; {_SHAPES}")


def _bad_field(field: str, problem: str) -> JobError:
    return JobError(400, f"{field}: {problem}", {"param": field})


Chunk = dict[str, Any]


class ParsedEvent(NamedTuple):
    text: str  # the event as it is sent on, including the blank line that ends it
    chunk: Chunk | None  # its decoded data; None for [DONE]


def read_event(event: bytes) -> ParsedEvent | None:
    """Returns None for an event without data. Raises msgspec.DecodeError or UnicodeDecodeError."""
    if not (data := event_data(event).strip()):
        return None
    chunk = None if data == DONE else msgspec.json.decode(data, type=dict)
    without_comments = b"\n".join(line for line in event.split(b"\n") if not line.startswith(b":"))
    return ParsedEvent((without_comments + EVENT_END).decode(), chunk)


def as_text(events: Iterable[ParsedEvent]) -> str:
    return "".join(event.text for event in events)


def as_chunks(events: Iterable[ParsedEvent]) -> list[Chunk]:
    """Merges consecutive chunks that differ only in their text and token ids, since each output is a POST."""
    chunks: list[Chunk] = []
    for chunk in filter(None, (event.chunk for event in events)):
        if (
            chunks
            and (envelope := _without_text(chunk)) is not None
            and envelope == _without_text(chunks[-1])
        ):
            _extend(chunks[-1]["choices"][0], chunk["choices"][0])
        else:
            chunks.append(chunk)
    return chunks


def _without_text(chunk: Chunk) -> Chunk | None:
    """The fields that must be equal for two chunks to merge, or None if this chunk cannot be merged.

    A chunk cannot be merged if it has tool calls, logprobs, a finish reason or several choices.
    """
    match chunk.get("choices"):
        case [{"text": str(), **rest}]:
            pass
        case [{"delta": {"content": str(), **more}, **rest}] if not any(more.values()):
            pass
        case _:
            return None
    if rest.get("logprobs") or rest.get("finish_reason"):
        return None
    return {**chunk, "choices": {**rest, "token_ids": isinstance(rest.get("token_ids"), list)}}


def _extend(choice: Chunk, following: Chunk) -> None:
    if "text" in choice:
        choice["text"] += following["text"]
    else:
        choice["delta"]["content"] += following["delta"]["content"]
    if following.get("token_ids"):
        choice["token_ids"] += following["token_ids"]


@dataclass(frozen=True)
class JobHandler:
    """The SDK calls `outputs` if streaming is on, and `output` if not."""

    client: ApiClient
    model: str
    streaming: bool
    timeout: float | None

    async def output(self, job: dict[str, Any]) -> object:
        """The job's only output. Use this only with streaming off."""
        (only,) = [output async for output in self.outputs(job)]
        return only

    async def outputs(self, job: dict[str, Any]) -> AsyncIterator[object]:
        """Yields the complete response, or the pieces of a stream. An error is always the last output."""
        try:
            request = read_input(job.get("input"), self.model, streaming=self.streaming)
            async for output in self._fetch(request):
                yield output
        except JobError as error:
            yield error.output()
        except DECODE_ERRORS as error:
            yield JobError(502, f"the engine's answer is not JSON: {error}").output()
        except EventTooLarge as error:
            yield JobError(502, f"the engine's stream cannot be read: {error}").output()

    async def _fetch(self, request: JobRequest) -> AsyncIterator[object]:
        """Sets no read timeout, because the deployment itself detects a rank that is stuck or dead."""
        began = time.monotonic()
        for attempt in range(1, ATTEMPTS + 1):
            left = self.timeout and max(began + self.timeout - time.monotonic(), 0.001)
            response = None
            try:
                async with self.client.open(request.route, request.body, timeout=left) as response:
                    async for output in _read_outputs(response, request):
                        yield output
                return
            except ConnectionFailure as failure:
                if self.timeout and failure.code == "timeout":
                    remedy = "lower max_tokens, or raise --request-timeout"
                    raise JobError(504, f"the job took over {self.timeout:g} s; {remedy}") from None
                # If an API server died before it answered, its replacement inherits the listening socket. So
                # a retry waits there until it is up.
                if response is not None or attempt == ATTEMPTS:
                    raise JobError(502, f"{failure}; retry") from None


async def _read_outputs(response: aiohttp.ClientResponse, request: JobRequest) -> AsyncIterator[object]:
    """Needs no check for [DONE], because the deployment cuts the connection of an incomplete stream."""
    if response.status != 200:
        raise _error(response.status, await response.read())
    if response.content_type != "text/event-stream":
        yield msgspec.json.decode(await response.read())
        return
    # If the job is cancelled while the SDK posts an output, this generator stays suspended and is never
    # closed. So abort the request when the job's task ends.
    if job_task := asyncio.current_task():
        job_task.add_done_callback(lambda _: response.close())
    parser = SseParser()
    # Each read returns all that arrived while the SDK posted the previous output.
    async for piece in response.content.iter_chunked(MAX_OUTPUT_BYTES):
        events = list(filter(None, map(read_event, parser.feed(piece))))
        failed = next((event for event in events if event.chunk and event.chunk.get("error")), None)
        if events := events[: events.index(failed)] if failed else events:
            for output in [as_text(events)] if request.raw_events else as_chunks(events):
                yield output
        if failed:
            raise _error(502, msgspec.json.encode(failed.chunk))


def _error(status: int, body: bytes) -> JobError:
    """Keeps all fields of an error in OpenAI's shape, such as its type."""
    try:
        fields = dict(json.loads(body)["error"])
    except (ValueError, LookupError, TypeError):
        fields = {}
    return JobError(status, read_error(body).message, fields)
