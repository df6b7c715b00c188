"""One copy of a model over two launchers, on the engines' doubles."""

import os
import signal

import psutil
import pytest

from harness.deployment import free_port, wait_for
from tests.external.doubles import fastdeploy_python, vllm_program
from tests.external.engines import GPUS, held_stream, seen

pytestmark = pytest.mark.slow


def test_vllms_two_nodes_serve_and_restart_as_one_group(launch, tmp_path):
    flags = [
        "--engine",
        "vllm",
        "--engine-bin",
        vllm_program(tmp_path),
        "--device",
        "auto",
        "-tp",
        8,
        "-pp",
        2,
    ]
    flags += ["--nnodes", 2, "--head", f"127.0.0.1:{free_port()}", "--master-port", free_port()]
    worker = launch(*flags, "--node-rank", 1, "--headless", env=GPUS, wait=False)
    head = launch(*flags, env=GPUS)
    assert [(rank["state"], rank["group"], len(rank["devices"])) for rank in head.ranks()] == [
        ("ready", 0, 8)
    ] * 2
    assert {head.complete().headers["x-dp-rank"] for _ in range(4)} == {"0"}
    assert head.command("call", "--all", "GET", "/health").returncode == 0
    assert "takes no requests" in head.command("call", 1, "GET", "/health").stderr

    whole = head.stream(max_tokens=8).whole()
    stream = held_stream(head, 3, max_tokens=8)
    os.kill(seen(worker, "headless")[0]["pid"], signal.SIGKILL)
    wait_for(lambda: head.ranks()[0]["restarts"])
    head.clear_fault("hold")
    assert stream.whole() == whole
    assert [rank["restarts"] for rank in head.wait_healed(2)] == [1, 1]

    assert head.command("restart", "--rolling", "--force", "--max-model-len", "0.2k").returncode == 0
    argv = seen(worker, "argv")[-1]["argv"]
    assert argv[argv.index("--max-model-len") + 1] == "200" and head.complete().ok


def test_fastdeploys_later_node_gets_no_request(launch, tmp_path):
    flags = ["--engine", "fastdeploy", "--engine-bin", fastdeploy_python(tmp_path), "--device", "auto"]
    flags += ["--tensor-parallel-size", 16, "--ips", "127.0.0.1,127.0.0.2"]
    flags += ["--nnodes", 2, "--head", f"127.0.0.1:{free_port()}"]
    worker = launch(*flags, "--node-rank", 1, env=GPUS, faults={"later_node": ""}, wait=False)
    head = launch(*flags, env=GPUS)
    assert {head.complete().headers["x-dp-rank"] for _ in range(4)} == {"0"}
    assert seen(worker, "argv") and not seen(worker, "body")

    (engine,) = psutil.Process(head.ranks()[0]["pid"]).children()
    engine.kill()
    assert [rank["restarts"] for rank in head.wait_healed(2)] == [1, 1] and head.complete().ok
