"""The messages that the launcher exchanges with its children and with operators: a JSON object per line."""

from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from fastdeploy_dp.ipc.experts import ExpertEndpoint, ExpertShare
from fastdeploy_dp.ipc.messages import AdapterCall, Adapters, EngineAnswer, KvPeer, Load
from fastdeploy_dp.ipc.weights import PauseMode, Weights

CONTROL_SOCKET = "control.sock"  # in the run folder
MAX_LINE_BYTES = 16 << 20
# In a planned restart, requests that can move get this many seconds to finish where they are. Moving the
# rest loses nothing, but they have to be computed again.
FINISH_IN_PLACE = 3.0

# A rank is waiting if it has been ready, but lacks experts that other ranks hold. It is idle if it has no
# process, because the load does not need it or other models have the devices.
RankState = Literal["starting", "ready", "waiting", "draining", "restarting", "failed", "disabled", "idle"]
Role = Literal["mixed", "prefill", "decode"]
Stage = Literal["starting", "serving", "draining"]
# How an external engine's prefill and decode ranks get a request: one after the other, or both at once.
Pairing = Literal["in turn", "together"]


def to_line(message: msgspec.Struct) -> bytes:
    return msgspec.json.encode(message) + b"\n"


# From a child to the launcher, over the socket that the child inherits.


class StartupPhase(msgspec.Struct, frozen=True, tag=True):
    """What a starting rank is doing now, such as "loading weights"."""

    text: str


class Announcement(msgspec.Struct, frozen=True, tag=True):
    """A rank has loaded its model: where to reach it, and what it can do."""

    role: str
    node_id: str
    address: str
    model_version: str
    max_model_len: int
    kv_blocks: int
    kv_peer: KvPeer | None  # None with an external engine
    tasks: tuple[str, ...] = ("generate",)  # or embed, rerank, score, classify
    max_sequences: int = 0  # that it runs at once; 0 if unknown
    kv_tokens: int = 0  # that its caches hold; 0 if unknown
    # The rest is set only by a rank with an external engine.
    fails_when_full: bool = False  # whether it fails all its sequences if together they exceed `kv_tokens`
    engine_pid: int | None = None
    models: list[str] = []  # the model names that the engine lists
    takes_any_name: bool = False  # see EngineApi
    pairing: Pairing | None = None
    registration: str = ""  # JSON that tells the other side of a prefill/decode pair how to reach it
    probe: tuple[str, str] | None = None  # the path and body of a small request that the engine can answer
    missing_routes: tuple[str, ...] = ()  # those of the Responses and Messages APIs that the engine lacks
    resume_strategies: dict[str, list[str]] = {}  # that can resume a chat, in its "text" and its "reasoning"
    # By route, as JSON: an answer without its values. Only where a stream adds up to the engine's own answer.
    blank_answers: dict[str, str] = {}
    returns_routed_experts: bool = False
    tcp_address: str | None = None  # for other nodes, if `address` is a Unix socket


class RankHeartbeat(msgspec.Struct, frozen=True, tag=True):
    """Proof of progress. A rank sends it from its token loop, never from a side thread."""

    load: Load
    has_served: bool
    is_paused: bool = False  # its engine is paused, asleep or without weights
    lacking: str | None = None  # such as "waiting for experts 0-3", if no peer answers for those


def idle_heartbeat_interval(stall_timeout: float) -> float:
    """How often a rank sends a heartbeat that holds no news."""
    return min(1.0, stall_timeout / 8)


class Demand(msgspec.Struct, frozen=True):
    """A model's jobs."""

    running: int = 0
    waiting: int = 0
    longest_wait: float = 0.0


class GatewayHeartbeat(msgspec.Struct, frozen=True, tag=True):
    """Sent by an API server's event loop. It tells the launcher when a drain is complete."""

    version: int  # of the membership that the server acts on
    open_requests: int
    busy_ranks: list[int]  # the ranks on which it has requests
    models_in_use: list[str]  # the model versions, and ids of weights, that open requests are bound to
    has_all_models: bool = True  # whether it could read the files of each
    demand: dict[int, Demand] = {}  # for each model with --min-dp that has had a request since the last one
    regressions: dict[str, int] = {}  # by a release on trial: the requests that only its ranks have failed


class Failed(msgspec.Struct, frozen=True, tag=True):
    """A child's fatal error, or the answer to a command that failed. Every protocol version can read it."""

    message: str
    exit_code: int = 1
    port_taken: bool = False  # a start with other ports may work
    engine_killed: bool = False  # a rank's external engine died of SIGKILL

    @property
    def summary(self) -> str:
        """The first line. The end of a log may follow it."""
        return self.message.partition("\n")[0]

    def reworded(self, before: str = "", after: str = "") -> "Failed":
        """The same failure with more words around its summary."""
        rest = self.message.removeprefix(self.summary)
        return Failed(f"{before}{self.summary}{after}{rest}", self.exit_code)


