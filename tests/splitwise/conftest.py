import pytest


@pytest.fixture(scope="module")
def mixed(launch_shared):
    """Gives the answers that every other layout must equal."""
    return launch_shared("--dp", 1, "--host-cache-tokens", 0)


@pytest.fixture
def mixed_for(mixed, launch):
    """The same for a kind of kernels. The plain ones compute in float32 on every processor."""
    return lambda kernels: launch("--dp", 1, "--dtype", "float32") if kernels == "plain" else mixed
