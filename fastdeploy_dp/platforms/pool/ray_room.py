"""How many replicas a cluster has room for, and what it lacks. A replica must fit on one node."""

import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_NODES_NAMED = 8
_STEPS = 10_000  # per unit of a resource, as Ray counts them


@dataclass(frozen=True)
class NodeRoom:
    node_id: str
    ip: str  # or the name that the node was started with
    free: Mapping[str, float]

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.ip).is_loopback
        except ValueError:
            return self.ip == "localhost"


@dataclass(frozen=True)
class Demand:
    needs: dict[str, float]  # of one replica, by Ray's name for the resource
    strategy: str

    def room(self, nodes: Sequence[NodeRoom]) -> int:
        return sum(self._room_on(node) for node in nodes)

    def shortage(self, replicas: int, nodes: Sequence[NodeRoom]) -> str:
        """Why `replicas` do not fit."""
        needs = _amounts(self.needs)
        if (room := self.room(nodes)) >= replicas:
            return f"other jobs held the {needs} that each of {replicas} replicas needs"
        lines = [self._describe(node) for node in nodes[:_NODES_NAMED]]
        if len(nodes) > _NODES_NAMED:
            lines.append(f"and {len(nodes) - _NODES_NAMED} more nodes")
        heading = f"the cluster has room for {room} of {replicas} replicas, each with {needs} on one node:"
        return "\n  ".join([heading, *lines])

    def _room_on(self, node: NodeRoom) -> int:
        room = min(_steps(node.free.get(name, 0)) // _steps(need) for name, need in self.needs.items())
        return min(room, 1) if self.strategy == "STRICT_SPREAD" else room

    def _describe(self, node: NodeRoom) -> str:
        room, free = self._room_on(node), {name: node.free.get(name, 0) for name in self.needs}
        lacks = {name: (room + 1) * need - free[name] for name, need in self.needs.items()}
        lacks = {name: amount for name, amount in lacks.items() if round(amount * _STEPS) > 0}
        why = f"lacks {_amounts(lacks)} for one more" if lacks else "STRICT_SPREAD allows no more"
        return f"node {node.node_id[:8]} at {node.ip} has {_amounts(free)} free: room for {room}, and {why}"


def _steps(amount: float) -> int:
    return max(round(amount * _STEPS), 1) if amount else 0


def _amounts(resources: Mapping[str, float]) -> str:
    return " and ".join(f"{round(amount, 4):g} {name}" for name, amount in resources.items())
