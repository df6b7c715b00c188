"""Stands between a rank and a real engine, and stops a stream at a chosen event.

The tiny model answers within milliseconds, so a test could not otherwise kill its engine in mid-stream.
Run it as `gate.py PROGRAM ARGUMENTS`. It takes the engine's `--port`, and gives the engine another.

The request id `hold-N-NAME` makes it pass N events on and then wait for the engine's death. With
`drop-N-NAME` it cuts the connection instead. `N.M` does so for two attempts. Negative numbers count from the
end.
"""

import asyncio
import os
import re
import socket
import sys
from pathlib import Path

import aiohttp
from aiohttp import web

CUE = re.compile(r"(hold|drop)-([-\d.]+)-\w+")


def next_cut(request_id):
    """The files tell the other ranks' gates which attempts have been made."""
    if cue := CUE.fullmatch(request_id):
        for attempt, count in enumerate(cue[2].split(".")):
            if not (made := Path(os.environ["TEST_FAULTS"], f"{request_id}.{attempt}")).exists():
                made.touch()
                return cue[1], int(count)
    return None, None


async def forward(request):
    headers = {name: value for name, value in request.headers.items() if name.lower() != "host"}
    try:
        answer = await session.request(
            request.method, request.path_qs, headers=headers, data=await request.read()
        )
        async with answer:
            kind = {"content-type": answer.headers.get("content-type", "text/plain")}
            response = web.StreamResponse(status=answer.status, headers=kind)
            await response.prepare(request)
            how, count = next_cut(request.headers.get("x-request-id", "")) if answer.ok else (None, None)
            if not how:
                async for data in answer.content.iter_any():
                    await response.write(data)
                return response
            events = (await answer.read()).split(b"\n\n")[:-1]
            await response.write(b"".join(event + b"\n\n" for event in events[: min(count, len(events) - 1)]))
            Path(os.environ["TEST_FAULTS"], f"{request.headers['x-request-id']}.stopped").touch()
            if how == "hold":
                await asyncio.Future()
    except (aiohttp.ClientError, ConnectionError):
        pass
    if request.transport:
        request.transport.close()
    raise asyncio.CancelledError


async def main(command):
    global session
    position = command.index("--port") + 1
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        own_port, command[position] = int(command[position]), str(placeholder.getsockname()[1])
    engine = await asyncio.create_subprocess_exec(*command)
    session = aiohttp.ClientSession(
        f"http://127.0.0.1:{command[position]}",
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(),
    )
    app = web.Application(client_max_size=1 << 26)
    app.router.add_route("*", "/{path:.*}", forward)
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", own_port).start()
    await engine.wait()
    os._exit(1)


asyncio.run(main(sys.argv[1:]))
