"""API servers that start while a model's folder is away."""

import os
import shutil
import signal

import pytest

from harness.deployment import wait_for
from tests.gateway.clients import error_of


@pytest.mark.slow
def test_the_others_go_on_and_a_server_recovers_once_the_folder_is_back(launch, tiny_model, tmp_path):
    def replace_server(index):
        """Returns once its successor has failed to read the folder."""
        os.kill(pids[index], signal.SIGKILL)
        log = deployment.log_dir / f"api-{index}.log"
        wait_for(lambda: log.exists() and "will keep trying" in log.read_text())

    folder = shutil.copytree(tiny_model, tmp_path / "model")
    deployment = launch("--dp", 1, "--api-server-count", 2, model=folder)
    pids = [server["pid"] for server in deployment.get("/status").json()["api_servers"]]
    folder.rename(tmp_path / "away")
    replace_server(0)
    assert {deployment.complete(max_tokens=1).status_code for _ in range(40)} == {200}

    replace_server(1)
    assert "its files cannot be read" in error_of(deployment.complete(), 503)["message"]
    assert deployment.get("/health").status_code == 503
    assert deployment.get("/status").json()["totals"]["failed_total"] == 1

    (tmp_path / "away").rename(folder)
    wait_for(lambda: deployment.output.count("can be read again") == 2)
    wait_for(lambda: deployment.get("/health").ok and deployment.complete(max_tokens=1).ok)
