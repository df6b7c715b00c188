import socket

import pytest

from tests.batch.jobs import Job
from tests.batch.scripted_server import ScriptedServer
from tests.cli.conftest import cli  # noqa: F401


def _served():
    server = ScriptedServer()
    yield server
    server.close()


server = pytest.fixture(_served, name="server")
other_server = pytest.fixture(_served, name="other_server")


@pytest.fixture
def shut_url():
    """A port that is held but not listened on, so that no other test can take it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def job(cli, server, tmp_path):  # noqa: F811
    return Job(cli, server, tmp_path)
