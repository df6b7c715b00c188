import pytest


@pytest.fixture(scope="module")
def mixed(launch_shared):
    """Gives the answers that every other layout must equal."""
    return launch_shared("--dp", 1, "--host-cache-tokens", 0)
