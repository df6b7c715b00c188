"""`/live` and `/health` of the launcher itself, for nodes that have no API server to ask."""

import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from fastdeploy_dp.launcher.fleet import Fleet


def _why_unhealthy(fleet: Fleet) -> str | None:
    if fleet.observed.stage != "serving":
        return f"this launcher is {fleet.next_membership().stage}"
    if not fleet.heartbeats:
        return "no API server sends requests to this launcher's ranks"
    return None if fleet.ready_ranks else "no rank is ready"


@asynccontextmanager
async def answering_probes(fleet: Callable[[], Fleet], listener: socket.socket) -> AsyncIterator[None]:
    async def live(_: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})  # the supervisor's own loop has just run

    async def health(_: web.Request) -> web.Response:
        problem = _why_unhealthy(fleet())
        return web.json_response({"status": problem or "ok"}, status=503 if problem else 200)

    app = web.Application()
    app.add_routes([web.get("/live", live), web.get("/health", health)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1, keepalive_timeout=10)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()
