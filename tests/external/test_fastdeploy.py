"""FastDeploy, against its strict double."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from harness.deployment import free_port, is_running, wait_for
from tests.external.doubles import HERE, fastdeploy_python
from tests.external.engines import CHAT, GPUS, HELLO, engine_pid, held_stream, lose_engine, seen, shared_files

YAML = """
data_parallel_size: 2
tensor_parallel_size: 2
gpu_memory_utilization: 0.9
metrics_port: 9
scheduler_password: hunter2
router: "127.0.0.1:9000"
graph_optimization_config:
  use_cudagraph: True
"""


@pytest.fixture(scope="module")
def shared(launch_shared, fastdeploy, tmp_path_factory):
    (file := tmp_path_factory.mktemp("config") / "theirs.yaml").write_text(YAML)
    return launch_shared(*fastdeploy, "--config", file, env={"XPU_VISIBLE_DEVICES": "4,5,6,7"})


@pytest.fixture
def replicas(shared):
    shared.wait_healed()
    return shared


def test_its_yaml_reaches_it_in_a_file_and_each_replica_has_its_devices(replicas):
    options = {"gpu_memory_utilization": 0.9, "graph_optimization_config": {"use_cudagraph": True}}
    assert seen(replicas, "config")[0]["config"] == {
        **options,
        "scheduler_password": "hunter2",
        "max_concurrency": 4096,
    }
    starts = seen(replicas, "argv")
    assert {start["env"]["XPU_VISIBLE_DEVICES"] for start in starts} == {"4,5", "6,7"}
    folders = {Path(start["env"]["PROMETHEUS_MULTIPROC_DIR"]) for start in starts}
    assert len(folders) == 2 and all(each.is_relative_to(replicas.run_folder()) for each in folders)
    assert {start["env"]["DO_NOT_TRACK"] for start in starts} == {"1"}
    assert "--metrics-port" not in str(starts) and "metrics_port 9 is left out" in replicas.output
    assert "hunter2" not in str(starts) + replicas.output and "upgrade FastDeploy" not in replicas.output
    assert sorted(path.name for path in replicas.log_dir.glob("fastdeploy-*")) == [
        "fastdeploy-0",
        "fastdeploy-1",
    ]


def test_its_500_for_a_clients_fault_becomes_400_and_costs_no_restart(replicas):
    answer = replicas.complete(prompt="x" * 5000)
    assert answer.status_code == 400 and "too long" in answer.json()["error"]["message"]
    assert sum(entry["body"].get("prompt") == "x" * 5000 for entry in seen(replicas, "body")) == 1


def test_streams_continue_after_a_kill_and_nothing_of_the_dead_engine_stays(replicas):
    unbroken = replicas.stream(CHAT, messages=HELLO, max_tokens=50).read()
    stream = held_stream(replicas, 20, CHAT, messages=HELLO, max_tokens=50)
    pid = engine_pid(replicas, stream.rank)
    workers = psutil.Process(pid).children(recursive=True)
    assert workers and sum(str(pid) in file.name for file in shared_files(replicas)) == 2
    healed = lose_engine(replicas, stream.rank)
    assert stream.whole() == unbroken.whole()
    ids = [
        [i for c in s.choices for i in c["delta"].get("completion_token_ids") or ()]
        for s in (stream, unbroken)
    ]
    assert ids[0] == ids[1] and len(ids[0]) == 50
    healed()
    assert not any(map(is_running, workers))
    assert not any(f".{pid}" in file.name for file in shared_files(replicas))


def test_an_error_event_under_200_is_not_taken_for_the_end(replicas):
    unbroken = replicas.stream(max_tokens=30).whole()
    replicas.set_fault("error_event", 20)
    stream = replicas.stream(max_tokens=30).read()
    replicas.clear_fault("error_event")
    assert stream.whole() == unbroken


def test_an_error_under_200_keeps_its_meaning(replicas):
    replicas.set_fault("old_errors")
    answer = replicas.complete(prompt="y" * 5000)
    replicas.clear_fault("old_errors")
    assert answer.status_code == 400 and "too long" in answer.json()["error"]["message"]


def test_a_stream_with_several_tokens_in_each_event_is_continued(replicas):
    body = {"messages": HELLO, "max_tokens": 50, "metadata": {"max_streaming_response_tokens": 4}}
    unbroken, stream = replicas.stream(CHAT, **body).whole(), held_stream(replicas, 22, CHAT, **body)
    lose_engine(replicas, stream.rank)
    assert stream.whole() == unbroken and stream.response.headers["x-dp-failover"] == "continue"


def test_a_chat_model_is_never_asked_for_an_embedding(replicas):
    answer = replicas.post("/v1/embeddings", {"input": "a"})
    assert answer.status_code == 400 and "cannot embed" in answer.text
    assert not seen(replicas, "body", "/v1/embeddings")
    assert replicas.get("/status").json()["tasks"] == ["generate"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_field_that_it_would_ignore_is_refused_by_name(replicas, stream):
    chat = {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "f"}}]}
    responses = {"input": "Hello", "tools": [{"type": "function", "name": "f"}]}
    for path, body in ((CHAT, chat), ("/v1/responses", responses)):
        answer = replicas.post(path, body | {"tool_choice": "required", "stream": stream})
        error = answer.json()["error"]
        assert (answer.status_code, error["code"]) == (400, "unsupported_parameter")
        assert error["param"] == "tool_choice"
    assert not any(entry["body"].get("tool_choice") == "required" for entry in seen(replicas, "body"))


def test_what_coding_agents_send_by_default_is_served(replicas):
    codex = {"input": "Hello", "tools": [{"type": "function", "name": "f"}], "max_output_tokens": 2}
    codex |= {"tool_choice": "auto", "parallel_tool_calls": False, "reasoning": {"effort": "low"}}
    assert "response.incomplete" in replicas.post("/v1/responses", codex | {"stream": True}).text
    assert seen(replicas, "body", CHAT)[-1]["body"]["chat_template_kwargs"]["reasoning_effort"] == "low"
    claude = {
        "model": "toy",
        "messages": HELLO,
        "tools": [{"name": "f", "input_schema": {}}],
        "max_tokens": 2,
    }
    claude |= {"max_tokens": 2, "thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
    assert "message_stop" in replicas.post("/v1/messages", claude | {"stream": True}).text


def test_its_own_defaults_and_the_name_default_apply(replicas):
    assert replicas.get("/v1/models/default").json()["max_model_len"] == 2048
    assert [replicas.complete(model=name, max_tokens=1).status_code for name in ("default", "other")] == [
        200,
        404,
    ]


def test_an_engine_without_weights_gets_no_requests_and_is_not_replaced(replicas):
    def states():
        return [rank["state"] for rank in replicas.ranks()]

    pids = [engine_pid(replicas, rank) for rank in (0, 1)]
    replicas.set_fault(f"no_weights.{pids[0]}")
    assert {replicas.complete(max_tokens=1).headers["x-dp-rank"] for _ in range(4)} == {"1"}
    wait_for(lambda: states() == ["draining", "ready"])

    replicas.set_fault(f"no_weights.{pids[1]}")
    with ThreadPoolExecutor() as pool:
        early = pool.submit(replicas.complete, max_tokens=1)
        wait_for(lambda: states() == ["draining", "draining"])
        late = pool.submit(replicas.complete, max_tokens=1)
        wait_for(lambda: replicas.metric("sequences_open") == 2)
        for pid in pids:
            replicas.clear_fault(f"no_weights.{pid}")
        assert early.result().ok and late.result().ok
    assert [rank["engine_pid"] for rank in replicas.wait_healed()] == pids


@pytest.mark.parametrize("told_by", ["the engine", "the option"])
def test_a_pooling_model_is_never_asked_to_generate(launch, fastdeploy, told_by):
    flags, faults = (
        ([], {"runner": "pooling"})
        if told_by == "the engine"
        else (["--", "--runner", "pooling"], {"no_config_info": ""})
    )
    deployment = launch(*fastdeploy, "--dp", 1, *flags, env=GPUS, faults=faults)
    assert deployment.get("/status").json()["tasks"] == ["embed"]
    assert deployment.post("/v1/embeddings", {"input": "a"}).json()["data"][0]["embedding"] == [0.1, 0.25]
    assert deployment.post("/v1/embeddings", {"input": ""}).status_code == 400
    assert deployment.post("/v1/reward", {"messages": HELLO}).json()["route"] == "/v1/reward"
    assert "cannot generate" in deployment.complete().text
    assert not any(entry["path"].endswith("/completions") for entry in seen(deployment, "body"))


@pytest.mark.slow
def test_a_later_node_with_its_own_metrics_port_and_no_served_name(launch, fastdeploy, tmp_path):
    (file := tmp_path / "theirs.yaml").write_text(f"metrics_port: {free_port()}\nrevision: v2\n")
    flags = *fastdeploy[:4], "--device", "auto", "--dp", 1, "--config", file, "--stall-timeout", 3
    deployment = launch(*flags, "--max-concurrency", 600, "--no-auth", env=GPUS, faults={"later_node": ""})
    assert seen(deployment, "config")[0]["config"] == {"max_concurrency": 600, "revision": "v2"}
    assert "on all interfaces and without a key" in deployment.output
    assert deployment.complete(model="any name", max_tokens=1).ok

    # Its queue is so long that probes get no answer. Only the counters show that it works.
    deployment.set_fault("hold", 0)
    stream = deployment.stream(max_tokens=1).read(lambda stream: stream.comments >= 1)
    deployment.clear_fault("hold")
    assert stream.whole() and deployment.total("restarts") == 0


def test_an_exit_with_0_is_a_failed_start_and_an_old_version_gets_a_warning(launch, fastdeploy, tmp_path):
    old = shutil.copytree(HERE / "fastdeploy_package", tmp_path / "old")
    (old / "fastdeploy/envs.py").write_text("")
    flags = *fastdeploy[:3], fastdeploy_python(tmp_path, old), *fastdeploy[4:]
    deployment = launch(*flags, "--dp", 1, env=GPUS, faults={"bad_weights": ""}, wait=False)
    assert deployment.wait_exit() == 1
    assert "FastDeploy exited with code 0" in deployment.output and "do not fit" in deployment.output
    assert "upgrade FastDeploy" in deployment.output


@pytest.mark.slow
def test_a_group_that_hangs_restarts_as_a_unit_while_the_other_serves(launch, fastdeploy):
    flags = "--dp", 4, "--tp", 2, "--enable-expert-parallel", "--group-size", 2
    deployment = launch(*fastdeploy, *flags, env=GPUS)
    assert {s["env"]["CUDA_VISIBLE_DEVICES"] for s in seen(deployment, "argv")} == {"0,1,2,3", "4,5,6,7"}
    unbroken = deployment.stream(max_tokens=40).whole()
    streams = [held_stream(deployment, 10, max_tokens=40) for _ in range(4)]
    lose_engine(deployment, 1)
    assert [stream.whole() for stream in streams] == [unbroken] * 4
    assert [rank["restarts"] for rank in deployment.wait_healed(2)] == [1, 1, 0, 0]

    folder = deployment.run_folder()
    assert len(shared_files(deployment)) == 8
    for process in deployment.processes():
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGSTOP)
    deployment.process.kill()
    wait_for(lambda: not (deployment.processes() or folder.exists() or shared_files(deployment)), 5)


@pytest.mark.slow
def test_prefill_and_decode_get_a_request_together_without_a_router(launch, fastdeploy):
    deployment = launch(*fastdeploy, "--prefill", 2, "--decode", 1, "--tp", 2, "--stall-timeout", 5, env=GPUS)
    starts = [start["argv"] for start in seen(deployment, "argv")]
    assert [argv[argv.index("--host") + 1] for argv in starts] == ["127.0.0.1"] * 3
    steering = {"disaggregate_info": {"decode_ip": "the-clients-choice"}}
    unbroken = deployment.stream(max_tokens=30, **steering, metadata=steering).whole()
    legs = seen(deployment, "body", "/v1/completions")
    assert "the-clients-choice" not in str(legs)
    assert len({leg["pid"] for leg in legs}) == 2 and legs[0]["body"] == legs[1]["body"]
    info = legs[0]["body"]["disaggregate_info"]
    assert (info["transfer_protocol"], info["decode_device_ids"]) == ("ipc", ["4", "5"])
    assert len(info["decode_rdma_ports"]) == info["decode_tp_size"] == 2

    # The decode server waits for a frozen prefill server, and is not to blame for that.
    deployment.set_fault(f"freeze.{engine_pid(deployment, 0)}")
    with ThreadPoolExecutor() as pool:
        answers = [pool.submit(deployment.complete, max_tokens=30) for _ in range(4)]
        assert [answer.result().json()["choices"][0]["text"] for answer in answers] == [unbroken[1]] * 4
    assert [rank["restarts"] for rank in deployment.wait_healed(1)] == [1, 0, 0]
    # The replaced server had mapped the decode server's KV handles, which its successor will need.
    assert any(file.name.startswith("key_caches") for file in shared_files(deployment))

    # The prefill servers would go on sending KV to a dead decode server, and the text would be wrong.
    stream = held_stream(deployment, 10, max_tokens=30)
    lose_engine(deployment, 2)
    assert stream.whole() == unbroken
    deployment.wait_healed(2)
    assert [deployment.stream(max_tokens=30).whole() for _ in range(4)] == [unbroken] * 4


@pytest.mark.slow
def test_over_rdma_a_stream_outlives_its_decode_server_and_then_a_prefill_server(launch, fastdeploy):
    flags = "--prefill", 2, "--decode", 1, "--cache-transfer-protocol", "rdma"
    deployment = launch(*fastdeploy, *flags, env=GPUS)
    unbroken = deployment.stream(max_tokens=30).whole()

    def busy_prefill_ranks():
        return [rank["rank"] for rank in deployment.ranks()[:2] if rank["running"] + rank["waiting"]]

    stream = held_stream(deployment, 10, max_tokens=30)
    wait_for(lambda: not busy_prefill_ranks())
    for rank in (0, 1):
        deployment.set_fault(f"freeze.{engine_pid(deployment, rank)}")
    lose_engine(deployment, 2)
    (owing,) = wait_for(busy_prefill_ranks)
    deployment.clear_fault(f"freeze.{engine_pid(deployment, 1 - owing)}")
    lose_engine(deployment, owing)
    assert stream.whole() == unbroken
    assert deployment.metric("requests_total") == 2 and deployment.ranks()[1 - owing]["restarts"] == 0
