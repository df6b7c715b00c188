"""Computes how many replicas fit in a Ray cluster, and explains a shortage. A replica cannot span nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fastdeploy_dp.config.credentials import is_loopback

_MAX_LISTED_NODES = 8
# Ray counts resources in steps of 1/10,000. Doing the same avoids floating-point errors.
_STEPS = 10_000


@dataclass(frozen=True)
class RayNode:
    node_id: str
    ip: str  # may be a host name, if the node was started with one
    free: Mapping[str, float]  # its available resources

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.ip)


@dataclass(frozen=True)
class ReplicaRequirements:
    needs: dict[str, float]  # what one replica needs, keyed by Ray's resource name
    strategy: str  # the placement group's strategy

    def capacity(self, nodes: Sequence[RayNode]) -> int:
        """The number of replicas that fit on `nodes`."""
        return sum(self._capacity_of(node) for node in nodes)

    def describe_shortage(self, replicas: int, nodes: Sequence[RayNode]) -> str:
        """Explains, node by node, why `replicas` replicas could not be placed."""
        needs = _format_resources(self.needs)
        if (capacity := self.capacity(nodes)) >= replicas:
            return f"other jobs held the {needs} that each of {replicas} replicas needs"
        lines = [self._describe(node) for node in nodes[:_MAX_LISTED_NODES]]
        if len(nodes) > _MAX_LISTED_NODES:
            lines.append(f"and {len(nodes) - _MAX_LISTED_NODES} more nodes")
        heading = (
            f"the cluster has room for {capacity} of {replicas} replicas, each with {needs} on one node:"
        )
        return "\n  ".join([heading, *lines])

    def _capacity_of(self, node: RayNode) -> int:
        capacity = min(_steps(node.free.get(name, 0)) // _steps(need) for name, need in self.needs.items())
        return min(capacity, 1) if self.strategy == "STRICT_SPREAD" else capacity

    def _describe(self, node: RayNode) -> str:
        capacity, free = self._capacity_of(node), {name: node.free.get(name, 0) for name in self.needs}
        lacks = {name: (capacity + 1) * need - free[name] for name, need in self.needs.items()}
        lacks = {name: amount for name, amount in lacks.items() if round(amount * _STEPS) > 0}
        why = f"lacks {_format_resources(lacks)} for one more" if lacks else "STRICT_SPREAD allows no more"
        return (
            f"node {node.node_id[:8]} at {node.ip} has {_format_resources(free)} free: "
            f"room for {capacity}, and {why}"
        )


def _steps(amount: float) -> int:
    return max(round(amount * _STEPS), 1) if amount else 0


def _format_resources(resources: Mapping[str, float]) -> str:
    return " and ".join(f"{round(amount, 4):g} {name}" for name, amount in resources.items())
