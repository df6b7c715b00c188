"""Connects to a Ray cluster, and lists its nodes and their resources."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import ray
from ray._private.client_mode_hook import client_mode_wrap
from ray._private.state import available_resources_per_node

from fastdeploy_dp.config.values import split_address
from fastdeploy_dp.errors import ConfigError, StartupError
from fastdeploy_dp.ipc.addresses import address_facing
from fastdeploy_dp.platforms.pool.ray_capacity import RayNode

CONNECT_TIMEOUT = 10.0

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
