import os
import signal
import socket
import subprocess

import psutil
import pytest

from harness.deployment import free_port, wait_for
from harness.tiny_models import write_tiny_model


def assert_failed_cleanly(deployment, code, *mentions):
    assert deployment.wait_exit() == code, deployment.output
    message = deployment.output.partition("error: ")[2]
    assert all(str(mention) in message for mention in mentions), deployment.output
    assert not deployment.processes()


@pytest.mark.slow
def test_two_deployments_started_at_once_keep_to_their_cores_and_share_nothing(launch, tmp_path):
    cores = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
    both = [launch("--dp", 1, "--log-dir", tmp_path, "--device-ids", core, wait=False) for core in cores]
    for deployment, core in zip(both, cores, strict=True):
        assert deployment.wait_ready().complete().ok
        assert psutil.Process(deployment.ranks()[0]["pid"]).cpu_affinity() == [core]
    assert both[0].url != both[1].url
    assert both[0].run_folder() != both[1].run_folder()
    assert len(list(tmp_path.rglob("rank-0.log"))) == 2
    both[0].close()
    assert both[1].complete().ok


@pytest.mark.parametrize("flag", ["--port", "--ports", "--engine-worker-queue-port"])
def test_a_taken_port_is_named_with_its_holder_before_any_model_loads(launch, flag):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        deployment = launch("--dp", 1, flag, port, wait=False)
        assert_failed_cleanly(deployment, 1, port, f"({flag})", f"pid {os.getpid()}")
    assert "fetching" not in deployment.output


def test_a_rank_that_exits_with_0_while_loading_fails_the_start_with_its_log(launch):
    deployment = launch("--dp", 2, faults={"exit_loading.1": "", "hang_loading.0": ""}, wait=False)
    folder = deployment.run_folder()
    assert_failed_cleanly(deployment, 1, "rank 1 exited with code 0", "the disk is on fire", "rank-1.log")
    assert not folder.exists()


def test_a_rank_that_cannot_generate_is_never_ready(launch):
    deployment = launch("--dp", 1, faults={"mute": ""}, wait=False)
    assert_failed_cleanly(deployment, 1, "produced no token")
    assert "1 of 1 ranks ready" not in deployment.output


@pytest.mark.slow
def test_a_start_that_hangs_ends_at_its_deadline(launch):
    deployment = launch("--dp", 1, "--startup-timeout", 4, faults={"hang_loading": ""}, wait=False)
    assert_failed_cleanly(deployment, 1, "rank 0 was still", "--startup-timeout")


def test_bad_models_and_layouts_are_refused_before_a_rank_starts(launch, tmp_path):
    other = write_tiny_model(tmp_path / "other", architectures=["GptOssForCausalLM"])
    for deployment, code, mention in [
        (launch(model=other, wait=False), 2, "GptOssForCausalLM"),
        (launch(model=tmp_path / "absent", wait=False), 2, "no such folder"),
        (launch("--max-model-len", 10**6, wait=False), 2, "--max-model-len"),
        (launch("--kv-cache-tokens", 10**12, wait=False), 1, "GB of memory"),
        (launch("--dp", 8, prefix=["prlimit", "--nofile=64:64"], wait=False), 1, "ulimit -n"),
    ]:
        assert_failed_cleanly(deployment, code, mention)
        assert "[rank" not in deployment.output


def test_ranks_get_slices_of_the_gpus_that_the_launcher_sees(launch, tmp_path):
    # There is no GPU build of Paddle here, so each rank stops at importing it and says what it would see.
    (tmp_path / "paddlepaddle_gpu-3.3.0.dist-info").mkdir()
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys, time\n"
        "from fastdeploy_dp import host\n"
        "host.check_paddle = lambda: None\n"
        "class Spy:\n"
        "    def find_spec(self, name, *_):\n"
        "        if name == 'paddle':\n"
        "            print('sees', os.environ['CUDA_VISIBLE_DEVICES'])\n"
        "            time.sleep(600)\n"
        "sys.meta_path.insert(0, Spy())\n"
    )
    env = {"CUDA_VISIBLE_DEVICES": "GPU-b2,MIG-07", "PYTHONPATH": str(tmp_path)}
    deployment = launch("--device", "auto", env=env, wait=False)
    wait_for(lambda: deployment.output.count("] sees ") == 2)
    assert "[rank 0] sees GPU-b2\n" in deployment.output
    assert "[rank 1] sees MIG-07\n" in deployment.output


def test_live_answers_while_ranks_load_one_at_a_time_and_systemd_hears_of_it(launch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        name, port = f"notify-{os.getpid()}", free_port()
        systemd.bind(f"\0{name}")
        systemd.settimeout(60)
        flags = ["--dp", 2, "--port", port, "--start-concurrency", 1]
        deployment = launch(
            *flags, env={"NOTIFY_SOCKET": f"@{name}"}, faults={"hang_loading": ""}, wait=False
        )
        assert systemd.recv(4096).startswith(b"EXTEND_TIMEOUT_USEC=")
        deployment.url = f"http://127.0.0.1:{port}"
        assert deployment.get("/live").status_code == 200
        ranks = wait_for(lambda: (ranks := deployment.ranks()) and ranks[0]["pid"] and ranks)
        assert [rank["state"] for rank in ranks] == ["starting"] * 2
        assert ranks[1]["pid"] is None
        assert deployment.get("/health").status_code == deployment.complete().status_code == 503

        deployment.clear_fault("hang_loading")
        wait_for(lambda: b"READY=1" in systemd.recv(4096))
        assert deployment.get("/health").status_code == 200
        assert "ready in" in (deployment.log_dir / "rank-1.log").read_text()
        assert (deployment.run_folder() / "launched_expert_service_signal").read_bytes() == b"\1\0\0\0" * 2
        deployment.process.terminate()
        wait_for(lambda: b"STOPPING=1" in systemd.recv(4096))
    assert deployment.wait_exit() == 0


@pytest.mark.parametrize("phase", ["fetching", "importing the engine", "Serving"])
@pytest.mark.slow
def test_ctrl_c_in_any_phase_leaves_nothing(launch, phase):
    deployment = launch("--dp", 1, wait=False)
    folder = deployment.run_folder()
    wait_for(lambda: phase in deployment.output)
    os.killpg(deployment.process.pid, signal.SIGINT)
    assert deployment.wait_exit() == 0
    assert not deployment.processes()
    assert not folder.exists()


def isolated(*namespaces):
    """The start of a command that runs in namespaces of its own."""
    command = ["unshare", "--user", "--map-root-user", *namespaces]
    if not os.environ.get("CI") and subprocess.run([*command, "true"], check=False).returncode:
        pytest.skip("this user may not make namespaces")
    return command


@pytest.mark.slow
def test_too_little_shared_memory_is_found_before_any_model_loads(launch):
    shrink = ["sh", "-c", 'mount -t tmpfs -o size=64k none /dev/shm && exec "$@"', "sh"]
    deployment = launch("--dp", 1, prefix=[*isolated("--mount"), *shrink], wait=False)
    assert_failed_cleanly(deployment, 1, "/dev/shm", "--shm-size")
    assert "fetching" not in deployment.output
