"""Passes the events of an engine's stream on to the client.

Most streams never move, so most events are not parsed. An event that only adds text, or more of a tool call's
arguments, is recognized by a few searches in its bytes. We keep those, and read them if the stream moves.
"""

import asyncio
import re
from dataclasses import dataclass, field

from fastdeploy_dp.external.client import EngineClient
from fastdeploy_dp.external.engines.base import Json
from fastdeploy_dp.external.streams.events import (
    REASONING_FIELDS,
    TEXT_FIELDS,
    Deliver,
    Ending,
    IncompleteAnswer,
    delta_of,
    encode_event,
    has_output,
    is_done,
    parse_event,
    split_choices,
    token_ids,
)
from fastdeploy_dp.external.streams.request import StreamRequest
from fastdeploy_dp.external.streams.strategies import ForcedTokens, protection
from fastdeploy_dp.external.streams.transcript import CALL_IS_WHOLE, SentEvents, Transcript
from fastdeploy_dp.external.strict_calls import check_calls, strict_schemas
from fastdeploy_dp.ipc.openai_wire import DONE_EVENT
from fastdeploy_dp.ipc.sse import EVENT_END, SseParser

OPENING_TOKENS = 2  # how many tokens must match for us to recognize the start of another tool call
NO_IDS = b's":null'  # replaces a match of `token_id_pattern`
_QUOTE, _LF = b'"\n'
_find_finishes_and_calls = re.compile(rb'on"(?:(?<="finish_reason"): ?"|(?<="function"))').findall
_NULLS = rb'(?:"\w+": ?null, ?)*'
_MORE_ARGUMENTS = re.compile(
    rb'"tool_calls": ?\[\{%b"index": ?\d+, ?%b"function": ?\{%b"arguments": ?"' % (_NULLS, _NULLS, _NULLS)
)
# An engine's HTTP server may send these before its model has done anything.
_OPENING_EVENTS = frozenset(
    """response.created response.queued response.in_progress response.output_item.added
    response.content_part.added message_start content_block_start ping""".split()  # noqa: SIM905
)


@dataclass(slots=True)
class ChoiceEvent:
    raw: bytes
    parsed: Json
    choice: Json  # empty if the event has none
    sequel: list[bytes] = field(default_factory=list)  # unparsed events after it, with more of its arguments


class ExtraFields:
    """The fields that we add to a client's request. It keeps their effects out of the client's stream.

    We ask for token ids, to be able to resume the stream, and for `usage`, to count its tokens. Nothing is
    added if `request` is None.
    """

    def __init__(self, request: StreamRequest | None, engine: EngineClient) -> None:
        self.fields: Json = {}
        self.hidden_ids = None  # matches the token ids in an event, unless the client asked for them
        self._hides_usage_event = self._hides_usage_field = self._hides_reasoning = False
        self._checks_ids = engine.api.may_skip_token_ids and request is not None
        # Not every engine honours this field. vLLM, too, only leaves the later calls out.
        self._hides_later_calls = request is not None and request.body.get("parallel_tool_calls") is False
        if request is None:
            return
        api, options = engine.api, request.body.get("stream_options") or {}
        if api.token_id_pattern and not request.body.get("return_token_ids"):
            self.fields["return_token_ids"] = True
            self.hidden_ids = api.token_id_pattern
        if engine.info.stream_usage == "on request" and not request.wants_usage:
            options = self.fields["stream_options"] = options | {"include_usage": True}
            self._hides_usage_event = True
        if api.may_skip_token_ids and not request.wants_usage_in_each_event:
            # The running count of tokens shows whether ids are missing.
            self.fields["stream_options"] = options | {"include_usage": True, "continuous_usage_stats": True}
            self._hides_usage_event, self._hides_usage_field = not request.wants_usage, True
        # vLLM hides the ids along with the reasoning. With a grammar, this field also changes the output.
        is_constrained = request.has_grammar or request.forces_call
        if api.token_id_pattern and not (request.wants_reasoning or is_constrained):
            self.fields["include_reasoning"] = self._hides_reasoning = True

    @property
    def need_parsing(self) -> bool:
        """Whether `hidden_ids` alone is not enough to make a token's event fit for the client.

        Events whose ids may have gaps are parsed too, since one of them can hold several tokens.
        """
        return self._checks_ids or self._hides_reasoning

    def drop_reasoning(self, event: Json) -> bool:
        """Removes reasoning that the client does not want. True if there was some."""
        deltas = map(delta_of, event.get("choices") or ()) if self._hides_reasoning else ()
        return any([delta.pop(name, None) for delta in deltas for name in REASONING_FIELDS])  # noqa: C419

    def hides_call_in(self, choice: Json) -> bool:
        calls = delta_of(choice).get("tool_calls") if self._hides_later_calls else None
        return any(call.get("index") for call in calls or ())

    def hide(self, raw: bytes, event: Json) -> bytes | None:
        """The event as the engine would have sent it without our fields. None if it would not have."""
        if not (choices := event.get("choices")):
            return None if self._hides_usage_event and event.get("usage") else raw
        choice = choices[0]
        says_nothing = choice.get("delta") == {} and not (
            choice.get("finish_reason") or choice.get("logprobs")
        )
        if says_nothing and (self.hidden_ids or self._hides_reasoning):
            return None
        if self.hides_call_in(choice):
            first = [call for call in choice["delta"]["tool_calls"] if not call.get("index")]
            event = event | {"choices": [choice | {"delta": choice["delta"] | {"tool_calls": first or None}}]}
            raw = encode_event(event)
        if self._hides_usage_field:
            raw = encode_event(event | {"usage": None})
        return self.hide_ids(raw)

    def hide_ids(self, events: bytes) -> bytes:
        return self.hidden_ids.sub(NO_IDS, events) if self.hidden_ids else events


