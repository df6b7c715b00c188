"""Keeps Ray, RunPod and SageMaker's package on loopback; by default the first two dial outside addresses.

Import them only in a child that has the environment which `loopback_only` yields. For a trial by hand:
`python -m tests.loopback_only COMMAND...`.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.needs import needs

_CLONE_NEWNET = 0x40000000
_DROPPED = ("RAY_", "RUNPOD_", "SAGEMAKER_", "AWS_", "FD_", "XDG_", "CUDA_VISIBLE_DEVICES")


@contextmanager
def loopback_only():
    """Moves this thread, with the threads and processes that it starts, to a network of its own.

    Yields the environment for those processes. RunPod's four URLs are the caller's to add.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    with (
        open("/proc/thread-self/ns/net") as outside,
        # Short, since Ray makes sockets far below it.
        tempfile.TemporaryDirectory(prefix="lo", dir="/tmp", ignore_cleanup_errors=True) as home,
    ):
        needs(libc.unshare(_CLONE_NEWNET) == 0, "a network namespace needs root")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            assert _links_up() == ["lo"]
            yield _environment(Path(home))
        finally:
            assert libc.setns(outside.fileno(), _CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())


def is_confined():
    """Whether this process was started with the network and environment of `loopback_only`."""
    return _links_up() == ["lo"] and (Path.home() / "ray_bootstrap_config.yaml").exists()


def _links_up():
    return [name for name, link in psutil.net_if_stats().items() if link.isup]


def _environment(home):
    # Without this file Ray's head asks three clouds' metadata services which of them it is in.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_DROPPED) and not name.lower().endswith("_proxy")
    }
    return {
        "HF_HOME": str(Path.home() / ".cache/huggingface"),
        **kept,
        "HOME": str(home),
        "HF_HUB_OFFLINE": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_OVERRIDE_RESOURCES": '{"TPU": 0}',  # looking for TPUs can query a cloud's metadata
        "RAY_TMPDIR": str(home),
        "RUNPOD_SKIP_AUTO_SYSTEM_CHECKS": "true",
        "RUNPOD_SKIP_GPU_CHECK": "true",
        "STANDARD_AUTO_INSTALL_REQ": "false",
        "SAGEMAKER_MODEL_PATH": str(home / "model"),
        "SAGEMAKER_SESSIONS_PATH": str(home / "sessions"),
        "AWS_EC2_METADATA_DISABLED": "true",
    }


if __name__ == "__main__":
    with loopback_only() as env:
        sys.exit(subprocess.run(sys.argv[1:], env=env).returncode)
