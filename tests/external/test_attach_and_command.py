import os
import subprocess

import pytest

from fastdeploy_dp import Config, ExpertService
from harness.deployment import free_port, wait_for
from harness.tiny_models import write_tiny_model
from tests.external.doubles import vllm_program
from tests.external.engines import engine_pid, held_stream, lose_engine, seen
from tests.operating import output_of


@pytest.fixture
def start_server(tmp_path):
    started = []

    def start(deployment, port, model="theirs", *flags, **variables):
        command = [vllm_program(tmp_path / str(len(started))), "serve", model, "--port", str(port), *flags]
        env = {"TEST_FAULTS": deployment.env["TEST_FAULTS"], "VLLM_API_KEY": "their-key", "PATH": os.defpath}
        started.append(subprocess.Popen(command, env=env | variables))
        return started[-1]

    yield start
    for server in started:
        server.kill()
        server.wait()


def attach(launch, ports, *flags, key="their-key"):
    urls = ",".join(f"http://127.0.0.1:{port}/v1" for port in ports)
    return launch("--attach", urls, *flags, env={"FD_DP_ENGINE_API_KEY": key}, wait=False)


@pytest.mark.slow
def test_attached_servers_are_ejected_and_readmitted_but_never_signalled(launch, start_server):
    ports = [free_port(), free_port()]
    deployment = attach(launch, ports, "--stall-timeout", 4)
    wait_for(lambda: f"waiting for http://127.0.0.1:{ports[1]}" in deployment.output)
    servers = [start_server(deployment, port) for port in ports]
    assert deployment.wait_ready().get("/v1/models").json()["data"][0]["id"] == "theirs"

    unbroken = deployment.stream(model="theirs", max_tokens=40).whole()
    stream = held_stream(deployment, 10, max_tokens=40)
    deployment.set_fault(frozen := f"freeze.{servers[stream.rank].pid}")
    deployment.clear_fault("hold")
    assert stream.whole() == unbroken
    assert deployment.ranks()[stream.rank]["state"] == "restarting"
    deployment.clear_fault(frozen)
    deployment.wait_healed(1)

    servers[0].kill()
    assert all(deployment.complete().ok for _ in range(4))
    servers[0] = start_server(deployment, ports[0])
    deployment.wait_healed(2)
    deployment.close()
    assert [server.poll() for server in servers] == [None, None]


@pytest.mark.slow
def test_an_attached_server_gets_an_update_and_gets_it_again_after_its_restart(
    launch, start_server, tmp_path
):
    deployment = attach(launch, [port := free_port()])
    server = start_server(deployment, port, VLLM_SERVER_DEV_MODE="1")

    def text():
        return deployment.complete(max_tokens=30).json()["choices"][0]["text"]

    launched = deployment.wait_ready() and text()
    output_of(deployment, "update-weights", write_tiny_model(tmp_path / "step-1"))
    trained = text()
    server.kill()
    wait_for(lambda: deployment.total("restarts"))  # unlike the double, vLLM takes many seconds to start
    start_server(deployment, port, VLLM_SERVER_DEV_MODE="1")
    assert launched != trained == text()


def test_a_wrong_key_for_an_attached_server_is_named(launch, start_server):
    deployment = attach(launch, [port := free_port()], key="wrong")
    start_server(deployment, port)
    assert deployment.wait_exit() == 1 and "FD_DP_ENGINE_API_KEY" in deployment.output


def test_servers_of_different_models_are_not_mixed(launch, start_server):
    deployment = attach(launch, ports := [free_port(), free_port()])
    for port, model in zip(ports, ("one", "another"), strict=True):
        start_server(deployment, port, model)
    assert deployment.wait_exit() == 2 and "different models" in deployment.output


def test_an_adapter_that_only_one_server_has_is_answered_only_there(launch, start_server, tmp_path):
    deployment = attach(launch, ports := [free_port(), free_port()], "--routing", "round-robin")
    start_server(deployment, ports[0])
    start_server(deployment, ports[1], "theirs", "--lora-modules", f"poet={tmp_path}")
    deployment.wait_ready()

    def ranks_for(model):
        return {deployment.complete(model=model).headers["x-dp-rank"] for _ in range(4)}

    assert (ranks_for("poet"), ranks_for("theirs")) == ({"1"}, {"0", "1"})
    assert deployment.complete(model="novelist").status_code == 404


@pytest.mark.slow
def test_any_server_runs_from_a_template_without_a_shell(launch, tmp_path):
    template = f"{vllm_program(tmp_path)} serve 'a b;$(touch {tmp_path}/ran) {{rank}}' --port {{port}}"
    flags = "--engine-command", template, "--served-model-name", "ours", "--stall-timeout", 3
    faults = {"owner": "somebody", "no_metrics": ""}
    deployment = launch("--engine", "command", "--dp", 1, *flags, faults=faults)
    assert seen(deployment, "argv")[0]["argv"][1] == f"a b;$(touch {tmp_path}/ran) 0"
    assert deployment.complete(model="ours").ok and not (tmp_path / "ran").exists()

    # It has no counters, so only probes show that it works on a silent request.
    stream, pid = held_stream(deployment, 8, return_token_ids=False), engine_pid(deployment, 0)
    stream.read(lambda stream: stream.comments >= 2)
    assert engine_pid(deployment, 0) == pid
    lose_engine(deployment, 0)
    assert stream.whole() and deployment.metric("moves_total", strategy="replay") == 1  # with an added seed


def test_a_program_can_run_an_external_rank_itself(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("TEST_FAULTS", str(tmp_path))
    cfg = Config(model=tiny_model, engine="vllm", engine_bin=vllm_program(tmp_path), dp=1, device="cpu")
    announced = []
    service = ExpertService(cfg, 0, report=announced.append)
    assert service.start(f"external-{os.getpid()}", 0)
    (pid,) = [message.engine_pid for message in announced if hasattr(message, "engine_pid")]
    os.kill(pid, 0)
    service.stop()
    service.wait()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
