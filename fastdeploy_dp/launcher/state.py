"""The launcher's state, as plain data. Each model and group has a `spec`, which says what should run.

Only `step` changes it. Times are readings of the launcher's own clock.
"""

from typing import Any, Literal

from msgspec import Struct

from fastdeploy_dp.config.credentials import Credentials
from fastdeploy_dp.config.plan import Host, Plan, RankPlan
from fastdeploy_dp.config.settings import Config, model_configs
from fastdeploy_dp.config.sources import LoadedConfig
from fastdeploy_dp.errors import OperationError
from fastdeploy_dp.ipc.cluster import (
    ClusterView,
    GroupPart,
    GroupPhase,
    GroupReport,
    GroupSpec,
    HeadReply,
    NodeLayout,
    Numbers,
    Pending,
    Pushed,
    ReleaseSpec,
    RolloutSpec,
    Training,
    WorkerReport,
)
from fastdeploy_dp.ipc.control import (
    Announcement,
    Done,
    Failed,
    GatewayHeartbeat,
    Member,
    Membership,
    RankHeartbeat,
    RankId,
    Role,
    StatusEvent,
)
from fastdeploy_dp.ipc.experts import ExpertEndpoint
from fastdeploy_dp.ipc.messages import Adapters, Load
from fastdeploy_dp.ipc.weights import LoadWeights, PauseMode, Weights, update_of
from fastdeploy_dp.launcher.parent_link import ProcessKey
from fastdeploy_dp.launcher.release import Release


class Node(Struct, frozen=True):
    """What is settled when the launcher starts."""

    name: str  # differs for each start, and is unique in the deployment
    host: Host
    plan: Plan
    layout: NodeLayout
    is_worker: bool  # whether it joins a head
    api_ports: tuple[int, ...]  # one for each API server; a worker node has none without --serve-api
    api_host: str = "127.0.0.1"  # as bound; may be a wildcard
    store_address: str | None = None  # where other nodes look up its stored responses


class Resources(Struct, frozen=True):
    """What the parent holds for the controller. The numbers of sockets are descriptors."""

    suffix: str  # of the run folder
    state_folder: str | None
    saves_spec: bool  # in that folder
    api: list[int]  # one for each API server; servers that share a port share the socket
    by_rank: dict[int, int]  # the sockets at `rank_ports`, and their ports
    admin: tuple[int, int] | None  # the same for --admin-port
    head_address: str | None  # as ZMQ writes it
    # The controller inherits these.
    kv_file: int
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
    is_scaled: bool = False  # whether `ranks` comes from `scale`, and not from the settings
    training: Training = Training()


class SavedRank(Struct, frozen=True, forbid_unknown_fields=True):
    """What commands have declared for a rank, in a form that outlives the launcher."""

    disabled: bool = False
    role: Role | None = None


