"""Looks at a pool from outside, and runs one in a program of its own."""

import json
import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress

import psutil
import requests

from harness.deployment import PATIENCE, ROOT, processes_with, wait_for

_DRIVER = """
import json, sys
from fastdeploy_dp import ServerPool

try:
    ServerPool(**json.loads(sys.argv[1])).start()
except KeyboardInterrupt:
    print("left", flush=True)
    sys.stdin.read()  # so that what is gone by now was not ended by this process's exit
"""


class Trial:
    """Settings for a pool of tiny replicas, whose processes can be found and made to misbehave."""

    def __init__(self, folder, model):
        self.faults = folder / "faults"
        self.faults.mkdir()
        self._mark = uuid.uuid4().hex
        self.settings = {
            "model": str(model),
            "device": "cpu",
            "log_dir": str(folder / "logs"),
            "cache_dir": str(folder.parent / "weights"),
            "env": {
                "TEST_POOL": self._mark,
                "TEST_FAULTS": str(self.faults),
                "PYTHONPATH": str(ROOT / "harness/faults"),
            },
        }

    def processes(self):
        return processes_with("TEST_POOL", self._mark)

    def _has_a_stray(self):
        time.sleep(0.2)  # looking at every process is costly
        with suppress(psutil.Error):
            return any(process.name() == "sleep" for process in self.processes())

    @contextmanager
    def loading_driver(self):
        """A program whose only replica hangs as it loads, with a child in a session of its own."""
        (self.faults / "hang_loading").touch()
        (self.faults / "setsid_child").touch()
        with subprocess.Popen(
            [sys.executable, "-c", _DRIVER, json.dumps({**self.settings, "replicas": 1})],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                wait_for(self._has_a_stray)
                yield process
            finally:
                process.kill()


def press_ctrl_c(driver):
    os.killpg(driver.pid, signal.SIGINT)
    assert "left\n" in driver.stdout


def complete(url, key=None, **body):
    with requests.Session() as session:
        session.trust_env = False
        return session.post(
            f"{url}/completions",
            json={"prompt": "Once", "max_tokens": 4, "temperature": 0, "ignore_eos": True, **body},
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=PATIENCE,
            stream=body.get("stream", False),
        )


def rank_behind(url, key=None):
    response = complete(url, key)
    assert response.json()["usage"]["completion_tokens"] == 4, response.text
    return int(response.headers["x-dp-rank"])


def states(pool):
    return [replica["state"] for replica in pool.status()]