class SetAdapter(msgspec.Struct, frozen=True, tag=True):
    """From an API server: load this LoRA adapter on every rank, or unload it if `call` is None."""

    name: str
    call: AdapterCall | None


FromChild = (
    StartupPhase | ExpertEndpoint | Announcement | RankHeartbeat | GatewayHeartbeat | Failed | SetAdapter
)
decode_from_child = msgspec.json.Decoder(FromChild).decode


# From the launcher to API servers.


class RankId(msgspec.Struct, frozen=True, array_like=True):
    """Identifies one process of one rank. A rank's number is only for people, metrics and commands."""

    node: str  # the name of its launcher, which differs for each start of that launcher
    slot: int  # its place among that launcher's ranks
    incarnation: int  # counts the processes that have run in that slot


class Member(msgspec.Struct, frozen=True):
    """One rank, as API servers and operators see it."""

    rank: int  # its number, which never changes while its launcher is part of the deployment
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
    earlier_prefill_tokens: int  # computed by its earlier incarnations
    id: RankId | None = None  # None while its launcher is not connected
    killed_from_outside: bool = False  # whether its latest crash was a SIGKILL, and not for lack of memory
    model: int = 0  # the key of its model
    model_version: str = ""  # that it runs, or is about to load
    phase: str | None = None  # what it is doing while it starts or waits
    is_paused: bool = False  # it shows as draining, and gets no request even if no other rank is ready
    is_going_idle: bool = False  # the same, for a rank that only finishes the requests that it has
    code_version: str | None = None  # of this package, in its process
    host: str = ""  # its name; several launchers may share it
    release: str = ""  # the id of the one that it runs
    weights: Weights = Weights()  # that it has, or is about to load
    lacks_weights: bool = False  # it is paused, because it does not have the current ones; `phase` says why
    # The rest is set only with expert parallelism in the built-in engine.
    experts: ExpertShare | None = None
    expert_endpoint: ExpertEndpoint | None = None  # while it answers calls for them
    experts_are_leaving: bool = False  # it is about to be stopped

    @property
    def node(self) -> str | None:
        return self.id.node if self.id else None

    @property
    def shown_state(self) -> RankState:
        return "waiting" if self.lacks_weights else self.state

    def for_other_nodes(self) -> "Member":
        if not (self.announcement and self.announcement.tcp_address):
            return self
        replace = msgspec.structs.replace
        return replace(self, announcement=replace(self.announcement, address=self.announcement.tcp_address))


def can_answer(members: Iterable[Member]) -> bool:
    """Whether these ranks can answer a request. Those that pair "together" need both roles of one version."""
    halves = set()
    for member in members:
        if announcement := member.announcement:
            if announcement.pairing != "together" or member.role == "mixed":
                return True
            halves.add((member.weights.id, member.role))
    return any((version, "decode") in halves for version, role in halves if role == "prefill")


class ApiServerInfo(msgspec.Struct, frozen=True):
    pid: int | None
    port: int
    restarts: int
    version: str | None = None  # of this package, in its process


class ServedModel(msgspec.Struct, frozen=True):
    key: int  # never changes, and is never used for another model
    names: list[str]  # that clients may use, the main one first
    first_name: str  # its main name when it was added; metrics keep that through a change of name
    versions: list[str]  # none until it has been fetched, and two during a rolling restart to a new one
    error: str | None = None  # why it cannot serve; requests then fail at once instead of waiting
    is_leaving: bool = False  # it only finishes the requests that it has
    progress: str | None = None  # while it is being fetched
    version_names: dict[str, str] = {}  # the name that an answer of each version reports
    min_dp: int | None = None  # if its number of ranks follows the load
    max_model_len: int | None = None  # if that is known before a rank has loaded it
    pause: PauseMode | None = None
    weights: dict[str, Weights] = {}  # by version: those that its ranks should have. The stable one is first
    known_weights: list[Weights] = []  # all that ranks have or may come to have
    first_weights: str = ""  # the id of those that it was launched with
    trial: str | None = None  # the id of the release that a rolling restart is trying
    canary_share: float = 0.0  # of its ranks, while that rolling restart stays at some of them
    cache_resets: int = 0  # as in Training

    @property
    def loads_on_demand(self) -> bool:
        return self.min_dp == 0

    @property
    def default_version(self) -> str | None:
        return self.versions[0] if len(self.versions) == 1 else None


class StatusEvent(msgspec.Struct, frozen=True):
    time: float  # Unix time
    level: Literal["info", "error"]
    rank: int | None
    text: str  # of a rank: what follows "rank N"


