"""Decides when a choice's events may go to the client.

Whatever the client has received must be a point from which another rank can resume. So these wait:

- An event without output, such as a role delta or the first byte of a character, until output follows.
- A tool call, until it is whole. Only an exact strategy can resume from the middle of one.
- The event with the finish reason, until the stream ends. A choice that moves is thus always unfinished.
"""

from dataclasses import dataclass, field

from fastdeploy_dp.external.engines.base import Json
from fastdeploy_dp.external.streams.events import delta_of, has_output, token_ids

OPENING_TOKENS = 2  # how many tokens must match for us to recognize the start of another call


@dataclass(slots=True)
class ChoiceEvent:
    raw: bytes
    parsed: Json
    choice: Json  # empty if the event has none
    sequel: list[bytes] = field(default_factory=list)  # unparsed events after it, with more of its arguments


class Holdback:
    """`holds_calls` may be switched off at any time.

    With `splits_calls`, each call is released when the next begins. Otherwise all wait for the answer's end.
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
