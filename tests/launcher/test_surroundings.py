"""The launcher outlives the loss of its run folder and of its standard streams."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
import requests

from fastdeploy_dp.ipc.run_folder import sweep_abandoned
from harness.deployment import PATIENCE, ROOT, free_port, wait_for
from tests.external.doubles import fastdeploy_python
from tests.external.engines import GPUS, shared_files
from tests.splitwise.prompts import fresh_prompt


def delete_run_folder(deployment):
    """Returns once its sockets and shared memory are back."""
    folder = deployment.run_folder()
    names = {path.name for path in folder.iterdir() if not path.is_dir() and path.suffix != ".notes"}
    shutil.rmtree(folder, ignore_errors=True)  # the launcher may put an entry back before the folder is gone
    wait_for(lambda: all((folder / name).exists() for name in names))
    assert folder.stat().st_mode & 0o777 == 0o700
    return folder


@pytest.mark.slow
def test_everything_works_after_the_run_folder_was_deleted(launch):
    deployment = launch("--prefill", 1, "--decode", 1)

    def hands_over_kv():
        before = deployment.ranks()[1]["received_tokens"]
        assert deployment.complete(prompt=fresh_prompt(100)).ok
        return deployment.ranks()[1]["received_tokens"] == before + 100

    command = [sys.executable, "-m", "fastdeploy_dp.cli", "logs", "launcher", "-f", "--url", deployment.url]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as follower:
        try:
            assert follower.stdout.readline()
            wait_for(hands_over_kv)
            folder = delete_run_folder(deployment)
            assert folder not in list(sweep_abandoned())
            stored = deployment.post("/v1/responses", {"input": "a", "max_output_tokens": 2}).json()
            assert deployment.get(f"/v1/responses/{stored['id']}").ok
            assert hands_over_kv()

            # A new API server and a new cache manager find the sockets and the memory of the old ranks.
            tokens = deployment.metric("generation_tokens_total")
            os.kill(deployment.get("/status").json()["api_servers"][0]["pid"], signal.SIGKILL)
            psutil.Process(deployment.ranks()[1]["pid"]).children()[0].kill()
            assert deployment.metric("generation_tokens_total") == tokens
            wait_for(hands_over_kv)
            assert deployment.total("restarts") == 0

            # A rank that ends takes its own sockets with it, and nothing else.
            assert deployment.command("restart", 0).returncode == 0
            assert not list(folder.glob("rank-0-0.*")) and (folder / "control.sock").exists()
            delete_run_folder(deployment)
            deployment.kill_rank(1)
            deployment.wait_healed(restarts=2)
            wait_for(hands_over_kv)
            assert deployment.command("status").returncode == 0
            assert follower.poll() is None

            deployment.process.terminate()
            assert deployment.wait_exit() == follower.wait(PATIENCE) == 0
        finally:
            follower.kill()
    assert not deployment.processes() and not folder.exists()


@pytest.mark.slow
def test_a_killed_launcher_leaves_nothing_after_its_run_folder_was_deleted(launch, tmp_path):
    engine = ["--engine", "fastdeploy", "--engine-bin", fastdeploy_python(tmp_path), "--device", "auto"]
    deployment = launch("--dp", 1, *engine, env=GPUS)
    folder = delete_run_folder(deployment)
    psutil.Process(deployment.ranks()[0]["pid"]).parent().kill()
    deployment.wait_healed(restarts=1)
    delete_run_folder(deployment)
    assert deployment.complete().ok and shared_files(deployment)
    deployment.process.kill()
    wait_for(lambda: not (deployment.processes() or folder.exists() or shared_files(deployment)))


@pytest.mark.parametrize("how", ["closed", "unread"])
@pytest.mark.slow
def test_sigterm_exits_with_0_without_standard_streams(launch, how):
    port = free_port()
    start = {
        "closed": "os.closerange(0, 3)",
        "unread": "reader, writer = os.pipe(); os.dup2(writer, 1); os.dup2(writer, 2)",
    }[how]
    prefix = [sys.executable, "-c", f"import os, sys; {start}; os.execv(sys.argv[1], sys.argv[1:])"]
    deployment = launch("--dp", 1, "--port", port, prefix=prefix, wait=False)
    deployment.url = f"http://127.0.0.1:{port}"

    def serves():
        assert deployment.process.poll() is None
        with suppress(requests.ConnectionError):
            return deployment.complete().ok

    wait_for(serves)
    if how == "closed":
        targets = {os.readlink(f"/proc/{deployment.process.pid}/fd/{number}") for number in range(3)}
        assert targets == {os.devnull}
    deployment.process.terminate()
    assert deployment.wait_exit() == 0
    assert (deployment.log_dir / "launcher.log").read_text().endswith("stopped\n")
