"""Which real engine the tests run on: llama-server, unless `make test-vllm` or the like names another."""

import os
import shutil

from tests.needs import needs

NAME = os.environ.get("TEST_ENGINE", "llama")
START = 900  # seconds
VLLM_ARGUMENTS = ["--enforce-eager", "--dtype", "float32", "--no-enable-prefix-caching"]
VLLM_ENV = {"VLLM_CPU_KVCACHE_SPACE": "1", "DO_NOT_TRACK": "1"}


def program():
    usual = {"llama": "llama-server", "vllm": "vllm", "fastdeploy": "python3"}[NAME]
    how = "`micromamba create -p DIR -c conda-forge 'llama.cpp=*=cpu*'`, then put DIR/bin on PATH"
    found = shutil.which(os.environ.get("TEST_ENGINE_BIN") or usual)
    return os.path.abspath(needs(found, f"needs {usual}; get llama-server with {how}"))


def start(launch, *flags, **options):
    deployment = launch(*flags, wait=False, **options)
    if NAME != "llama":
        deployment.expected_exceptions.append("")  # a Python engine that is killed may raise anything
    return deployment.wait_ready(START)
