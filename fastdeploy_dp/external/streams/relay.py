"""Passes the events of a chat or text completion on to the API server.

Most streams never move, so most events are not parsed. An event that only adds text, or more of a tool call's
arguments, is recognized by a few searches in its bytes. We keep those, and read them if the stream moves.
"""

import asyncio
import re

from fastdeploy_dp.external.client import EngineClient
from fastdeploy_dp.external.engines.base import Json
from fastdeploy_dp.external.failover.strategies import ForcedTokens, protection
from fastdeploy_dp.external.failover.transcript import CALL_IS_WHOLE, SentEvents, Transcript
from fastdeploy_dp.external.streams.events import (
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
from fastdeploy_dp.external.streams.extra_fields import NO_IDS, ExtraFields
from fastdeploy_dp.external.streams.holdback import ChoiceEvent, Holdback
from fastdeploy_dp.external.streams.request import StreamRequest
from fastdeploy_dp.external.strict_calls import check_calls, strict_schemas
from fastdeploy_dp.ipc.openai_wire import DONE_EVENT
from fastdeploy_dp.ipc.sse import EVENT_END, SseParser

_QUOTE, _LF = b'"\n'
_find_finishes_and_calls = re.compile(rb'on"(?:(?<="finish_reason"): ?"|(?<="function"))').findall
_NULLS = rb'(?:"\w+": ?null, ?)*'
_MORE_ARGUMENTS = re.compile(
    rb'"tool_calls": ?\[\{%b"index": ?\d+, ?%b"function": ?\{%b"arguments": ?"' % (_NULLS, _NULLS, _NULLS)
)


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
        self._usage = self._engine.adapter.usage(event) or self._usage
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
