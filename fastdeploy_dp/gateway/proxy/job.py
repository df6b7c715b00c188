"""A request for an external engine, with all that another rank needs in order to take it over."""

from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Protocol

import msgspec

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.dispatch.job import Job
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE
from fastdeploy_dp.ipc.proxy import FullResponse, ProxyRequest, ResumeState, StreamChunk

TEXT_BLOCK_BYTES = 4 * BLOCK_SIZE  # about as many tokens as a KV block holds
MAX_HASHED_BYTES = 256 << 10


class ProxyListener(Protocol):
    def on_events(self, data: bytes) -> None: ...

    def on_full_response(self, response: FullResponse) -> None: ...

    def on_end(self, summary: str) -> None: ...

    def on_failure(self, error: ApiError) -> None: ...


@dataclass(slots=True, eq=False, kw_only=True)
class ProxyJob(Job):
    listener: ProxyListener
    request: ProxyRequest
    can_split: bool = False  # whether its route can use prefill and decode ranks
    is_one_sequence: bool = True
    has_sent: bool = False  # anything to the client
    attempt_has_output: bool = False
    tokens: int = 0
    resume_state: ResumeState | None = None  # None unless the stream can be continued
    failures: int = 0  # attempts that failed although their rank lived on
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
        return not self.has_sent or self.resume_state is not None

    def block_hashes(self) -> list[bytes]:
        return self.request.blocks

    def report_failure(self, error: ApiError) -> None:
        self.listener.on_failure(error)

    def record(self, chunk: StreamChunk) -> None:
        self.has_sent = self.attempt_has_output = True
        self.tokens += chunk.tokens
        if chunk.text is None:
            self.resume_state = None
        elif state := self.resume_state:
            state.texts.append(chunk.text)
            state.ids += chunk.ids
            state.tokens = self.tokens


def text_block_hashes(body: dict[str, Any]) -> list[bytes]:
    """Identifies the prompt's prefixes. We have no tokenizer for an external engine, so we hash the JSON."""
    prompt = next(filter(None, map(body.get, ("messages", "prompt", "input"))), "")
    text = msgspec.json.encode([body.get("tools"), prompt])[:MAX_HASHED_BYTES]
    digest = blake2b(msgspec.json.encode([body.get("model"), body.get("cache_salt")]), digest_size=16)
    hashes = []
    for end in range(TEXT_BLOCK_BYTES, len(text) + 1, TEXT_BLOCK_BYTES):
        digest.update(text[end - TEXT_BLOCK_BYTES : end])
        hashes.append(digest.digest())
    return hashes
