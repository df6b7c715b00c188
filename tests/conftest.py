import gc
import os
from collections import Counter

import pytest
from hypothesis import settings

from harness.deployment import Deployment
from harness.tiny_models import write_tiny_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection():
    """Importing the tests makes many objects that stay, and each garbage collection would walk them all."""
    gc.disable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """The files that probably take longest go first, so that no worker is left with a long one at the end."""
    cost = Counter()
    for item in items:
        starts_deployment = not {"launch", "launch_shared"}.isdisjoint(item.fixturenames)
        cost[item.path] += 1 + 20 * starts_deployment + 100 * bool(item.get_closest_marker("slow"))
    items.sort(key=lambda item: (-cost[item.path], item.path))


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model") / "tiny")


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    """For compiled kernels and packed weights. All workers share it, as the ranks of a machine do."""
    own = tmp_path_factory.getbasetemp()
    return str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache")


def _launcher(tmp_path_factory, tiny_model, cache_dir):
    started = []

    def launch(*flags, model=tiny_model, wait=True, env=None, **options):
        env = {"FD_DP_CACHE_DIR": cache_dir, **(env or {})}
        started.append(Deployment(tmp_path_factory.mktemp("deployment"), model, *flags, env=env, **options))
        return started[-1].wait_ready() if wait else started[-1]

    yield launch
    for deployment in started:
        deployment.close()
        print(deployment.output[-8000:])
    assert [each for deployment in started for each in deployment.unexpected_exceptions()] == []


@pytest.fixture
def launch(tmp_path_factory, tiny_model, cache_dir):
    """Starts deployments of a tiny model that end with the test."""
    yield from _launcher(tmp_path_factory, tiny_model, cache_dir)


@pytest.fixture(scope="module")
def launch_shared(tmp_path_factory, tiny_model, cache_dir):
    """The same, for deployments that a module's tests share."""
    yield from _launcher(tmp_path_factory, tiny_model, cache_dir)
