"""The image's entry point as PID 1 of a PID namespace, which is as near to a container as tests come here."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
import requests

from harness.deployment import ROOT, wait_for
from tests.needs import needs
from tests.platforms.guards import guarded
from tests.platforms.job_queue import JobQueue

pytestmark = pytest.mark.slow

COMPLETION = {"prompt": "Once", "max_tokens": 24, "temperature": 0, "ignore_eos": True}
PID_NAMESPACE = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
DOCKERFILE = (ROOT / "Dockerfile").read_text()


@pytest.fixture(scope="module", autouse=True)
def surroundings():
    needs(shutil.which("unshare") and shutil.which("nsenter"), "install util-linux")
    with guarded():
        yield


@pytest.fixture
def run(launch):
    """As `docker run IMAGE ARGUMENTS` would, with what the Dockerfile names as its entry point."""
    program, *entry_point = json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.MULTILINE)[1])
    assert program == "fastdeploy-dp"

    def run(*arguments, wait=True, faults=None, **env):
        env = {name: str(value) for name, value in {"FD_DP_DP": 1, "FD_DP_ENGINE": "paddle", **env}.items()}
        command = [*entry_point, *arguments]
        return launch(subcommand=command, prefix=PID_NAMESPACE, env=env, wait=wait, faults=faults)

    return run


def pid_one(container):
    (process,) = wait_for(psutil.Process(container.process.pid).children)
    return process


def listening_at(container):
    port = int(container.url.rpartition(":")[2])
    return {tuple(c.laddr) for c in psutil.net_connections("tcp") if c.laddr.port == port and not c.raddr}


def test_local_mode_serves_on_all_interfaces_collects_orphans_and_drains(run, tiny_model):
    container = run(MODEL_NAME=tiny_model, SERVED_MODEL_NAME="tiny", MAX_MODEL_LEN=128, VLLM_API_KEY="key")
    assert container.get("/v1/models").status_code == 401
    container.headers = {"x-api-key": "key"}
    assert listening_at(container) == {("0.0.0.0", 8000)}
    assert container.get("/v1/models/tiny").json()["max_model_len"] == 128

    init = pid_one(container)
    docker_exec = ["nsenter", "--pid", "--target", str(init.pid)]
    status = [*docker_exec, sys.executable, "-m", "fastdeploy_dp.cli", "status", "--url", container.url]
    assert "ready" in subprocess.check_output(status, cwd=ROOT, text=True)
    orphan = [*docker_exec, "sh", "-c", "exec 3<&0; cat <&3 &"]  # lives until its input ends
    with subprocess.Popen(orphan, stdin=subprocess.PIPE) as visitor:
        visitor.wait()
        assert len(init.children()) == 2
    wait_for(lambda: len(init.children()) == 1)

    container.set_fault("hold", 8)
    stream = container.stream(**COMPLETION).read_tokens(8)
    init.terminate()
    wait_for(lambda: container.get("/health").status_code == 503)
    container.clear_fault("hold")
    assert len(stream.whole()[0]) == 24
    assert container.wait_exit() == 0


def test_serve_picks_sagemaker_whatever_the_mode_and_drains(run, tiny_model):
    container = run(
        "serve", wait=False, faults={"hang_loading": ""}, MODE="x", SAGEMAKER_MODEL_PATH=tiny_model
    )
    container.url = "http://127.0.0.1:8080"

    def ping():
        with suppress(requests.ConnectionError):
            return container.get("/ping").status_code

    assert wait_for(ping) == 503
    container.clear_fault("hang_loading")
    wait_for(lambda: ping() == 200)
    assert listening_at(container) == {("0.0.0.0", 8080)}
    assert container.get("/ping", headers={"host": "algo-1:8080"}).ok
    assert "sessions are off" in container.post("/invocations", {"requestType": "NEW_SESSION"}).text

    container.set_fault("hold", 8)
    stream = container.stream("/invocations", **COMPLETION).read_tokens(8)
    pid_one(container).terminate()
    wait_for(lambda: ping() == 503)
    container.clear_fault("hold")
    assert len(stream.whole()[0]) == 24
    assert container.wait_exit() == 0
    assert "draining for up to 24 s" in container.output


def test_serverless_mode_stays_on_loopback_and_its_drain_has_a_deadline(run, tiny_model):
    with JobQueue() as queue:
        settings = {"ENABLE_STREAMING": "False", "FD_DP_MAX_JOBS": 1, "FD_DP_DRAIN_TIMEOUT": 0.2}
        container = run(MODE=" Serverless", MODEL_NAME=tiny_model, HOST="0.0.0.0", **settings, **queue.env)
        assert {host for host, _ in listening_at(container)} == {"127.0.0.1"}
        job = queue.submit({**COMPLETION, "stream": True})
        assert queue.result(job)["output"]["usage"]["completion_tokens"] == 24
        assert not queue.streamed

        container.set_fault("hold", 8)
        job, _ = queue.submit(COMPLETION), queue.submit(COMPLETION)
        wait_for(lambda: container.total("running") == 1)
        pid_one(container).terminate()
        assert "stopped before this answer was complete" in queue.error(job)["message"]
        assert container.wait_exit() == 0
        assert len(queue.waiting) == 1


def test_an_unknown_mode_is_an_error(run):
    container = run(MODE="severless", wait=False)
    assert container.wait_exit() == 2
    assert container.output == "error: MODE: expected one of local, serverless, got 'severless'\n"


def test_the_container_ends_when_its_program_is_killed(run, tiny_model):
    container = run(MODEL_NAME=tiny_model, FD_DP_API_KEY="key", wait=False)
    (program,) = wait_for(pid_one(container).children)
    program.kill()
    assert container.wait_exit() == 137
    assert not container.processes()


def test_the_build_context_holds_all_that_the_dockerfile_copies():
    copied = {
        name for line in re.findall(r"^COPY (.*)", DOCKERFILE, re.MULTILINE) for name in line.split()[:-1]
    }
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert all((ROOT / name).exists() for name in copied)
