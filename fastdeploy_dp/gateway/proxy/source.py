"""Feeds a response with an external engine's answer: as the engine sent it, or translated to another API."""

import asyncio
import re
import time
from collections.abc import Callable, Iterator

import msgspec
from starlette.responses import Response

from fastdeploy_dp.external.engines.base import Json
from fastdeploy_dp.external.http import HttpResponse
from fastdeploy_dp.external.streams.collect import CollectedAnswer
from fastdeploy_dp.external.streams.events import Ending, token_ids
from fastdeploy_dp.gateway.api_error import ApiError, prompt_too_long
from fastdeploy_dp.gateway.dispatch.dispatcher import Dispatcher
from fastdeploy_dp.gateway.http.request import ModelRequest
from fastdeploy_dp.gateway.http.response import KEEP_ALIVE_INTERVAL, ModelResponse
from fastdeploy_dp.gateway.protocols.blocks import AnswerWriter
from fastdeploy_dp.gateway.protocols.encoders import error_event, event
from fastdeploy_dp.gateway.protocols.generate import GenerateWriter
from fastdeploy_dp.gateway.protocols.output import TOKEN_ID, ChoiceDelta, Outcome, TokenScore, Writer
from fastdeploy_dp.gateway.protocols.requests import MAX_CHOICES
from fastdeploy_dp.gateway.protocols.typed_events import messages_error, responses_error, typed_event
from fastdeploy_dp.gateway.proxy.job import ProxyJob
from fastdeploy_dp.ipc.openai_wire import (
    CHAT,
    COMPLETIONS,
    DECODE_ERRORS,
    DONE,
    DONE_EVENT,
    GENERATE,
    MESSAGES,
    RESPONSES,
    Function,
    TokenDetails,
    ToolCall,
    Usage,
    decode_completion,
    read_error,
    read_overflow,
)
from fastdeploy_dp.ipc.sse import EVENT_END, event_data

MAX_OWNERS = 16384
_RESPONSE_ID = re.compile(rb'"id": ?"(resp_[\w-]{1,128})"')
# Where an answer names its weights. The second is for vLLM's own generate route.
_FINGERPRINT = re.compile(rb'("system_fingerprint": ?)(?:"[^"]*"|null)')
_SPAN_VERSION = re.compile(rb'("version": ?)"[^"]*"')
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,18})')


class EngineRefusal(ApiError):
    """An engine's error. The client gets that answer unchanged, unless `answer` is set to None."""

    def __init__(self, answer: HttpResponse, summary: str, rank: int | None) -> None:
        super().__init__(answer.status, *read_error(answer.body or b""))
        self.answer: HttpResponse | None = answer
        if lengths := read_overflow(answer.body or b""):
            ours = prompt_too_long(None, *lengths)
            self.args, self.code, self.answer = ours.args, ours.code, None
        self._summary = "the engine refused it" if answer.status < 500 else summary
        self._rank = rank

    def for_log(self) -> ApiError:
        return ApiError(self.status, self._summary)  # the engine's message may quote the prompt

    def response(self, body: object = None) -> Response:
        return (
            _as_it_came(self.answer, {"x-dp-rank": str(self._rank)})
            if self.answer
            else super().response(body)
        )


def _as_it_came(answer: HttpResponse, headers: dict[str, str]) -> Response:
    return Response(answer.body, answer.status, headers | {"content-type": answer.content_type})


def _copy_counts(usage: Usage, outcome: Outcome) -> None:
    outcome.prompt_tokens, outcome.cached_tokens = usage.prompt_tokens or 0, usage.cached_tokens or 0
    outcome.output_tokens = usage.completion_tokens or 0
    outcome.reasoning_tokens = (usage.completion_tokens_details or TokenDetails()).reasoning_tokens or 0


def _payloads(events: bytes) -> Iterator[bytes]:
    """The JSON of each of these whole events."""
    return (data for each in events.split(EVENT_END) if each and (data := event_data(each)) and data != DONE)


