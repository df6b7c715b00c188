"""The messages between a head and a worker node: the worker's report, and the head's reply with its spec.

Each message holds its sender's whole state. So any of them may be lost, and either side may restart.
"""

from typing import Any, Literal

from msgspec import Struct, json

from fastdeploy_dp.ipc.control import Failed, Member, Membership, RankId, Role
from fastdeploy_dp.ipc.messages import Adapters
from fastdeploy_dp.ipc.weights import PauseMode

SILENCE_LIMIT = 3.0  # seconds after which the other side counts as gone

# What the head has given a worker's ranks, by slot: the number of each, and that of its group.
Numbers = dict[int, tuple[int, int]]
GroupPhase = Literal["waiting", "loading", "loaded", "ready", "draining", "stopping"]
# How a group differs from its spec. "update" means that it runs another release.
Pending = Literal["remove", "disable", "restart", "update"]


# The parts of the spec that a head shares with its workers.


class Update(Struct, frozen=True):
    """A checkpoint that takes the place of a model's tensors. Each node keeps a snapshot under its id."""

    id: str
    path: str
    name: str | None  # by default, the identity of its files
    lineage: str  # the identity of the model's own files. It stays a part of the model version
    keeps_cache: bool = False


class Changes(Struct, frozen=True):
    """All that commands have changed since the launch. Each node applies it to its own settings."""

    settings: dict[str, Any] = {}
    engine_flags: dict[str, tuple[str, ...]] = {}  # the words of each, by its name; none if it is removed
    update: Update | None = None


class ReleaseSpec(Struct, frozen=True):
    """Describes a release. Each node fetches and builds its own."""

    id: str  # the name of the launcher that asked for it, a slash, and the id of the command
    changes: Changes = Changes()
    refetch: bool = False  # whether to ask the hub again
    force: bool = False  # whether the last ready group may go down for it
    canary: int = 0  # the number of ranks that get it, if not all
    mode: PauseMode = "wait"  # for the open answers, if it has other weights

    @property
    def asked_by(self) -> str:
        return self.id.rpartition("/")[0]


class RolloutSpec(Struct, frozen=True):
    release: ReleaseSpec  # what every group should run
    previous: ReleaseSpec | None = None  # what a rollback returns to; None once `release` has proven itself
    requested: ReleaseSpec | None = None  # becomes `release` once every node has built it
    latest: ReleaseSpec | None = None  # the last one that did, even if it has been rolled back
    canary: tuple[int, ...] = ()  # if any, only these groups should run `release`, and the others `previous`
    hold: PauseMode | None = None  # generation is paused, so that the weights can change
    undo: Changes | None = None  # leads back to the release before the stable one

    def of(self, group: int) -> ReleaseSpec:
        """What that group should run."""
        return self.stable if self.canary and group not in self.canary else self.release

    @property
    def stable(self) -> ReleaseSpec:
        return self.previous or self.release

    @property
    def wanted(self) -> ReleaseSpec:
        return self.requested or self.release

    @property
    def is_under_way(self) -> bool:
        return bool(self.requested or self.previous)

    @property
    def releases(self) -> list[ReleaseSpec]:
        return list(filter(None, [self.previous, self.release, self.requested]))


class Pushed(Struct, frozen=True):
    """Weights that a trainer has sent to the engines itself, as over NCCL. We cannot load them again."""

    id: str
    replaces: str  # the id of a release's own weights. They count only for a group that runs such a release
    holders: tuple[RankId, ...]  # the processes that have taken part
    is_whole: bool = False
    keeps_cache: bool = False


class Training(Struct, frozen=True):
    """What a trainer has declared, besides the updates that are part of a release."""

    pause: PauseMode | None = None
    keeps_cache: bool = False
    names: dict[str, str] = {}  # given to weights afterwards, by their id
    pushed: Pushed | None = None
    is_pushing: bool = False  # a command is changing `pushed`, and generation is paused for that
    transfer_group: tuple[RankId, ...] = ()  # the processes that have joined the trainer's NCCL group
    cache_resets: int = 0  # each launcher writes it to its KV file, which outdates the blocks there