class Holdback:
    """Decides when a choice's events may go to the client.

    Whatever the client has received must be a point from which another rank can resume. So these wait:

    - An event without output, such as a role delta or the first byte of a character, until output follows.
    - A tool call, until it is whole. Only an exact strategy can resume from the middle of one.
    - The event with the finish reason, until the stream ends. A choice that moves is thus always unfinished.

    `holds_calls` may be switched off at any time. With `splits_calls`, each call is released when the next
    begins. Otherwise all wait for the answer's end.
    """

    def __init__(self, *, holds_calls: bool, splits_calls: bool) -> None:
        self.events: list[ChoiceEvent] = []
        self.holds_calls = holds_calls
        self.held_call: int | None = None  # the index of the latest call among `events`
        self._splits_calls = splits_calls
        self._opening_ids: list[int] = []  # the tokens with which the first call began, such as <tool_call>

    def add(self, event: ChoiceEvent) -> list[ChoiceEvent]:
        """Returns the events that may go now. While `held_call` is set, they end with a whole call."""
        self.events.append(event)
        calls = delta_of(event.choice).get("tool_calls")
        if not (calls and self.holds_calls):
            return self.release_output() if self.held_call is None else []
        previous, self.held_call = self.held_call, calls[-1].get("index") or 0
        if previous is None:
            self._opening_ids = _ids_of(self.events)[:OPENING_TOKENS]
        elif self._splits_calls and (calls[0].get("index") or 0) != previous:
            return self._take(self._start_of_latest_call())
        return []

    def release_output(self) -> list[ChoiceEvent]:
        """Returns all up to the latest output, even if that is a part of a call."""
        self.held_call = None
        for end in range(len(self.events), 0, -1):
            choice = self.events[end - 1].choice
            if has_output(choice) and not choice.get("finish_reason"):
                return self._take(end)
        return []

    def _start_of_latest_call(self) -> int:
        """The position of the event where it begins, or 0 if that cannot be told.

        Between two calls' deltas lie tokens without output: the end of one call and the start of the next.
        We look for the tokens that opened the first call. A format that wraps all calls in one list does not
        repeat those. Its calls stay together, since a new request could not parse the list's second half.
        """
        for start in range(len(self.events) - 1, 0, -1):
            opening = _ids_of(self.events[start:])[:OPENING_TOKENS]
            if len(opening) == OPENING_TOKENS and opening == self._opening_ids:
                return start
            if delta_of(self.events[start - 1].choice).get("tool_calls"):
                break
        return 0

    def _take(self, count: int) -> list[ChoiceEvent]:
        taken, self.events = self.events[:count], self.events[count:]
        return taken


