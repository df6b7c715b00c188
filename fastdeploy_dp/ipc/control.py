"""What the launcher exchanges with its children and with operators: one JSON object per line."""

from typing import Literal

import msgspec

from fastdeploy_dp.ipc.messages import AdapterCall, Adapters, KvPeer, Load

CONTROL_SOCKET = "control.sock"  # in the run folder
MAX_LINE_BYTES = 16 << 20

RankState = Literal["starting", "ready", "draining", "restarting", "failed"]
Stage = Literal["starting", "serving", "draining"]
# How an external engine's prefill and decode ranks get a request: one after the other, or both at once.
Pairing = Literal["in turn", "together"]


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


def to_line(message: _Message) -> bytes:
    return msgspec.json.encode(message) + b"\n"


# From a child, over the socket that it inherits.


class Phase(_Message, frozen=True):
    text: str


class Announcement(_Message, frozen=True):
    role: str
    node_id: str
    address: str
    model_version: str
    max_model_len: int
    kv_blocks: int
    kv_peer: KvPeer | None  # None without a cache manager
    tasks: tuple[str, ...] = ("generate",)  # or embed, rerank, score, classify
    # The rest is for an external engine.
    engine_pid: int | None = None
    models: list[str] = []  # the names that it answers to
    pairing: Pairing | None = None
    registration: str = ""  # JSON that tells its partner in a pair how to reach it


class Beat(_Message, frozen=True):
    """Sent by a rank's token loop while it computes or has nothing to do; never by a side thread."""

    load: Load
    has_served: bool


class Pulse(_Message, frozen=True):
    """Sent by an API server's event loop."""

    version: int  # of the membership that it acts on
    open_requests: int
    busy_ranks: list[int]
    models_in_use: list[str]


class Failed(_Message, frozen=True):
    """A child's last words, or the answer to a command that failed."""

    message: str
    exit_code: int = 1


class SetAdapter(_Message, frozen=True):
    """From an API server: an adapter that every rank is to have from now on, or with None no longer."""

    name: str
    call: AdapterCall | None


decode_from_child = msgspec.json.Decoder(Phase | Announcement | Beat | Pulse | Failed | SetAdapter).decode


# To API servers.


class Member(msgspec.Struct, frozen=True):
    rank: int
    role: str
    state: RankState
    devices: tuple[str, ...]
    group: int
    pid: int | None
    restarts: int
    crashes: int
    last_error: str | None
    announcement: Announcement | None  # None unless the rank is ready or draining
    node_id: str
    earlier_prefill_tokens: int  # computed by the processes before this one


class ApiServerInfo(msgspec.Struct, frozen=True):
    pid: int | None
    port: int
    restarts: int


class Membership(_Message, frozen=True):
    version: int
    stage: Stage
    members: list[Member]
    api_servers: list[ApiServerInfo]
    names: list[str]  # that clients may use for the model, newest first
    models: dict[str, str]  # version to folder
    awaited_model: str | None  # the version to wait for while no rank is ready; None if that is not settled
    adapters: Adapters = Adapters(0, {})


decode_membership = msgspec.json.Decoder(Membership).decode


# From an operator, over the control socket: one command per connection.


class Describe(_Message, frozen=True):
    pass


class Restart(_Message, frozen=True):
    rank: int
    force: bool = False


class RollingRestart(_Message, frozen=True):
    settings: dict[str, str] = {}
    force: bool = False


class Scale(_Message, frozen=True):
    ranks: int
    force: bool = False


class SetRole(_Message, frozen=True):
    rank: int
    role: Literal["mixed", "prefill", "decode"]
    force: bool = False


class Harm(_Message, frozen=True):
    """For drills. The launcher sends the signal, since only it knows that the pid is still the rank's."""

    rank: int
    how: Literal["kill", "freeze"]


# The steps of a restart, which the head has a joined launcher take.


class Revise(_Message, frozen=True):
    """Fetches and checks the model for these settings, and answers with its version last. Touches no rank."""

    settings: dict[str, str]


class Renew(_Message, frozen=True):
    """Replaces a rank's group."""

    rank: int
    revised: bool


class KeepRevision(_Message, frozen=True):
    pass


Command = Describe | Restart | RollingRestart | Scale | SetRole | Harm | Revise | Renew | KeepRevision
decode_command = msgspec.json.Decoder(Command).decode


# To an operator: any number of Progress, then one of the others.


class Progress(_Message, frozen=True):
    text: str


class Description(_Message, frozen=True):
    pid: int
    host: str  # as bound; may be a wildcard
    ports: list[int]
    log_dir: str
    stall_timeout: float
    startup_timeout: float
    membership: Membership
    loads: dict[int, Load]  # by rank
    rank_ports: list[int] = []


class Done(_Message, frozen=True):
    text: str


Reply = Progress | Description | Done | Failed
decode_reply = msgspec.json.Decoder(Reply).decode