class Membership(msgspec.Struct, frozen=True, tag=True):
    """All that an API server needs to know about the deployment. Each message replaces the last."""

    version: int
    stage: Stage
    members: list[Member]
    api_servers: list[ApiServerInfo]
    models: dict[str, str]  # each model version's folder; a rolling restart to a new model has two
    adapters: Adapters = Adapters(0, {})
    served: list[ServedModel] = []
    launcher_version: str | None = None  # of this package
    controller_pid: int | None = None
    settings_version: int = 0  # grows whenever the ApiSettings change
    retiring_row: int | None = None  # the API server with this row of the counters has been replaced
    view_id: str = ""  # on a worker node: names the ClusterView that its API servers get
    peer_stores: list[str] = []  # the ZMQ addresses of the other nodes' response stores
    # If other nodes serve the API too: this node's ranks that serve or will soon, on which it tries suspects.
    trial_ranks: list[int] | None = None
    events: list[StatusEvent] = []  # the latest ones, oldest first


def membership_interval(stall_timeout: float) -> float:
    """The launcher repeats the membership this often, so that API servers notice when it falls silent."""
    return min(2.0, stall_timeout / 4)


decode_membership = msgspec.json.Decoder(Membership).decode


# From an operator, over the control socket: one command per connection.


class Describe(msgspec.Struct, frozen=True, tag=True):
    pass


class Restart(msgspec.Struct, frozen=True, tag=True):
    rank: int
    force: bool = False


class RollingRestart(msgspec.Struct, frozen=True, tag=True):
    settings: dict[str, Any] = {}
    force: bool = False
    name: str | None = None  # of a model; by default, all
    remove_engine_args: tuple[str, ...] = ()  # names of the engine's flags
    canary: int = 0  # change only this many ranks


class Promote(msgspec.Struct, frozen=True, tag=True):
    name: str | None = None  # of a model; needed if there are several, as in the next three


class RollBack(msgspec.Struct, frozen=True, tag=True):
    force: bool = False
    name: str | None = None


class UpdateWeights(msgspec.Struct, frozen=True, tag=True):
    path: str
    version: str | None  # their name; by default, a hash of the files
    mode: PauseMode = "wait"
    name: str | None = None


class NameWeights(msgspec.Struct, frozen=True, tag=True):
    version: str
    name: str | None = None


class AbortAnswers(msgspec.Struct, frozen=True, tag=True):
    name: str | None = None


class ResetCache(msgspec.Struct, frozen=True, tag=True):
    """Of the built-in engine, whose blocks outlive its ranks."""

    name: str | None = None


class SetPause(msgspec.Struct, frozen=True, tag=True):
    mode: PauseMode | None  # None resumes
    keeps_cache: bool = False  # through the updates that are made during this pause
    name: str | None = None  # of a model; by default, all


class Scale(msgspec.Struct, frozen=True, tag=True):
    ranks: int
    force: bool = False
    name: str | None = None  # of a model; needed if there are several


class SetEnabled(msgspec.Struct, frozen=True, tag=True):
    rank: int
    enabled: bool
    force: bool = False


class Reload(msgspec.Struct, frozen=True, tag=True):
    dry_run: bool = False
    force: bool = False


class Upgrade(msgspec.Struct, frozen=True, tag=True):
    only_wait: bool = False  # the hand-over closes the operator's connection, who then asks for the outcome


class Stop(msgspec.Struct, frozen=True, tag=True):
    """Answered at once. The operator's program then waits for the launcher's process to exit."""

    now: bool = False


class CallEngines(msgspec.Struct, frozen=True, tag=True):
    rank: int | None  # None for all ranks with an external engine
    method: str
    path: str
    body: bytes = b""
    name: str | None = None  # of a model, to which "all" is then limited


class SetRole(msgspec.Struct, frozen=True, tag=True):
    rank: int
    role: Role
    force: bool = False


class InjectFault(msgspec.Struct, frozen=True, tag=True):
    """For drills. The launcher sends the signal, since only it knows that the pid is still the rank's."""

    rank: int
    how: Literal["kill", "freeze"]


_ForRanks = Restart | SetRole | SetEnabled | InjectFault
_ForWeights = UpdateWeights | NameWeights | SetPause | AbortAnswers | ResetCache | CallEngines
Command = _ForRanks | _ForWeights | RollingRestart | Promote | RollBack | Scale | Reload | Upgrade | Stop
decode_command = msgspec.json.Decoder(Describe | Command).decode


# To an operator: any number of Progress messages, then one of the others.


class Progress(msgspec.Struct, frozen=True, tag=True):
    text: str


class Description(msgspec.Struct, frozen=True, tag=True):
    protocol: int
    pid: int  # of the parent
    host: str  # as bound; may be a wildcard
    ports: list[int]
    log_dir: str
    stall_timeout: float
    startup_timeout: float
    membership: Membership
    loads: dict[int, Load]  # of this launcher's own ranks, by number
    rank_ports: list[int] = []
    fingerprint: str | None = None  # of the API's certificate; None without TLS
    is_worker: bool = False  # if so, the membership has only its own ranks
    admin_port: int | None = None


class Done(msgspec.Struct, frozen=True, tag=True):
    text: str


class EngineAnswers(msgspec.Struct, frozen=True, tag=True):
    by_rank: dict[int, EngineAnswer]


Reply = Progress | Description | Done | EngineAnswers | Failed
decode_reply = msgspec.json.Decoder(Reply).decode
