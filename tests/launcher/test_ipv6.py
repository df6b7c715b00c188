"""IPv6 addresses in each place where a user gives an address."""

import pytest

from harness.deployment import free_port
from tests.loopback_only import loopback_only


@pytest.mark.slow
def test_nodes_join_and_a_deployment_attaches_over_ipv6(launch):
    env = {"FD_DP_CLUSTER_SECRET": "sixteen characters or more"}
    cluster = ["--dp", 2, "--nnodes", 2, "--head", f"[::1]:{free_port()}", "--advertise-host", "[::1]"]
    head = launch(*cluster, "--node-rank", 0, "--host", "[::1]", env=env, wait=False)
    launch(*cluster, "--node-rank", 1, env=env, wait=False)
    head.wait_ready().wait_healed()
    assert {head.complete().headers["x-dp-rank"] for _ in range(8)} == {"0", "1"}

    front = launch("--attach", head.url.removeprefix("http://"), model=None)
    assert (
        front.stream(max_tokens=4, temperature=0).read().text
        == head.stream(max_tokens=4, temperature=0).read().text
    )
    assert front.complete().ok


@pytest.mark.slow
def test_the_unspecified_ipv6_address_takes_ipv4_too(launch):
    with loopback_only():
        deployment = launch("--dp", 1, "--host", "::", "--no-auth")
        assert deployment.url.startswith("http://[::1]:") and deployment.complete().ok
        assert deployment.complete(url=deployment.url.replace("[::1]", "127.0.0.1")).ok
