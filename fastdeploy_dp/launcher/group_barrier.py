"""Groups that span nodes: their parts start together, and when one part ends, all do.

Each node publishes a GroupPart, and sees the others' by way of the head, which decides nothing:

1. A node whose old processes are gone offers a new attempt.
2. When all nodes have offered, each notes everyone's attempt in `started_with`, and starts its ranks.
3. The group is ready when all parts have loaded with the same `started_with`.
4. A node that sees another with a different attempt than it noted stops its ranks, and goes back to 1.

A node that is merely out of reach ends nothing, since it may come back unchanged.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from fastdeploy_dp.ipc.cluster import GroupPart, NodeLayout


def nodes_of(group: int, layout: NodeLayout) -> range:
    if layout.nnodes == 1:
        return range(1)
    per_node, first = layout.planned_ranks // layout.nnodes, group * layout.group_size
    return range(first // per_node, (first + layout.group_size - 1) // per_node + 1)


def first_part(group: int, layout: NodeLayout) -> GroupPart | None:
    """None if the whole group is on this node."""
    return GroupPart(group, layout.node_rank) if len(nodes_of(group, layout)) > 1 else None


@dataclass(frozen=True)
class Barrier:
    """One node's view of one group. The methods return that node's next part."""

    own: GroupPart
    parts: dict[int, GroupPart]  # the group's reachable parts, ours included, keyed by node rank
    nodes: range

    @staticmethod
    def of(own: GroupPart, others: Iterable[GroupPart], layout: NodeLayout) -> "Barrier":
        parts = {part.node_rank: part for part in (*others, own) if part.group == own.group}
        return Barrier(own, parts, nodes_of(own.group, layout))

    def offer(self, attempt: str, version: str) -> GroupPart:
        return replace(self.own, attempt=attempt, version=version, started_with=(), loaded=False)

    def has_offer_for(self, version: str) -> bool:
        return any(part.version == version for part in self.parts.values())

    def try_start(self) -> GroupPart | None:
        """None unless every node has offered the same model, and none has started with other attempts."""
        if self.missing_node is not None or any(
            each.version != self.own.version for each in self.parts.values()
        ):
            return None
        attempts = tuple(self.parts[node].attempt for node in self.nodes)
        if not all(part.attempt and part.started_with in ((), attempts) for part in self.parts.values()):
            return None
        return replace(self.own, started_with=attempts, failure=None)

    def finish_loading(self) -> GroupPart:
        return replace(self.own, loaded=True)

    def end(self, failure: str | None) -> GroupPart:
        return GroupPart(self.own.group, self.own.node_rank, failure=failure)

    @property
    def missing_node(self) -> int | None:
        return next((node for node in self.nodes if node not in self.parts), None)

    @property
    def all_loaded(self) -> bool:
        together = (
            part.loaded and part.started_with == self.own.started_with for part in self.parts.values()
        )
        return self.missing_node is None and all(together)

    @property
    def ended_part(self) -> GroupPart | None:
        """A part whose attempt has ended since ours started."""
        noted = dict(zip(self.nodes, self.own.started_with, strict=False))
        parts = self.parts.items()
        return next((part for node, part in parts if part.attempt != noted.get(node, part.attempt)), None)
