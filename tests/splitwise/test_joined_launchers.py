import shutil

import pytest
import zmq

from fastdeploy_dp.ipc.sockets import ZmqContext
from harness.deployment import free_port, wait_for
from harness.tiny_models import write_tiny_model
from tests.hosts import inside, ip, two_hosts
from tests.splitwise.prompts import fresh_prompt, wait_until_all_blocks_are_free

pytestmark = pytest.mark.slow

SECRET = "a secret of some length"


@pytest.fixture(scope="module")
def address():
    return f"127.0.0.1:{free_port()}"


@pytest.fixture(scope="module")
def head(launch_shared, address):
    flags = ["--dp", 1, "--splitwise-role", "decode", "--head", address]
    return launch_shared(*flags, env={"FD_DP_CLUSTER_SECRET": SECRET})


@pytest.fixture
def join(launch, head, address):
    def join(*flags, secret=SECRET, **options):
        flags = ["--dp", 1, "--splitwise-role", "prefill", "--head", address, *flags]
        return launch(*flags, env={"FD_DP_CLUSTER_SECRET": secret}, **options)

    wait_for(lambda: len(head.ranks()) == 1)
    return join


def handed_over(head, mixed):
    """Runs a long prompt. Returns how much of it the decode rank was spared."""
    body, before = {"prompt": fresh_prompt(150), "max_tokens": 20, "seed": 3}, head.ranks()[0]
    assert head.stream(**body).whole() == mixed.stream(**body).whole()
    after = head.ranks()[0]
    received = after["received_tokens"] - before["received_tokens"]
    assert after["prefill_tokens_total"] - before["prefill_tokens_total"] == 150 - received
    return received


def test_a_launcher_joins_and_leaves_while_the_head_serves(head, join, mixed, tiny_model, tmp_path):
    assert handed_over(head, mixed) == 0
    guest = join(model=shutil.copytree(tiny_model, tmp_path / "copy", copy_function=shutil.copy))
    assert [(rank["rank"], rank["role"]) for rank in head.ranks()] == [(0, "decode"), (1, "prefill")]
    assert handed_over(head, mixed) == 150

    head.set_fault("hold", 0)
    stream = head.stream(prompt=fresh_prompt(150)).read_tokens(1)
    guest.process.terminate()
    wait_for(lambda: head.ranks()[1]["state"] == "draining")
    assert guest.process.poll() is None  # it still has blocks on loan
    head.clear_fault("hold")
    assert stream.whole()
    assert guest.wait_exit() == 0
    wait_for(lambda: len(head.ranks()) == 1)
    assert handed_over(head, mixed) == 0
    assert SECRET not in head.output + guest.output + head.get("/status").text


def test_requests_on_a_killed_launcher_move(head, join, mixed):
    guest = join()
    wait_for(lambda: head.ranks()[0]["kv_sources"])  # or the stream's headers could go before it has a rank
    guest.set_fault("hold", 0)
    body = {"prompt": fresh_prompt(150), "seed": 4}
    stream = head.stream(**body)
    assert stream.rank == 1
    guest.process.kill()
    assert stream.whole() == mixed.stream(**body).whole()
    wait_until_all_blocks_are_free(head)


def test_a_planned_move_to_another_node_carries_its_kv(launch, mixed):
    flags = ["--dp", 1, "--head", f"127.0.0.1:{free_port()}", "--cache-transfer-protocol", "tcp"]
    head, guest = (launch(*flags, env={"FD_DP_CLUSTER_SECRET": SECRET}) for _ in range(2))
    wait_for(lambda: [rank["state"] for rank in head.ranks()] == ["ready"] * 2)
    body = {"prompt": fresh_prompt(400), "max_tokens": 100, "seed": 6, "ignore_eos": True}
    for node in (head, guest):
        node.set_fault("hold", 50)
    stream = head.stream(**body).read_tokens(50)
    (guest, head)[stream.rank].clear_fault("hold")
    assert head.command("disable", stream.rank).returncode == 0
    assert stream.whole() == mixed.stream(**body).whole()
    other = head.ranks()[1 - stream.rank]
    assert (other["received_tokens"], other["prefill_tokens_total"]) == (448, 0)


