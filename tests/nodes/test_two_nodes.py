"""One deployment on two hosts. Each test but the last leaves it as it was."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import repeat

import pytest
import requests

from harness.deployment import wait_for
from harness.tiny_models import write_tiny_model
from tests.hosts import inside, ip, two_hosts
from tests.operating import running_clients

pytestmark = pytest.mark.slow
SECRET = "a secret of some length"
BODY = {"max_tokens": 24, "seed": 5}


class TwoNodes:
    def __init__(self, launch, hosts):
        self.hosts = hosts
        self._launch = launch
        self.worker = self.start(1)
        wait_for(lambda: self.probe(1, "/live") == 200)
        self.health_without_head = self.probe(1, "/health")
        self.head = self.start(0).wait_ready()
        self.worker.wait_ready()

    def start(self, node, *flags, probes=True, secret=SECRET, **options):
        layout = ["--dp", 2, "--nnodes", 2, "--node-rank", node, "--head", "10.77.0.1:7000"]
        usual = ["--routing", "round-robin", "--host-cache-tokens", 0, *["--probe-port", 8001] * probes]
        with inside(self.hosts[node]):
            env = {"FD_DP_CLUSTER_SECRET": secret}
            return self._launch(*layout, *usual, *flags, env=env, wait=False, **options)

    def probe(self, node, path):
        with inside(self.hosts[node]), suppress(requests.ConnectionError):
            return self.worker.get(path, url="http://127.0.0.1:8001").status_code
        return None

    def states(self):
        return [rank["state"] for rank in self.head.ranks()]

    def stream_held_on_the_worker(self):
        self.worker.set_fault("hold", 5)
        streams = (self.head.stream(**BODY) for _ in range(2))
        return next(stream for stream in streams if stream.rank == 1).read_tokens(5)


@pytest.fixture(scope="module")
def started(launch_shared):
    with two_hosts() as hosts, inside(hosts[0]):
        yield TwoNodes(launch_shared, hosts)


@pytest.fixture
def nodes(started):
    started.worker.clear_fault("hold")
    started.head.wait_healed()
    return started


@contextmanager
def load(head, expected):
    """Keeps three streams running, each of which must give that answer."""
    with running_clients(3, lambda: (head.stream(**BODY).whole() for _ in repeat(None))) as answers:
        yield
    assert all(answer == expected for answer in answers)


def test_nodes_that_start_in_any_order_make_one_endpoint(nodes):
    assert [rank["rank"] for rank in nodes.head.ranks()] == [0, 1]
    streams = [nodes.head.stream(**BODY) for _ in range(2)]
    assert {stream.rank for stream in streams} == {0, 1}
    assert streams[0].whole() == streams[1].whole() and len(streams[0].token_ids) == 24
    assert (nodes.worker.log_dir / "rank-1.log").exists()
    assert nodes.health_without_head == 503
    assert [nodes.probe(node, "/health") for node in (0, 1)] == [200, 200]


def test_a_node_that_does_not_fit_is_refused_with_the_reason(nodes):
    before = nodes.head.ranks()[1]["pid"]
    for stranger, reason in [
        (nodes.start(1, "--dp", 4, probes=False), "the head has --dp 2, but this launcher has 4"),
        (nodes.start(1, probes=False), "give each node its own --node-rank"),
        (nodes.start(1, probes=False, secret="another secret entirely"), "same cluster secret"),
    ]:
        assert stranger.wait_exit() == 2
        assert reason in stranger.output
    assert "node 1 was refused: the head has --dp 2" in nodes.head.output
    assert nodes.head.wait_healed()[1]["pid"] == before


def test_requests_leave_a_node_that_is_cut_off_and_it_rejoins(nodes):
    expected, before = nodes.head.stream(**BODY).whole(), nodes.head.ranks()[1]
    stream = nodes.stream_held_on_the_worker()
    ip(f"-n {nodes.hosts[1]} link set cable down")
    try:
        assert stream.whole() == expected
        lost = nodes.head.ranks()[1]
        assert (lost["state"], lost["last_error"]) == ("restarting", "is on node 1, which has gone silent")
        wait_for(lambda: nodes.probe(1, "/health") == 503)
        assert nodes.probe(1, "/live") == 200
    finally:
        nodes.worker.clear_fault("hold")
        ip(f"-n {nodes.hosts[1]} link set cable up")
    after = nodes.head.wait_healed()[1]
    assert (after["pid"], after["restarts"]) == (before["pid"], before["restarts"])
    assert nodes.stream_held_on_the_worker().token_ids == expected[0][:5]


def test_requests_leave_a_rank_whose_port_is_cut_while_its_launcher_stays_connected(nodes):
    expected, stream = nodes.head.stream(**BODY).whole(), nodes.stream_held_on_the_worker()
    rules = ["priority 10 ipproto tcp dport 7000 lookup main", "priority 20 to 10.77.0.1 blackhole"]
    for rule in rules:
        ip(f"-n {nodes.hosts[1]} rule add {rule}")
    try:
        assert stream.whole() == expected
        assert (nodes.states(), nodes.head.ranks()[1]["health"]) == (["ready", "ready"], "unreachable")
        assert [nodes.head.stream(**BODY).rank for _ in range(2)] == [0, 0]
    finally:
        nodes.worker.clear_fault("hold")
        for rule in reversed(rules):
            ip(f"-n {nodes.hosts[1]} rule del {rule}")
    nodes.head.wait_healed()
    assert nodes.stream_held_on_the_worker().token_ids == expected[0][:5]


def test_a_killed_node_fails_no_request_and_only_the_same_model_takes_its_place(nodes, tmp_path):
    head, killed = nodes.head, nodes.worker
    expected, restarts = head.stream(**BODY).whole(), head.ranks()[1]["restarts"]
    moved = head.metric("requests_moved_total")
    with load(head, expected):
        killed.set_fault("hold", 5)
        wait_for(lambda: head.ranks()[1]["running"] == 3)
        killed.process.kill()
        wait_for(lambda: head.metric("requests_moved_total") >= moved + 3)
    wait_for(lambda: not killed.processes())
    assert "has gone silent; start its launcher" in head.command("restart", 1).stderr

    stranger = nodes.start(1, model=write_tiny_model(tmp_path / "other", seed=7))
    assert stranger.wait_exit() == 2 and "same --model" in stranger.output
    assert "same --model" in head.ranks()[1]["last_error"]

    # The next one can reach the head, but names an address to which the head has no way yet.
    ip(f"-n {nodes.hosts[1]} addr add 10.78.0.2/32 dev lo")
    nodes.worker = nodes.start(1, "--advertise-host", "10.78.0.2")
    wait_for(lambda: "cannot be reached from the head at 10.78.0.2:" in str(head.ranks()[1]["last_error"]))
    assert [head.stream(**BODY).rank for _ in range(2)] == [0, 0]
    ip(f"-n {nodes.hosts[0]} route add 10.78.0.2 via 10.77.0.2")
    assert head.wait_healed()[1]["restarts"] == restarts + 1


def test_a_node_keeps_its_model_while_the_head_restarts(nodes):
    expected, pid = nodes.head.stream(**BODY).whole(), nodes.head.ranks()[1]["pid"]
    nodes.head.process.kill()
    wait_for(lambda: not nodes.head.processes())
    nodes.head = nodes.start(0).wait_ready()
    assert nodes.head.ranks()[1]["pid"] == pid
    streams = [nodes.head.stream(**BODY) for _ in range(2)]
    assert {stream.rank: stream.whole() for stream in streams} == {0: expected, 1: expected}


def test_the_head_rolls_all_nodes_to_another_model(nodes, tmp_path):
    head, other = nodes.head, write_tiny_model(tmp_path / "other", seed=7)
    old, before = head.stream(**BODY).whole(), head.ranks()
    assert head.command("role", 1, "mixed").stdout == "rank 1 is now mixed\n"
    assert "cannot scale" in head.command("scale", 4).stderr
    stream = nodes.stream_held_on_the_worker()
    with ThreadPoolExecutor() as pool:
        rolling = pool.submit(head.command, "restart", "--rolling", "--model", other)
        wait_for(lambda: nodes.states() == ["ready", "draining"])
        new = head.stream(**BODY).whole()
        with load(head, new):
            nodes.worker.clear_fault("hold")
            assert stream.whole() == old != new  # the old model's last rank stayed for it
            outcome = rolling.result()
    assert "restarted all ranks; 2 of 2 are ready" in outcome.stdout, outcome.stderr
    assert "node 1: starting rank 1" in outcome.stderr
    (version,) = {rank["model_version"] for rank in head.ranks()}
    assert version != before[1]["model_version"]
