"""The messages that an API server and a rank exchange about an external engine.

The API server sends its requests to the engine itself. The rank watches the engine, so it is told about them,
and it hands out what all API servers share. It answers each message that has a `key` with an EngineAnswer.
"""

from enum import IntEnum
from typing import Literal

import msgspec

# What happens to a stream if its rank is lost. The client is told in the header x-dp-failover.
Protection = Literal["continue", "replay", "none"]
# How a request was moved. The first two need no strategy; see external/streams/ for the others.
StrategyName = Literal["none", "resend", "token_ids", "forced_tokens", "prefill", "completion", "replay"]


class EngineUse(msgspec.Struct, tag=True):
    """An API server's requests on the engine."""

    running: int = 0
    unseen: int = 0  # of those: not streamed, so they may in fact be waiting
    waiting: int = 0  # streams without a first token
    overdue: int = 0  # of those: probably not in the batch yet
    expects_progress: bool = False  # whether any waits for the engine's model
    # The rest is news since the previous message.
    prompts: list[list[bytes]] = []  # the block hashes of each new request
    progress: int = 0  # events and answers with output
    answers: int = 0
    prefill_tokens: int = 0


class Reserve(msgspec.Struct, frozen=True, tag=True):
    """Asks for what a request needs before it is sent. The answer's body has fields to add to it, as JSON.

    The reservation lasts until a Release, or until an Abort if the request fails.
    """

    key: int
    adapter: str | None  # a LoRA adapter that must be up to date
    slots: Literal["one", "any"] | None  # of llama-server; see external/isolation.py
    blocks: list[bytes]


class Release(msgspec.Struct, frozen=True, tag=True):
    key: int


class CheckEngine(msgspec.Struct, frozen=True, tag=True):
    """A request has failed. The rank answers only if its engine is still up: with 503 if that is paused."""

    key: int
    log_line: str


class ConnectionEvent(IntEnum):
    OPENED = 0
    CLOSED = 1
    BROKEN = 2


class TunnelData(msgspec.Struct, frozen=True, tag=True):
    """What has happened on the connections between an engine and an API server on another node."""

    items: list[tuple[int, bytes | ConnectionEvent]]  # each with its connection's number
