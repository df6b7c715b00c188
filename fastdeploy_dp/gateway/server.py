"""An API server's process: uvicorn on the launcher's socket, following the launcher's membership."""

import asyncio
import logging
import socket
import time
from functools import partial
from typing import Any

import uvicorn

from fastdeploy_dp.config.launch_spec import ApiServerLaunchSpec
from fastdeploy_dp.config.settings import MAX_RANKS, Config
from fastdeploy_dp.gateway.app import make_app
from fastdeploy_dp.gateway.body_budget import BodyBudget
from fastdeploy_dp.gateway.builtin.handler import BuiltinHandler
from fastdeploy_dp.gateway.dispatch.counters import SharedCounters
from fastdeploy_dp.gateway.dispatch.zmq_channel import ZmqChannel
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.gateway.http.connection import HEADER_TIMEOUT, BoundedConnection, limit_unread_time
from fastdeploy_dp.gateway.http.connection_limit import ConnectionLimit
from fastdeploy_dp.gateway.http.request import ModelHandler
from fastdeploy_dp.gateway.proxy.handler import ProxyHandler
from fastdeploy_dp.host.open_files import connection_limit
from fastdeploy_dp.ipc.control import MAX_LINE_BYTES, decode_membership, to_line
from fastdeploy_dp.ipc.counters import Column, open_body_counts, open_counters
from fastdeploy_dp.ipc.sockets import ZmqContext

HEARTBEAT_INTERVAL = 0.2


class _UvicornServer(uvicorn.Server):
    def __init__(self, gateway: Gateway, rank_at_port: dict[int, int], body_budget: BodyBudget) -> None:
        def allowed_connections() -> int:
            return connection_limit(len(gateway.membership.members), gateway.cfg.max_concurrency)

        limit = ConnectionLimit(allowed_connections(), time.monotonic)
        gateway.watchers.append(lambda _: limit.resize(allowed_connections()))
        # uvicorn only calls this, but is typed for a class.
        protocol: Any = partial(BoundedConnection, limit, body_budget)
        super().__init__(
            uvicorn.Config(
                make_app(gateway, rank_at_port),
                http=protocol,
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                backlog=4096,
                # Longer than clients and load balancers keep a connection, so that it is they who close it.
                timeout_keep_alive=int(HEADER_TIMEOUT),
                timeout_graceful_shutdown=1,
            )
        )
        self._gateway = gateway

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._gateway.shut_down()
        await super().shutdown(sockets)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """A stream that fails is left unfinished on purpose, and has its own log line."""
    return "without completing response" not in str(record.msg)


def _handler_class(cfg: Config) -> type[ModelHandler]:
    return ProxyHandler if cfg.is_external else BuiltinHandler


async def serve(launch_spec: ApiServerLaunchSpec, launcher: socket.socket) -> None:
    logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)
    shared = open_counters(launch_spec.suffix, launch_spec.servers, MAX_RANKS, create=False)
    reader, writer = await asyncio.open_unix_connection(sock=launcher, limit=MAX_LINE_BYTES)
    cfg = launch_spec.cfg
    gateway = Gateway(
        cfg,
        _handler_class(cfg),
        SharedCounters(shared.value, launch_spec.index),
        partial(ZmqChannel, ZmqContext(cfg.cluster_secret)),
        launch_spec.own_rank,
        lambda change: writer.write(to_line(change)),
    )

    def send_heartbeat() -> None:
        if not writer.transport.get_write_buffer_size():  # otherwise the launcher is not reading
            writer.write(to_line(gateway.heartbeat()))

    async def follow_launcher() -> None:
        async for line in reader:
            await gateway.follow(decode_membership(line))
            send_heartbeat()

    async def keep_time() -> None:
        while True:
            send_heartbeat()
            gateway.dispatcher.tick()
            await asyncio.sleep(HEARTBEAT_INTERVAL)

    await gateway.follow(decode_membership(await reader.readline()))
    listeners = [socket.socket(fileno=fd) for fd in (launch_spec.listener_fd, *launch_spec.rank_listener_fds)]
    for listener in listeners:
        limit_unread_time(listener)
    rank_at_port = {listener.getsockname()[1]: rank for rank, listener in enumerate(listeners[1:])}
    body_counts = open_body_counts(launch_spec.suffix, launch_spec.servers, create=False).value
    count_refusal = partial(gateway.counters.server.add, Column.REJECTED)
    body_budget = BodyBudget(cfg, body_counts, launch_spec.index, count_refusal)
    parts = (
        _UvicornServer(gateway, rank_at_port, body_budget).serve(listeners),
        follow_launcher(),
        keep_time(),
    )
    ended, _ = await asyncio.wait(
        [asyncio.create_task(part) for part in parts], return_when=asyncio.FIRST_COMPLETED
    )
    ended.pop().result()
