"""What a head exchanges with a launcher that joins it: a report, and the answer to it.

Each message holds all that its sender has to say, so any of them may be lost, and either side may restart.
"""

import msgspec

from fastdeploy_dp.ipc.control import Command, Done, Failed, GatewayHeartbeat, Membership, Progress
from fastdeploy_dp.ipc.messages import Adapters


class NodeLayout(msgspec.Struct, frozen=True):
    """A launcher's idea of the deployment."""

    engine: str
    nnodes: int
    node_rank: int
    planned_ranks: int  # on all nodes; 0 if each launcher only knows its own
    group_size: int
    numbers: tuple[int, ...] | None  # of its own ranks, unless the head is to choose them


class GroupPart(msgspec.Struct, frozen=True):
    """One node's share of a group that spans several."""

    group: int
    node_rank: int
    life: str = ""  # drawn anew for each start; empty until the last one is cleared away
    started_with: tuple[str, ...] = ()  # the lives of all parts, by node; empty while it waits for them
    loaded: bool = False
    failure: str | None = None  # of its own latest start


class WorkerReport(msgspec.Struct, frozen=True):
    name: str  # differs for each start of a launcher
    layout: NodeLayout
    membership: Membership  # without members while it fetches the model
    parts: list[GroupPart] = []
    replies: dict[str, list[Progress | Done | Failed]] = {}  # so far, by errand
    farewell: str | None = None  # set in its last report; empty after a clean stop


class HeadReply(msgspec.Struct, frozen=True, tag="Answer"):
    pulse: GatewayHeartbeat | None = None  # what the head's API servers would say; None until it is admitted
    has_cover: bool = False  # whether ranks that do not depend on it are ready
    parts: list[GroupPart] = []  # of its groups
    errands: dict[str, Command] = {}  # that it is to run, once each
    adapters: Adapters = Adapters(0, {})


decode_report = msgspec.json.Decoder(WorkerReport).decode
decode_head_reply = msgspec.json.Decoder(HeadReply | Failed).decode
