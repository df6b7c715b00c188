"""Serves a program that sends `Relay` messages itself, as the first release let it.

Such a program keeps no raw events. It expects a StreamStart, then each chunk's text and token ids, and it
gives those back in order to resume a stream of plain text.
"""

from collections.abc import Callable

from fastdeploy_dp.external.failover.transcript import IDS, Strand, Transcript
from fastdeploy_dp.external.streams.events import is_done, parse_event
from fastdeploy_dp.ipc.proxy import (
    ProxyOutput,
    ResumeState,
    StreamChunk,
    StreamProtection,
    StreamResumed,
    StreamStart,
)
from fastdeploy_dp.ipc.sse import SseParser


def transcript_from_text(state: ResumeState, *, is_chat: bool) -> Transcript:
    transcript = Transcript()
    transcript.envelope, transcript.prompt_ids = state.envelope, state.prompt
    sent = transcript.choices[0]
    sent.strands[Strand("text", "content" if is_chat else "text")] += "".join(state.texts)
    sent.strands[IDS] += state.ids
    sent.has_role, sent.lacks_ids = True, len(state.ids) < state.tokens
    return transcript


class TextReporter:
    """Wraps `emit`, and turns the messages of today into those of the first release."""

    def __init__(self, emit: Callable[[ProxyOutput], None], *, has_started: bool) -> None:
        self._emit = emit
        self._has_started = has_started
        self._can_continue = False

    def __call__(self, item: ProxyOutput) -> None:
        if isinstance(item, StreamProtection):
            self._can_continue = item.mode == "continue"
        elif not isinstance(item, StreamResumed):
            if isinstance(item, StreamChunk) and self._can_continue:
                self._add_text(item)
            self._emit(item)

    def _add_text(self, chunk: StreamChunk) -> None:
        part = Transcript()
        for raw in SseParser().feed(chunk.raw or chunk.data):
            if is_done(raw):
                return
            part.record(parse_event(raw) or {})
        if not self._has_started:
            self._has_started = True
            self._emit(StreamStart(chunk.key, ResumeState(part.envelope, part.prompt_ids)))
        if not (part.has_reasoning or part.has_calls) and list(part.choices) == [0]:
            chunk.text, chunk.ids = part.choices[0].content, part.choices[0].ids
