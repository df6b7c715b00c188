"""The ranks' HTTP client, against a server that writes the bytes it is told to."""

import asyncio

import pytest

from fastdeploy_dp.external.http import HttpClient

OK = b"HTTP/1.1 200 OK\r\n"
EVENTS = OK + b"Content-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def exchange(*answers, on_events=None):
    """The bodies of as many requests as there are answers, and the heads that each connection carried."""
    pending, connections = list(answers), []

    async def serve(reader, writer):
        connections.append(heads := [])
        while pending:
            heads.append(await reader.readuntil(b"\r\n\r\n"))
            writer.write(answer := pending.pop(0))
            if not answer.startswith(OK + b"Content-Length"):
                break
        writer.close()

    async def ask():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            client = HttpClient(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/behind proxy", {})
            bodies = [(await client.request("GET", "/a", {}, b"", on_events)).body for _ in answers]
            client.close()
            return bodies

    return asyncio.run(ask()), connections


def test_a_connection_is_used_again_unless_the_answer_ends_with_it():
    sized, unsized = OK + b"Content-Length: 1\r\n\r\na", b"HTTP/1.0 200 OK\r\n\r\nb"
    bodies, connections = exchange(sized, unsized, sized)
    assert (bodies, list(map(len, connections))) == ([b"a", b"b", b"a"], [2, 1])
    assert connections[0][0].startswith(b"GET /behind%20proxy/a HTTP/1.1\r\n")


def test_events_go_to_the_callback():
    received = []
    assert exchange(EVENTS + b"1\r\na\r\n1\r\nb\r\n0\r\n\r\n", on_events=received.append)[0] == [None]
    assert b"".join(received) == b"ab"


@pytest.mark.parametrize(
    "answer", [b"", b"SSH-2.0\r\n", OK + b"Content-Length: 2\r\n\r\na", EVENTS + b"1\r\na\r\n"]
)
def test_an_answer_that_is_cut_short_is_an_error(answer):
    with pytest.raises(ConnectionError):
        exchange(answer, on_events=lambda data: False)
