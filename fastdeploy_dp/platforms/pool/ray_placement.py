"""Reserves one placement group bundle for each replica. Ray itself moves the bundles of a lost node."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from fastdeploy_dp.errors import StartupError
from fastdeploy_dp.platforms.pool.ray_capacity import ReplicaRequirements
from fastdeploy_dp.platforms.pool.ray_cluster import live_nodes

RELEASE_TIMEOUT = 10.0
_POLL_INTERVAL = 0.1

log = logging.getLogger("fastdeploy_dp.pool")


class PlacementGroups:
    def __init__(self, requirements: ReplicaRequirements, replicas: int) -> None:
        self.requirements = requirements
        self.replicas = replicas
        self._groups: list[Any] = []
        # With STRICT_PACK, each replica gets its own group. A single group would put all on one node.
        self._per_group = 1 if requirements.strategy == "STRICT_PACK" else replicas

    def reserve(self, timeout: float) -> None:
        """Waits for the bundles, or raises StartupError saying what is missing. Always call `release`."""
        if self.requirements.capacity(nodes := live_nodes()) < self.replicas:
            shortage = self.requirements.describe_shortage(self.replicas, nodes)
            log.warning("waiting up to %g s for Ray, since %s", timeout, shortage)
        # Use a thread, so that Ctrl-C cannot interrupt between creating a group and recording it.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self._create_groups).result()
        pending = [group.ready() for group in self._groups]
        if ray.wait(pending, num_returns=len(pending), timeout=timeout)[1]:
            self.release()
            raise StartupError(
                f"Ray could not place the pool in {timeout:g} s: "
                f"{self.requirements.describe_shortage(self.replicas, live_nodes())}\n"
                "add or free nodes, lower replicas, tp_size or cpu_per_replica, or raise placement_timeout"
            )

    def bundle_of(self, replica: int) -> Any:
        """The `scheduling_strategy` that runs a task or an actor in this replica's bundle."""
        group, index = divmod(replica, self._per_group)
        return PlacementGroupSchedulingStrategy(self._groups[group], index)

    def release(self) -> None:
        """Removes the groups, and waits until Ray reports their resources as free for the next pool."""
        groups, self._groups = self._groups, []
        if not ray.is_initialized():
            return  # Ray removed the groups when the caller disconnected
        for group in groups:
            ray.util.remove_placement_group(group)
        ids = tuple(group.id.hex() for group in groups)
        _wait_until(lambda: not any(name.endswith(ids) for node in live_nodes() for name in node.free))

    def _create_groups(self) -> None:
        for _ in range(self.replicas // self._per_group):
            bundles = [self.requirements.needs] * self._per_group
            self._groups.append(ray.util.placement_group(bundles, self.requirements.strategy))


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + RELEASE_TIMEOUT
    while time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL)
        if condition():
            return
