"""A request for an external engine, with all that another rank needs to take it over."""

import secrets
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Protocol

import msgspec
from msgspec.structs import replace

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.job import BaseJob
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE
from fastdeploy_dp.ipc.proxy import FullResponse, ProxyRequest, ResumeState, StreamChunk

TEXT_BLOCK_BYTES = 4 * BLOCK_SIZE  # about a KV block's worth of tokens
MAX_HASHED_BYTES = 256 << 10


class RelayOwner(Protocol):
    def on_part(self, data: bytes) -> None: ...

    def on_whole(self, answer: FullResponse) -> None: ...

    def on_end(self, summary: str) -> None: ...

    def on_failure(self, error: ApiError) -> None: ...


@dataclass(slots=True, eq=False, kw_only=True)
class RelayJob(BaseJob):
    owner: RelayOwner
    order: ProxyRequest
    generates: bool = False
    is_one_sequence: bool = True
    has_sent: bool = False  # something to the client
    is_answering: bool = False  # in the attempt under way
    tokens: int = 0
    trail: ResumeState | None = None
    failures: int = 0  # on ranks that lived on
    shunned_rank: int | None = None
    # With prefill and decode ranks.
    added_fields: bytes = b""
    registrations: tuple[str, str] | None = None
    prefill_leg: "RelayJob | None" = None  # that runs beside it
    main: "RelayJob | None" = None  # whose prefill leg it is

    @property
    def produced(self) -> int:
        return self.tokens

    @property
    def length(self) -> int:
        return len(self.order.blocks) * BLOCK_SIZE + self.tokens

    @property
    def can_move(self) -> bool:
        return not self.has_sent or self.trail is not None

    def block_names(self) -> list[bytes]:
        return self.order.blocks

    def attempt(self, key: int, *, hand_off: bool) -> ProxyRequest:
        if hand_off or self.registrations:  # engines match the two legs by it
            self.order.headers.setdefault("x-request-id", secrets.token_hex(16))
        added, self.added_fields = self.added_fields, b""  # they name KV that can be claimed once
        return replace(
            self.order,
            key=key,
            trail=self.trail if self.has_sent else None,
            is_prefill_leg=hand_off,
            added_fields=added,
            registrations=self.registrations,
        )

    def note(self, part: StreamChunk) -> None:
        self.has_sent = self.is_answering = True
        self.tokens += part.tokens
        if part.text is None:
            self.trail = None
        elif trail := self.trail:
            trail.texts.append(part.text)
            trail.ids += part.ids
            trail.tokens = self.tokens

    def fail(self, error: ApiError) -> None:
        self.owner.on_failure(error)


def text_blocks(body: dict[str, Any]) -> list[bytes]:
    """Names for the prompt's prefixes. With no tokenizer at hand, they are made from its JSON."""
    prompt = next(filter(None, map(body.get, ("messages", "prompt", "input"))), "")
    text = msgspec.json.encode([body.get("tools"), prompt])[:MAX_HASHED_BYTES]
    digest = blake2b(msgspec.json.encode([body.get("model"), body.get("cache_salt")]), digest_size=16)
    names = []
    for end in range(TEXT_BLOCK_BYTES, len(text) + 1, TEXT_BLOCK_BYTES):
        digest.update(text[end - TEXT_BLOCK_BYTES : end])
        names.append(digest.digest())
    return names
