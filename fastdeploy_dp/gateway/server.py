"""An API server's process: uvicorn on the launcher's socket, following the launcher's membership."""

import asyncio
import logging
import socket
import ssl
import time
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import msgspec
import uvicorn

from fastdeploy_dp.config.credentials import Credentials
from fastdeploy_dp.config.launch_spec import ApiServerLaunchSpec, ApiSettings
from fastdeploy_dp.config.settings import MAX_RANKS, Config
from fastdeploy_dp.gateway.app import make_app
from fastdeploy_dp.gateway.body_budget import BodyBudget
from fastdeploy_dp.gateway.builtin.handler import BuiltinHandler
from fastdeploy_dp.gateway.dispatch.counters import SharedCounters
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.gateway.http.connection import HEADER_TIMEOUT, BoundedConnection, limit_unread_time
from fastdeploy_dp.gateway.http.connection_limit import ConnectionLimit
from fastdeploy_dp.gateway.http.request import ModelHandler
from fastdeploy_dp.gateway.proxy.handler import ProxyHandler
from fastdeploy_dp.host.open_files import connection_limit
from fastdeploy_dp.ipc.control import MAX_LINE_BYTES, Membership, decode_membership, to_line
from fastdeploy_dp.ipc.counters import Column, open_body_counts, open_counters

HEARTBEAT_INTERVAL = 0.2
# A server that has been replaced closes a connection with its next response, which no client takes for a
# failure. It waits this long for one: a little longer than OpenAI's and Anthropic's SDKs reuse a connection.
RETIRING_KEEP_ALIVE = 6.0
MIN_RETIRING_TIME = 1.0  # a connection does not show until its TLS handshake has ended

_decode_settings = lru_cache(maxsize=1)(msgspec.json.Decoder(ApiSettings).decode)


class _UvicornServer(uvicorn.Server):
    def __init__(self, gateway: Gateway, rank_at_port: dict[int, int], body_budget: BodyBudget) -> None:
        def allowed_connections() -> int:
            return connection_limit(len(gateway.membership.members), gateway.cfg.max_concurrency)

        limit = ConnectionLimit(allowed_connections(), time.monotonic)
        gateway.watchers.append(lambda _: limit.resize(allowed_connections()))
        # uvicorn only calls this, but is typed for a class.
        protocol: Any = partial(BoundedConnection, limit, body_budget)
        config = uvicorn.Config(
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
        config.load()
        config.ssl = _tls_context(gateway) if gateway.credentials.pem else None
        super().__init__(config)
        self._gateway = gateway
        self._retiring_since: float | None = None

    async def on_tick(self, counter: int) -> bool:
        if self._gateway.is_retiring:
            self._retire()
        return await super().on_tick(counter)

    def _retire(self) -> None:
        if self._retiring_since is None:
            self._retiring_since = time.monotonic()
            for server in self.servers:
                server.close()
        for connection in list(self.server_state.connections):
            assert isinstance(connection, BoundedConnection)
            connection.close_if_idle_for(RETIRING_KEEP_ALIVE)
        is_busy = self.server_state.connections or self.server_state.tasks
        self.should_exit |= not is_busy and time.monotonic() - self._retiring_since > MIN_RETIRING_TIME

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._gateway.shut_down()
        await super().shutdown(sockets)
        if self._gateway.tracer:
            await self._gateway.tracer.close()


def _tls_context(gateway: Gateway) -> ssl.SSLContext:
    """Gives each new connection the certificate of the latest `reload`."""
    context_for = lru_cache(maxsize=1)(lambda *parts: Credentials({}, *parts).tls_context())

    def choose_certificate(connection: Any, *_: object) -> None:
        now = gateway.credentials
        connection.context = context_for(now.pem, now.client_authorities, now.verify_mode, now.ciphers)

    context = gateway.credentials.tls_context()
    context.sni_callback = choose_certificate
    return context


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """A stream that fails is left unfinished on purpose, and has its own log line."""
    return "without completing response" not in str(record.msg)


def _handler_class(cfg: Config) -> type[ModelHandler]:
    return ProxyHandler if cfg.is_external else BuiltinHandler


async def serve(launch_spec: ApiServerLaunchSpec, launcher: socket.socket) -> None:
    logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)
    shared = open_counters(launch_spec.suffix, launch_spec.rows, MAX_RANKS, create=False)
    reader, writer = await asyncio.open_unix_connection(sock=launcher, limit=MAX_LINE_BYTES)

    async def next_update() -> tuple[ApiSettings, Membership]:
        return _decode_settings(await reader.readuntil()), decode_membership(await reader.readuntil())

    settings, membership = await next_update()
    counters = SharedCounters(shared.value, launch_spec.row)
    gateway = Gateway(
        settings, _handler_class, counters, launch_spec.own_rank, lambda change: writer.write(to_line(change))
    )
    body_counts = open_body_counts(launch_spec.suffix, launch_spec.rows, create=False).value
    body_budget = BodyBudget(
        gateway.cfg, body_counts, launch_spec.row, partial(counters.server.add, Column.REJECTED)
    )

    def on_membership(membership: Membership) -> None:
        body_budget.reconfigure(gateway.cfg)
        gateway.is_retiring |= membership.retiring_row == launch_spec.row

    gateway.watchers.append(on_membership)

    def send_heartbeat() -> None:
        if not writer.transport.get_write_buffer_size():  # otherwise the launcher is not reading
            writer.write(to_line(gateway.heartbeat()))

    async def follow_launcher() -> None:
        with suppress(asyncio.IncompleteReadError):  # the launcher has died
            while True:
                await gateway.follow(*await next_update())
                send_heartbeat()

    async def keep_time() -> None:
        while True:
            send_heartbeat()
            gateway.dispatcher.tick()
            await asyncio.sleep(HEARTBEAT_INTERVAL)

    await gateway.follow(settings, membership)
    listeners = [socket.socket(fileno=fd) for fd in (launch_spec.listener_fd, *launch_spec.rank_listener_fds)]
    for listener in listeners:
        limit_unread_time(listener)
    rank_at_port = {listener.getsockname()[1]: rank for rank, listener in enumerate(listeners[1:])}
    parts = (
        _UvicornServer(gateway, rank_at_port, body_budget).serve(listeners),
        follow_launcher(),
        keep_time(),
    )
    ended, _ = await asyncio.wait(
        [asyncio.create_task(part) for part in parts], return_when=asyncio.FIRST_COMPLETED
    )
    ended.pop().result()
