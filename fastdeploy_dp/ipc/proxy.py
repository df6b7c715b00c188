"""The messages that an API server and a rank exchange about a request for an external engine.

They carry the client's request and the engine's answer as raw bytes. With separate prefill and decode ranks,
a request is sent to one rank of each role. The part that runs on the prefill rank is its "prefill leg".
"""

from typing import Literal

import msgspec

# What happens to a stream if its rank is lost. The client is told in the header x-dp-failover.
Protection = Literal["continue", "replay", "none"]
# When an engine's streams report their token counts. "on request" means with `include_usage`.
StreamUsage = Literal["always", "on request", "never"]
# How a request was moved. The first two need no help from a rank; see external/failover/ for the others.
StrategyName = Literal["none", "resend", "token_ids", "forced_tokens", "prefill", "completion", "replay"]
# The strategies that an engine's parser allows, for a stream of "text" and for one that has "reasoning".
ResumeStrategies = dict[str, list[StrategyName]]


class ProxyRequest(msgspec.Struct, frozen=True, tag=True):
    """One attempt at a request."""

    key: int  # identifies the attempt in the rank's replies
    method: str
    path: str
    headers: dict[str, str]
    body: bytes
    blocks: list[bytes] = []  # hashes of the prompt's prefixes, for cache-aware routing
    names_adapter: bool = False  # whether the body's `model` is a LoRA adapter
    # If the rank must resume a stream: the raw events of its StreamChunks, in blocks compressed with zlib.
    sent_events: list[bytes] | None = None
    # The next three fields are used only with separate prefill and decode ranks.
    is_prefill_leg: bool = False
    added_fields: bytes = b""  # JSON fields for the decode rank's request, from a PrefillResult
    # If both ranks get the request at once: the registrations of the prefill and the decode engine.
    registrations: tuple[str, str] | None = None
    seed: int | None = None  # for a stream that has none, if only a replay could resume it
    key_name: str | None = None  # the client's, if it must share no cached prompt with other key names


class PrefillFinished(msgspec.Struct, frozen=True, tag=True):
    """Tells a decode rank that the prefill leg has ended. From now on, its own engine must show progress."""

    key: int


# Direct streams, which an API server reads from the engine itself. See gateway/proxy/direct.py.


class EngineAccess(msgspec.Struct, frozen=True):
    """A rank's offer of its engine: how to reach it, and what the rank has learned about it."""

    url: str
    api_key: str | None
    owned_by: str | None
    models: list[str]
    max_model_len: int
    stream_usage: StreamUsage
    can_force_tokens: bool
    resume_strategies: ResumeStrategies

    def __repr__(self) -> str:
        return f"EngineAccess({self.url!r})"  # without the key


class DirectLoad(msgspec.Struct, tag=True):
    """Tells a rank about an API server's direct streams. The last four fields are news since its last one."""

    running: int = 0
    waiting: int = 0
    progress: int = 0  # events with output
    answers: int = 0
    prefill_tokens: int = 0
    blocks: list[list[bytes]] = []  # of each new prompt


class DirectFailure(msgspec.Struct, frozen=True, tag=True):
    """Asks a rank to check its engine, and to send this back if the engine is not down."""

    path: str
    failure: "ProxyFailure"


class _Output(msgspec.Struct, array_like=True, gc=False, tag=True):
    key: int


class StreamProtection(_Output):
    """Precedes a stream's first StreamChunk, and any after which the stream has less protection."""

    mode: Protection


class StreamResumed(_Output):
    """Says how the rank is trying to resume a stream. If that fails and it tries another way, it says so."""

    strategy: StrategyName


class StreamChunk(_Output):
    """One or more complete server-sent events, ready to be written to the client."""

    data: bytes
    tokens: int  # the number of tokens in these events
    raw: bytes | None = None  # the events as the engine sent them, if that differs from `data`


class FullResponse(_Output):
    """An answer that is not a stream."""

    status: int
    content_type: str
    body: bytes


class ResponseEnd(_Output):
    """Ends a successful attempt. It follows the last StreamChunk, or the FullResponse."""

    reason: Literal["stop", "length"]
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


class PrefillResult(_Output):
    """Ends a successful prefill leg."""

    added_fields: bytes  # JSON fields to add to the decode rank's request


class ProxyFailure(_Output):
    """Ends an attempt that failed."""

    reason: str
    is_clients: bool  # whether the request itself is at fault; if not, a retry may succeed
    answer: FullResponse | None  # the engine's error response, if it sent one
    is_busy: bool = False  # whether the engine is only full or paused, which does not count against it


ProxyOutput = (
    StreamProtection | StreamResumed | StreamChunk | FullResponse | ResponseEnd | PrefillResult | ProxyFailure
)


class ProxyOutputs(msgspec.Struct, frozen=True, tag=True):
    items: list[ProxyOutput]
