"""Receives the registration of a FastDeploy prefill or decode server.

Such a server posts its addresses to a router when it starts. The rank plays the part of that router, and
passes the registration on to the API servers, which pair the ranks.
"""

import asyncio
import socket
from contextlib import AsyncExitStack

import msgspec
from aiohttp import web


class _Registration(msgspec.Struct):
    """The fields that we use."""

    role: str
    host_ip: str
    port: int | str
    connector_port: int | str
    device_ids: list[int | str]
    transfer_protocol: list[str]
    rdma_ports: list[int | str] | None = None
    tp_size: int | None = None


class Registrar:
    def __init__(self, role: str, engine_port: int | None) -> None:
        self.registration: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._expected = role, str(engine_port)

    async def listen(self, resources: AsyncExitStack) -> int:
        """Listens on loopback until `resources` is closed. Returns the port."""
        app = web.Application()
        app.router.add_post("/register", self._register)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        resources.push_async_callback(runner.cleanup)
        listener = socket.create_server(("127.0.0.1", 0))
        await web.SockSite(runner, listener).start()
        return int(listener.getsockname()[1])

    async def _register(self, request: web.Request) -> web.Response:
        try:
            given = msgspec.json.decode(await request.read(), type=_Registration)
        except (msgspec.DecodeError, ConnectionError) as error:
            return web.json_response({"detail": str(error)}, status=400)
        if (given.role, str(given.port)) != self._expected:
            return web.json_response(
                {"detail": "this router is for a server with another role or port"}, status=400
            )
        if not self.registration.done():
            given.tp_size = given.tp_size or len(given.device_ids)
            self.registration.set_result(msgspec.json.encode(given).decode())
        return web.json_response({"status": "success"})
