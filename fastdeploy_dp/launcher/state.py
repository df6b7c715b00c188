"""The launcher's two states: what should run, and what does. Both are plain data that msgspec can encode.

Only the Controller changes them. Times are readings of the launcher's own clock; see clock.py.
"""

from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from fastdeploy_dp.config.credentials import Credentials
from fastdeploy_dp.config.devices import Host
from fastdeploy_dp.config.models import model_configs
from fastdeploy_dp.config.plan import Plan, RankPlan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.config.sources import LoadedConfig
from fastdeploy_dp.ipc.cluster import ClusterView, GroupPart, HeadReply, NodeLayout, RolloutOutcome
from fastdeploy_dp.ipc.control import (
    Announcement,
    Done,
    Failed,
    GatewayHeartbeat,
    Member,
    Membership,
    Progress,
    RankHeartbeat,
)
from fastdeploy_dp.ipc.experts import ExpertEndpoint
from fastdeploy_dp.ipc.messages import Adapters, Load
from fastdeploy_dp.launcher.admin.operation import Operation
from fastdeploy_dp.launcher.cluster.registry import Registry
from fastdeploy_dp.launcher.failure import FailureReport
from fastdeploy_dp.launcher.release import Release

# What should run.


class NodeSpec(Struct, frozen=True):
    """What is settled when the launcher starts. Only `cfg` and `version` can change afterwards."""

    name: str  # differs for each start, and is unique in the deployment
    cfg: Config  # for the settings of the whole deployment; each model has its own too
    host: Host
    plan: Plan
    layout: NodeLayout
    is_worker: bool  # whether it joins a head
    api_ports: tuple[int, ...]  # one for each API server; a worker node has none without --serve-api
    version: str | None = None  # of this package
    store_address: str | None = None  # where other nodes look up its stored responses


class ModelTarget(Struct, frozen=True):
    key: int
    cfg: Config  # its settings now
    loaded: Config  # as the files gave them when they were last read; a command does not change this
    names: tuple[str, ...]  # that clients may use: the main one, its aliases, and earlier main ones
    first_name: str
    planned: tuple[RankPlan, ...]  # its ranks, until it has been fetched and they become groups
    release: Release | None = None  # None until then
    failure: Failed | None = None  # of the latest attempt to fetch it
    retry_at: float = 0.0
    is_leaving: bool = False
    prepared: Release | None = None  # what the latest rolling restart has fetched and checked
    rollout: str | None = None  # names that rolling restart
    outcomes: dict[str, RolloutOutcome] = {}  # of the latest rollouts

    @staticmethod
    def new(key: int, cfg: Config, planned: tuple[RankPlan, ...]) -> "ModelTarget":
        return ModelTarget(key, cfg, cfg, cfg.names, cfg.names[0], planned)

    @property
    def build_id(self) -> str:
        """Names its first fetch among the observed builds."""
        return f"model {self.key}"


class GroupSpec(Struct, frozen=True):
    """A group is the unit of restart: ranks that start and stop together. Usually it is a single rank."""

    plans: tuple[RankPlan, ...]  # of its ranks on this node
    release: Release
    candidate: Release | None = None  # runs instead of `release`, until it is committed or rolled back
    generation: int = 0  # raising this asks for a restart
    next_plans: tuple[RankPlan, ...] | None = None  # replace `plans` at that restart, to change a role
    remove: bool = False  # drain it, stop it and forget it
    force: bool = False  # it may go down although no other group is ready
    disabled: bool = False  # once it has stopped for the new generation, it does not start again

    @property
    def model(self) -> int:
        return self.plans[0].model

    @property
    def wanted_release(self) -> Release:
        return self.candidate or self.release


class Desired(Struct):
    node: NodeSpec
    models: dict[int, ModelTarget]  # by key
    credentials: Credentials
    loaded: LoadedConfig | None  # None if a program gave the settings, so that there is nothing to read
    last_model_key: int = 0
    settings_version: int = 0  # counts the changes to what API servers get as their settings
    groups: dict[int, GroupSpec] = {}  # by group number
    operations: dict[str, Operation] = {}  # the commands under way, by id
    adapters: Adapters = Adapters(0, {})
    stop: Literal["drain", "now"] | None = None

    @property
    def model(self) -> ModelTarget:
        """The first model. A deployment with several nodes has no other."""
        return next(iter(self.models.values()))


# What does run.


class ProcessKey(Struct, frozen=True, array_like=True):
    kind: Literal["rank", "api"]
    index: int  # a rank's slot on this node, or an API server's row of the counters


class Process(Struct):
    """What events have told of one child process."""

    started_at: float
    last_heard: float
    pid: int | None = None
    version: str | None = None  # of this package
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
    # Only for an API server.
    gateway_heartbeat: GatewayHeartbeat | None = None

    @property
    def live_pid(self) -> int | None:
        return None if self.exit else self.pid


