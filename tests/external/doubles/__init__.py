"""Stand-ins for vLLM and FastDeploy: real processes that speak those engines' protocols over a toy model."""

import shlex
import sys
from pathlib import Path

HERE = Path(__file__).parent


def _script(path, search_path, *arguments):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = shlex.join([f"PYTHONPATH={search_path}", sys.executable, *map(str, arguments)])
    path.write_text(f'#!/bin/sh\nexec env TEST_OWN_PYTHONPATH="$PYTHONPATH" {command} "$@"\n')
    path.chmod(0o755)
    return path


def vllm_program(folder):
    """For `--engine vllm --engine-bin`."""
    return _script(Path(folder, "vllm"), HERE, HERE / "vllm_server.py")


def fastdeploy_python(folder, package=HERE / "fastdeploy_package"):
    """For `--engine fastdeploy --engine-bin`."""
    return _script(Path(folder, "python"), f"{HERE}:{package}")
