"""Our HTTP client for engines, against a server that writes the bytes it is told to."""

import asyncio
from itertools import pairwise
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_dp.external.http import HttpClient, _HttpConnection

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
            client = HttpClient(f"http://localhost:{server.sockets[0].getsockname()[1]}/behind proxy", {})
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


@given(
    st.lists(st.text("1\r\n", min_size=1, max_size=6).map(str.encode), max_size=6),
    st.sets(st.integers(0, 60)),
)
def test_a_stream_is_the_same_wherever_its_packets_end(pieces, cuts):
    """The pieces look like chunk framing, and one packet ends after each chunk."""
    chunks, received = [b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces], []
    body = b"".join(chunks) + b"0\r\n\r\n"
    cuts |= {len(b"".join(chunks[:count])) for count in range(len(chunks) + 1)} | {len(body)}

    async def receive():
        connection = _HttpConnection()
        connection.connection_made(Mock(is_closing=lambda: False))
        response = connection.send(b"", received.append)
        for packet in (EVENTS, *(body[start:end] for start, end in pairwise(sorted(cuts)))):
            connection.data_received(packet)
        return response.result().status

    assert (asyncio.run(receive()), b"".join(received)) == (200, b"".join(pieces))


@pytest.mark.parametrize(
    "answer", [b"", b"SSH-2.0\r\n", OK + b"Content-Length: 2\r\n\r\na", EVENTS + b"1\r\na\r\n"]
)
def test_an_answer_that_is_cut_short_is_an_error(answer):
    with pytest.raises(ConnectionError):
        exchange(answer, on_events=lambda data: False)
