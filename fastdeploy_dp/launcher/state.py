"""The launcher's state, as plain data. Each model and group has a `spec`, which says what should run.

Only `step` changes it. Times are readings of the launcher's own clock.
"""

from typing import Any, Literal

from msgspec import Struct, field

from fastdeploy_dp.config.credentials import Credentials
from fastdeploy_dp.config.devices import Host
from fastdeploy_dp.config.models import model_configs
from fastdeploy_dp.config.plan import Plan, RankPlan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.config.sources import LoadedConfig
from fastdeploy_dp.ipc.cluster import (
    ClusterView,
    GroupPart,
    GroupPhase,
    GroupSpec,
    HeadReply,
    NodeLayout,
    ReleaseSpec,
    RolloutSpec,
)
from fastdeploy_dp.ipc.control import (
    Announcement,
    Done,
    Failed,
    GatewayHeartbeat,
    Member,
    Membership,
    RankHeartbeat,
    StatusEvent,
)
from fastdeploy_dp.ipc.experts import ExpertEndpoint
from fastdeploy_dp.ipc.messages import Adapters, Load
from fastdeploy_dp.launcher.cluster.registry import Registry
from fastdeploy_dp.launcher.release import Release


class Node(Struct, frozen=True):
    """What is settled when the launcher starts."""

    name: str  # differs for each start, and is unique in the deployment
    host: Host
    plan: Plan
    layout: NodeLayout
    is_worker: bool  # whether it joins a head
    api_ports: tuple[int, ...]  # one for each API server; a worker node has none without --serve-api
    store_address: str | None = None  # where other nodes look up its stored responses


class Resources(Struct, frozen=True):
    """What the parent holds for the controller. The numbers of sockets are descriptors."""

    suffix: str  # of the run folder
    state_folder: str | None
    saves_spec: bool  # in that folder
    host: str  # as bound; may be a wildcard
    api: list[int]  # one for each API server; servers that share a port share the socket
    by_rank: dict[int, int]  # the sockets at `rank_ports`, and their ports
    head_address: str | None  # as ZMQ writes it
    # The controller inherits these.
    control: int
    head: int | None  # only if this launcher is the head
    probe: int | None  # at --probe-port
    store: int | None  # where other nodes look up stored responses


# Models.


class ModelSpec(Struct, frozen=True):
    rollout: RolloutSpec
    ranks: int | None  # on this node; None until a model that `reload` has added gets its devices
    previous_ranks: int | None = None  # returns if an added rank cannot start. 0 for a new model
    force_removals: bool = False  # whether surplus ranks may go although no other is ready
    is_dropped: bool = False  # from the config file


class Model(Struct):
    key: int  # never changes, and is never used for another model
    spec: ModelSpec
    cfg: Config  # its settings in force
    loaded: Config  # as the files gave them when they were last read; a command does not change this
    names: tuple[str, ...]  # that clients may use: the main one, its aliases, and earlier main ones
    first_name: str
    planned: tuple[RankPlan, ...] = ()  # its ranks, until it has been fetched and they become groups
    disabled_at_start: frozenset[int] = frozenset()  # positions in `planned`
    unproven: dict[str, Any] = {}  # what `loaded` had before changes that may still fail
    # What has come of the spec. The first three go by the id of a ReleaseSpec.
    releases: dict[str, Release] = {}
    builds: dict[str, str | None] = {}  # those under way, with their latest line of progress
    build_failures: dict[str, Failed] = {}
    retry_at: float = 0.0  # of a build that has failed
    committed: str | None = None  # the release whose settings `cfg` has
    refusal: Failed | None = None  # why the latest requested release reached no rank
    rollback: Failed | None = None  # why the latest rollout was undone
    scale_failure: Failed | None = None  # why the latest added ranks were given up
    leaving_since: float | None = None  # it only finishes the requests that it has

    @staticmethod
    def new(key: int, cfg: Config, loaded: Config, release: ReleaseSpec, **spec: Any) -> "Model":
        return Model(key, ModelSpec(RolloutSpec(release), **spec), cfg, loaded, cfg.names, cfg.names[0])

    @property
    def rollout(self) -> RolloutSpec:
        return self.spec.rollout

    @property
    def release(self) -> Release | None:
        """The one that its groups should run. None until that has been built."""
        return self.releases.get(self.rollout.release.id)

    @property
    def is_leaving(self) -> bool:
        return self.leaving_since is not None

    @property
    def fetch_failure(self) -> Failed | None:
        """Why it has no release at all."""
        return None if self.committed else self.build_failures.get(self.rollout.release.id)