def _ids_of(events: list[ChoiceEvent]) -> list[int]:
    return [token for event in events for token in token_ids(event.choice)]


class CompletionRelay:
    """`request` is None for a stream that will not be resumed. What it delivers is added to `sent`.

    A tool call is held back for at most `call_hold` seconds. With None, it is held until it is whole, unless
    forced tokens can resume it. Call `cancel` if the stream is abandoned.
    """

    def __init__(
        self,
        request: StreamRequest | None,
        engine: EngineClient,
        sent: SentEvents,
        deliver: Deliver,
        call_hold: float | None,
        transcript: Transcript | None = None,
    ) -> None:
        self.extra = ExtraFields(request, engine)
        self.has_begun = False  # whether the engine has generated anything
        self._request = request
        self._engine = engine
        self._sent = sent
        self._deliver = deliver
        self._call_hold = call_hold if request else 0
        self._parser = SseParser()
        self._is_between_events = True
        self._hidden_ids = self.extra.hidden_ids
        self._holdbacks: dict[int, Holdback] = {}  # by choice
        self._hold_timers: dict[int, asyncio.TimerHandle] = {}
        self._ending: list[ChoiceEvent] = []  # what follows the choices, such as the usage
        self._finish_reason: str | None = None
        self._finished_choices = 0
        self._usage: Json | None = None
        # What is expected before the text of the next event, such as `"content":"`. None to parse that event.
        self._marker: bytes | None = None
        self._calls_in_marker = 0
        self._held_sequel: list[bytes] | None = None  # gets the events with the marker, if they must wait
        self._strict_schemas = strict_schemas(request.body) if request else {}
        # It gets only the events that we parse, which is enough to tell what kinds of output there are.
        self._transcript = transcript or Transcript()
        self._has_done_event = False
        self._update_protection()

    def feed(self, data: bytes) -> bool:
        """Takes the response's next bytes, and returns True at its end. Raises as `parse_event` does."""
        # Nearly always this is one whole event that adds text, and it need not even be split.
        if self._is_between_events and data.find(_LF) == len(data) - 2 and self._take_unparsed(data):
            return False
        for raw in self._parser.feed(data):
            if not self._take_unparsed(raw + EVENT_END) and self._read(raw):
                return True
        self._is_between_events = data.endswith(EVENT_END)
        return False

    def _read(self, raw: bytes) -> bool:
        """Parses an event. True if it ends the response."""
        self._has_done_event = is_done(raw)
        if not self._has_done_event and (event := parse_event(raw)):
            self._add(encode_event(event) if self.extra.drop_reasoning(event) else raw, event)
        return self._has_done_event

    def _take_unparsed(self, raw: bytes) -> bool:
        """Takes an event if it only adds to the same text or arguments as the last one."""
        marker = self._marker
        if not (
            marker
            and raw[-1] == _LF
            and (start := raw.find(marker)) > 0
            and raw[start + len(marker)] != _QUOTE
            and len(_find_finishes_and_calls(raw)) == self._calls_in_marker
        ):
            return False
        self._engine.progress_count += 1
        if self._held_sequel is None:
            self._sent.add(raw)
            self._deliver(ids.sub(NO_IDS, raw) if (ids := self._hidden_ids) else raw, 1)
        else:
            self._held_sequel.append(raw)
        return True

    def _add(self, raw: bytes, event: Json) -> None:
        self._marker = None
        self._usage = self._engine.api.usage(event) or self._usage
        choices = event.get("choices") or [{}]
        if len(choices) > 1:
            for single in split_choices(event):
                self._add(encode_event(single), single)
            return
        choice = choices[0]
        if has_output(choice) or token_ids(choice) or choice.get("finish_reason"):
            self._note_progress()
        self._finish_reason = choice.get("finish_reason") or self._finish_reason
        self._finished_choices += bool(choice.get("finish_reason"))
        if not choice and self._finish_reason:
            self._ending.append(ChoiceEvent(raw, event, choice))
            return
        self._hold(choice.get("index") or 0, latest := ChoiceEvent(raw, event, choice))
        if not (self.extra.need_parsing or self.extra.hides_call_in(choice)):
            self._expect_more_like(latest)

    def _expect_more_like(self, event: ChoiceEvent) -> None:
        is_held = any(holdback.events for holdback in self._holdbacks.values())
        self._calls_in_marker = len(delta_of(event.choice).get("tool_calls") or ())
        self._held_sequel = event.sequel if is_held else None
        if not self._calls_in_marker:
            self._marker = None if is_held else find_marker(event.raw, event.choice)
        # The marker does not tell choices apart, and a strict tool's arguments are checked at the end.
        elif (
            self._request and self._request.choices == self._calls_in_marker == 1 and not self._strict_schemas
        ):
            self._marker = None if self._finish_reason else find_marker(event.raw, event.choice)

    def _note_progress(self) -> None:
        self.has_begun = True
        self._engine.progress_count += 1

    def _hold(self, index: int, event: ChoiceEvent) -> None:
        if (holdback := self._holdbacks.get(index)) is None:
            splits_calls = bool(self._request and not self._request.forces_call)
            holdback = Holdback(holds_calls=self._call_hold != 0, splits_calls=splits_calls)
            self._holdbacks[index] = holdback
        if (
            self._call_hold is None
            and holdback.held_call is None
            and delta_of(event.choice).get("tool_calls")
        ):
            assert self._request
            can_force = ForcedTokens(self._request, self._transcript, self._engine).is_possible()
            holdback.holds_calls = not (can_force and token_ids(event.choice))
        released = holdback.add(event)
        holds_call = holdback.held_call is not None
        if released:
            self._send(released, ends_with_whole_call=holds_call)
        if holds_call and self._call_hold and (released or index not in self._hold_timers):
            if timer := self._hold_timers.get(index):
                timer.cancel()
            loop = asyncio.get_running_loop()
            self._hold_timers[index] = loop.call_later(self._call_hold, self._stop_holding, holdback)

    def _stop_holding(self, holdback: Holdback) -> None:
        holdback.holds_calls, self._marker = False, None
        if released := holdback.release_output():
            self._send(released)

    def _send(self, events: list[ChoiceEvent], *, ends_with_whole_call: bool = False) -> None:
        raw = b"".join(event.raw + EVENT_END + b"".join(event.sequel) for event in events)
        for event in events:
            self._transcript.record(event.parsed)
        if ends_with_whole_call:
            raw += CALL_IS_WHOLE + EVENT_END
            self._transcript.note_whole_call()
        self._update_protection()
        self._sent.add(raw)
        self._deliver(self._for_client(events), _count_tokens(events))

    def _for_client(self, events: list[ChoiceEvent]) -> bytes:
        pieces = []
        for event in events:
            if shown := self.extra.hide(event.raw, event.parsed):
                pieces += [shown, EVENT_END]
            if event.sequel:
                pieces.append(self.extra.hide_ids(b"".join(event.sequel)))
        return b"".join(pieces)

    def _update_protection(self) -> None:
        request = self._request
        self._sent.protect(protection(request, self._transcript, self._engine) if request else "none")

    def close(self) -> Ending:
        """Call this when the HTTP response has ended normally. Raises IncompleteAnswer or BrokenCall."""
        if self._has_done_event:
            if not self.has_begun:
                raise IncompleteAnswer("the stream ended before any output")
            return self._finish(DONE_EVENT, self._usage)
        if self._finished_choices < max(len(self._holdbacks), self._request.choices if self._request else 1):
            raise IncompleteAnswer("the stream ended without a finish reason")
        return self._finish(b"", self._usage)  # some servers send no [DONE]

    def _finish(self, last_event: bytes, usage: Json | None) -> Ending:
        events = [event for held in self._holdbacks.values() for event in held.events] + self._ending
        if self._strict_schemas:
            for event in events:
                self._transcript.record(event.parsed)
            cut_off = {
                e.choice.get("index") or 0 for e in events if e.choice.get("finish_reason") == "length"
            }
            for index in self._transcript.choices.keys() - cut_off:
                check_calls(self._strict_schemas, self._transcript.choices[index].whole_calls)
        return Ending.of(
            self._finish_reason, usage, self._for_client(events) + last_event, _count_tokens(events)
        )

    def cancel(self) -> None:
        for timer in self._hold_timers.values():
            timer.cancel()


