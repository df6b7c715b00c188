"""A request for an external engine, with all that another rank needs in order to take it over."""

from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Protocol

import msgspec

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.dispatch.dispatcher import Dispatcher
from fastdeploy_dp.gateway.dispatch.job import Job, RankLink
from fastdeploy_dp.gateway.http.record import TokenCounts
from fastdeploy_dp.gateway.proxy.sent_events import SentEvents
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE
from fastdeploy_dp.ipc.messages import AdapterCall
from fastdeploy_dp.ipc.proxy import FullResponse, Protection, ProxyRequest, StreamChunk

TEXT_BLOCK_BYTES = 4 * BLOCK_SIZE  # about as many tokens as a KV block holds
MAX_HASHED_BYTES = 256 << 10
MAX_WASTED_SECONDS = 10.0


class ProxyListener(Protocol):
    def on_events(self, data: bytes) -> None: ...

    def on_full_response(self, response: FullResponse) -> None: ...

    def on_end(self, tokens: TokenCounts) -> None: ...

    def on_failure(self, error: ApiError) -> None: ...


@dataclass(slots=True, eq=False, kw_only=True)
class ProxyJob(Job):
    dispatcher: Dispatcher
    listener: ProxyListener
    request: ProxyRequest
    can_split: bool = False  # whether its route can use prefill and decode ranks
    is_one_sequence: bool = True
    # It names a stored response, which only one engine has. We ask the ranks in turn until it is found.
    refers_to_state: bool = False
    has_sent: bool = False  # anything to the client
    attempt_has_output: bool = False
    is_decoding: bool = False  # whether its next token needs nothing but to be passed on
    tokens: int = 0
    protection: Protection | None = None  # None until a rank has said
    sent_events: SentEvents | None = None  # None unless the stream can be resumed
    adapter: tuple[str, AdapterCall] | None = None  # the LoRA adapter that it names, as it was loaded then
    is_streamed: bool = False
    is_flex: bool = False
    is_direct: bool = False  # whether this attempt bypasses the rank; see direct.py
    faulty_links: tuple[RankLink, ...] = ()  # those of `failed_on` where it may have been the rank's fault
    # With prefill and decode ranks; see disaggregation.py.
    kv_fields: bytes = b""  # JSON from a prefill rank that has finished
    prefill_job: "ProxyJob | None" = None  # that runs at the same time
    decode_job: "ProxyJob | None" = None  # whose `prefill_job` this is

    @property
    def output_tokens(self) -> int:
        return self.tokens

    @property
    def length(self) -> int:
        return len(self.request.blocks) * BLOCK_SIZE + self.tokens

    @property
    def can_move(self) -> bool:
        return not self.has_sent or self.sent_events is not None

    @property
    def principal(self) -> "ProxyJob":
        return self.decode_job or self

    def is_queued(self, now: float) -> bool:
        """Without a stream we cannot tell whether the engine has begun, so we go by the attempt's age."""
        is_paired = self.prefill_job or self.decode_job or self.refers_to_state
        is_young = self.is_streamed or now - self.started_at < MAX_WASTED_SECONDS
        return is_young and not (self.attempt_has_output or is_paired)

    def block_hashes(self) -> list[bytes]:
        return self.request.blocks

    def report_failure(self, error: ApiError) -> None:
        self.listener.on_failure(error)

    def protect(self, mode: Protection) -> None:
        if not self.has_sent:
            self.sent_events = SentEvents()
        if mode == "none":
            self.sent_events = None
        self.protection = mode if self.sent_events else "none"

    def record(self, chunk: StreamChunk) -> None:
        self.has_sent = self.attempt_has_output = True
        self.tokens += chunk.tokens
        if (sent := self.sent_events) and not sent.add(chunk.raw or chunk.data):
            self.protect("none")


def text_block_hashes(body: dict[str, Any], key_name: str | None) -> list[bytes]:
    """Identifies the prompt's prefixes. We have no tokenizer for an external engine, so we hash the JSON."""
    prompt = next(filter(None, map(body.get, ("messages", "prompt", "input"))), "")
    text = msgspec.json.encode([body.get("tools"), prompt])[:MAX_HASHED_BYTES]
    digest = blake2b(
        msgspec.json.encode([key_name, body.get("model"), body.get("cache_salt")]), digest_size=16
    )
    hashes = []
    for end in range(TEXT_BLOCK_BYTES, len(text) + 1, TEXT_BLOCK_BYTES):
        digest.update(text[end - TEXT_BLOCK_BYTES : end])
        hashes.append(digest.digest())
    return hashes