def _abort_events(job: ProxyJob, latest: bytes) -> bytes:
    """The end of a chat or text completion's stream, in the manner of its `latest` events."""
    fields, is_chat = job.request.fields, job.request.path == CHAT
    envelope = {"id": "aborted", "created": int(time.time()), "model": fields.get("model", "")}
    envelope["object"] = "chat.completion.chunk" if is_chat else "text_completion"
    for earlier in map(msgspec.json.decode, list(_payloads(latest))[-1:]):
        envelope = {name: earlier.get(name, value) for name, value in envelope.items()}
    ending: Json = {"delta": {}} if is_chat else {"text": ""}
    ending.update(logprobs=None, finish_reason="abort")
    count = fields["n"] if type(fields.get("n")) is int else 1
    events = [envelope | {"choices": [{"index": index} | ending]} for index in range(min(count, MAX_CHOICES))]
    if isinstance(options := fields.get("stream_options"), dict) and options.get("include_usage"):
        prompt = job.length - job.tokens  # an estimate, since the engine counts it only at the end
        usage = {"prompt_tokens": prompt, "completion_tokens": job.tokens, "total_tokens": job.length}
        events.append(envelope | {"choices": [], "usage": usage})
    return b"".join(map(event, events)) + DONE_EVENT


class EngineSource:
    """A job gives it the engine's events, and then its ending or its failure."""

    def __init__(
        self, request: ModelRequest, writer: Writer, dispatcher: Dispatcher, *, is_streamed: bool
    ) -> None:
        # The headers wait as long as they can, so that a refusal by the engine keeps its status code.
        self.response = ModelResponse(request, writer, dispatcher, is_streamed, KEEP_ALIVE_INTERVAL)
        self._binding, self._latest = request.binding, b""  # the events that came last

    def on_events(self, events: bytes) -> None:
        raise NotImplementedError

    def on_whole_answer(self, answer: HttpResponse) -> None:
        raise NotImplementedError

    def on_end(self, ending: Ending, output_tokens: int) -> None:
        if ending.whole:
            self.on_whole_answer(ending.whole)
        _copy_counts(ending.usage, self.response.outcome)
        self.response.outcome.output_tokens = output_tokens
        self.response.complete()

    def on_failure(self, error: ApiError) -> None:
        self.response.fail(error)

    def on_abort(self, job: ProxyJob) -> None:
        if job.request.path in (CHAT, COMPLETIONS):
            self.on_events(_abort_events(job, self._latest))
            self.on_end(Ending("abort"), job.tokens)
        else:
            self.on_failure(
                ApiError(503, "an operator has aborted this answer; send it again", code="aborted")
            )

    def start_over(self) -> None:
        raise NotImplementedError


class Collector:
    """Stands between a job that the engine streams and a source whose client wants the whole answer."""

    def __init__(self, source: EngineSource, blank_answer: str) -> None:
        self._source, self._blank = source, blank_answer
        self.start_over()

    def start_over(self) -> None:
        self._answer, self._latest = CollectedAnswer(self._blank), b""

    def on_events(self, events: bytes) -> None:
        self._latest = events or self._latest
        for payload in _payloads(events):
            self._answer.add(msgspec.json.decode(payload))

    def on_end(self, ending: Ending, output_tokens: int) -> None:
        ending.whole = ending.whole or HttpResponse(200, "application/json", self._answer.body())
        self._source.on_end(ending, output_tokens)

    def on_failure(self, error: ApiError) -> None:
        self._source.on_failure(error)

    def on_abort(self, job: ProxyJob) -> None:
        self.on_events(_abort_events(job, self._latest))
        self.on_end(Ending("abort"), job.tokens)


# An answer in the client's own API.


class RawWriter(Writer):
    """The engine has written the answer already. Only an error in a stream is left to write."""

    def __init__(self, path: str) -> None:
        self.answer: HttpResponse | None = None  # if it was not streamed
        self.latest_events = b""  # kept only for the Responses API
        self._path = path

    async def end(self, outcome: Outcome) -> bytes:
        """The answer becomes an event if the engine did not stream after all."""
        return b"data: %b\n\n" % (self.answer.body or b"").replace(b"\n", b" ") if self.answer else b""

    async def whole_response(self, outcome: Outcome, headers: dict[str, str]) -> Response:
        assert self.answer
        return _as_it_came(self.answer, headers)

    def error_events(self, error: ApiError) -> bytes:
        if self._path.startswith(RESPONSES):
            latest = max(map(int, _SEQUENCE_NUMBER.findall(self.latest_events)), default=-1)
            return typed_event(responses_error(error, latest + 1))
        return typed_event(messages_error(error)) if self._path == MESSAGES else error_event(error)


