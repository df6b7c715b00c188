"""Turns the events that have piled up into few outputs, since each output costs a POST to RunPod. Pure."""

import json
from collections.abc import Iterable
from typing import Any

DONE = "[DONE]"

Chunk = dict[str, Any]


def as_event_text(events: Iterable[str]) -> str:
    return "".join(f"data: {event}\n\n" for event in events)


def as_chunks(events: Iterable[str]) -> list[Chunk]:
    """Neighbours that differ only in their text become one chunk, as if the model had said it at once."""
    chunks: list[Chunk] = []
    for event in events:
        if event != DONE:
            chunk = json.loads(event)
            if chunks and (frame := _frame(chunk)) is not None and frame == _frame(chunks[-1]):
                _extend(chunks[-1]["choices"][0], chunk["choices"][0])
            else:
                chunks.append(chunk)
    return chunks


def _frame(chunk: Chunk) -> Chunk | None:
    """All but the text and its token ids; None for a chunk that carries more than those."""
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
