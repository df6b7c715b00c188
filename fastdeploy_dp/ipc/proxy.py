"""What an API server and a rank say to each other about a request for an external engine.

The request goes through as the client wrote it, and the answer comes back as the engine wrote it.
"""

from typing import Any, Literal

import msgspec

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
LOAD_ADAPTER, UNLOAD_ADAPTER = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
TOKEN_ROUTES = ("/tokenize", "/detokenize", "/apply-template", "/v1/messages/count_tokens")


class ResumeState(msgspec.Struct):
    """What a client has been sent of a stream: all that another rank needs to continue it."""

    envelope: dict[str, Any]  # what every event repeats, such as its id
    prompt: list[int] | None  # None if the engine did not say
    texts: list[str] = []
    ids: list[int] = []  # fewer than `tokens` if the engine skipped some
    tokens: int = 0


class ProxyRequest(msgspec.Struct, frozen=True, tag="Relay"):
    """One attempt at a request."""

    key: int
    method: str
    path: str
    headers: dict[str, str]
    body: bytes
    blocks: list[bytes] = []  # names for the prompt's prefixes
    names_adapter: bool = False  # as its model
    trail: ResumeState | None = None
    # With prefill and decode ranks.
    is_prefill_leg: bool = False
    added_fields: bytes = b""  # from a prefill leg that has ended, as JSON
    registrations: tuple[str, str] | None = None  # of a prefill and a decode rank that get it together


class PrefillFinished(msgspec.Struct, frozen=True, tag="Due"):
    """To a decode rank: the prefill leg beside this attempt has ended, so any further wait is its own."""

    key: int


class _Output(msgspec.Struct, array_like=True, gc=False):
    key: int


class StreamStart(_Output, tag="Opening"):
    """Comes before the first part of a stream that can be continued."""

    trail: ResumeState


class StreamChunk(_Output, tag="Part"):
    """Whole events of a stream."""

    data: bytes
    tokens: int
    text: str | None  # None if the stream cannot be continued from here on
    ids: list[int]


class FullResponse(_Output, tag="Whole"):
    """An answer that is not a stream."""

    status: int
    content_type: str
    body: bytes


class ResponseEnd(_Output, tag="End"):
    """Follows the last part or the whole."""

    reason: Literal["stop", "length"]
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


class PrefillResult(_Output, tag="Prefilled"):
    """The end of a prefill leg."""

    added_fields: bytes


class ProxyFailure(_Output, tag="Failure"):
    reason: str
    is_clients: bool  # or else another try may succeed
    answer: FullResponse | None  # the engine's own, if it gave one


ProxyOutput = StreamStart | StreamChunk | FullResponse | ResponseEnd | PrefillResult | ProxyFailure


class ProxyOutputs(msgspec.Struct, frozen=True, tag="Relayed"):
    items: list[ProxyOutput]
