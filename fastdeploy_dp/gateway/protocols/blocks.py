"""Arranges a model's output in blocks: runs of reasoning or of text, and tool calls.

The Responses and Messages APIs both stream an answer as blocks that open, grow and close, one at a time.
"""

import secrets
from abc import abstractmethod
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.body import parse_json
from fastdeploy_dp.gateway.protocols.output import ChoiceDelta, Outcome, OutputWriter, TextWriter

BlockKind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class OutputBlock:
    kind: BlockKind
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments
    call_id: str = ""
    name: str = ""

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def arguments(self) -> dict[str, Any]:
        """Empty for a call that was cut short."""
        with suppress(ApiError):
            if isinstance(parsed := parse_json(self.text.encode()), dict):
                return parsed
        return {}


class AnswerWriter(OutputWriter):
    def __init__(self) -> None:
        self.open_kind: BlockKind | None = None
        self._blocks: list[OutputBlock] = []
        self._pieces: list[str] = []  # those of the open block
        self._held_spaces: list[str] = []

    def add(self, delta: ChoiceDelta, so_far: Outcome) -> bytes:
        events = self.add_reasoning(delta.reasoning) if delta.reasoning else b""
        if delta.text:
            events += self.add_text(delta.text)
        for call in delta.calls:
            if call.name:
                events += self.begin_call(call.name)
            if call.arguments:
                events += self.extend(call.arguments)
        return events

    def text_writer(self, index: int) -> TextWriter | None:
        return self.extend if self.open_kind == "text" else None

    @abstractmethod
    def extend(self, text: str) -> bytes:
        """Adds to the open block. This runs for nearly every token, so it only fills in a template."""

    def add_reasoning(self, text: str) -> bytes:
        opening = b"" if self.open_kind == "reasoning" else self._open(OutputBlock("reasoning"))
        return opening + self.extend(text)

    def add_text(self, text: str) -> bytes:
        """White space alone opens no block. Models write it around calls, and clients refuse such a block."""
        if self.open_kind == "text":
            return self.extend(text)
        self._held_spaces.append(text)
        return b"" if text.isspace() else self._release_text()

    def begin_call(self, name: str, call_id: str | None = None) -> bytes:
        """Pass its arguments to `extend`."""
        self._held_spaces.clear()
        return self._open(OutputBlock("call", call_id=call_id or f"call_{secrets.token_hex(12)}", name=name))

    async def end(self, outcome: Outcome) -> bytes:
        events = self._release_text() if self._held_spaces and not self._has_call else b""
        events += self._close(is_whole=outcome.finish_reason not in ("length", "abort"))
        return events + await self._closing_events(outcome)

    @property
    def _has_call(self) -> bool:
        return any(block.kind == "call" for block in self._blocks)

    def _release_text(self) -> bytes:
        text, self._held_spaces = "".join(self._held_spaces), []
        return self._open(OutputBlock("text")) + self.extend(text)

    def _open(self, block: OutputBlock) -> bytes:
        closing = self._close(is_whole=True)
        self._blocks.append(block)
        self.open_kind, self._pieces = block.kind, block.pieces
        return closing + self._block_start(block, len(self._blocks) - 1)

    def _close(self, *, is_whole: bool) -> bytes:
        if self.open_kind is None:
            return b""
        self.open_kind = None
        return self._block_end(self._blocks[-1], len(self._blocks) - 1, is_whole=is_whole)

    @abstractmethod
    def _block_start(self, block: OutputBlock, index: int) -> bytes: ...

    @abstractmethod
    def _block_end(self, block: OutputBlock, index: int, *, is_whole: bool) -> bytes: ...

    @abstractmethod
    async def _closing_events(self, outcome: Outcome) -> bytes: ...
