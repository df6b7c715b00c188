"""Runs the script behind `make test-gpu` on stand-ins for PyTorch and nvidia-smi. This uses no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness.deployment import ROOT

FAKE = Path(__file__).with_name("fake_gpu")


@pytest.fixture
def check(tmp_path):
    def check(*flags, **variables):
        env = {name: value for name, value in os.environ.items() if not name.endswith("_VISIBLE_DEVICES")}
        env |= {"PATH": f"{FAKE}:{env['PATH']}", "PYTHONPATH": str(FAKE), "FAKE_GPU_MEMORY": str(tmp_path)}
        command = [sys.executable, "-m", "tests.gpu.check", "--stall-timeout", "4", *flags]
        return subprocess.run(command, cwd=ROOT, env=env | variables, capture_output=True, text=True)

    return check


@pytest.mark.slow
def test_every_check_passes_on_a_sound_gpu(check):
    done = check(FAKE_GPUS="1")
    assert done.returncode == 0 and done.stdout.count(": ok; ") == 5, done.stdout + done.stderr


@pytest.mark.slow
def test_memory_that_is_not_freed_fails_the_check(check):
    done = check("--timeout", "3", FAKE_GPUS="3", CUDA_VISIBLE_DEVICES="2,0", FAKE_GPU_LEAKS="yes")
    assert "the devices 2, 0" in done.stdout and "sigkill of a rank: FAILED" in done.stdout
    assert done.returncode == 1 and "2054 MiB of GPU memory are still in use" in done.stderr


def test_it_fails_without_a_gpu_or_without_pytorch(check):
    done = check(FAKE_GPUS="0")
    assert done.returncode == 1 and "PyTorch sees no GPU" in done.stderr
    done = check("--torch-python", "/absent/python", FAKE_GPUS="1")
    assert done.returncode == 1 and "set TORCH_PYTHON" in done.stderr
