"""What an API server and a rank say to each other about a request for an external engine.

The request goes through as the client wrote it, and the answer comes back as the engine wrote it.
"""

from typing import Any, Literal

import msgspec

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
LOAD_ADAPTER, UNLOAD_ADAPTER = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
TOKEN_ROUTES = ("/tokenize", "/detokenize", "/apply-template", "/v1/messages/count_tokens")


class Trail(msgspec.Struct):
    """What a client has been sent of a stream: all that another rank needs to continue it."""

    envelope: dict[str, Any]  # what every event repeats, such as its id
    prompt: list[int] | None  # None if the engine did not say
    texts: list[str] = []
    ids: list[int] = []  # fewer than `tokens` if the engine skipped some
    tokens: int = 0


class Relay(msgspec.Struct, frozen=True, tag=True):
    """One attempt at a request."""

    key: int
    method: str
    path: str
    headers: dict[str, str]
    body: bytes
    blocks: list[bytes] = []  # names for the prompt's prefixes
    names_adapter: bool = False  # as its model
    trail: Trail | None = None
    # With prefill and decode ranks.
    is_prefill_leg: bool = False
    added_fields: bytes = b""  # from a prefill leg that has ended, as JSON
    registrations: tuple[str, str] | None = None  # of a prefill and a decode rank that get it together


class Due(msgspec.Struct, frozen=True, tag=True):
    """To a decode rank: the prefill leg beside this attempt has ended, so any further wait is its own."""

    key: int


class _Item(msgspec.Struct, array_like=True, tag=True, gc=False):
    key: int


class Opening(_Item):
    """Comes before the first part of a stream that can be continued."""

    trail: Trail


class Part(_Item):
    """Whole events of a stream."""

    data: bytes
    tokens: int
    text: str | None  # None if the stream cannot be continued from here on
    ids: list[int]


class Whole(_Item):
    """An answer that is not a stream."""

    status: int
    content_type: str
    body: bytes


class End(_Item):
    """Follows the last part or the whole."""

    reason: Literal["stop", "length"]
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


class Prefilled(_Item):
    """The end of a prefill leg."""

    added_fields: bytes


class Failure(_Item):
    reason: str
    is_clients: bool  # or else another try may succeed
    answer: Whole | None  # the engine's own, if it gave one


Item = Opening | Part | Whole | End | Prefilled | Failure


class Relayed(msgspec.Struct, frozen=True, tag=True):
    items: list[Item]
