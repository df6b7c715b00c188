"""What a client has received of an answer.

`SentEvents` keeps the events as the engine sent them. If the stream moves, they are read into a `Transcript`.
"""

import asyncio
import zlib
from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from fastdeploy_dp.external.engines.base import Json
from fastdeploy_dp.external.streams.events import (
    OPAQUE_FIELDS,
    REASONING_FIELDS,
    TEXT_FIELDS,
    delta_of,
    has_output,
    is_done,
    parse_event,
    prompt_id_holder,
    token_id_slot,
    token_ids,
)
from fastdeploy_dp.ipc.proxy import Protection
from fastdeploy_dp.ipc.sse import SseParser

BLOCK_BYTES = 16 << 10
# Events repeat most of their bytes, so this holds about a million tokens.
MAX_COMPRESSED_BYTES = 16 << 20
_WINDOW_BITS = -14  # negative for no checksum
# A comment among the kept events. It says that the event before it completed a tool call.
CALL_IS_WHOLE = b": whole call"
_ENVELOPE_FIELDS = ("id", "object", "created", "model")  # the same in every event of an answer


class DeltaField(NamedTuple):
    """A field that grows with a choice's deltas, such as its content or a call's arguments."""

    kind: Literal["text", "call", "ids", "logprobs"]
    name: str = ""
    call: int = 0


IDS = DeltaField("ids")


def delta_fields(choice: Json) -> Iterator[tuple[DeltaField, Json, str]]:
    """Each field that this event extends, with the object and the key that hold the new piece."""
    delta = delta_of(choice)
    for name in filter(delta.get, TEXT_FIELDS):
        yield DeltaField("text", name), delta, name
    for call in delta.get("tool_calls") or ():
        function = call.get("function") or {}
        for name in filter(function.get, ("name", "arguments")):
            yield DeltaField("call", name, call.get("index") or 0), function, name
    if token_ids(choice):
        yield IDS, *token_id_slot(choice)
    logprobs = choice.get("logprobs") or {}
    for name in filter(logprobs.get, list(logprobs)):
        yield DeltaField("logprobs", name), logprobs, name


@dataclass
class SentChoice:
    # The items are characters, token ids or log probabilities.
    parts: defaultdict[DeltaField, list[Any]] = field(default_factory=lambda: defaultdict(list))
    has_role: bool = False
    calls: int = 0
    ends_in_call: bool = False  # its latest call may be incomplete
    lacks_ids: bool = False  # the engine did not report the id of every token
    reasoning_tokens: int = 0

    @property
    def ids(self) -> list[int]:
        return self.parts.get(IDS, [])

    @property
    def reasoning(self) -> str:
        return next(filter(None, map(self._text, REASONING_FIELDS)), "")

    @property
    def content(self) -> str:
        return self._text("content") or self._text("text")

    @property
    def whole_calls(self) -> list[tuple[str, str]]:
        """Each call's name and arguments."""

        def part(name: str, call: int) -> str:
            return "".join(self.parts.get(DeltaField("call", name, call), ()))

        return [(part("name", call), part("arguments", call)) for call in range(self.calls)]

    def _text(self, name: str) -> str:
        return "".join(self.parts.get(DeltaField("text", name), ()))


class Transcript:
    def __init__(self) -> None:
        self.envelope: Json = {}
        self.prompt_ids: list[int] | None = None
        self.choices: defaultdict[int, SentChoice] = defaultdict(SentChoice)
        self.has_reasoning = False
        self.has_opaque_output = False
        self._latest_choice = 0

    def read(self, events: bytes) -> "Transcript":
        for raw in SseParser().feed(events):
            if raw == CALL_IS_WHOLE:
                self.note_whole_call()
            elif not is_done(raw) and (event := parse_event(raw)):
                self.record(event)
        return self

    def copy(self) -> "Transcript":
        twin = copy(self)
        twin.choices = defaultdict(SentChoice)
        for index, sent in self.choices.items():
            parts = {part: items.copy() for part, items in sent.parts.items()}
            twin.choices[index] = replace(sent, parts=defaultdict(list, parts))
        return twin

    def record(self, event: Json) -> None:
        if holder := prompt_id_holder(event):
            self.prompt_ids = holder["prompt_token_ids"]
        for choice in event.get("choices") or ():
            self.envelope = self.envelope or {name: event[name] for name in _ENVELOPE_FIELDS if name in event}
            self._latest_choice = choice.get("index") or 0
            self._record_choice(self.choices[self._latest_choice], choice, event.get("usage") or {})

    def _record_choice(self, sent: SentChoice, choice: Json, usage: Json) -> None:
        delta = delta_of(choice)
        for part, holder, name in delta_fields(choice):
            sent.parts[part] += holder[name]
        sent.has_role |= bool(delta.get("role"))
        for call in delta.get("tool_calls") or ():
            sent.calls, sent.ends_in_call = max(sent.calls, (call.get("index") or 0) + 1), True
        if any(map(delta.get, REASONING_FIELDS)):
            self.has_reasoning, sent.reasoning_tokens = True, len(sent.ids)
        self.has_opaque_output |= any(map(delta.get, OPAQUE_FIELDS))
        if has_output(choice):
            sent.lacks_ids = not sent.ids or len(sent.ids) < (usage.get("completion_tokens") or 0)

    def note_whole_call(self) -> None:
        self.choices[self._latest_choice].ends_in_call = False

    @property
    def has_all_ids(self) -> bool:
        return not any(sent.lacks_ids for sent in self.choices.values())

    @property
    def has_calls(self) -> bool:
        return any(sent.calls for sent in self.choices.values())

    @property
    def ends_in_call(self) -> bool:
        return any(sent.ends_in_call for sent in self.choices.values())


class SentEvents:
    """It outlives the attempts at a request, and each adds to it."""

    __slots__ = ("_blocks", "_compressed_bytes", "_latest", "has_any", "protection")

    def __init__(self) -> None:
        self.has_any = False
        self.protection: Protection | None = None  # None until an attempt has said
        self._blocks: list[bytes] = []
        self._compressed_bytes = 0
        self._latest = bytearray()

    def protect(self, mode: Protection) -> None:
        """Events are dropped while there is no protection, so a stream cannot regain it."""
        if not (self.has_any and self.protection == "none"):
            self.protection = mode

    def add(self, events: bytes) -> None:
        self.has_any = True
        self._latest += events
        if len(self._latest) > BLOCK_BYTES:
            self._compress()

    def _compress(self) -> None:
        latest, self._latest = self._latest, bytearray()
        if self.protection == "none" or self._compressed_bytes > MAX_COMPRESSED_BYTES:
            self.protection, self._blocks = "none", []
        else:
            # A long prompt's token ids fill a block at once, and are slow to compress for little gain.
            level = 0 if not self._blocks and len(latest) > 4 * BLOCK_BYTES else 1
            # Each event repeats the one before, so a small window is enough. It is far quicker to set up.
            compressor = zlib.compressobj(level=level, wbits=_WINDOW_BITS, memLevel=5)
            self._blocks.append(compressor.compress(latest) + compressor.flush())
            self._compressed_bytes += len(self._blocks[-1])

    async def transcript(self) -> Transcript:
        transcript, latest = Transcript(), bytes(self._latest)
        for block in list(self._blocks):
            transcript.read(zlib.decompress(block, _WINDOW_BITS))
            await asyncio.sleep(0)  # a long answer takes long to read, and other streams must go on
        return transcript.read(latest)
