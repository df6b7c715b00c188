"""`/live` and `/health` of the launcher itself, for nodes that have no API server to ask."""

import asyncio
import socket
from collections.abc import Callable

from aiohttp import web

from fastdeploy_dp.launcher.context import Fleet

# Clients of this port must not use up the descriptors that the launcher needs for a restart.
MAX_CONNECTIONS = 16
ACCEPTS_PER_TURN = 4


def _why_unhealthy(fleet: Fleet) -> str | None:
    if fleet.state.stage != "serving":
        return f"this launcher is {fleet.membership.stage}"
    if not fleet.usages:
        return "no API server sends requests to this launcher's ranks"
    if not fleet.state.has_announced:
        return "this launcher is starting"
    return None if fleet.ready_ranks else "no rank is ready"


async def answer_probes(fleet: Callable[[], Fleet], listener: socket.socket) -> None:
    async def live(_: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})  # the controller's own loop has just run

    async def health(_: web.Request) -> web.Response:
        problem = _why_unhealthy(fleet())
        return web.json_response({"status": problem or "ok"}, status=503 if problem else 200)

    app = web.Application()
    app.add_routes([web.get("/live", live), web.get("/health", health)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1, keepalive_timeout=10)
    await runner.setup()

    def accept() -> web.RequestHandler:
        assert runner.server
        for oldest in runner.server.connections[: -MAX_CONNECTIONS + 1]:
            oldest.force_close()
        return runner.server()

    server = await asyncio.get_running_loop().create_server(accept, sock=listener, backlog=ACCEPTS_PER_TURN)
    listener.listen()  # asyncio also took `backlog` as the length of the kernel's queue
    await server.serve_forever()
