"""Groups that span nodes: their parts start together, and none outlives another.

Each part sees the others' `Part` by way of the head, which decides nothing. A part starts when all are
waiting, and ends when another is no longer in the life that it started with. A node that is merely out of
reach ends nothing, since it may come back unchanged.
"""

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from fastdeploy_dp.ipc.cluster import GroupPart, NodeLayout
from fastdeploy_dp.ipc.control import Member


def nodes_of(group: int, layout: NodeLayout) -> range:
    if layout.nnodes == 1:
        return range(1)
    per_node, first = layout.planned_ranks // layout.nnodes, group * layout.group_size
    return range(first // per_node, (first + layout.group_size - 1) // per_node + 1)


class Span:
    """This node's part of one group."""

    def __init__(self, group: int, layout: NodeLayout, elsewhere: Callable[[], Iterable[GroupPart]]) -> None:
        self.part = GroupPart(group, layout.node_rank)
        self._nodes = nodes_of(group, layout)
        self._elsewhere = elsewhere

    def _parts(self) -> dict[int, GroupPart]:
        """Those that can be seen, by node."""
        seen = [*self._elsewhere(), self.part]
        return {part.node_rank: part for part in seen if part.group == self.part.group}

    @property
    def missing_node(self) -> int | None:
        parts = self._parts()
        return next((node for node in self._nodes if node not in parts), None)

    def offer(self) -> None:
        """Says that this part is cleared away, and would start."""
        self.part = replace(self.part, life=secrets.token_hex(8), started_with=(), loaded=False)

    def try_start(self) -> bool:
        if self.missing_node is not None:
            return False
        parts = self._parts()
        lives = tuple(parts[node].life for node in self._nodes)
        if not all(part.life and part.started_with in ((), lives) for part in parts.values()):
            return False
        self.part = replace(self.part, started_with=lives, failure=None)
        return True

    def finish_loading(self) -> None:
        self.part = replace(self.part, loaded=True)

    def end(self, failure: str | None) -> None:
        self.part = GroupPart(self.part.group, self.part.node_rank, failure=failure)

    @property
    def all_loaded(self) -> bool:
        lives, parts = self.part.started_with, self._parts().values()
        return self.missing_node is None and all(p.loaded and p.started_with == lives for p in parts)

    @property
    def ended_part(self) -> GroupPart | None:
        """One whose life has ended since this one started."""
        lives = dict(zip(self._nodes, self.part.started_with, strict=False))
        return next((p for node, p in self._parts().items() if p.life != lives.get(node, p.life)), None)


def as_units(members: list[Member]) -> list[Member]:
    """A rank serves only as far as its whole group does."""
    states = defaultdict(set)
    for member in members:
        states[member.group].add(member.state)

    def with_group(member: Member) -> Member:
        down = states[member.group] - {"ready", "draining"}
        if down and member.state not in down:
            state = "starting" if down == {"starting"} else "restarting"
            return replace(member, state=state, announcement=None)
        if member.state == "ready" and "draining" in states[member.group]:
            return replace(member, state="draining")
        return member

    return [with_group(member) for member in members]
