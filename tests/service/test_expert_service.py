"""The Python interface, without a launcher."""

import multiprocessing
import os
import socket
import uuid

import numpy as np
import pytest
import zmq

from fastdeploy_dp import (
    Config,
    ConfigError,
    ExpertService,
    IPCSignal,
    StartupError,
    start_data_parallel_service,
)
from fastdeploy_dp.ipc.messages import Generate, Refusal, Sampling, decode_from_rank, encode
from fastdeploy_dp.ipc.run_folder import folder_path
from harness.deployment import wait_for


@pytest.fixture
def cfg(tiny_model, cache_dir):
    return Config(model=str(tiny_model), dp=3, device="cpu", cache_dir=cache_dir, kv_cache_tokens=512)


@pytest.fixture(autouse=True)
def own_cores():
    """A rank started in this process may pin it."""
    cores = os.sched_getaffinity(0)
    yield
    os.sched_setaffinity(0, cores)


@pytest.fixture
def suffix():
    return uuid.uuid4().hex[:8]


@pytest.fixture
def ready(suffix):
    signal = IPCSignal("launched_expert_service_signal", np.zeros(3, np.int32), np.int32, suffix)
    yield signal
    signal.clear()


def ask(address, *frames):
    with zmq.Context() as context, context.socket(zmq.DEALER) as client:
        client.setsockopt(zmq.LINGER, 0)
        client.setsockopt(zmq.RCVTIMEO, 60_000)
        client.connect(address)
        for frame in frames:
            client.send(frame)
        return decode_from_rank(client.recv())


REQUEST = encode(Generate(7, [1, 2, 3], Sampling(max_tokens=1)))


def test_a_started_service_has_set_its_slot_and_answers(cfg, suffix, ready):
    service = ExpertService(cfg, 1)
    assert service.start(suffix, 1) is True
    assert ready.value.tolist() == [0, 1, 0]
    assert ask(service.address, b"not msgpack", REQUEST).outputs[0].key == 7
    assert isinstance(ask(service.address, encode(Generate(8, [1] * 600, Sampling(max_tokens=1)))), Refusal)
    service.stop()
    assert ready.value.tolist() == [0, 0, 0]


def test_a_service_can_be_handed_its_intake_and_needs_no_signal_in_multi_api_server_mode(
    cfg, suffix, monkeypatch
):
    with pytest.raises(StartupError, match="launched_expert_service_signal"):
        ExpertService(cfg, 0).start(suffix, 0)
    monkeypatch.setenv("FD_ENABLE_MULTI_API_SERVER", "1")
    with pytest.raises(ConfigError, match="listener"):
        ExpertService(cfg, 0, start_queue=False).start(suffix, 0)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0intake-{suffix}")
        listener.listen()
        service = ExpertService(cfg, 0, start_queue=False, listener=listener)
        service.start(suffix, 0)
        assert ask(f"ipc://@intake-{suffix}", REQUEST).outputs[0].finish == "length"
        service.stop()
    assert not folder_path(suffix).exists()


def test_making_a_service_twice_gives_the_same_slice():
    cfg = Config(dp=2, device="cpu", splitwise_role="prefill", pd_comm_port=2400, rdma_comm_ports="71,72")
    plans = [ExpertService(cfg, 1).plan for _ in range(2)]
    assert [(plan.pd_comm_port, plan.rdma_comm_ports) for plan in plans] == [(2401, (72,))] * 2
    with pytest.raises(ConfigError, match="no local rank 2"):
        ExpertService(cfg, 2)


def test_the_entry_point_serves_until_sigterm_and_fails_loudly(cfg, suffix, ready, tmp_path):
    spawn = multiprocessing.get_context("spawn")
    rank = spawn.Process(target=start_data_parallel_service, args=(cfg, 2, suffix), daemon=True)
    broken = spawn.Process(
        target=start_data_parallel_service, args=(Config(model=str(tmp_path), dp=3), 0, suffix)
    )
    rank.start()
    broken.start()
    wait_for(lambda: ready.value[2])
    assert ask(f"ipc://{folder_path(suffix)}/rank-2-0.sock", REQUEST).outputs
    rank.terminate()
    for process in (rank, broken):
        process.join(60)
    assert (rank.exitcode, broken.exitcode) == (0, 1)
    assert not ready.value.any()


def test_a_launched_built_in_rank_imports_nothing_that_only_other_starts_need(launch):
    deployment = launch("--dp", 1, env={"PYTHONPROFILEIMPORTTIME": "1"})
    log = deployment.log_dir / "rank-0.log"
    wait_for(lambda: "ready in" in log.read_text())
    imported = {line.rpartition("|")[2].strip() for line in log.read_text().splitlines()}
    assert "fastdeploy_dp.engine.engine" in imported
    ours = "external", "service.standalone", "checkpoint.for_engine", "config.sources", "host"
    assert not imported & {"huggingface_hub", "uvloop", *(f"fastdeploy_dp.{name}" for name in ours)}
