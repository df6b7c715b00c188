"""Reads an external engine's chat answer, streamed or not, and passes its output to an `AnswerWriter`."""

from typing import Any

import msgspec
from msgspec import Struct

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.protocols.output import Outcome
from fastdeploy_dp.gateway.translation.writer import AnswerWriter
from fastdeploy_dp.ipc.sse import EVENT_END, event_data


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class _Call(Struct, gc=False):
    function: _Function | None = None
    index: int | None = None
    id: str | None = None


class _Output(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(Struct, gc=False):
    delta: _Output | None = None
    message: _Output | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None  # vLLM: the stop string or token that matched
    matched_stop: str | int | None = None  # SGLang: the same


class _TokenDetails(Struct, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None


class _Answer(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None


_decode = msgspec.json.Decoder(_Answer).decode


class ChatReader:
    """Its methods return the writer's events, and raise ApiError for an answer that they cannot read."""

    def __init__(self, writer: AnswerWriter) -> None:
        self.outcome = Outcome()
        self._writer = writer
        self._call_index = -1

    def read_events(self, data: bytes) -> bytes:
        """`data` is a number of whole events."""
        events = []
        for event in data.split(EVENT_END):
            if event and (payload := event_data(event)) and payload != b"[DONE]":
                events.append(self.read(payload))
        return b"".join(events)

    def read(self, payload: bytes) -> bytes:
        """Takes the JSON of one event, or of a whole answer."""
        answer = _parse(payload)
        if answer.usage:
            _copy_counts(answer.usage, self.outcome)
        if not answer.choices:
            return b""
        choice, writer, events = answer.choices[0], self._writer, b""
        if choice.finish_reason:
            stop = choice.stop_reason or choice.matched_stop
            self.outcome.finish_reason = choice.finish_reason
            self.outcome.stop_string = stop if isinstance(stop, str) else None
        if output := choice.delta or choice.message:
            if reasoning := output.reasoning or output.reasoning_content:
                events = writer.add_reasoning(reasoning)
            if output.content:
                events += writer.add_text(output.content)
            if output.tool_calls:
                events += self._read_calls(output.tool_calls, are_whole=choice.delta is None)
        return events

    def _read_calls(self, calls: list[_Call], *, are_whole: bool) -> bytes:
        events, writer = b"", self._writer
        for position, call in enumerate(calls):
            index = position if are_whole or call.index is None else call.index
            function = call.function or _Function()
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


def prompt_tokens_of(body: bytes) -> int:
    """Takes a whole answer. Raises ApiError."""
    if not ((usage := _parse(body).usage) and usage.prompt_tokens):
        raise ApiError(502, "the engine does not report how many tokens a prompt has")
    return usage.prompt_tokens


def engine_error(status: int, body: bytes) -> ApiError:
    """An engine's refusal of a chat request, as an error of our own."""
    try:
        found: Any = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError):
        found = body.decode(errors="replace")
    if isinstance(found, dict):
        found = found.get("error") or found.get("detail") or found
    fields = found if isinstance(found, dict) else {}
    param, code = (
        value if isinstance(value := fields.get(name), str) else None for name in ("param", "code")
    )
    return ApiError(status, str(fields.get("message") or found)[:2000], param, code)


def _parse(payload: bytes) -> _Answer:
    try:
        return _decode(payload)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(502, f"the engine's chat answer cannot be translated: {error}") from None


def _copy_counts(usage: _Usage, outcome: Outcome) -> None:
    outcome.prompt_tokens = usage.prompt_tokens or 0
    outcome.output_tokens = usage.completion_tokens or 0
    outcome.cached_tokens = (usage.prompt_tokens_details or _TokenDetails()).cached_tokens or 0
    outcome.reasoning_tokens = (usage.completion_tokens_details or _TokenDetails()).reasoning_tokens or 0
