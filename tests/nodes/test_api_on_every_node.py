"""--serve-api on two hosts: the head on one, and two worker nodes on the other."""

import pytest

from harness.deployment import wait_for
from harness.tiny_models import write_tiny_model
from tests.hosts import inside, two_hosts
from tests.operating import BODY, pids, replace_controller, succeeds, under_load

pytestmark = pytest.mark.slow
STORED = {"input": "Hi", "max_output_tokens": 4}


class Nodes:
    """Each joins without --nnodes, so the workers' own numbers for their ranks are not the deployment's."""

    def __init__(self, launch, hosts):
        self._launch, self.hosts = launch, hosts
        self.head = self.start(0)
        self.worker = self.start(1, "--serve-api", "--node-rank", 1)
        self.other = self.start(1, "--serve-api", "--node-rank", 1)

    def start(self, host, *flags):
        address = f"10.77.0.{host + 1}"
        usual = ["--dp", 1, "--head", "10.77.0.1:7000", "--host", address, "--routing", "round-robin"]
        with inside(self.hosts[host]):
            env = {"FD_DP_CLUSTER_SECRET": "a secret of some length"}
            return self._launch(*usual, "--no-auth", "--host-cache-tokens", 0, *flags, env=env)

    def __iter__(self):
        return iter((self.head, self.worker, self.other))


@pytest.fixture(scope="module")
def nodes(launch_shared):
    with two_hosts() as hosts, inside(hosts[1]):
        yield Nodes(launch_shared, hosts)


def ranks_in_use(node):
    return {node.stream(max_tokens=1).read().rank for _ in range(6)}


def test_every_node_routes_to_all_ranks_and_finds_all_stored_responses(nodes):
    for node in nodes:
        wait_for(lambda node=node: len(node.wait_healed()) == 3)
        assert ranks_in_use(node) == {0, 1, 2}
    for maker, reader in (
        (nodes.head, nodes.worker),
        (nodes.worker, nodes.head),
        (nodes.worker, nodes.other),
    ):
        made = maker.post("/v1/responses", STORED).json()["id"]
        assert reader.post("/v1/responses", STORED | {"previous_response_id": made}).ok
        assert reader.request("DELETE", f"/v1/responses/{made}").ok
        assert maker.get(f"/v1/responses/{made}").status_code == 404


def test_new_controllers_and_a_disabled_rank_fail_no_request_on_another_node(nodes):
    before = pids(nodes.head.ranks())
    with under_load(nodes.other, nodes) as answers:
        for node in (nodes.head, nodes.worker):
            replace_controller(node)
        assert pids(nodes.head.wait_healed()) == before
        succeeds(nodes.head, "disable", 1)
        assert nodes.other.ranks()[1]["state"] == "disabled" and ranks_in_use(nodes.worker) == {0, 2}
        succeeds(nodes.head, "enable", 1)
    made = nodes.worker.post("/v1/responses", STORED).json()["id"]
    assert len(answers) == 1 and nodes.head.get(f"/v1/responses/{made}").ok


def test_killing_the_head_fails_no_request_that_was_sent_to_another_node(nodes):
    worker, before = nodes.worker, pids(nodes.worker.ranks())
    made = nodes.other.post("/v1/responses", STORED).json()["id"]
    nodes.head.set_fault("hold", 5)
    held = next(stream for _ in range(3) if (stream := worker.stream(**BODY)).rank == 0).read_tokens(5)
    with under_load(worker, nodes) as answers:
        nodes.head.process.kill()
        moved = tuple(held.whole()[0])
        wait_for(lambda: "waiting for the head" in worker.output)
        assert (
            ranks_in_use(worker) == {1, 2}
            and worker.get("/health").ok
            and worker.get(f"/v1/responses/{made}").ok
        )
        nodes.head = nodes.start(0)
        wait_for(lambda: ranks_in_use(worker) == {0, 1, 2})
    assert answers == {moved} and pids(nodes.head.wait_healed())[1:] == before[1:]


def test_a_rolling_restart_to_another_model_waits_for_the_answers_of_all_nodes(nodes, tmp_path):
    old = tuple(nodes.worker.stream(**BODY).whole()[0])
    with under_load(nodes.worker, nodes) as answers:
        succeeds(nodes.head, "restart", "--rolling", "--model", write_tiny_model(tmp_path / "other", seed=7))
    new = tuple(nodes.worker.stream(**BODY).whole()[0])
    assert new != old and answers == {old, new}
