"""`ServerPool` on a real cluster of several Ray nodes. test_pool_on_ray.py runs this file; by hand, use

python -m tests.loopback_only python -m pytest tests/platforms/ray_suite.py
"""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from fastdeploy_dp import BatchClient, ConfigError, ServerPool, StartupError
from harness.deployment import PATIENCE, ROOT, Stream, free_port, wait_for
from tests.external.doubles import vllm_program
from tests.loopback_only import is_confined
from tests.needs import needs
from tests.platforms.pools import Trial, complete, press_ctrl_c, rank_behind, states

assert is_confined(), __doc__
# Ray's own deadlines for starting a process are too short for a busy machine.
os.environ["RAY_CLIENT_SERVER_CHECK_CHANNEL_TIMEOUT_S"] = str(PATIENCE)
os.environ["RAY_gcs_server_port_wait_time_s"] = str(PATIENCE)  # noqa: SIM112
# Ray Client's proxy forks, and gRPC's fork handlers abort about 7% of its children (Ray's issue 63202).
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
import ray  # noqa: E402
from ray.cluster_utils import Cluster  # noqa: E402

CLIENT_PORT = free_port()
SYSTEM_CONFIG = {
    "worker_niceness": 0,  # or other tests would starve these
    "worker_register_timeout_seconds": 240,
    "memory_monitor_refresh_ms": 0,  # or Ray kills our workers when other programs fill the memory
    # Otherwise each node starts a Python process for each of its pretended CPUs, and no test uses those.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    # Ray's own limits take 20 s to call a node dead.
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
}


