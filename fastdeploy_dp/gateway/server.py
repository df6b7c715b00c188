"""An API server's process: uvicorn on the launcher's socket, following the launcher's membership."""

import asyncio
import logging
import socket
import time
from contextlib import suppress
from functools import lru_cache

import msgspec
import uvicorn

from fastdeploy_dp.config.launch_spec import ApiServerLaunchSpec, ApiSettings
from fastdeploy_dp.config.settings import MAX_RANKS, Config
from fastdeploy_dp.gateway.app import make_app
from fastdeploy_dp.gateway.body import BodyBudget
from fastdeploy_dp.gateway.builtin.handler import BuiltinHandler
from fastdeploy_dp.gateway.dispatch.shares import Shares
from fastdeploy_dp.gateway.gateway import Gateway, ModelHandler
from fastdeploy_dp.gateway.http.connection import (
    HEADER_TIMEOUT,
    BoundedConnection,
    ConnectionLimit,
    prepare_listener,
)
from fastdeploy_dp.gateway.proxy.handler import ProxyHandler
from fastdeploy_dp.host import connection_limit
from fastdeploy_dp.ipc.control import MAX_LINE_BYTES, Membership, decode_membership, to_line
from fastdeploy_dp.ipc.counters import NO_RANK, Column, SharedCounters, open_counters, open_shares

HEARTBEAT_INTERVAL = 0.2
# A server that has been replaced closes a connection with its next response, which no client takes for a
# failure. It waits this long for one: a little longer than OpenAI's and Anthropic's SDKs reuse a connection.
RETIRING_KEEP_ALIVE = 6.0

_decode_settings = lru_cache(maxsize=1)(msgspec.json.Decoder(ApiSettings).decode)


class _HttpServer(uvicorn.Server):
    """It accepts connections itself, since uvicorn would hear of one only after its TLS handshake."""

    def __init__(self, gateway: Gateway, spec: ApiServerLaunchSpec, body_budget: BodyBudget) -> None:
        descriptors = filter(None, (spec.listener_fd, *spec.rank_listener_fds, spec.admin_listener_fd))
        listeners = [socket.socket(fileno=descriptor) for descriptor in descriptors]
        ports = {listener.fileno(): listener.getsockname()[1] for listener in listeners}
        rank_at_port = {ports[descriptor]: rank for rank, descriptor in enumerate(spec.rank_listener_fds)}
        config = uvicorn.Config(
            make_app(gateway, rank_at_port, ports.get(spec.admin_listener_fd or -1)),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            # Longer than clients and load balancers keep a connection, so that it is they who close it.
            timeout_keep_alive=int(HEADER_TIMEOUT),
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)
        self._gateway, self._listeners, self._body_budget = gateway, listeners, body_budget
        self._is_accepting = False
        self._limit = ConnectionLimit(self._allowed_connections(), time.monotonic)
        self._credentials = gateway.credentials
        self._tls = self._credentials.tls_context() if self._credentials.pem else None
        gateway.watchers.append(self._follow)

    def _allowed_connections(self) -> int:
        gateway = self._gateway
        is_external = any(cfg.is_external for cfg in gateway.settings.models.values())
        ranks = len(gateway.membership.members)
        return connection_limit(ranks, gateway.cfg.max_concurrency, has_external_engine=is_external)

    def _follow(self, _: Membership) -> None:
        self._limit.resize(self._allowed_connections())
        earlier, self._credentials = self._credentials, self._gateway.credentials
        if self._tls and self._credentials != earlier:
            # A session can be resumed only with the context that made it, so every client is verified anew.
            self._tls = self._credentials.tls_context()
            if not self._credentials.trusts_all_clients_of(earlier):
                for connection in list(self._limit.open):
                    connection.close_after_request()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        for listener in self._listeners:
            prepare_listener(listener)

    def _set_accepting(self, wanted: bool) -> None:
        if wanted != self._is_accepting:
            self._is_accepting, loop = wanted, asyncio.get_running_loop()
            for listener in self._listeners:
                if wanted:
                    loop.add_reader(listener, self._accept, listener)
                else:
                    loop.remove_reader(listener)

    def _accept(self, listener: socket.socket) -> None:
        try:
            accepted, _ = listener.accept()
        except (BlockingIOError, ConnectionAbortedError):  # another API server took it, or the client left
            return
        except OSError:  # out of descriptors or memory; the next tick tries again
            self._set_accepting(False)
            return
        state = self.server_state
        connection = BoundedConnection(
            accepted, self._limit, self._body_budget, config=self.config, server_state=state, app_state={}
        )
        state.tasks.add(opening := asyncio.create_task(connection.open(self._tls)))
        opening.add_done_callback(state.tasks.discard)

    async def on_tick(self, counter: int) -> bool:
        """A server that lacks a model leaves new connections to the others on its port, if one has all."""
        gateway = self._gateway
        gateway.counters.server.set(Column.SERVES_ALL, gateway.has_all_models and not gateway.is_retiring)
        is_needed = gateway.has_all_models or not (
            len({server.port for server in gateway.membership.api_servers}) == 1
            and gateway.counters.total(NO_RANK, Column.SERVES_ALL)
        )
        self._set_accepting(is_needed and not gateway.is_retiring)
        if gateway.is_retiring:
            for connection in list(self._limit.open):
                connection.close_if_idle_for(RETIRING_KEEP_ALIVE)
            self.should_exit |= not (self._limit.open or self.server_state.tasks)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._set_accepting(False)
        self._gateway.shut_down()
        for connection in list(self._limit.open):
            connection.close_after_request()
        await super().shutdown()
        if self._gateway.tracer:
            await self._gateway.tracer.close()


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
    shares = Shares(open_shares(launch_spec.suffix, launch_spec.rows, create=False).value, launch_spec.row)
    gateway = Gateway(
        settings, _handler_class, counters, shares, launch_spec, lambda change: writer.write(to_line(change))
    )
    body_budget = BodyBudget(gateway.cfg, counters)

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
    parts = _HttpServer(gateway, launch_spec, body_budget).serve(), follow_launcher(), keep_time()
    ended, _ = await asyncio.wait(
        [asyncio.create_task(part) for part in parts], return_when=asyncio.FIRST_COMPLETED
    )
    ended.pop().result()