class Model(Struct):
    key: int  # never changes, and is never used for another model
    spec: ModelSpec
    cfg: Config  # its settings in force
    loaded: Config  # as the files gave them when they were last read; a command does not change this
    names: tuple[str, ...]  # that clients may use: the main one, its aliases, and earlier main ones
    first_name: str
    planned: tuple[RankPlan, ...] = ()  # its ranks, until it has been fetched and they become groups
    restored: dict[int, SavedRank] = {}  # from the last run, by position, until that rank is in a group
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
    jobs_per_rank: float | None = None  # that its ranks ran when they were last full; see autoscaler.py
    leaving_since: float | None = None  # it only finishes the requests that it has
    first_weights: str = ""  # the id of those of its first release
    first_loaded_at: float | None = None  # when a rank first had the weights of the update under way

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
    def training(self) -> Training:
        return self.spec.training

    @property
    def pushed(self) -> Pushed | None:
        """Unless a later release has taken their place."""
        pushed = self.training.pushed
        return pushed if pushed and self.release and pushed.replaces == self.release.weights.id else None

    def weights_for(self, release: Release) -> Weights:
        """Those that a rank with this release must have."""
        weights, pushed = release.weights, self.training.pushed
        if pushed and pushed.replaces == weights.id:
            weights = Weights(pushed.id, update_of(pushed.id))
        return self.named(weights)

    def named(self, weights: Weights) -> Weights:
        return Weights(weights.id, self.training.names.get(weights.id, weights.name))

    @property
    def current_weights(self) -> Weights:
        return self.weights_for(self.release) if self.release else Weights()

    @property
    def is_leaving(self) -> bool:
        return self.leaving_since is not None

    @property
    def fetch_failure(self) -> Failed | None:
        """Why it has no release at all."""
        return None if self.committed else self.build_failures.get(self.rollout.release.id)

    @property
    def maps_decode_memory(self) -> bool:
        """If so, a host's prefill ranks restart whenever one of its decode ranks ends."""
        cfgs = [self.cfg, *(release.rank_cfg for release in self.releases.values())]
        may_use_ipc = any("ipc" in (cfg.cache_transfer_protocol or ["ipc"]) for cfg in cfgs)
        return self.cfg.engine_traits.maps_decode_memory and may_use_ipc and not self.cfg.attach

    def check_fetched(self) -> None:
        if not self.committed:
            raise OperationError(f"{self.names[0]} has not been fetched; see `logs launcher`")


# Processes.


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
    mapped: frozenset[RankId] = frozenset()  # the decode ranks whose GPU memory it may have mapped
    fault: str | None = None  # the latest that a drill has injected
    weights: Weights = Weights()  # that it has; the id is empty if that is not known
    loading: LoadWeights | None = None  # the order that it has yet to answer
    loading_since: float = 0.0
    tried: str = ""  # the id of the latest that it was told to load
    load_failure: str | None = None  # why it could not load those
    pushed: str = ""  # the id of the latest that a trainer has sent it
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
    needed_at: float = 0.0  # most recently, if it is elastic
    placed_at: float = 0.0  # when it last got devices from its pool
    lacks_devices: bool = False  # it may not use those of its plan, which other models may have
    deadline: float | None = None  # waiting: the end of its backoff. Draining: when the requests must move
    attempts: int = 0  # makes each offer of `part` unique
    has_stopped: bool = False  # at least once, so it is restarting rather than starting
    drained_for: str | None = None  # the weights that its spec had at a planned stop, until it starts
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
        if self.lacks_devices:
            return "waiting for a device"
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
    is_switching: bool = True  # otherwise the API servers are being replaced
    failure: Failed | None = None  # once set, the earlier version is taking over again
    outcome: Done | Failed | None = None


# Several nodes.


class AddressProbe(Struct, frozen=True):
    """A firewall may let a worker report and yet hide its ranks, where requests would hang."""

    result: Literal["unknown", "reachable", "unreachable"] = "unknown"
    due_at: float = 0.0  # of the next try, unless it is reachable


class WorkerNode(Struct):
    """What a head knows of a worker node."""

    report: WorkerReport  # the latest
    last_heard: float
    numbers: Numbers = {}
    # From the report, without the ranks that have yet to take their numbers.
    members: list[Member] = []
    groups: list[GroupReport] = []
    probes: dict[str, AddressProbe] = {}  # by the address of a rank
    group_specs: dict[int, GroupSpec] = {}  # edits that it has yet to hear of
    reports: int = 0
    claimants: dict[str, int] = {}  # launchers that claim the same ranks, and `reports` when each first did

    @property
    def is_probed(self) -> bool:
        return all(probe.result != "unknown" for probe in self.probes.values())


class RemoteRank(Struct):
    """A rank that the head's plan puts on another node, whichever launcher runs it there."""

    placeholder: Member | None  # what is shown of it while no such launcher is connected
    last_heard: float  # from that launcher, while it is not connected
    last_worker: str | None = None  # the name of the launcher that ran it last
    # Those under earlier launchers.
    restarts: int = 0
    prefill_tokens: int = 0