def add_node(cluster, cpus, gpus=0, **options):
    """Its GPUs are numbered from 10, as on a machine that it shares."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(10, 10 + gpus)))
    try:
        return cluster.add_node(num_cpus=cpus, num_gpus=gpus, resources={"TPU": 0}, **options)
    finally:
        del os.environ["CUDA_VISIBLE_DEVICES"]


@pytest.fixture(scope="module")
def cluster():
    """A head with nothing to give, and two nodes that tests leave as they found them."""
    cluster = Cluster()
    try:
        add_node(
            cluster,
            0,
            include_dashboard=False,
            ray_client_server_port=CLIENT_PORT,
            _system_config=SYSTEM_CONFIG,
        )
        add_node(cluster, 5, 5)
        add_node(cluster, 3, 3)
        yield cluster
    finally:
        cluster.shutdown()


@pytest.fixture
def connected(cluster):
    ray.init(address=cluster.address)
    yield
    ray.shutdown()


@pytest.fixture
def trial(tmp_path, tiny_model, cluster):
    """Waits for Ray to report what earlier tests have freed, since `replicas="auto"` counts with that."""
    wait_for(lambda: {"CPU": 8, "GPU": 8}.items() <= cluster.global_state.available_resources().items())
    trial = Trial(tmp_path, tiny_model)
    trial.settings |= {"ray_address": cluster.address, "placement_timeout": PATIENCE}
    return trial


def groups(cluster):
    table = cluster.global_state.placement_group_table()
    return [group for group in table.values() if group["state"] != "REMOVED"]


def assert_nothing_left(trial, cluster):
    assert not trial.processes() and not groups(cluster)
    wait_for(
        lambda: all(actor["State"] == "DEAD" for actor in cluster.global_state.actor_table(None).values())
    )


def test_a_node_killed_under_load_fails_no_request_and_its_replicas_are_placed_again(
    trial, cluster, connected
):
    with ServerPool(**trial.settings, cpu_per_replica=2) as pool:
        urls, nodes = pool.base_urls, [endpoint.ray_node_id for endpoint in pool.endpoints]
        assert sorted(map(nodes.count, set(nodes))) == [1, 2]  # 8 CPUs in all would suggest 4
        assert [rank_behind(url) for url in urls] == [0, 1, 2]
        wait_for(lambda: all(pool.log_tail(replica) for replica in range(3)))  # a thread writes the logs
        doomed = next(node for node in cluster.worker_nodes if nodes.count(node.node_id) == 2)
        lost = [replica for replica, node in enumerate(nodes) if node == doomed.node_id]
        assert len({os.path.dirname(endpoint.log_path) for endpoint in pool.endpoints}) == 2  # launchers

        def stream(url):
            usual = {"return_token_ids": True, "stream_options": {"include_usage": True}}
            return Stream(complete(url, max_tokens=48, stream=True, **usual))

        unbroken = stream(pool.base_url).whole()
        (trial.faults / "hold").write_text("8")
        streams = [stream(url).read_tokens(1) for url in [*urls, pool.base_url] * 4]
        assert {each.rank for each in streams} == {0, 1, 2}
        cluster.remove_node(doomed, allow_graceful=False)
        wait_for(lambda: all(pool.status()[replica]["pid"] is None for replica in lost))
        (trial.faults / "hold").unlink()
        assert [each.whole() for each in streams] == [unbroken] * len(streams)

        # No node has room for them yet, and their URLs answer all the same.
        assert [states(pool)[replica] for replica in lost] == ["restarting"] * 2
        assert len(BatchClient(urls, pool.model, retries=0, max_tokens=4).infer(["Once"] * 12)) == 12
        new = add_node(cluster, 5, 5)
        wait_for(lambda: states(pool) == ["ready"] * 3)
        assert [rank_behind(url) for url in urls] == [0, 1, 2]
        for replica in lost:
            status = pool.status()[replica]
            assert (status["ray_node_id"], status["restarts"]) == (new.node_id, 1) and status["last_error"]
    assert_nothing_left(trial, cluster)
    assert ray.is_initialized()


@ray.remote(num_cpus=0, num_gpus=1)
class OtherJob:
    def gpu(self):
        return ray.get_runtime_context().get_node_id(), str(*ray.get_gpu_ids())


def test_engines_get_the_gpus_that_ray_granted_also_after_their_actor_is_killed(
    trial, cluster, connected, tmp_path
):
    others = [OtherJob.remote()]
    taken = ray.get(others[0].gpu.remote())
    wait_for(lambda: ray.available_resources()["GPU"] == 7)
    settings = {"engine": "vllm", "engine_bin": vllm_program(tmp_path), "device": "auto", "tp_size": 2}
    pool = ServerPool(**trial.settings | settings, placement_strategy="PACK", api_key="key")

    def gpus_in_use():
        return [
            (replica["ray_node_id"], gpu)
            for replica in pool.status()
            for gpu in psutil.Process(replica["engine_pid"]).environ()["CUDA_VISIBLE_DEVICES"].split(",")
        ]

    with pytest.raises(KeyError), pool:
        assert [rank_behind(url, "key") for url in pool.base_urls] == [0, 1, 2]
        others.append(OtherJob.remote())  # which can only get the one GPU that is left
        in_use = gpus_in_use()
        assert len({*in_use, taken, ray.get(others[1].gpu.remote())}) == 8
        assert all(int(gpu) >= 10 for _, gpu in in_use)

        parents = psutil.Process(pool.status()[0]["pid"]).parents()
        next(parent for parent in parents if "LauncherActor" in parent.cmdline()[0]).kill()
        wait_for(lambda: pool.status()[0]["restarts"] and states(pool) == ["ready"] * 3)
        assert gpus_in_use() == in_use and rank_behind(pool.base_urls[0], "key") == 0
        raise KeyError
    others.clear()
    for endpoint in pool.endpoints:  # asked to stop, not killed after a deadline
        assert Path(endpoint.log_path).with_name("launcher.log").read_text().endswith(" stopped\n")
    assert_nothing_left(trial, cluster)


def test_ctrl_c_while_waiting_for_room_leaves_no_group_on_the_callers_connection(trial, cluster, connected):
    def press_when_waiting():
        wait_for(lambda: groups(cluster))
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits none
    with ThreadPoolExecutor(1) as aside, pytest.raises(KeyboardInterrupt):
        aside.submit(press_when_waiting)
        ServerPool(**trial.settings, replicas=9).start()
    assert not groups(cluster)


def test_a_placement_that_cannot_be_met_fails_by_its_deadline_and_says_what_is_missing(trial, cluster):
    settings = {**trial.settings, "device": "gpu", "engine": "vllm", "replicas": 4, "tp_size": 2}
    with pytest.raises(StartupError, match=r"(?s)room for 3 of 4 replicas(.*lacks 1 GPU for one more){2}"):
        ServerPool(**settings | {"placement_timeout": 1}).start()
    assert not groups(cluster) and not ray.is_initialized()


def test_an_address_where_no_ray_listens_is_refused_at_once(trial):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(StartupError, match="cannot connect to Ray"):
            ServerPool(ray_address=f"127.0.0.1:{deaf.getsockname()[1]}").start()
    with pytest.raises(ConfigError, match="HOST:PORT"):
        ServerPool(ray_address="somewhere").start()


def test_a_pool_serves_through_ray_client(trial, cluster):
    with ServerPool(**trial.settings | {"ray_address": f"ray://127.0.0.1:{CLIENT_PORT}"}, replicas=2) as pool:
        assert [rank_behind(url) for url in pool.base_urls] == [0, 1]
        wait_for(lambda: "ready" in pool.log_tail(0))
    assert_nothing_left(trial, cluster)
    assert not ray.is_initialized()


def test_a_failed_start_raises_with_the_node_and_the_end_of_the_log(trial, cluster):
    (trial.faults / "exit_loading.1").touch()
    with pytest.raises(StartupError, match=r"(?s)on node \w+ at 127.0.0.1: rank 1 .*the disk is on fire"):
        ServerPool(**trial.settings, replicas=2, placement_strategy="strict_spread", crash_budget=1).start()
    assert_nothing_left(trial, cluster)
    assert not ray.is_initialized()


@pytest.mark.parametrize("end", ["ctrl-c", "sigkill"])
def test_ending_the_driver_while_replicas_load_leaves_nothing(trial, cluster, end):
    with trial.loading_driver() as driver:
        assert groups(cluster)
        if end == "ctrl-c":
            press_ctrl_c(driver)
            assert_nothing_left(trial, cluster)
    wait_for(lambda: not groups(cluster) and not trial.processes())
    assert_nothing_left(trial, cluster)


def test_the_ray_data_example_answers_every_row(cluster, tiny_model, tmp_path):
    needs(find_spec("pyarrow") and find_spec("pandas"), "Ray Data needs `pip install 'ray[data]'`")
    example = [
        sys.executable,
        "examples/ray_data.py",
        "--ray-address",
        cluster.address,
        "--model",
        tiny_model,
    ]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    printed = subprocess.check_output(example, cwd=ROOT, env={**os.environ, "PYTHONPATH": path}, text=True)
    answers = [line.partition(" -> ")[2] for line in printed.splitlines() if " -> " in line]
    assert len(answers) == 8 and "''" not in answers
    assert not groups(cluster)
