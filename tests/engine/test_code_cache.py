import ctypes
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from fastdeploy_dp.engine.disk_cache import locked
from fastdeploy_dp.engine.kernels.cpu import jit
from fastdeploy_dp.engine.kernels.cpu.dsl import Code
from fastdeploy_dp.engine.kernels.cpu.jit import Kernel, host_target
from harness.deployment import ROOT
from harness.engine import start_engine


@pytest.fixture
def compilations(monkeypatch):
    seen, optimise = [], jit.optimise
    monkeypatch.setattr(jit, "optimise", lambda *arguments: seen.append(arguments) or optimise(*arguments))
    return seen


def adding_code(number):
    code = Code()
    pointer = code.pointer("i64")
    pointer[0] = pointer[0] + number
    return code


def run(folder, number=7, target=None):
    """Makes and runs a kernel that adds `number`."""
    cell = np.ones(1, np.int64)
    kernel = Kernel(adding_code, number, target=target or host_target(), cache_folder=folder)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(kernel.address)((ctypes.c_int64 * 1)(cell.ctypes.data))
    assert cell[0] == 1 + number


def test_of_many_ranks_starting_at_once_one_compiles(tmp_path, compilations):
    host_target()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, [tmp_path] * 8))
    run(tmp_path)
    assert len(compilations) == 1


def test_other_arguments_another_processor_or_another_llvm_is_compiled_anew(
    tmp_path, compilations, monkeypatch
):
    run(tmp_path)
    run(tmp_path, 8)
    run(tmp_path, target=replace(host_target(), cpu="", features=""))
    monkeypatch.setattr(jit.llvm, "llvm_version_info", (1, 0, 0))
    run(tmp_path)
    assert len(compilations) == 4


def test_a_warm_start_generates_no_source(model_folder, tmp_path, monkeypatch):
    start_engine(model_folder("qwen3"), cache_dir=str(tmp_path))
    generated, create = [], Code.__init__
    monkeypatch.setattr(Code, "__init__", lambda code: generated.append(code) or create(code))
    start_engine(model_folder("qwen3"), cache_dir=str(tmp_path))
    assert not generated


def test_an_edit_to_a_generators_file_is_compiled_anew(tmp_path):
    shutil.copytree(ROOT / "fastdeploy_dp", tmp_path / "fastdeploy_dp")
    script = (
        "from pathlib import Path; from fastdeploy_dp.engine.kernels.cpu import jit, rowwise; "
        "target = jit.host_target(); "
        "jit.Kernel(rowwise.add_code, target, 64, 1, target=target, cache_folder=Path('cache'))"
    )

    def entries_after_a_start():
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=120)
        return len(list(tmp_path.glob("cache/*.kernel")))

    assert [entries_after_a_start(), entries_after_a_start()] == [1, 1]
    with (tmp_path / "fastdeploy_dp/engine/kernels/cpu/dsl.py").open("a") as file:
        file.write("LARGEST_EXPONENT = 80.0\n")
    assert entries_after_a_start() == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: b"",
        lambda data, other: data[:-1],
        lambda data, other: data[:90] + bytes([data[90] ^ 1]) + data[91:],
        lambda data, other: other,
    ],
    ids=["empty", "cut short", "one bit", "another kernel"],
)
def test_a_damaged_entry_is_rebuilt(tmp_path, compilations, damage):
    run(tmp_path / "a")
    run(tmp_path / "b", 8)
    entry, other = sorted(tmp_path.glob("*/*.kernel"))
    entry.write_bytes(damage(entry.read_bytes(), other.read_bytes()))
    run(tmp_path / "a")
    run(tmp_path / "a")
    assert len(compilations) == 3


def test_kernels_work_without_a_usable_folder_and_past_a_stuck_rank(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    run(tmp_path / "file")
    monkeypatch.setattr(jit, "_LOCK_TIMEOUT", 0)
    with locked(tmp_path, lambda: False):
        run(tmp_path)
    assert not list(tmp_path.glob("*.kernel"))


def test_compiling_removes_what_no_start_has_used_for_a_month(tmp_path, compilations):
    for number in (1, 2):
        run(tmp_path, number)
    for entry in tmp_path.glob("*.kernel"):
        os.utime(entry, (1, 1))
    for number in (1, 3, 1):
        run(tmp_path, number)
    assert len(compilations) == 3
    assert len(list(tmp_path.glob("*.kernel"))) == 2
