"""Which native libraries a real rank has loaded after serving a request."""

import os
import subprocess
import sys

import psutil
import pytest

from harness.deployment import wait_for


def packages_loaded_by(pid):
    return {part for mapping in psutil.Process(pid).memory_maps() for part in mapping.path.split("/")[:-1]}


@pytest.mark.parametrize(("kernels", "expected"), [("tuned", {"llvmlite"}), ("plain", {"paddle"})])
def test_a_serving_rank_has_loaded_only_what_its_kernels_need(launch, kernels, expected):
    deployment = launch("--dp", 1, "--kernels", kernels)
    assert deployment.complete(max_tokens=4).json()["usage"]["completion_tokens"] == 4
    [rank] = deployment.ranks()
    assert packages_loaded_by(rank["pid"]) & {"paddle", "llvmlite", "llguidance", "tokenizers"} == expected
    manager = wait_for(lambda: deployment.ranks()[0]["cache_manager_pid"])
    wait_for(lambda: psutil.Process(manager).num_threads() > 1)  # it has started to serve
    assert packages_loaded_by(manager) & {"msgspec", "zmq", "numpy"} == {"msgspec"}


@pytest.mark.parametrize("kernels", ["tuned", "plain"])
def test_openmp_is_loaded_with_a_short_spin(model_folder, cache_dir, kernels):
    script = (
        "import pathlib, sys; from harness.engine import request, run, start_engine; "
        "engine = start_engine(pathlib.Path(sys.argv[1]), cache_dir=sys.argv[2], kernels=sys.argv[3]); "
        "run(engine, request(b'hello'))"
    )
    env = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    result = subprocess.run(
        [sys.executable, "-c", script, model_folder("llama"), cache_dir, kernels],
        env=env | {"OMP_DISPLAY_ENV": "verbose"},  # libgomp prints its settings when it is loaded
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    )
    assert "GOMP_SPINCOUNT = '4000'" in result.stderr
