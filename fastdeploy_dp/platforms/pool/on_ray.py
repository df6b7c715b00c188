"""Starts a pool on a Ray cluster.

The head runs next to the Ray driver and has no ranks. Every rank runs on a worker node, so the pool survives
the loss of any Ray node that runs replicas.
"""

import logging
import secrets
import socket
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from fastdeploy_dp.config.settings import MAX_RANKS, Config
from fastdeploy_dp.errors import StartupError
from fastdeploy_dp.host import paddle_has_gpu
from fastdeploy_dp.ipc.addresses import family_of, join_address
from fastdeploy_dp.known_engines import AUTO_ENGINE, BUILTIN_ENGINE
from fastdeploy_dp.platforms.pool import ray_cluster
from fastdeploy_dp.platforms.pool.ray_capacity import RayNode, ReplicaRequirements
from fastdeploy_dp.platforms.pool.ray_cluster import PlacementGroups
from fastdeploy_dp.platforms.pool.ray_launchers import RayLaunchers
from fastdeploy_dp.platforms.pool.settings import PoolSettings, read_pool_settings

log = logging.getLogger("fastdeploy_dp.pool")


def start_on_ray(settings: PoolSettings, address: str, resources: ExitStack) -> tuple[Config, RayLaunchers]:
    """Reserves resources and begins to start the worker nodes. Returns the head's Config, and those nodes."""
    resources.enter_context(ray_cluster.connected(address))
    if settings.arguments.get("engine", AUTO_ENGINE) == AUTO_ENGINE and settings.cfg.device == "auto":
        settings = read_pool_settings(settings.arguments, ray_has_gpus=ray_cluster.has_gpus())
    cfg, nodes = settings.cfg, ray_cluster.live_nodes()
    device = _device(cfg)
    needs = {
        "CPU": settings.cores_per_replica(device),
        **({"GPU": cfg.tp * cfg.pp} if device == "gpu" else {}),
    }
    requirements = ReplicaRequirements(needs, settings.placement_strategy)
    # Ask for at least one replica even if none fits: an autoscaler may add a node, and otherwise the error
    # says what is missing.
    replicas = min(max(requirements.capacity(nodes), 1), MAX_RANKS) if cfg.dp == "auto" else cfg.dp
    rank_ports = settings.rank_ports(replicas)

    placement = PlacementGroups(requirements, replicas)
    resources.callback(placement.release)
    placement.reserve(settings.placement_timeout)

    own_address = cfg.advertise_host or ray_cluster.own_address(nodes)
    secret = cfg.cluster_secret or secrets.token_hex(32)
    cfg = replace(cfg, dp=replicas, head=_free_address(own_address), cluster_secret=secret)
    head_only: dict[str, Any] = dict.fromkeys(("advertise_host", "api_key", "probe_port"))
    worker_cfg = replace(cfg, device=device, node_rank=1, head_timeout=0, **head_only)
    launchers = RayLaunchers(placement, worker_cfg, settings.env, settings.placement_timeout)
    resources.callback(launchers.stop)
    launchers.start()
    host = _api_host(settings, own_address, nodes)
    return replace(cfg, device="cpu", own_ranks=(), rank_ports=rank_ports, host=host), launchers


def _device(cfg: Config) -> str:
    """Resolves `auto` here, so that a launcher to which Ray gave no GPU does not look for one."""
    if cfg.device != "auto":
        return cfg.device
    if not ray_cluster.has_gpus():
        return "cpu"
    if cfg.engine == BUILTIN_ENGINE and not paddle_has_gpu():
        log.warning("running on CPUs, since the cluster's GPUs need the paddlepaddle-gpu build")
        return "cpu"
    return "gpu"


def _api_host(settings: PoolSettings, own_address: str, nodes: list[RayNode]) -> str:
    """Exposes the API to other machines only if it has a key, or if the caller chose `host`."""
    if settings.host_given:
        return settings.cfg.host
    if settings.cfg.api_key:
        return own_address
    if any(node.ip != own_address and not node.is_loopback for node in nodes):
        log.warning("the pool's URLs work on this machine only; give api_key to open them to Ray's nodes")
    return settings.cfg.host


def _free_address(host: str) -> str:
    try:
        with socket.create_server((host, 0), family=family_of(host)) as probe:
            port = probe.getsockname()[1]
    except OSError as error:
        raise StartupError(f"cannot listen at {host}: {error}; check advertise_host") from None
    return join_address(host, port)
