import subprocess
import sys

import pytest

from fastdeploy_dp.ipc import run_folder

PRELUDE = """
import pathlib, sys
import numpy as np
from fastdeploy_dp import IPCSignal
from fastdeploy_dp.ipc import run_folder
run_folder._root = lambda: pathlib.Path(sys.argv[1])
"""


@pytest.fixture(autouse=True)
def own_root(tmp_path, monkeypatch):
    """Keeps sweeps away from the folders of real deployments."""
    monkeypatch.setattr(run_folder, "_root", lambda: tmp_path)


@pytest.fixture
def peer(tmp_path):
    """Starts a process that runs `code`, and returns once it prints a line. It reads our lines by input()."""
    started = []

    def start(code):
        command = [sys.executable, "-u", "-c", PRELUDE + code, tmp_path]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        assert started[-1].stdout.readline()
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