# Processes.


class ProcessKey(Struct, frozen=True, array_like=True):
    kind: Literal["rank", "api"]
    index: int  # a rank's slot on this node, or an API server's row of the counters


class Process(Struct):
    """What events have told of one child process."""

    started_at: float
    last_heard: float
    version: str | None  # of this package
    pid: int | None = None
    exit: str | None = None  # how it died, such as "was killed by SIGKILL"
    killed: bool = False  # it or its engine, by SIGKILL and not for lack of memory
    gone: bool = False  # it and all its descendants have ended
    unkillable: bool = False  # something of it has outlived SIGKILL
    log_tail: str = ""  # once it is gone
    fatal_error: Failed | None = None
    # Only for a rank.
    phase: str = "starting Python"
    announcement: Announcement | None = None
    signalled: bool = False  # it has announced itself, and has set its slot in the readiness array
    rank_heartbeat: RankHeartbeat = RankHeartbeat(Load(), has_served=False)
    expert_endpoint: ExpertEndpoint | None = None
    fault: str | None = None  # the latest that a drill has injected
    # Only for an API server.
    gateway_heartbeat: GatewayHeartbeat | None = None

    @property
    def live_pid(self) -> int | None:
        return None if self.exit else self.pid


class Slot(Struct):
    """A rank's current process, and the history of the earlier ones."""

    process: Process | None = None
    incarnation: int = 0  # never reset, even if the slot is scaled away and added again
    starts: int = 0
    crashes: int = 0
    killed_from_outside: bool = False  # in its latest crash
    last_error: str | None = None
    earlier_prefill_tokens: int = 0


NEXT_PHASES: dict[GroupPhase, set[GroupPhase]] = {
    "waiting": {"loading", "stopping"},  # no processes; it waits for its backoff, its turn or other nodes
    "loading": {"loaded", "stopping"},
    "loaded": {"ready", "stopping"},  # it waits until its parts on other nodes have loaded too
    "ready": {"draining", "stopping"},
    "draining": {"ready", "stopping"},  # back to ready if the group that was to take its requests fails
    "stopping": {"waiting"},
}


class Crash(Struct, frozen=True):
    slot: int
    cause: str
    while_starting: bool


class Group(Struct):
    """The unit of restart: ranks that start and stop together. Usually it is a single rank."""

    plans: tuple[RankPlan, ...]  # of its ranks on this node
    spec: GroupSpec
    release: str  # the id of the one that it runs
    generation: int = 0  # of the spec that it runs
    phase: GroupPhase = "waiting"
    ready_at: float = 0.0
    deadline: float | None = None  # waiting: the end of its backoff. Draining: when the requests must move
    attempts: int = 0  # makes each offer of `part` unique
    has_stopped: bool = False  # at least once, so it is restarting rather than starting
    has_drained: bool = False  # it was stopped in order to follow its spec, and has yet to start again
    updated_by: str | None = None  # the id of the latest release that replaced one with which it could start
    crash: Crash | None = None  # why it is stopping, unless that was planned
    consecutive_failures: int = 0
    has_failed: bool = False  # it has used up --crash-budget, and has not been ready since
    start_failure: Failed | None = None  # of its latest start
    part: GroupPart | None = None  # only if other nodes hold ranks of this group too

    @property
    def number(self) -> int:
        return self.plans[0].group

    @property
    def model(self) -> int:
        return self.plans[0].model

    def startup_phase(self, process: Process | None) -> str:
        """What one of its ranks is doing while it is not ready, in words that can follow "while"."""
        if self.part and self.phase in ("waiting", "loaded"):
            return "waiting for its group's other nodes"
        return process.rank_heartbeat.lacking or process.phase if process else "waiting for its turn to start"


class ApiServer(Struct):
    row: int
    phase: Literal["waiting", "running", "stopping"] = "waiting"
    restarts: int = 0
    consecutive_failures: int = 0
    retry_at: float = 0.0


