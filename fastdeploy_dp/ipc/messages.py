"""The messages between an API server and a rank, as MessagePack over ZMQ.

A program can generate tokens through an ExpertService with Generate, Sampling and Abort, and read Greeting,
Step, Output, Logprobs and Refusal. Those, `encode` and `decode_from_rank` are public. The rest may change.
"""

from typing import Literal

import msgspec

from fastdeploy_dp.ipc.proxy import CheckEngine, EngineUse, Release, Reserve, TunnelData
from fastdeploy_dp.ipc.weights import HasWeights, LoadWeights

FinishReason = Literal["stop", "length", "error", "abort"]  # only an API server aborts
PROBE_TOKENS = 4  # the length of the answer with which an API server checks a rank


class ThinkingLimit(msgspec.Struct, frozen=True):
    """If the think block is still open after `tokens` output tokens, the rank closes it."""

    tokens: int
    opening: int | None  # the tag's token id; None if the prompt has opened the block
    closing: int


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True):
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    seed: int = 0
    stop_token_ids: tuple[int, ...] = ()
    min_tokens: int = 0
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to list beside each token
    prompt_logprobs: bool = False
    grammar: str | None = None  # in llguidance's Lark syntax; the API server has checked that it compiles
    thinking_limit: ThinkingLimit | None = None


class KvPeer(msgspec.Struct, frozen=True):
    """How another rank reaches this one's KV blocks."""

    token: str
    store: str  # the name of its node's KV file
    protocols: tuple[str, ...]
    receiver_address: str
    data_address: str | None
    memory_path: str  # of use only on the same host
    shares_cache: bool = True  # whether the other ranks with that store can find what it computes


class Ticket(msgspec.Struct, frozen=True):
    """Tells a rank where to fetch a request's KV."""

    peer: KvPeer
    # From a prefill rank, which has all tokens but the last. Otherwise it is from a rank that drains, which
    # has the full blocks, and those are fetched only if that is quicker than computing them.
    is_hand_over: bool


# To a rank.


class Generate(msgspec.Struct, frozen=True, tag=True):
    """`key` names one attempt at a request, so that late output of an earlier attempt matches nothing."""

    key: int
    prompt: list[int]
    sampling: Sampling
    output: list[int] = []  # what earlier attempts produced
    cache_salt: str = ""
    hand_off: bool = False  # stop after one token, and keep the KV for a decode rank to fetch
    ticket: Ticket | None = None


class Abort(msgspec.Struct, frozen=True, tag=True):
    """Stops a request. On a prefill rank, it also frees the KV that is leased for that request."""

    key: int


class Retire(msgspec.Struct, frozen=True, tag=True):
    """Tells a rank that keeps failing requests to exit, so that its launcher replaces it."""

    reason: str


class CheckTransfer(msgspec.Struct, frozen=True, tag=True):
    """Asks a decode rank to test whether it can fetch KV from this prefill rank."""

    source: KvPeer


class EngineCall(msgspec.Struct, frozen=True, tag=True):
    """Asks a rank to send this to its external engine as it is. No client's request becomes one."""

    key: int
    method: str
    path: str
    body: bytes = b""


class AdapterCall(msgspec.Struct, frozen=True):
    """The request that gives an external engine a LoRA adapter."""

    path: str
    body: str
    made_ns: int  # tells a repeated call apart, since the files at that path may have changed
    model: int = 0  # the key of the model that it adapts
    owner: str | None = None  # the key name that loaded it


class Adapters(msgspec.Struct, frozen=True, tag=True):
    """Every LoRA adapter that a rank should have. Each API server sends this, and the newest one wins."""

    changed_ns: int
    calls: dict[str, AdapterCall]


# To an API server.


class Logprobs(msgspec.Struct, frozen=True, array_like=True):
    chosen: float
    top: list[tuple[int, float]]
    rank: int = 0  # of the chosen token; 1 is the likeliest


class Failure(msgspec.Struct, frozen=True):
    cause: Literal["grammar", "model"]
    detail: str


class Output(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    key: int
    position: int  # output tokens before this one
    token: int | None  # None when only the prompt was to be scored
    finish: FinishReason | None = None
    cached_tokens: int = 0  # in an attempt's first output
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None  # from the second prompt token on
    is_handed_off: bool = False  # the rank has stopped, and keeps the KV under a lease
    failure: Failure | None = None  # if `finish` is "error"; there is then no token
    queued_ms: int = 0  # in an attempt's first output: how long it waited for a place in the batch


class Load(msgspec.Struct, frozen=True, array_like=True):
    running: int = 0
    waiting: int = 0
    kv_blocks_used: int = 0
    prefill_tokens: int = 0  # prompt tokens computed since the process started
    restored_tokens: int = 0  # copied from elsewhere on the node
    received_tokens: int = 0  # from prefill ranks, and from draining ranks of other nodes
    host_blocks_used: int = 0
    cache_manager_pid: int | None = None
    expert_rows: tuple[int, ...] = ()  # with expert parallelism: computed by each expert, in all layers


class Step(msgspec.Struct, frozen=True, tag=True):
    """One engine step's outputs for one API server; without outputs, a load report."""

    outputs: list[Output]
    load: Load
    stored: list[bytes] = []  # hashes of the blocks that the rank has gained
    dropped: list[bytes] = []


class Greeting(msgspec.Struct, frozen=True, tag=True):
    """A rank's first message on each connection. A second one means that the connection had broken."""

    load: Load
    stored: list[bytes]
    engine: bytes = b""  # an external engine's EngineInfo, encoded
    weights: str = ""  # as in HasWeights


class TransferChecked(msgspec.Struct, frozen=True, tag=True):
    source_token: str
    worked: bool
    detail: str  # the protocol, or the reason for failing


class Refusal(msgspec.Struct, frozen=True, tag=True):
    """The request is at fault, so no other rank need try it."""

    key: int
    reason: str


class EngineAnswer(msgspec.Struct, frozen=True, tag=True):
    key: int  # of the EngineCall, Reserve or CheckEngine
    status: int  # 0 if there was no answer; `body` then says why
    body: bytes = b""


_AboutEngine = Adapters | EngineCall | EngineUse | Reserve | Release | CheckEngine | TunnelData
ToRank = Generate | Abort | Retire | CheckTransfer | LoadWeights | _AboutEngine
FromRank = Greeting | Step | TransferChecked | Refusal | EngineAnswer | HasWeights | TunnelData

encode = msgspec.msgpack.Encoder().encode
decode_to_rank = msgspec.msgpack.Decoder(ToRank).decode
decode_from_rank = msgspec.msgpack.Decoder(FromRank).decode
