"""Starts what moves a built-in rank's KV blocks: the cache manager process and the splitwise receiver."""

import os
import socket
from contextlib import ExitStack
from pathlib import Path

import zmq

from fastdeploy_dp.cache.manager_handle import CacheManagerHandle
from fastdeploy_dp.cache.messages import ManagerSetup
from fastdeploy_dp.cache.splitwise import SplitwiseReceiver
from fastdeploy_dp.cache.tiers import CacheTiers
from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.engine.engine import Engine
from fastdeploy_dp.ipc.addresses import family_of
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE
from fastdeploy_dp.ipc.messages import KvPeer
from fastdeploy_dp.ipc.sockets import ZmqContext, bound_address, tcp_address


def start_transfers(
    cfg: Config,
    plan: RankPlan,
    engine: Engine,
    model_version: str,
    zmq_context: ZmqContext,
    socket_prefix: Path,
    resources: ExitStack,
) -> KvPeer:
    """Connects both to the engine, and returns what other ranks need in order to fetch KV from this one.

    The paths of Unix sockets begin with `socket_prefix`. Raises OSError or ZMQError.
    """
    shared, host = engine.kv_staging.shared, cfg.advertise_host or "127.0.0.1"
    requested = {name.replace("rdma", "tcp") for name in cfg.cache_transfer_protocol}
    protocols = tuple(sorted(requested)) or ("ipc", "tcp")
    # On a single host, KV moves through shared memory. Open a TCP port there only if the user asked for one.
    data = data_address = None
    if "tcp" in protocols and (cfg.head or plan.rdma_comm_ports or "ipc" not in protocols):
        port = plan.rdma_comm_ports[0] if plan.rdma_comm_ports else 0
        data = resources.enter_context(socket.create_server((host, port), family=family_of(host)))
        data.setblocking(False)
        data_address = tcp_address(host, data.getsockname()[1])
    commands = resources.enter_context(socket.socket(socket.AF_UNIX))
    Path(f"{socket_prefix}.cache").unlink(missing_ok=True)
    commands.bind(f"{socket_prefix}.cache")
    commands.listen()
    host_blocks = (cfg.host_cache_tokens or 0) // BLOCK_SIZE
    setup = ManagerSetup(
        incarnation=0,
        memory_fd=shared.descriptor,
        commands_fd=commands.fileno(),
        data_fd=data.fileno() if data else None,
        data_address=data_address,
        block_bytes=shared.block_bytes,
        host_blocks=host_blocks,
        token=shared.token,
        secret=cfg.cluster_secret,
    )
    manager = CacheManagerHandle(setup, commands)
    resources.callback(manager.close)
    on_tcp = cfg.head or plan.pd_comm_port
    claims = zmq_context.bind(
        zmq.REP, tcp_address(host, plan.pd_comm_port) if on_tcp else f"ipc://{socket_prefix}.pd"
    )
    peer = KvPeer(
        token=shared.token,
        kv_format=f"model {model_version}, float32, {BLOCK_SIZE} tokens, {engine.kv_staging.layout}",
        protocols=protocols,
        receiver_address=bound_address(claims),
        data_address=data_address,
        memory_path=f"/proc/{os.getpid()}/fd/{shared.descriptor}",
    )
    receiver = SplitwiseReceiver(zmq_context, claims, peer, shared, manager)
    engine.tiers = tiers = CacheTiers(engine.pool, engine.kv_staging, manager, receiver, host_blocks)
    resources.callback(tiers.threads.close)
    return peer
