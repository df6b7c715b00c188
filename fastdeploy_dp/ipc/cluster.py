"""The messages between a head and a worker node: the worker's report, and the head's reply to it.

Each message holds its sender's whole state. So any of them may be lost, and either side may restart.
"""

from typing import Literal

import msgspec

from fastdeploy_dp.ipc.control import Command, Done, Failed, GatewayHeartbeat, Member, Membership, Progress
from fastdeploy_dp.ipc.messages import Adapters

# Whether other ranks can take the requests while a group is down: now, once they have started, or not at all.
Backup = Literal["ready", "starting", "none"]
RolloutOutcome = Literal["committed", "rolled back"]


class NodeLayout(msgspec.Struct, frozen=True):
    """The deployment's layout according to one launcher's flags. The head checks that they agree."""

    engine: str
    nnodes: int
    node_rank: int
    planned_ranks: int  # on all nodes; 0 if each launcher knows only its own
    group_size: int
    numbers: tuple[int, ...] | None  # of this launcher's ranks; None if the head is to choose them
    expert_replicas: int = 0  # 0 without expert parallelism in the built-in engine


class GroupPart(msgspec.Struct, frozen=True):
    """One node's share of a group that spans several nodes. See launcher/cluster/group_barrier.py."""

    group: int
    node_rank: int
    attempt: str = ""  # unique for each start; empty until the processes of the last start are gone
    started_with: tuple[str, ...] = ()  # every node's attempt, in node order; empty while it waits for them
    loaded: bool = False
    failure: str | None = None  # why its own latest start failed


class ClusterView(msgspec.Struct, frozen=True):
    """What a worker node's own API servers need to know about the rest of the deployment."""

    head: str  # its name
    version: int  # of the head's membership
    others: list[Member]  # the ranks of all other nodes
    rank_numbers: dict[int, int]  # the deployment's number for each of the worker's own ranks
    group_numbers: dict[int, int]
    stores: list[str]

    @property
    def id(self) -> str:
        return f"{self.head}/{self.version}"


class WorkerReport(msgspec.Struct, frozen=True, tag=True):
    protocol: int
    name: str  # differs for each start of a launcher
    layout: NodeLayout
    membership: Membership  # in the worker's own numbering; without members while it fetches the model
    parts: list[GroupPart] = []
    results: dict[str, list[Progress | Done | Failed]] = {}  # so far, for each command from the head
    leaving: str | None = None  # set in its last report: the reason, or empty after a clean stop
    prepared_version: str | None = None  # of the model that it has fetched for a rolling restart
    # The rest is set only with --serve-api.
    heartbeat: GatewayHeartbeat | None = None  # of all its API servers together, in the deployment's numbers
    store_address: str | None = None
    rank_numbers: dict[int, int] = {}  # that an earlier head gave it, and that it would like to keep


class HeadReply(msgspec.Struct, frozen=True, tag=True):
    # Stands in for the API servers that a worker does not have. None until the worker is admitted.
    heartbeat: GatewayHeartbeat | None = None
    backup: Backup = "none"  # from the groups in which this worker has no rank
    parts: list[GroupPart] = []  # the other nodes' parts of this worker's groups
    commands: dict[str, Command] = {}  # for the worker to run, once for each id
    rollouts: dict[str, RolloutOutcome] = {}  # the latest ones, also for a worker that missed their end
    adapters: Adapters = Adapters(0, {})
    view: ClusterView | None = None  # only for a worker that serves the API and lacks the latest one
    expert_members: list[Member] = []  # with expert parallelism: the ranks of all other nodes


decode_report = msgspec.json.Decoder(WorkerReport).decode
decode_head_reply = msgspec.json.Decoder(HeadReply | Failed).decode