class GroupSpec(Struct, frozen=True):
    """What commands and the autoscaler have declared for one node's ranks of a group."""

    edit: int = 0  # counts the changes. If a head and a worker both make one, the higher count wins
    generation: int = 0  # raising this asks for a restart
    disabled: bool = False
    force: bool = False  # it may go down although no other group is ready
    roles: dict[int, Role] = {}  # by slot, in place of the planned ones
    faults: dict[int, tuple[int, str]] = {}  # for a drill, by slot: an incarnation, and "kill" or "freeze"
    idle: bool = False

    @property
    def is_off(self) -> bool:
        return self.disabled or self.idle


# What nodes observe.


class NodeLayout(Struct, frozen=True):
    """The deployment's layout according to one launcher's flags. The head checks that they agree."""

    engine: str
    nnodes: int
    node_rank: int
    planned_ranks: int  # on all nodes; 0 if each launcher knows only its own
    group_size: int
    numbers: tuple[int, ...] | None  # of this launcher's ranks; None if the head is to choose them
    expert_replicas: int = 0  # 0 without expert parallelism in the built-in engine


class GroupPart(Struct, frozen=True):
    """One node's share of a group that spans several nodes. See launcher/group_barrier.py."""

    group: int
    node_rank: int
    attempt: str = ""  # unique for each start; empty until the processes of the last start are gone
    version: str = ""  # the id of the weights that this attempt loads
    started_with: tuple[str, ...] = ()  # every node's attempt, in node order; empty while it waits for them
    loaded: bool = False
    failure: str | None = None  # why its own latest start failed


class GroupReport(Struct, frozen=True):
    """How far one node's ranks of a group are from their spec."""

    node: str
    group: int
    model: int
    spec: GroupSpec
    phase: GroupPhase
    pending: Pending | None
    force: bool  # of whatever is pending
    is_outdated: bool  # whether it runs another release than it should, whatever else is pending
    was_updated: bool  # whether the latest rollout has reached it, and it could start before that
    start_failure: Failed | None
    part: GroupPart | None


class ApiUsage(Struct, frozen=True):
    """What some API servers still need. It tells a launcher when a drain is complete."""

    version: int  # of the receiver's membership that they all act on, or -1
    open_requests: int
    busy: list[RankId]  # the ranks on which they have requests
    models_in_use: list[str]
    regressions: dict[str, int] = {}


class ClusterView(Struct, frozen=True):
    """What a worker node knows about the rest of the deployment."""

    head: str  # its name
    version: int  # of the head's membership
    others: list[Member]  # the ranks of all other nodes
    stores: list[str]

    @property
    def id(self) -> str:
        return f"{self.head}/{self.version}"


class WorkerReport(Struct, frozen=True, tag=True):
    protocol: int
    name: str  # differs for each start of a launcher
    layout: NodeLayout
    membership: Membership  # of its own ranks; without members while it fetches the model
    groups: list[GroupReport] = []
    follows: str | None = None  # the id of the head's release that it has heard of and tried to build
    builds: dict[str, str | Failed] = {}  # the `contents` of each release that it has built, by its id
    leaving: str | None = None  # set in its last report: the reason, or empty after a clean stop
    is_upgrading: bool = False  # if so, it may be silent for a while
    view_id: str = ""  # of the ClusterView that it has
    # The rest is set only with --serve-api.
    usage: ApiUsage | None = None  # of its own API servers
    store_address: str | None = None

    @property
    def label(self) -> str:
        return f"node {self.layout.node_rank}" if self.layout.nnodes > 1 else f"launcher {self.name}"


class HeadReply(Struct, frozen=True, tag=True):
    rollout: RolloutSpec | None = None
    usage: ApiUsage | None = None  # of the API servers of all other nodes. None until the worker is admitted
    numbers: Numbers = {}
    groups: dict[int, GroupSpec] = {}  # those that the head's commands have edited
    may_stop: list[int] = []  # the groups whose turn it is
    stuck: dict[int, str] = {}  # the groups for which no cover has come, and why
    parts: list[GroupPart] = []  # the other nodes' parts of this worker's groups
    adapters: Adapters = Adapters(0, {})
    view: ClusterView | None = None  # only for a worker that lacks the latest one
    training: Training = Training()


decode_report = json.Decoder(WorkerReport).decode
decode_head_reply = json.Decoder(HeadReply | Failed).decode
