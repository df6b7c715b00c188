import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fastdeploy_dp.checkpoint.model_spec import read_spec
from fastdeploy_dp.engine.disk_cache import WeightCache, default_cache_dir
from fastdeploy_dp.engine.kernels.cpu.jit import host_target
from fastdeploy_dp.engine.kernels.cpu.tiles import PanelPacking
from fastdeploy_dp.engine.weights import Matrix, Weights
from fastdeploy_dp.errors import StartupError
from harness.tiny_models import write_tiny_model


def load(root, on_progress=lambda: None):
    """Whether this call had to pack the weights."""
    phases, folder, packing = [], root / "model", PanelPacking(host_target())
    matrices = Weights(folder, read_spec(folder)).matrices
    packed = WeightCache(root / "cache", folder, phases.append, on_progress).load(matrices, packing)
    for name, matrix in matrices.items():
        assert np.array_equal(packed[name], packing.pack(matrix))
        assert not packed[name].flags.writeable
    return "packing weights" in phases


def files(root):
    return [path for path in (root / "cache").rglob("*") if path.is_file() and path.name != "lock"]


@pytest.fixture
def root(tmp_path):
    write_tiny_model(tmp_path / "model")
    return tmp_path


def test_of_many_ranks_starting_at_once_one_packs(root):
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(load, [root] * 8)) == 1
    assert not load(root)
    assert len(files(root)) == 1


@pytest.mark.parametrize("int8", [False, True])
def test_packing_needs_far_less_memory_than_the_largest_matrix(root, int8):
    matrix, cache = (
        Matrix((np.ones((1 << 17, 256), np.uint16),)),
        WeightCache(root, root / "model", print, bool),
    )
    tracemalloc.start()
    try:
        cache.load({"head": matrix}, PanelPacking(host_target(), int8))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < matrix.parts[0].nbytes / 8


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("reordered", [False, True])
def test_packing_in_slices_equals_packing_at_once(root, int8, reordered):
    random, packing = np.random.default_rng(0), PanelPacking(host_target(), int8)
    sizes = {700: np.float16, 30: np.float32, 901: np.float16}
    parts = tuple(random.standard_normal((size, 20)).astype(dtype) for size, dtype in sizes.items())
    matrix = Matrix(parts, random.permutation(sum(sizes)) if reordered else None)
    phases = []
    for _ in range(2):
        packed = WeightCache(root, root / "model", phases.append, bool).load({"m": matrix}, packing)
        assert np.array_equal(packed["m"], packing.pack(matrix))
    assert phases == ["packing weights"]


def test_new_weights_replace_the_stale_file(root):
    load(root)
    write_tiny_model(root / "model", seed=1)
    os.utime(root / "model" / "model.safetensors", (1, 1))
    assert load(root)
    assert len(files(root)) == 1


def test_packing_removes_what_no_start_has_used_for_a_month(root):
    def use(name):
        folder = root / name
        if not folder.exists():
            write_tiny_model(folder)
        matrices = Weights(folder, read_spec(folder)).matrices
        WeightCache(root / "cache", folder, print, lambda: None).load(matrices, PanelPacking(host_target()))

    use("forgotten")
    [forgotten] = files(root)
    use("in use")
    for file in files(root):
        os.utime(file, (1, 1))
    use("in use")
    load(root)
    assert len(files(root)) == 2
    assert not forgotten.exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:10] + b"\xff" * 20 + data[30:],
        lambda data: data.replace(b'"shape": [', b'"shape":[[', 1),
        lambda data: data[:-9000] + bytes(4096) + data[-9000 + 4096 :],
    ],
    ids=["empty", "cut short", "header", "shape", "a page of zeros"],
)
def test_a_damaged_file_is_rebuilt(root, damage):
    load(root)
    [file] = files(root)
    file.write_bytes(damage(file.read_bytes()))
    assert load(root)


def test_a_rank_killed_while_packing_leaves_neither_a_file_nor_the_lock(root):
    try:
        os.close(os.open(root, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("this file system has no unnamed files")
    script = (
        "import pathlib, signal, sys; from tests.engine.test_weight_cache import load; "
        "load(pathlib.Path(sys.argv[1]), lambda: signal.raise_signal(signal.SIGKILL))"
    )
    assert subprocess.run([sys.executable, "-c", script, root], timeout=60).returncode == -signal.SIGKILL
    assert files(root) == []
    assert load(root)


def test_without_unnamed_files_the_next_start_clears_an_unfinished_one(root, monkeypatch):
    monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # what an old kernel makes of the flag
    with pytest.raises(ZeroDivisionError):
        load(root, lambda: 1 / 0)
    assert load(root)
    assert not load(root)
    assert len(files(root)) == 1


def test_a_full_disk_is_named_before_anything_is_written(root, monkeypatch):
    usage = shutil.disk_usage(root)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(StartupError, match=r"packing the weights needs .* --cache-dir"):
        load(root)
    assert files(root) == []


def test_an_unusable_cache_folder_is_named(root):
    (root / "cache").touch()
    with pytest.raises(StartupError, match="--cache-dir"):
        load(root)


def test_the_default_folder_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert default_cache_dir() == tmp_path / "fastdeploy_dp"
