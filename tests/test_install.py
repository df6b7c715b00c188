"""The package as users get it: built into a wheel, and run outside the checkout."""

import os
import shutil
import subprocess
import sys

from harness.deployment import ROOT, wait_for


def test_the_wheel_serves_from_outside_the_checkout(tmp_path, tiny_model):
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "fastdeploy_dp", source / "fastdeploy_dp")
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    install = [
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        target,
        source,
    ]
    subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)

    def modules(root):
        return {file.relative_to(root) for file in root.glob("fastdeploy_dp/**/*.py")}

    assert modules(target) == modules(ROOT)
    env = {
        **os.environ,
        "PYTHONPATH": str(target),
        "XDG_STATE_HOME": str(tmp_path),
        "XDG_CACHE_HOME": str(tmp_path),
    }
    command = [target / "bin/fastdeploy-dp", "serve", "--model", tiny_model, "--dp", "1", "--port", "0"]
    output = tmp_path / "output"
    with output.open("w") as file, subprocess.Popen(command, cwd=tmp_path, env=env, stdout=file) as launcher:
        try:
            wait_for(lambda: "curl" in output.read_text() or launcher.poll() is not None)
            curl = output.read_text().strip().splitlines()[-1]
            assert '"assistant"' in subprocess.check_output(curl, shell=True, text=True)
        finally:
            launcher.terminate()
    assert launcher.returncode == 0
    assert list(tmp_path.glob("fastdeploy_dp/run-*/rank-0.log"))