class HeadContact(Struct):
    """What a worker node knows of its head."""

    last_heard: float
    last_accepted: float  # as `last_heard`, but a refusal does not count
    reply: HeadReply = HeadReply()  # empty while the head is lost
    rollout: RolloutSpec | None = None  # the head's, as last heard
    admitted: bool = False  # at least once
    trouble: str | None = None
    joined_at: float = 0.0  # most recently
    # These are kept while the head is lost.
    numbers: Numbers = {}
    view: ClusterView | None = None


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
    head: HeadContact | None = None  # only on a worker node
    # Only on a head.
    workers: dict[str, WorkerNode] = {}  # by name
    remote_ranks: dict[int, RemoteRank] = {}  # by number
    pool_versions: tuple[str, ...] = ()  # if it has no ranks: the model versions of the first worker
    logged_exclusions: list[tuple[str, str]] = []  # a launcher's name, and why it may not join
    # How it is getting on.
    stage: Stage = "starting"
    stage_since: float = 0.0
    controller_pid: int | None = None
    next_progress_at: float = 0.0  # while it starts
    reported_ready: int = 0  # the ranks that were ready in the latest line of progress
    has_announced: bool = False  # that it serves
    failure: Failed | None = None  # why the launcher is stopping, unless it was asked to
    uncovered_since: dict[int, float] = {}  # the groups that should go down, but that no other can cover for
    stuck: dict[int, str] = {}  # those of them that have waited too long, and why
    published: Membership | None = None  # on a worker node, with only its own ranks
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

    # Models and groups.

    def models_named(self, name: str | None) -> list[Model]:
        """All of them if `name` is None. Raises OperationError."""
        models = [model for model in self.models.values() if not model.is_leaving]
        # A name that one model had earlier may since have been given to another.
        found = [m for m in models if name in m.cfg.names] or [m for m in models if name in (None, *m.names)]
        if not found:
            raise OperationError(
                f"there is no model {name}; choose from {', '.join(m.names[0] for m in models)}"
            )
        return found

    def of(self, model: Model) -> str:
        """Words to follow "ranks" in a message, if there are several models."""
        return f" of {model.names[0]}" * (len(self.models) > 1)

    def groups_of(self, model: int) -> list[Group]:
        return [group for group in self.groups.values() if group.model == model]

    def plans_of(self, model: int) -> tuple[RankPlan, ...]:
        plans = (plan for plan in self.plans if plan.model == model)
        return tuple(sorted(plans, key=lambda plan: plan.replica))

    @property
    def plans(self) -> list[RankPlan]:
        """Of this node's ranks, including those of the models that have yet to be fetched."""
        running = (plan for group in self.groups.values() for plan in group.plans)
        return [*running, *(plan for model in self.models.values() for plan in model.planned)]

    def borrowers(self, group: Group) -> list[Group]:
        """Elastic ranks that run on GPUs which this one is to have for good, as after `scale`."""
        plan, devices = group.plans[0], {device for plan in group.plans for device in plan.devices}
        if plan.device != "gpu" or plan.device_pool:
            return []
        elastic = (g for g in self.groups.values() if g.plans[0].device_pool and not g.lacks_devices)
        return [g for g in elastic if g.plans[0].device == "gpu" and devices & set(g.plans[0].devices)]

    def release_of(self, group: Group) -> Release:
        return self.models[group.model].releases[group.release]

    def pending(self, group: Group) -> Pending | None:
        """How it differs from its spec."""
        model = self.models[group.model]
        if model.is_leaving or group.plans[0].replica >= (model.spec.ranks or 0):
            return "remove"
        if group.spec.is_off:
            return None if group.phase == "waiting" else "disable"
        if group.generation != group.spec.generation:
            return "restart"
        wanted = model.releases.get(wanted_id := model.rollout.of(group.number).id)
        if not wanted or group.release == wanted_id or wanted.replaces_in_place(self.release_of(group)):
            return None
        return "update"

    def wanted_weights(self, group: Group) -> Weights | None:
        """None on a worker node that has yet to get the files of an update."""
        model, release = self.models[group.model], self.release_of(group)
        spec = model.rollout.of(group.number)
        if wanted := model.releases.get(spec.id):
            release = wanted if wanted.replaces_in_place(release) else release
        elif release.loads_in_place and spec.changes.update not in (None, release.changes.update):
            return None
        return model.weights_for(release)

    def load_failures(self, group: Group) -> list[tuple[RankPlan, str]]:
        """Its running ranks that have failed to load the weights which they should have."""
        processes = ((plan, self.slots[plan.local_rank].process) for plan in group.plans)
        failed = [(plan, each) for plan, each in processes if each and each.load_failure and not each.exit]
        wanted = failed and self.wanted_weights(group)
        return [
            (plan, f"could not load the weights {wanted.name}: {each.load_failure}")
            for plan, each in failed
            if wanted and each.tried == wanted.id
        ]

    def pause_of(self, model: Model) -> PauseMode | None:
        """A drain or a removal ends an operator's pause. The loss of the head ends that for its update."""
        hold = model.rollout.hold or ("wait" if model.training.is_pushing else None)
        if hold and (self.head_reply or not self.head):
            return hold
        return None if self.stop or model.is_leaving else model.training.pause

    # Other nodes.

    @property
    def head_reply(self) -> HeadReply | None:
        """The latest, while this is a worker node that its head has admitted."""
        return self.head.reply if self.head and self.head.reply.usage else None

    @property
    def other_members(self) -> list[Member]:
        """On a worker node: the ranks of all other nodes, as last heard."""
        return self.head.view.others if self.head and self.head.view else []

    @property
    def cover_elsewhere(self) -> list[Member]:
        """Those of them that can stand in for ours. None can while the head is lost."""
        return [m for m in self.other_members if m.group not in self.groups] if self.head_reply else []

    def has_numbers(self, group: Group) -> bool:
        """On a worker node without --nnodes, a group's numbers are only proposals until the head agrees."""
        if not self.head or self.node.layout.numbers is not None:
            return True
        return all(self.head.numbers.get(plan.local_rank) == (plan.rank, plan.group) for plan in group.plans)

    @property
    def has_probed_all(self) -> bool:
        return all(worker.is_probed for worker in self.workers.values())

    def prefix_for(self, node: str) -> str:
        """What a message about a rank on that node begins with. Empty for our own."""
        return f"{self.workers[node].report.label}: " if node in self.workers else ""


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
        elsewhere = sorted(set(range(node.layout.planned_ranks)) - set(node.layout.numbers or ()))
        state.remote_ranks = {rank: RemoteRank(_expected(rank, cfg, node.layout), now) for rank in elsewhere}
    as_read, release = model_configs(loaded.cfg if loaded else cfg), ReleaseSpec(f"{node.name}/launch")
    for key, model_cfg in enumerate(model_configs(cfg)):
        planned = node.plan.of_model(key).ranks
        state.models[key] = Model.new(key, model_cfg, as_read[key], release, ranks=len(planned))
        state.models[key].planned, state.last_model_key = planned, key
    return state


def _expected(rank: int, cfg: Config, layout: NodeLayout) -> Member:
    """What can be said of a planned rank before its launcher has reported."""
    node = rank * layout.nnodes // layout.planned_ranks
    owner = f"node {node}" if layout.nnodes > 1 else "a launcher"
    return Member(
        rank=rank,
        role=("prefill" if rank < cfg.prefill.dp else "decode") if cfg.prefill else cfg.splitwise_role,
        state="starting",
        devices=(),
        group=rank // layout.group_size,
        pid=None,
        restarts=0,
        crashes=0,
        last_error=f"waits for {owner} to join",
        announcement=None,
        node_id="",
        earlier_prefill_tokens=0,
    )