def test_another_model_or_secret_is_refused_with_the_reason(head, join, tmp_path):
    for guest, reason in [
        (join(model=write_tiny_model(tmp_path / "other", seed=7), wait=False), "same --model"),
        (join(secret="another secret entirely", wait=False), "same cluster secret"),
        (join(secret="", wait=False), "same cluster secret"),
    ]:
        assert guest.wait_exit() == 2
        assert reason in guest.output
    assert len(head.ranks()) == 1


def test_blocks_of_another_layout_are_refused_and_the_pair_is_not_used(head, join, mixed):
    join("--kernels", "plain")
    (source,) = wait_for(lambda: head.ranks()[0]["kv_sources"])
    assert not source["usable"] and "plain layout" in source["error"]
    assert handed_over(head, mixed) == 0


def handshake_succeeds(port, secret):
    zmq_context, address = ZmqContext(secret), f"tcp://127.0.0.1:{port}"
    events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
    with (
        zmq_context._socket(zmq.DEALER, address, None, server=False) as client,
        client.get_monitor_socket(events) as monitor,
    ):
        client.connect(address)
        assert monitor.poll(30_000)
        event = int.from_bytes(monitor.recv_multipart()[0][:2], "little")
        client.disable_monitor()
    zmq_context.close()
    return event == zmq.EVENT_HANDSHAKE_SUCCEEDED


def test_no_port_but_the_apis_talks_to_a_peer_without_the_secret(head, join):
    processes = head.processes() + join().processes()
    ports = {c.laddr.port for p in processes for c in p.net_connections() if c.status == "LISTEN"}
    ports.remove(int(head.url.rpartition(":")[2]))
    assert len(ports) == 8  # --head, the head's store, and each rank's intake, receiver and data port
    for port in ports:
        assert [handshake_succeeds(port, secret) for secret in (SECRET, "wrong", None)] == [
            True,
            False,
            False,
        ]


def test_beyond_loopback_a_secret_is_needed_to_start(launch, hosts):
    with inside(hosts[0]):
        deployment = launch("--dp", 1, "--head", "10.77.0.1:7000", wait=False)
    assert deployment.wait_exit() == 2
    assert "FD_DP_CLUSTER_SECRET" in deployment.output


@pytest.fixture
def hosts():
    with two_hosts() as names:
        yield names


def test_tcp_between_two_hosts_equals_mixed_and_outlasts_a_cut_cable(launch, mixed, hosts, tmp_path):
    (tmp_path / "secret").write_bytes(b"\xef\xbb\xbf" + SECRET.encode() + b"\r\n")
    flags = ["--dp", 1, "--head", "10.77.0.1:7000", "--cache-transfer-protocol", "tcp", "--splitwise-role"]
    bodies = [{"prompt": fresh_prompt(700), "max_tokens": 30, "seed": seed} for seed in range(3)]
    expected = [mixed.stream(**body).whole() for body in bodies]
    with inside(hosts[1]):
        guest = launch(*flags, "prefill", "--cluster-secret-file", tmp_path / "secret", wait=False)
    with inside(hosts[0]):
        head = launch(*flags, "decode", env={"FD_DP_CLUSTER_SECRET": SECRET})
        guest.wait_ready()
        assert head.stream(**bodies[0]).whole() == expected[0]
        decode, prefill = head.ranks()
        assert (decode["prefill_tokens_total"], decode["received_tokens"]) == (0, 700)
        assert decode["kv_sources"] == [{"rank": 1, "usable": True, "protocol": "tcp"}]

        head.set_fault("hold", 0)
        stream = head.stream(**bodies[1]).read_tokens(1)
        ip(f"-n {hosts[0]} link set cable down")
        head.clear_fault("hold")
        assert stream.whole() == expected[1]
        wait_for(lambda: len(head.ranks()) == 1)
        ip(f"-n {hosts[0]} link set cable up")
        wait_for(lambda: [source["usable"] for source in head.ranks()[0]["kv_sources"]] == [True])
        assert head.stream(**bodies[2]).whole() == expected[2]
        assert head.ranks()[0]["received_tokens"] == 1400
        assert head.ranks()[1]["pid"] == prefill["pid"]
        wait_until_all_blocks_are_free(head)
