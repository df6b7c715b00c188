import pytest

from tests.gateway.clients import sdk


@pytest.fixture(scope="module")
def served(launch_shared):
    return launch_shared("--dp", 1, "--served-model-name", "tiny", "--kv-cache-tokens", 32768)


@pytest.fixture
def client(served):
    with sdk(served) as client:
        yield client
