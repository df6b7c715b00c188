"""A request for an external engine, with all that another rank needs in order to take it over."""

from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, Protocol

import msgspec

from fastdeploy_dp.external.attempt import EngineRequest
from fastdeploy_dp.external.slot_move import SlotMove
from fastdeploy_dp.external.streams.events import Ending
from fastdeploy_dp.external.streams.transcript import SentEvents
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.dispatch.job import Job, RankLink
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE
from fastdeploy_dp.ipc.messages import AdapterCall
from fastdeploy_dp.ipc.openai_wire import LOAD_ADAPTER
from fastdeploy_dp.ipc.proxy import Protection

TEXT_BLOCK_BYTES = 4 * BLOCK_SIZE  # about as many tokens as a KV block holds
MAX_HASHED_BYTES = 256 << 10
MAX_WASTED_SECONDS = 10.0


class ProxyListener(Protocol):
    def on_events(self, events: bytes) -> None: ...

    def on_end(self, ending: Ending, output_tokens: int) -> None: ...

    def on_failure(self, error: ApiError) -> None: ...

    def on_abort(self, job: "ProxyJob") -> None: ...

    def start_over(self) -> None:
        """Forgets the events so far. Called only for a job that `can_start_over`."""


@dataclass(slots=True, eq=False, kw_only=True)
class ProxyJob(Job):
    listener: ProxyListener
    request: EngineRequest
    can_split: bool = False  # whether its route can use prefill and decode ranks
    is_one_sequence: bool = True
    # It names a stored response, which only one engine has. We ask the ranks in turn until it is found.
    refers_to_state: bool = False
    can_start_over: bool = False  # the engine streams it, but its client gets nothing before the end
    attempt_has_output: bool = False
    is_decoding: bool = False  # whether its next token needs nothing but to be passed on
    tokens: int = 0
    sent: SentEvents = field(default_factory=SentEvents)
    adapter: tuple[str, AdapterCall] | None = None  # the LoRA adapter that it names, as it was loaded then
    faulty_links: tuple[RankLink, ...] = ()  # those of `failed_on` where it may have been the rank's fault
    prompt_tokens: int = 0  # an estimate, for an engine with a limit on KV tokens
    extra_tokens: int = 0  # reserved beyond the estimate; doubles each time that the engine overflows
    slot_move: SlotMove | None = None  # for its next attempt
    # With prefill and decode ranks; see placement.py.
    kv_fields: dict[str, Any] | None = None  # from a prefill rank that has finished
    prefill_job: "ProxyJob | None" = None  # that runs at the same time
    decode_job: "ProxyJob | None" = None  # whose `prefill_job` this is

    @property
    def output_tokens(self) -> int:
        return self.tokens

    @property
    def length(self) -> int:
        return len(self.request.blocks) * BLOCK_SIZE + self.tokens

    @property
    def protection(self) -> Protection | None:
        return self.sent.protection

    @property
    def principal(self) -> "ProxyJob":
        return self.decode_job or self

    @property
    def needs_room(self) -> bool:
        return self.generates and self.kv_fields is None

    @property
    def generates(self) -> bool:
        return self.request.runs_model and self.request.path != LOAD_ADAPTER

    def start_over(self) -> None:
        self.sent, self.tokens, self.charged_output, self.binding.first = SentEvents(), 0, 0, None
        self.listener.start_over()

    def is_queued(self, now: float) -> bool:
        """Without a stream we cannot tell whether the engine has begun, so we go by the attempt's age."""
        is_paired = self.prefill_job or self.decode_job or self.refers_to_state
        is_young = self.is_streamed or now - self.started_at < MAX_WASTED_SECONDS
        return is_young and not (self.attempt_has_output or is_paired)

    def block_hashes(self) -> list[bytes]:
        return self.request.blocks

    def report_failure(self, error: ApiError) -> None:
        self.listener.on_failure(error)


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