def find_marker(raw: bytes, choice: Json) -> bytes | None:
    """The bytes before the event's new text or arguments. None if it has neither, or begins a call."""
    if delta_of(choice).get("tool_calls"):
        return found[0] if (found := _MORE_ARGUMENTS.search(raw)) else None
    names = filter(delta_of(choice).get, TEXT_FIELDS)
    spellings = (b'"%b":%b"' % (name.encode(), space) for name in names for space in (b"", b" "))
    return next((marker for marker in spellings if marker in raw), None)


def _count_tokens(events: list[ChoiceEvent]) -> int:
    """A lower bound, if the engine sends no ids. The usage at the stream's end corrects the total."""
    has_ids = any(token_ids(event.choice) for event in events)
    parsed = sum(len(token_ids(event.choice)) if has_ids else has_output(event.choice) for event in events)
    return parsed + sum(len(event.sequel) for event in events)


class OtherFormatRelay:
    """For a stream that is not a chat or text completion, such as one of the Responses or Messages API.

    Such a stream cannot be resumed. Its opening events are held back until output follows, so that a request
    that was only queued can still go to another rank.
    """

    def __init__(self, engine: EngineClient, sent: SentEvents, deliver: Deliver) -> None:
        self.has_begun = False  # whether the engine has generated anything
        self._engine = engine
        self._sent = sent
        self._deliver = deliver
        self._parser = SseParser()
        self._held = b""
        self._usage: Json = {}
        self._reached_limit = False
        sent.protect("none")

    def feed(self, data: bytes) -> bool:
        """Takes the response's next bytes, and returns True at its end. Raises as `parse_event` does."""
        for raw in self._parser.feed(data):
            if is_done(raw):
                self._held += raw + EVENT_END
                return True
            if event := parse_event(raw):
                self._add(raw, event)
        return False

    def _add(self, raw: bytes, event: Json) -> None:
        kind = event.get("type") or ""
        self._held += raw + EVENT_END
        self._usage |= openai_usage(event) or self._engine.api.usage(event) or {}
        self._reached_limit |= kind == "response.incomplete" or (
            kind == "message_delta" and event["delta"].get("stop_reason") == "max_tokens"
        )
        if kind not in _OPENING_EVENTS:
            self.has_begun = True
            self._engine.progress_count += 1
        if self.has_begun:
            is_token = kind.endswith((".delta", "block_delta")) or bool(event.get("content"))
            self._sent.has_any = True
            self._deliver(self._held, int(is_token))
            self._held = b""

    def close(self) -> Ending:
        """Call this when the HTTP response has ended normally."""
        if not self.has_begun:
            raise IncompleteAnswer("the stream ended before any output")
        return Ending.of("length" if self._reached_limit else "stop", self._usage, self._held)

    def cancel(self) -> None:
        return


def openai_usage(holder: Json) -> Json:
    """The token counts in an event or answer of the Responses or Messages API, under the names of chat."""
    inner = holder.get("response") or holder.get("message")
    usage = (inner if isinstance(inner, dict) else holder).get("usage") or {}
    counts: Json = {}
    if "input_tokens" in usage:
        read = usage.get("cache_read_input_tokens") or 0  # Messages does not count these as input
        counts["prompt_tokens"] = usage["input_tokens"] + read
        cached = read or (usage.get("input_tokens_details") or {}).get("cached_tokens")
        counts["prompt_tokens_details"] = {"cached_tokens": cached}
    if "output_tokens" in usage:
        counts["completion_tokens"] = usage["output_tokens"]
    return counts
