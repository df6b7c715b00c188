"""Clients' certificates across a reload, and connections that never finish their handshake."""

import select
import socket
import ssl
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
import trustme

from harness.deployment import PATIENCE
from tests.gateway.clients import connect, read_response

FILES = 128
HEALTH = b"GET /health HTTP/1.1\r\nHost: llm.example\r\n\r\n"
SERVERS, KEPT, REVOKED = (trustme.CA() for _ in range(3))


@pytest.fixture(scope="module")
def served(launch_shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    SERVERS.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    (authorities := folder / "clients.pem").write_bytes(KEPT.cert_pem.bytes() + REVOKED.cert_pem.bytes())
    flags = "--ssl-certfile", folder / "server.pem", "--ssl-ca-certs", authorities, "--ssl-cert-reqs", 2
    deployment = launch_shared("--dp", 1, *flags, prefix=["prlimit", f"--nofile={FILES}"])
    deployment.authorities = authorities
    return deployment


def context_of(authority, version=ssl.TLSVersion.TLSv1_3):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.maximum_version = version
    SERVERS.configure_trust(context)
    authority.issue_cert("client.example").configure_cert(context)
    return context


def shake_hands(served, context, session=None):
    plain = socket.create_connection(("127.0.0.1", urlsplit(served.url).port), PATIENCE)
    return context.wrap_socket(plain, server_hostname="127.0.0.1", session=session)


def health(connection):
    connection.sendall(HEALTH)
    return read_response(connection)[0]


def test_a_revoked_client_can_neither_resume_its_session_nor_keep_its_connection(served):
    with ExitStack() as stack:
        earlier = []
        for version in (ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3):
            earlier.append(first := stack.enter_context(shake_hands(served, context_of(REVOKED, version))))
            assert health(first) == 200
            with shake_hands(served, first.context, first.session) as resumed:
                assert health(resumed) == 200 and resumed.session_reused
        KEPT.cert_pem.write_to_path(served.authorities)
        assert served.command("reload").returncode == 0
        for first in earlier:
            with pytest.raises(OSError), shake_hands(served, first.context, first.session) as resumed:
                health(resumed)
            with pytest.raises(OSError):
                health(first)
    with shake_hands(served, context_of(KEPT)) as connection:
        assert health(connection) == 200


def test_connections_that_send_nothing_make_way(served):
    with ExitStack() as stack:
        silent = [stack.enter_context(connect(served)) for _ in range(2 * FILES)]
        with shake_hands(served, context_of(KEPT)) as connection:
            assert health(connection) == 200
        assert silent[0].recv(1) == b""
        assert not select.select(silent[-1:], [], [], 0)[0]  # so it was not the deadline that made room


@pytest.mark.slow
def test_a_handshake_has_a_deadline(served):
    with connect(served) as silent:
        silent.settimeout(50)  # less than uvloop's own deadline
        assert silent.recv(1) == b""
