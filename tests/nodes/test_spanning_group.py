"""A group with a rank on each of two nodes."""

import pytest

from harness.deployment import free_port, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pair(launch_shared):
    flags = ["--dp", 2, "--nnodes", 2, "--group-size", 2, "--head", f"127.0.0.1:{free_port()}"]
    flags += ["--host-cache-tokens", 0, "--head-timeout", 4]
    nodes = [launch_shared(*flags, "--node-rank", node, wait=False) for node in (0, 1)]
    return [node.wait_ready() for node in nodes]


def pids(ranks):
    return {rank["pid"] for rank in ranks}


def test_a_crash_on_one_node_restarts_the_group_on_both(pair):
    head, worker = pair
    before, expected = head.ranks(), head.stream(seed=1).whole()
    for node in pair:
        node.set_fault("hold", 3)
    stream = head.stream(seed=1).read_tokens(3)
    worker.set_fault("hang_loading")
    head.kill_rank(1)
    wait_for(lambda: head.output.count("[rank 0] ready in") == 2)
    assert [rank["state"] for rank in head.ranks()] == ["restarting"] * 2
    for node in pair:
        node.clear_fault("hold")
    worker.clear_fault("hang_loading")
    assert stream.whole() == expected
    after = head.wait_healed()
    assert not pids(before) & pids(after)
    assert [rank["restarts"] for rank in after] == [1, 1]


def test_a_rolling_restart_that_fails_on_one_node_is_undone_on_both(pair):
    head, worker = pair
    before = head.wait_healed()
    assert "no other rank is ready to cover for ranks 0-1" in head.command("restart", 1).stderr
    worker.set_fault("bad_setting", 7)
    outcome = head.command("restart", "--rolling", "--force", "--max-num-seqs", 7)
    assert outcome.returncode == 1
    assert "node 1: rank 1" in outcome.stderr and "does not suit me; rolled back" in outcome.stderr
    assert not pids(before) & pids(head.wait_healed())
    assert head.complete().status_code == 200


def test_a_node_gives_up_on_the_head_at_its_deadline(pair):
    head, worker = pair
    head.process.terminate()
    assert (head.wait_exit(), worker.wait_exit()) == (0, 1)
    assert "raise --head-timeout, or set it to off" in worker.output
    assert not worker.processes()
