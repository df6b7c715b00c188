"""An API server's process: uvicorn on the launcher's socket, following the launcher's membership."""

import asyncio
import logging
import socket

import uvicorn

from fastdeploy_dp.config.launch_spec import ApiServerLaunchSpec
from fastdeploy_dp.config.settings import MAX_RANKS
from fastdeploy_dp.gateway.connection import HEADER_TIMEOUT, BoundedConnection, limit_unread_time
from fastdeploy_dp.gateway.gateway import Gateway
from fastdeploy_dp.gateway.routes import make_app
from fastdeploy_dp.gateway.tally import Tally
from fastdeploy_dp.ipc.control import MAX_LINE_BYTES, decode_membership, to_line
from fastdeploy_dp.ipc.counters import open_counters

PULSE_INTERVAL = 0.2


class _Server(uvicorn.Server):
    def __init__(self, gateway: Gateway, rank_at_port: dict[int, int]) -> None:
        super().__init__(
            uvicorn.Config(
                make_app(gateway, rank_at_port),
                http=BoundedConnection,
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


def _is_news(record: logging.LogRecord) -> bool:
    """A stream that fails is left unfinished on purpose, and has its own log line."""
    return "without completing response" not in str(record.msg)


async def serve(launch_spec: ApiServerLaunchSpec, launcher: socket.socket) -> None:
    logging.getLogger("uvicorn.error").addFilter(_is_news)
    ledger = open_counters(launch_spec.suffix, launch_spec.servers, MAX_RANKS, create=False)
    reader, writer = await asyncio.open_unix_connection(sock=launcher, limit=MAX_LINE_BYTES)
    tally = Tally(ledger.value, launch_spec.index)
    gateway = Gateway(
        launch_spec.cfg, tally, launch_spec.own_rank, lambda change: writer.write(to_line(change))
    )

    def pulse() -> None:
        if not writer.transport.get_write_buffer_size():  # or the launcher is not reading
            writer.write(to_line(gateway.pulse()))

    async def follow_launcher() -> None:
        async for line in reader:
            await gateway.follow(decode_membership(line))
            pulse()

    async def keep_time() -> None:
        while True:
            pulse()
            gateway.dispatcher.tick()
            await asyncio.sleep(PULSE_INTERVAL)

    await gateway.follow(decode_membership(await reader.readline()))
    listeners = [socket.socket(fileno=fd) for fd in (launch_spec.listener_fd, *launch_spec.rank_listener_fds)]
    for listener in listeners:
        limit_unread_time(listener)
    rank_at_port = {listener.getsockname()[1]: rank for rank, listener in enumerate(listeners[1:])}
    parts = (_Server(gateway, rank_at_port).serve(listeners), follow_launcher(), keep_time())
    ended, _ = await asyncio.wait(
        [asyncio.create_task(part) for part in parts], return_when=asyncio.FIRST_COMPLETED
    )
    ended.pop().result()
