import pytest

from harness.deployment import Deployment
from harness.tiny_models import write_tiny_model
from tests.experts.answers import answer


@pytest.fixture(scope="session")
def moe_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model") / "moe", "granitemoe")


@pytest.fixture(scope="session")
def expected(moe_model, tmp_path_factory, cache_dir):
    """The answer of a single rank that holds every expert."""
    deployment = Deployment(
        tmp_path_factory.mktemp("deployment"), moe_model, "--dp", 1, "--cache-dir", cache_dir
    )
    try:
        return answer(deployment.wait_ready())
    finally:
        deployment.close()
