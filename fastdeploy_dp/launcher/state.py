"""The launcher's two states: what should run, and what does. Both are plain data that msgspec can encode.

Only the Controller changes them. Times are readings of the launcher's own clock; see clock.py.
"""

from typing import Literal

from msgspec import Struct, field

from fastdeploy_dp.config.devices import Host
from fastdeploy_dp.config.plan import Plan, RankPlan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.ipc.cluster import GroupPart, HeadReply, NodeLayout, RolloutOutcome
from fastdeploy_dp.ipc.control import (
    Announcement,
    Done,
    Failed,
    GatewayHeartbeat,
    Membership,
    Progress,
    RankHeartbeat,
)
from fastdeploy_dp.ipc.messages import Adapters, Load
from fastdeploy_dp.launcher.admin.operation import Operation
from fastdeploy_dp.launcher.cluster.registry import Registry
from fastdeploy_dp.launcher.failure import FailureReport
from fastdeploy_dp.launcher.release import Release

# What should run.


class NodeSpec(Struct, frozen=True):
    """What is settled when the launcher starts."""

    name: str  # differs for each start, and is unique in the deployment
    cfg: Config
    host: Host
    plan: Plan
    layout: NodeLayout
    is_worker: bool  # whether it joins a head, and so has no API server
    api_ports: tuple[int, ...]  # one for each API server


class ModelTarget(Struct, frozen=True):
    names: tuple[str, ...]  # that clients may use, newest first
    release: Release | None = None  # None until the model has been fetched
    prepared: Release | None = None  # what the latest rolling restart has fetched and checked
    rollout: str | None = None  # names that rolling restart
    outcomes: dict[str, RolloutOutcome] = {}  # of the latest rollouts


class GroupSpec(Struct, frozen=True):
    """A group is the unit of restart: ranks that start and stop together. Usually it is a single rank."""

    plans: tuple[RankPlan, ...]  # of its ranks on this node
    release: Release
    candidate: Release | None = None  # runs instead of `release`, until it is committed or rolled back
    generation: int = 0  # raising this asks for a restart
    next_plans: tuple[RankPlan, ...] | None = None  # replace `plans` at that restart, to change a role
    remove: bool = False  # drain it, stop it and forget it
    force: bool = False  # it may go down although no other group is ready

    @property
    def wanted_release(self) -> Release:
        return self.candidate or self.release


class Desired(Struct):
    node: NodeSpec
    model: ModelTarget
    groups: dict[int, GroupSpec] = {}  # by group number
    operations: dict[str, Operation] = {}  # the commands under way, by id
    adapters: Adapters = Adapters(0, {})
    stop: Literal["drain", "now"] | None = None


# What does run.


class ProcessKey(Struct, frozen=True, array_like=True):
    kind: Literal["rank", "api"]
    index: int  # a rank's slot on this node, or an API server's index


class Process(Struct):
    """What events have told of one child process."""

    started_at: float
    last_heard: float
    pid: int | None = None
    exit: str | None = None  # how it died, such as "was killed by SIGKILL"
    killed: bool = False  # by SIGKILL, and not for lack of memory
    gone: bool = False  # it and all its descendants have ended
    unkillable: bool = False  # something of it has outlived SIGKILL
    log_tail: str = ""  # once it is gone
    fatal_error: Failed | None = None
    # Only for a rank.
    phase: str = "starting Python"
    announcement: Announcement | None = None
    signalled: bool = False  # it has announced itself, and has set its slot in the readiness array
    rank_heartbeat: RankHeartbeat = RankHeartbeat(Load(), has_served=False)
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


class ApiServerStatus(Struct, frozen=True):
    phase: Literal["waiting", "running", "stopping"] = "waiting"
    restarts: int = 0
    consecutive_failures: int = 0
    retry_at: float = 0.0


class HeadContact(Struct):
    """What a worker node knows of its head."""

    last_heard: float
    last_accepted: float  # as `last_heard`, but a refusal does not count
    reply: HeadReply = HeadReply()  # empty while the head is lost
    admitted: bool = False  # at least once
    trouble: str | None = None
    results: dict[str, list[Progress | Done | Failed]] = {}  # of the head's commands, by id


LauncherStage = Literal["starting", "serving", "draining", "stopping", "stopped"]


class Observed(Struct):
    stage: LauncherStage = "starting"
    stage_since: float = 0.0
    has_announced: bool = False  # that it serves
    failure: Failed | None = None  # why the launcher is stopping, unless it was asked to
    groups: dict[int, GroupStatus] = {}  # by group number
    ranks: dict[int, RankStatus] = {}  # by slot
    api_servers: dict[int, ApiServerStatus] = {}
    api_processes: dict[int, Process] = {}
    builds: dict[str, Release | Failed | None] = {}  # releases that were asked for; None until one is done
    published: Membership | None = None  # what API servers were last sent
    registry: Registry = field(default_factory=Registry)  # empty unless this is a head
    head: HeadContact | None = None  # only on a worker node

    def process(self, key: ProcessKey) -> Process:
        process = self.ranks[key.index].process if key.kind == "rank" else self.api_processes[key.index]
        assert process, "only a process that was started has events"
        return process


def initial_states(node: NodeSpec, now: float) -> tuple[Desired, Observed]:
    observed = Observed(
        stage_since=now,
        api_servers=dict.fromkeys(range(len(node.api_ports)), ApiServerStatus()),
        registry=Registry() if node.is_worker else Registry.expecting(node.cfg, node.layout, now),
        head=HeadContact(now, now) if node.is_worker else None,
    )
    return Desired(node, ModelTarget((node.cfg.served_model_name or node.cfg.model,))), observed
