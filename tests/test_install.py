"""The package as users get it: built into a wheel, and run outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from harness.deployment import ROOT, wait_for
from tests.external.doubles import vllm_program

BUILTIN_ENGINE = {"paddlepaddle", "llvmlite"}

pytestmark = pytest.mark.slow


def copy_source(source):
    """Without git's history, as in the image or a downloaded archive."""
    shutil.copytree(ROOT / "fastdeploy_dp", source / "fastdeploy_dp", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    return source


def install(tmp_path, target, **env):
    """Installs the package without its dependencies, and returns its metadata."""
    source = copy_source(tmp_path / "source")
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    command = [sys.executable, "-m", "pip", "install", *offline, "--target", target, source]
    env = {**os.environ, "FD_DP_SUPERVISOR_ONLY": "", **env}
    subprocess.run(command, check=True, capture_output=True, env=env)
    (installed,) = metadata.distributions(path=[str(target)])
    return installed


def dependencies(distribution, extras=()):
    """All that pip would install for it, by name, as they are installed here."""
    found = {}
    for needed in map(Requirement, distribution.requires or ()):
        if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            other = metadata.distribution(needed.name)
            found |= {other.name: other} | dependencies(other, needed.extras)
    return found


def environment(tmp_path, **more):
    folders = dict.fromkeys(["XDG_STATE_HOME", "XDG_CACHE_HOME", "TEST_FAULTS"], str(tmp_path))
    return {**os.environ, "PYTHONPATH": "", **folders, **more}


def assert_serves(tmp_path, program, flags, env):
    command = [*program, "serve", *flags, "--dp", "1", "--port", "0"]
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


def test_each_build_has_its_own_version_with_or_without_git(tmp_path):
    source = copy_source(tmp_path)

    def run(*command):
        return subprocess.run(command, cwd=source, check=True, capture_output=True, text=True).stdout

    def edit():
        with (source / "fastdeploy_dp/errors.py").open("a") as file:
            file.write("# changed\n")

    def commit():
        run("git", "add", ".")
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Change it")

    def version():
        return Version(run(sys.executable, "setup.py", "--version").split()[-1])

    without_git = version()
    run("git", "init")
    commit()
    first = version()
    edit()
    edited = version()
    commit()
    assert Version("0.1.0") < without_git < first < edited < version()
    run("git", "tag", "v0.2.0")
    assert version() == Version("0.2.0")


def test_the_wheel_serves_from_outside_the_checkout(tmp_path, tiny_model):
    target = tmp_path / "installed"
    assert dependencies(installed := install(tmp_path, target)).keys() >= BUILTIN_ENGINE

    def modules(root):
        return {file.relative_to(root) for file in root.glob("fastdeploy_dp/**/*.py")}

    assert modules(target) == modules(ROOT)
    env = environment(tmp_path, PYTHONPATH=str(target))
    said = subprocess.check_output([target / "bin/fastdeploy-dp", "--version"], env=env, text=True)
    assert said == f"fastdeploy-dp {installed.version}\n"
    assert_serves(tmp_path, [target / "bin/fastdeploy-dp"], ["--model", tiny_model], env)


def test_the_supervisor_alone_is_small_and_serves_an_external_engine(tmp_path, tiny_model):
    """Its environment has links to the dependencies that it declares, and can import nothing else."""
    venv.create(folder := tmp_path / "venv", symlinks=True)
    target = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    needed = dependencies(install(tmp_path, target, FD_DP_SUPERVISOR_ONLY="1"))
    assert not needed.keys() & BUILTIN_ENGINE
    files = [file for each in needed.values() for file in each.files if file.locate().exists()]
    assert sum(file.locate().stat().st_size for file in files) < 270e6  # 300 MB with pip and this package
    for name in {file.parts[0] for file in files} - {"..", "__pycache__"}:
        (target / name).symlink_to(Path(sysconfig.get_path("purelib"), name))

    program, env = [folder / "bin/python", target / "bin/fastdeploy-dp"], environment(tmp_path)
    engine = ["--engine", "vllm", "--engine-bin", vllm_program(tmp_path)]
    assert_serves(tmp_path, program, ["--model", tiny_model, *engine], env)

    command = [*program, "serve", "--model", "not/fetched", "--port", "0"]
    refused = subprocess.run(command, env=env | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert refused.returncode == 1 and "fetching" not in refused.stdout
    assert f"`{program[0]} -m pip install paddlepaddle llvmlite`" in refused.stderr


def test_a_choice_of_install_that_is_neither_true_nor_false_is_refused(tmp_path):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        install(tmp_path, tmp_path / "installed", FD_DP_SUPERVISOR_ONLY="maybe")
    assert b"FD_DP_SUPERVISOR_ONLY: expected true or false" in failure.value.stderr