class RawSource(EngineSource):
    """It changes only the name of the weights, and only if those are not the model's `first_weights`."""

    def __init__(
        self, request: ModelRequest, dispatcher: Dispatcher, *, is_streamed: bool, first_weights: str = ""
    ) -> None:
        self._writer, self._first_weights = RawWriter(request.route.path), first_weights
        self._pattern = _SPAN_VERSION if request.route.path == GENERATE else _FINGERPRINT
        super().__init__(request, self._writer, dispatcher, is_streamed=is_streamed)

    def on_events(self, events: bytes) -> None:
        self._latest = events
        self.response.write(self._named(events))

    def on_whole_answer(self, answer: HttpResponse) -> None:
        self._writer.answer = answer._replace(body=self._named(answer.body or b""))
        self.response.is_streamed = False

    def _named(self, data: bytes) -> bytes:
        weights = self._binding.first
        if not weights or (weights.id == self._first_weights and self._pattern is _FINGERPRINT):
            return data
        return self._pattern.sub(rb'\1"%b"' % weights.name.encode(), data)


class ResponseOwners:
    """The rank whose engine has each recent response. For any other response, the ranks are asked in turn."""

    def __init__(self) -> None:
        self._ranks: dict[str, int] = {}

    def note(self, response_id: str, rank: int) -> None:
        self._ranks[response_id] = rank
        if len(self._ranks) > MAX_OWNERS:
            del self._ranks[next(iter(self._ranks))]

    def rank_of(self, response_id: object) -> int | None:
        return self._ranks.get(response_id) if isinstance(response_id, str) else None


class StoredResponseSource(RawSource):
    """For an engine's own Responses API. It notes which rank stores the response, and for which key."""

    def __init__(
        self, request: ModelRequest, dispatcher: Dispatcher, owners: ResponseOwners, *, is_streamed: bool
    ) -> None:
        super().__init__(request, dispatcher, is_streamed=is_streamed)
        self._owners, self._claim = owners, request.claim_response

    def on_events(self, events: bytes) -> None:
        if not self._writer.latest_events:
            self._note_owner(events)
        self._writer.latest_events = events or self._writer.latest_events
        self.response.write(events)

    def on_whole_answer(self, answer: HttpResponse) -> None:
        self._note_owner(answer.body or b"")
        super().on_whole_answer(answer)

    def _note_owner(self, answer: bytes) -> None:
        if (found := _RESPONSE_ID.search(answer)) and (rank := self.response.jobs[0].rank) is not None:
            self._owners.note(response_id := found[1].decode(), rank)
            if self._claim:  # the client may follow up at once, on another API server
                self.response.prerequisite = asyncio.ensure_future(self._claim(response_id))


# A chat answer for a client of another API.


class TranslatingSource(EngineSource):
    """The job keeps the chat events, so the stream moves to another rank as any chat does."""

    def __init__(
        self, request: ModelRequest, writer: AnswerWriter, dispatcher: Dispatcher, *, is_streamed: bool
    ) -> None:
        super().__init__(request, writer, dispatcher, is_streamed=is_streamed)
        self._reader = ChatReader(writer, self.response.outcome)

    def on_events(self, events: bytes) -> None:
        self._translate(self._reader.read_events, events)

    def on_whole_answer(self, answer: HttpResponse) -> None:
        self._translate(self._reader.read, answer.body or b"")

    def on_failure(self, error: ApiError) -> None:
        if isinstance(error, EngineRefusal):
            error.answer = None
        super().on_failure(error)

    def _translate(self, read: Callable[[bytes], bytes], data: bytes) -> None:
        try:
            events = read(data)
        except ApiError as error:
            self.response.fail(error)
        else:
            if events and self.response.is_streamed:
                self.response.write(events)