class RankStatus(Struct):
    """A slot's current process, and the history of the earlier ones."""

    process: Process | None = None
    incarnation: int = 0  # never reset, even if the slot is scaled away and added again
    starts: int = 0
    crashes: int = 0
    killed_from_outside: bool = False  # in its latest crash
    last_error: str | None = None
    earlier_prefill_tokens: int = 0


GroupPhase = Literal["waiting", "loading", "loaded", "ready", "draining", "stopping"]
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


class GroupStatus(Struct, frozen=True):
    generation: int  # of the spec that it runs
    release: Release
    phase: GroupPhase = "waiting"
    ready_at: float = 0.0
    deadline: float | None = None  # waiting: the end of its backoff. Draining: when the requests must move
    attempts: int = 0  # makes each offer of `part` unique
    has_stopped: bool = False  # at least once, so it is restarting rather than starting
    is_being_replaced: bool = False  # it was stopped in order to run its new spec
    crash: Crash | None = None  # why it is stopping, unless that was planned
    consecutive_failures: int = 0
    has_failed: bool = False  # it has used up --crash-budget, and has not been ready since
    start_failure: FailureReport | None = None  # of its latest start
    part: GroupPart | None = None  # only if other nodes hold ranks of this group too


def startup_phase(status: GroupStatus, process: Process | None) -> str:
    """What a rank that is not ready is doing, in words that can follow "while"."""
    if status.part and status.phase in ("waiting", "loaded"):
        return "waiting for its group's other nodes"
    return process.rank_heartbeat.lacking or process.phase if process else "waiting for its turn to start"


class ApiServerStatus(Struct, frozen=True):
    row: int
    phase: Literal["waiting", "running", "stopping"] = "waiting"
    restarts: int = 0
    consecutive_failures: int = 0
    retry_at: float = 0.0


class ApiSwap(Struct, frozen=True):
    """The replacement of one API server. `row` is the new one's while it starts, and then the old one's."""

    index: int
    row: int
    phase: Literal["starting", "retiring", "stopping", "done"] = "starting"
    failure: str | None = None


class HeadContact(Struct):
    """What a worker node knows of its head."""

    last_heard: float
    last_accepted: float  # as `last_heard`, but a refusal does not count
    reply: HeadReply = HeadReply()  # empty while the head is lost
    admitted: bool = False  # at least once
    trouble: str | None = None
    results: dict[str, list[Progress | Done | Failed]] = {}  # of the head's commands, by id
    joined_at: float = 0.0  # most recently
    view: ClusterView | None = None  # with --serve-api; kept while the head is lost
    expert_members: list[Member] = []  # of the other nodes; also kept


LauncherStage = Literal["starting", "serving", "draining", "stopping", "stopped"]


class Observed(Struct):
    stage: LauncherStage = "starting"
    stage_since: float = 0.0
    has_announced: bool = False  # that it serves
    failure: Failed | None = None  # why the launcher is stopping, unless it was asked to
    groups: dict[int, GroupStatus] = {}  # by group number
    ranks: dict[int, RankStatus] = {}  # by slot
    api_servers: dict[int, ApiServerStatus] = {}
    api_processes: dict[int, Process] = {}  # by row
    api_swap: ApiSwap | None = None
    hand_over: Done | Failed | None = None  # the outcome of the latest, in an upgrade
    builds: dict[str, Release | Failed | None] = {}  # releases that were asked for; None until one is done
    fetch_progress: dict[str, str] = {}  # the latest line of each build that is under way
    published: Membership | None = None  # what API servers were last sent
    registry: Registry = field(default_factory=Registry)  # empty unless this is a head
    head: HeadContact | None = None  # only on a worker node

    def process(self, key: ProcessKey) -> Process:
        process = self.ranks[key.index].process if key.kind == "rank" else self.api_processes[key.index]
        assert process, "only a process that was started has events"
        return process


def initial_states(
    node: NodeSpec, credentials: Credentials, loaded: LoadedConfig | None, now: float
) -> tuple[Desired, Observed]:
    observed = Observed(
        stage_since=now,
        api_servers={index: ApiServerStatus(index) for index in range(len(node.api_ports))},
        registry=Registry() if node.is_worker else Registry.expecting(node.cfg, node.layout, now),
        head=HeadContact(now, now) if node.is_worker else None,
    )
    as_read = model_configs(loaded.cfg if loaded else node.cfg)
    models = {}
    for key, cfg in enumerate(model_configs(node.cfg)):
        planned = tuple(plan for plan in node.plan.ranks if plan.model == key)
        models[key] = replace(ModelTarget.new(key, cfg, planned), loaded=as_read[key])
    return Desired(node, models, credentials, loaded, last_model_key=max(models)), observed
