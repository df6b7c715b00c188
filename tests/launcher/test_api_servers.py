import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.deployment import free_port, wait_for


def servers(deployment):
    return deployment.get("/status").json()["api_servers"]


@pytest.fixture(scope="module")
def per_rank(launch_shared):
    ports = f"{free_port()},{free_port()}"
    return launch_shared("--ports", ports, "--max-concurrency", 3, "--stall-timeout", 5)


def rank_of(deployment, url):
    return int(deployment.complete(url=url).headers["x-dp-rank"])


def test_each_port_prefers_its_own_rank_and_falls_back_to_the_others(per_rank):
    assert [rank_of(per_rank, url) for url in per_rank.urls * 2] == [0, 1, 0, 1]
    per_rank.set_fault("hang_loading")
    per_rank.kill_rank(1)
    assert rank_of(per_rank, per_rank.urls[1]) == 0
    per_rank.clear_fault("hang_loading")
    wait_for(lambda: rank_of(per_rank, per_rank.urls[1]) == 1)


def test_the_concurrency_limit_is_the_whole_deployments(per_rank):
    per_rank.set_fault("hold", 1)
    streams = [per_rank.stream(url=per_rank.urls[0]) for _ in range(3)]
    assert per_rank.complete(url=per_rank.urls[1]).status_code == 429
    per_rank.clear_fault("hold")
    assert all(stream.whole() for stream in streams)
    wait_for(lambda: per_rank.complete(url=per_rank.urls[1]).ok)


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)])
def test_a_lost_api_server_cuts_only_its_own_connections_and_frees_their_blocks(per_rank, number):
    per_rank.set_fault("hold", 2)
    spared, cut = (per_rank.stream(url=url).read_tokens(2) for url in per_rank.urls)
    before, ranks = servers(per_rank), per_rank.ranks()
    os.kill(before[1]["pid"], number)
    assert cut.read().cut
    assert per_rank.get("/health", url=per_rank.urls[1]).ok  # waits in the port's queue, and is not refused
    wait_for(lambda: per_rank.ranks()[1]["kv_blocks_used"] == 0)
    per_rank.clear_fault("hold")
    assert spared.whole()
    assert servers(per_rank)[0] == before[0] and servers(per_rank)[1]["pid"] != before[1]["pid"]
    assert [rank["pid"] for rank in per_rank.ranks()] == [rank["pid"] for rank in ranks]
    wait_for(lambda: per_rank.metric("sequences_open") == 0)


@pytest.mark.slow
def test_counters_add_up_across_servers_that_share_a_port_and_across_restarts(launch):
    deployment = launch("--dp", 2, "--api-server-count", 2)
    assert len({server["pid"] for server in servers(deployment)}) == 2
    assert len({server["port"] for server in servers(deployment)}) == 1

    def send_and_count():
        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(lambda _: deployment.complete(max_tokens=5).ok, range(40)))
        return {
            (
                deployment.metric("requests_total"),
                deployment.total("requests_total"),
                deployment.metric("generation_tokens_total"),
            )
            for _ in range(6)
        }

    assert send_and_count() == {(40, 40, 200)}
    old = {server["pid"] for server in servers(deployment)}
    deployment.kill_rank(0)
    for pid in old:
        os.kill(pid, signal.SIGKILL)
    wait_for(lambda: deployment.output.count("was killed by SIGKILL") == 3)
    deployment.wait_healed(restarts=1)
    assert send_and_count() == {(80, 80, 400)}
    wait_for(lambda: deployment.total("prefill_tokens_total") > 40 * len("Once"))