class ChatReader:
    """Passes the output of an engine's chat answer to a writer, and how it ended to `outcome`."""

    def __init__(self, writer: AnswerWriter, outcome: Outcome) -> None:
        self._writer = writer
        self._outcome = outcome
        self._call_index = -1

    def read_events(self, data: bytes) -> bytes:
        """`data` is a number of whole events."""
        return b"".join(map(self.read, _payloads(data)))

    def read(self, payload: bytes) -> bytes:
        """Takes one event's JSON or a whole answer, and returns the writer's events. Raises ApiError."""
        try:
            answer = decode_completion(payload)
        except DECODE_ERRORS as error:
            raise ApiError(502, f"the engine's chat answer cannot be translated: {error}") from None
        if answer.usage:
            _copy_counts(answer.usage, self._outcome)
        if not answer.choices:
            return b""
        choice, writer, events = answer.choices[0], self._writer, b""
        if choice.finish_reason:
            stop = choice.stop_reason or choice.matched_stop
            self._outcome.finish_reason = choice.finish_reason
            self._outcome.stop_string = stop if isinstance(stop, str) else None
        if output := choice.delta or choice.message:
            if reasoning := output.reasoning or output.reasoning_content:
                events = writer.add_reasoning(reasoning)
            if output.content:
                events += writer.add_text(output.content)
            if output.tool_calls:
                events += self._read_calls(output.tool_calls, are_whole=choice.delta is None)
        return events

    def _read_calls(self, calls: list[ToolCall], *, are_whole: bool) -> bytes:
        events, writer = b"", self._writer
        for position, call in enumerate(calls):
            index = position if are_whole or call.index is None else call.index
            function = call.function or Function()
            if index > self._call_index:
                self._call_index = index
                events += writer.begin_call(function.name or "", call.id)
            if function.arguments:
                if index != self._call_index or writer.open_kind != "call":
                    raise ApiError(
                        502, "the engine went back to a tool call that had ended; use the chat route"
                    )
                events += writer.extend(function.arguments)
        return events


# A text completion for a client of /inference/v1/generate.


class GenerateSource(EngineSource):
    def __init__(
        self, request: ModelRequest, writer: GenerateWriter, dispatcher: Dispatcher, *, is_streamed: bool
    ) -> None:
        super().__init__(request, writer, dispatcher, is_streamed=is_streamed)
        self._writer = writer

    def start_over(self) -> None:
        self._writer.start_over()

    def on_events(self, events: bytes) -> None:
        try:
            for payload in _payloads(events):
                for choice in msgspec.json.decode(payload).get("choices") or ():
                    if written := self._writer.add(self._read(choice), self.response.outcome):
                        self.response.write(written)
        except ApiError as error:
            self.response.fail(error)

    def _read(self, choice: Json) -> ChoiceDelta:
        """Only the attempt under way delivers events, so its weights are theirs."""
        logprobs, ids = choice.get("logprobs") or {}, token_ids(choice)
        scores = list(
            zip(logprobs.get("token_logprobs") or (), logprobs.get("top_logprobs") or (), strict=False)
        )
        for entry in () if ids else logprobs.get("content") or ():  # as llama-server writes them
            top = {f"{TOKEN_ID}{each['id']}": each["logprob"] for each in entry["top_logprobs"]}
            ids, scores = [*ids, entry["id"]], [*scores, (entry["logprob"], top)]
        scored = [TokenScore("", 0, own, msgspec.Raw(msgspec.json.encode(top or {}))) for own, top in scores]
        delta = ChoiceDelta(choice.get("index") or 0, "", ids, scored, finish=choice.get("finish_reason"))
        delta.weights = self._binding.weights or delta.weights
        return delta

    def on_whole_answer(self, answer: HttpResponse) -> None:
        self.on_events(b"data: %b" % (answer.body or b"").replace(b"\n", b" "))

    def on_end(self, ending: Ending, output_tokens: int) -> None:
        if not ending.whole and (ending.usage.completion_tokens or 0) > self._writer.tokens:
            self.on_failure(ApiError(502, "the engine does not report the id of every token"))
        super().on_end(ending, output_tokens)

    def on_failure(self, error: ApiError) -> None:
        if isinstance(error, EngineRefusal):
            error.answer = None
        super().on_failure(error)