class ApiSwap(Struct):
    """The replacement of one API server. `row` is the new one's while it starts, and then the old one's."""

    index: int
    row: int
    phase: Literal["starting", "retiring", "stopping"] = "starting"
    since: float = 0.0
    failure: str | None = None


class Upgrade(Struct):
    earlier_version: str | None
    is_handing_over: bool = True  # otherwise the API servers are being replaced
    failure: Failed | None = None  # once set, the earlier version is taking over again
    outcome: Done | Failed | None = None


class HeadContact(Struct):
    """What a worker node knows of its head."""

    last_heard: float
    last_accepted: float  # as `last_heard`, but a refusal does not count
    reply: HeadReply = HeadReply()  # empty while the head is lost
    rollout: RolloutSpec | None = None  # the head's, as last heard
    admitted: bool = False  # at least once
    trouble: str | None = None
    joined_at: float = 0.0  # most recently
    view: ClusterView | None = None  # with --serve-api; kept while the head is lost
    expert_members: list[Member] = []  # of the other nodes; also kept


Stage = Literal["starting", "serving", "draining", "stopping", "stopped"]


class State(Struct):
    node: Node
    version: str | None  # of this package
    # The spec of the whole deployment.
    cfg: Config  # each model has its own too
    credentials: Credentials
    loaded: LoadedConfig | None  # None if a program gave the settings, so that there is nothing to read
    settings_version: int = 0  # counts the changes to what API servers get as their settings
    adapters: Adapters = Adapters(0, {})
    stop: Literal["drain", "now"] | None = None
    keeps_spec: bool = True  # on disk, for the next start
    # Its parts.
    models: dict[int, Model] = {}  # by key
    last_model_key: int = 0
    groups: dict[int, Group] = {}  # by number
    slots: dict[int, Slot] = {}
    api_servers: dict[int, ApiServer] = {}
    api_processes: dict[int, Process] = {}  # by row
    api_swap: ApiSwap | None = None
    upgrade: Upgrade | None = None  # the latest
    registry: Registry = field(default_factory=Registry)  # empty unless this is a head
    head: HeadContact | None = None  # only on a worker node
    # How it is getting on.
    stage: Stage = "starting"
    stage_since: float = 0.0
    controller_pid: int | None = None
    has_announced: bool = False  # that it serves
    failure: Failed | None = None  # why the launcher is stopping, unless it was asked to
    uncovered_since: dict[int, float] = {}  # the groups that should go down, but that no other can cover for
    stuck: dict[int, str] = {}  # those of them that have waited too long, and why
    published: Membership | None = None  # in this node's own numbers
    sent: Membership | None = None  # the same as the API servers got it, with the ranks of all nodes
    history: list[StatusEvent] = []

    @property
    def model(self) -> Model:
        """The first model. A deployment with several nodes has no other."""
        return next(iter(self.models.values()))

    @property
    def is_stopping(self) -> bool:
        return self.stage in ("stopping", "stopped")

    def process(self, key: ProcessKey) -> Process:
        process = self.slots[key.index].process if key.kind == "rank" else self.api_processes[key.index]
        assert process, "only a process that was started has events"
        return process


class Checkpoint(Struct, frozen=True):
    """What a controller starts from: at the first start, after a crash and in an upgrade alike."""

    protocol: int
    resources: Resources
    state: State
    now: float


def initial_state(
    node: Node,
    version: str | None,
    cfg: Config,
    credentials: Credentials,
    loaded: LoadedConfig | None,
    now: float,
) -> State:
    state = State(node, version, cfg, credentials, loaded, stage_since=now)
    state.api_servers = {index: ApiServer(index) for index in range(len(node.api_ports))}
    if node.is_worker:
        state.head = HeadContact(now, now)
    else:
        state.registry = Registry.expecting(cfg, node.layout, now)
    as_read, release = model_configs(loaded.cfg if loaded else cfg), ReleaseSpec(f"{node.name}/launch")
    for key, model_cfg in enumerate(model_configs(cfg)):
        planned = node.plan.of_model(key).ranks
        state.models[key] = Model.new(key, model_cfg, as_read[key], release, ranks=len(planned))
        state.models[key].planned, state.last_model_key = planned, key
    return state
