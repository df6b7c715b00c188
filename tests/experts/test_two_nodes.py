"""Ranks that share experts over two hosts, through TCP with a secret."""

import pytest

from harness.deployment import wait_for
from tests.experts.answers import SPREAD, answer, begin, experts_of, finish, serves_on, states, under_load
from tests.hosts import inside, ip, two_hosts
from tests.operating import pids, succeeds

pytestmark = pytest.mark.slow


@pytest.fixture
def hosts(expected):
    with two_hosts() as names, inside(names[0]):
        yield names


@pytest.fixture
def start(hosts, launch, moe_model):
    def start_node(node, *flags):
        layout = "--nnodes", 2, "--node-rank", node, "--head", "10.77.0.1:7000", "--expert-port", 7100
        with inside(hosts[node]):
            env = {"FD_DP_CLUSTER_SECRET": "a secret of some length"}
            return launch(*layout, *SPREAD, *flags, model=moe_model, env=env, wait=False)

    return start_node


def cable(host, state):
    ip(f"-n {host} link set cable {state}")


def packed_experts(folder):
    return sorted(int(file.stem.rpartition("expert")[2]) for file in folder.rglob("*-expert*.safetensors"))


def test_with_a_copy_on_each_node_a_partition_changes_no_token(hosts, start, expected):
    start(1, "--dp", 4)
    head = start(0, "--dp", 4).wait_ready()
    before = head.ranks()
    assert [rank["expert_ids"] for rank in before] == [[0, 1, 2, 3], [4, 5, 6, 7]] * 2
    with under_load(head) as answers:
        cable(hosts[1], "down")
        wait_for(lambda: states(head) == ["ready", "ready", "restarting", "restarting"])
        assert experts_of(head)["single_copy"] == list(range(8))
        serves_on(answers)
        cable(hosts[1], "up")
        assert pids(head.wait_healed()) == pids(before)
        succeeds(head, "disable", 1)  # so rank 0 must call the other node
        serves_on(answers)
    assert set(answers) == {expected}


def test_a_call_that_is_cut_off_goes_to_another_copy_on_the_other_node(hosts, start, expected):
    flags = "--dp", 6, "--expert-replicas", 3
    start(1, *flags)
    head = start(0, *flags).wait_ready()
    assert [rank["rank"] for rank in head.ranks() if 4 in rank["expert_ids"]] == [1, 3, 5]
    succeeds(head, "disable", 1)
    for port in (7100, 7102):  # of ranks 3 and 5, one of which rank 0 prefers
        rule = f"-n {hosts[1]} rule {{}} ipproto tcp sport {port} blackhole"
        ip(rule.format("add"))
        streams = [begin(head) for _ in range(5)]
        assert {finish(stream) for stream in streams} == {expected}
        assert 0 in {stream.rank for stream in streams}
        ip(rule.format("del"))
    assert head.metric("requests_moved_total") == 0 and head.total("crashes") == 0


def test_with_one_copy_a_node_packs_its_half_and_requests_wait_out_a_partition(
    hosts, start, expected, tmp_path
):
    flags = "--dp", 2, "--expert-replicas", 1
    start(1, *flags, "--cache-dir", tmp_path / "worker")
    head = start(0, *flags, "--cache-dir", tmp_path / "head").wait_ready()
    assert [packed_experts(tmp_path / node) for node in ("head", "worker")] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    before = pids(head.ranks())
    with under_load(head) as answers:
        cable(hosts[1], "down")
        wait_for(lambda: states(head) == ["waiting", "restarting"])
        cable(hosts[1], "up")
        assert pids(head.wait_healed()) == before
        serves_on(answers)

        # The launchers stay in touch, so only the ranks can tell.
        rule = f"-n {hosts[1]} rule {{}} ipproto tcp sport 7100 blackhole"
        ip(rule.format("add"))
        phase = wait_for(lambda: head.ranks()[0]["phase"])
        assert phase.endswith("rank 1 does not answer at tcp://10.77.0.2:7100")
        ip(rule.format("del"))
        assert pids(head.wait_healed()) == before
    assert set(answers) == {expected} == {answer(head)}


def test_a_node_with_other_replicas_is_refused(start):
    start(0, "--dp", 2, "--expert-replicas", 1)
    stranger = start(1, "--dp", 2)
    assert stranger.wait_exit() == 2 and "give both the same --expert-replicas" in stranger.output
