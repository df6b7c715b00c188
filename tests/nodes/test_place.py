"""Who is the head, and where it listens."""

import socket

import pytest

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError, StartupError
from fastdeploy_dp.launcher.network import find_head
from tests.hosts import inside, two_hosts


@pytest.fixture(scope="module")
def first_host():
    with two_hosts() as hosts:
        yield hosts[0]


@pytest.fixture
def place(first_host):
    """Gives the address that the launcher listens at or dials, and whether it is the head."""

    def place(**settings):
        _, cluster = find_head(Config(**{"nnodes": 2, "cluster_secret": "s" * 16, **settings}))
        if cluster.listener:
            cluster.listener.close()
        return cluster.address.removeprefix("tcp://"), bool(cluster.listener)

    with inside(first_host):
        yield place


@pytest.mark.parametrize("nnodes", [1, 2])
def test_only_node_0_becomes_the_head(place, nnodes):
    assert place(head="10.77.0.1:7000", nnodes=nnodes) == ("10.77.0.1:7000", True)
    assert place(head="10.77.0.1:7000", nnodes=nnodes, node_rank=1) == ("10.77.0.1:7000", False)


def test_node_0_of_several_never_joins_another(place):
    with pytest.raises(StartupError, match="only that host has --node-rank 0"):
        place(head="10.77.0.2:7000")
    with socket.create_server(("10.77.0.1", 7000)), pytest.raises(StartupError, match="already in use"):
        place(head="10.77.0.1:7000")
    with pytest.raises(ConfigError, match="--nnodes 2 needs --head"):
        place()


@pytest.mark.parametrize("name", ["not-yet.invalid", "localhost", "10.77.0.2"])
def test_with_an_advertised_address_the_heads_name_need_not_lead_to_it(place, name):
    settings = {"head": f"{name}:7000", "advertise_host": "10.77.0.1"}
    assert place(**settings) == ("10.77.0.1:7000", True)
    assert place(**settings, node_rank=1) == (f"{name}:7000", False)


@pytest.mark.parametrize(
    "settings", [{"head": "a.invalid:1"}, {"head": "a b:1", "advertise_host": "10.77.0.1"}]
)
def test_a_name_that_cannot_work_is_refused(place, settings):
    with pytest.raises(ConfigError, match="cannot resolve"):
        place(**settings, node_rank=1)
