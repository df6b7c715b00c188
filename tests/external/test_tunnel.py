"""The two ends of the tunnel to another node's engine, joined in one process, before a real HTTP server."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from fastdeploy_dp.external.http import HttpClient
from fastdeploy_dp.external.tunnel import MAX_BATCH_BYTES, TunnelEntrance, TunnelExit
from harness.deployment import free_port

EVENTS = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n"


@asynccontextmanager
async def tunnel_to(serve):
    """Yields a client and the exit. With `serve` None, nothing listens."""
    soon, port = asyncio.get_running_loop().call_soon, free_port()
    url = f"http://127.0.0.1:{port}"
    entrance = TunnelEntrance(lambda message: soon(way_out.receive, message))
    way_out = TunnelExit(url, lambda message: soon(entrance.receive, message))
    server = serve and await asyncio.start_server(serve, "127.0.0.1", port)
    client = HttpClient(url, {}, entrance.connect)
    yield client, way_out
    client.close()
    way_out.close()
    assert not entrance.open
    if server:
        server.close()


def test_requests_at_once_get_their_own_answers_whatever_their_size():
    async def echo(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(head.split()[-1]))
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        writer.close()

    async def ask(bodies):
        async with tunnel_to(echo) as (client, _):
            answers = await asyncio.gather(*(client.request("POST", "/", {}, body) for body in bodies))
        return [answer.body for answer in answers]

    bodies = [b"", b"a", b"b" * 70_000, b"c" * (3 * MAX_BATCH_BYTES)]
    assert asyncio.run(ask(bodies)) == bodies


@pytest.mark.parametrize("cause", ["the request is cancelled", "the API server has gone"])
def test_the_engine_sees_a_disconnect_when(cause):
    async def run():
        has_begun, has_closed = asyncio.Event(), asyncio.Event()

        async def stream(reader, writer):
            writer.write(EVENTS)
            await reader.read()
            has_closed.set()

        async with tunnel_to(stream) as (client, way_out):
            request = asyncio.create_task(client.request("GET", "/", {}, b"", lambda _: has_begun.set()))
            await has_begun.wait()
            request.cancel() if cause == "the request is cancelled" else way_out.close()
            await asyncio.wait_for(has_closed.wait(), 30)
            request.cancel()
            await asyncio.wait([request])

    asyncio.run(run())


@pytest.mark.parametrize("is_listening", [False, True])
def test_an_engine_that_is_absent_or_breaks_off_is_a_connection_error(is_listening):
    async def break_off(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(EVENTS)
        writer.close()

    async def run():
        async with tunnel_to(break_off if is_listening else None) as (client, _):
            with pytest.raises(ConnectionError):
                await client.request("GET", "/", {}, b"", lambda _: False)

    asyncio.run(run())
