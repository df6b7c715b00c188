"""Connects to a Ray cluster, lists its nodes, and reserves their resources for replicas."""

import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray._private.client_mode_hook import client_mode_wrap
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from fastdeploy_dp.config.values import split_address
from fastdeploy_dp.errors import ConfigError, StartupError
from fastdeploy_dp.ipc.addresses import address_facing
from fastdeploy_dp.platforms.pool.ray_capacity import RayNode, ReplicaRequirements

CONNECT_TIMEOUT = 10.0
RELEASE_TIMEOUT = 10.0
_POLL_INTERVAL = 0.1

log = logging.getLogger("fastdeploy_dp.pool")


class _SharedRayConnection:
    """A process has one Ray connection. The last pool to stop closes it, unless the caller opened it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pools = 0
        self._opened_by_us = False

    @contextmanager
    def use(self, address: str) -> Iterator[None]:
        try:
            with self._lock:
                self._pools += 1
                if not ray.is_initialized():
                    self._opened_by_us = True
                    _connect(address)
                elif address not in ("auto", "local", present := ray.get_runtime_context().gcs_address):
                    log.warning("using this process's connection to Ray at %s for %s", present, address)
            yield
        finally:
            with self._lock:
                self._pools -= 1
                if self._opened_by_us and not self._pools:
                    self._opened_by_us = False
                    ray.shutdown()


connected = _SharedRayConnection().use


def _connect(address: str) -> None:
    try:
        if address not in ("auto", "local"):
            # Fail fast on a wrong address, because `ray.init` would keep retrying for many minutes.
            socket.create_connection(_host_and_port(address), CONNECT_TIMEOUT).close()
        ray.init(address=address)
    except ConfigError:
        raise
    except Exception as error:
        raise StartupError(f"cannot connect to Ray at {address}: {error}; check ray_address") from None


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        return split_address(address.removeprefix("ray://"))
    except ValueError:
        raise ConfigError(f"ray_address: expected auto, local or HOST:PORT, got {address!r:.80}") from None


def has_gpus() -> bool:
    return bool(ray.cluster_resources().get("GPU"))


def live_nodes() -> list[RayNode]:
    # With Ray Client (ray://), this query must run as a task in the cluster. The wrapper sees to that.
    free = client_mode_wrap(available_resources_per_node)()
    return [
        RayNode(node["NodeID"], node["NodeManagerAddress"], free.get(node["NodeID"], {}))
        for node in ray.nodes()
        if node["Alive"]
    ]


def own_address(nodes: list[RayNode]) -> str:
    """This machine's address as the nodes see it. Raises StartupError."""
    for node in sorted(nodes, key=lambda node: node.is_loopback):
        with suppress(OSError):
            return address_facing(node.ip, 9)
    raise StartupError("this machine has no route to any of Ray's nodes; run the program on one of them")


class PlacementGroups:
    """One bundle for each replica. Ray itself moves the bundles of a lost node."""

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
