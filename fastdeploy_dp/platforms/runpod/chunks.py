"""Parses a stream's events, and merges those that have piled up, because each output costs a POST."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from fastdeploy_dp.ipc.sse import EVENT_END, event_data

Chunk = dict[str, Any]


class ParsedEvent(NamedTuple):
    text: str  # the event as it is sent on, including the blank line that ends it
    chunk: Chunk | None  # its decoded data; None for [DONE]


def read_event(event: bytes) -> ParsedEvent | None:
    """Returns None for an event without data. Raises msgspec.DecodeError or UnicodeDecodeError."""
    if not (data := event_data(event).strip()):
        return None
    chunk = None if data == b"[DONE]" else msgspec.json.decode(data, type=dict)
    without_comments = b"\n".join(line for line in event.split(b"\n") if not line.startswith(b":"))
    return ParsedEvent((without_comments + EVENT_END).decode(), chunk)


def as_text(events: Iterable[ParsedEvent]) -> str:
    return "".join(event.text for event in events)


def as_chunks(events: Iterable[ParsedEvent]) -> list[Chunk]:
    """Merges consecutive chunks that differ only in their text and token ids."""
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
