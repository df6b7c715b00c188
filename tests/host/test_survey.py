import os
import sys

import pytest

from fastdeploy_dp import Config, ConfigError, StartupError, host
from fastdeploy_dp.config.plan import make_plan
from fastdeploy_dp.host import core_limits, memory_left, survey


def cgroup(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(f"{content}\n")
    return folder


@pytest.mark.parametrize(
    ("files", "limits"),
    [
        ({"cpu.max": "150000 100000"}, [2]),
        ({"cpu.max": "max 100000"}, []),
        ({"cpu.cfs_quota_us": 50000, "cpu.cfs_period_us": 100000}, [1]),
        ({"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000}, []),
        ({}, []),
    ],
)
def test_core_quota(tmp_path, files, limits):
    assert list(core_limits([cgroup(tmp_path, files)])) == limits


@pytest.mark.parametrize(
    ("files", "left"),
    [
        ({"memory.max": 1000, "memory.stat": "anon 300\nfile 600\nshmem 100"}, [600]),
        ({"memory.limit_in_bytes": 1000, "memory.stat": "cache 600\ntotal_rss 300"}, [700]),
        ({"memory.max": 1000, "memory.stat": "anon 1200"}, [0]),
        ({"memory.max": "max"}, []),
    ],
)
def test_memory_limit_counts_the_page_cache_as_free(tmp_path, files, left):
    assert list(memory_left([cgroup(tmp_path, files)])) == left


def test_the_tightest_group_sets_the_limits(tmp_path, monkeypatch):
    parent = cgroup(tmp_path, {"cpu.max": "100000 100000", "memory.max": 4096})
    child = cgroup(tmp_path / "child", {"cpu.max": "800000 100000", "memory.max": "max"})
    monkeypatch.setattr(host, "_own_cgroups", lambda: [child, parent])
    found = survey(accelerators=False)
    assert (found.core_quota, found.free_memory) == (1, 4096)
    assert set(map(int, found.cores)) == os.sched_getaffinity(0)


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(host, "AMD_DRIVER", tmp_path / "kfd")

    def install(program):
        (file := tmp_path / "nvidia-smi").write_text(f"#!{sys.executable}\n{program}\n")
        file.chmod(0o755)

    return install


@pytest.mark.usefixtures("nvidia_smi")
def test_no_driver_means_no_accelerators():
    assert survey().accelerators == () and survey().gpu_problem is None


def test_gpus_that_cannot_be_listed_are_not_taken_for_none(nvidia_smi, tmp_path, monkeypatch):
    nvidia_smi("raise SystemExit('Driver/library version mismatch')")
    with pytest.raises(ConfigError, match=r"version mismatch'; repair the driver.* or use --device cpu"):
        make_plan(Config(engine="vllm"), survey())
    assert "running on the CPU: nvidia-smi fails" in make_plan(Config(), survey()).notice
    assert make_plan(Config(engine="vllm", device="cpu"), survey()).notice is None
    (tmp_path / "kfd").touch()
    with pytest.raises(ConfigError, match="name them in HIP_VISIBLE_DEVICES"):
        make_plan(Config(engine="vllm"), survey())
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2,3")
    assert [rank.devices for rank in make_plan(Config(engine="vllm"), survey()).ranks] == [("2",), ("3",)]


def test_the_driver_is_asked_once(nvidia_smi, tmp_path):
    nvidia_smi(f"print(0); open('{tmp_path}/calls', 'a').write('x')")
    assert (
        survey().accelerators == survey().accelerators == ("0",) and (tmp_path / "calls").read_text() == "x"
    )


def test_the_sound_gpus_are_listed_although_one_has_fallen_off(nvidia_smi):
    nvidia_smi(r"print('0\nUnable to determine the device handle for GPU1\n2'); raise SystemExit(15)")
    assert survey().accelerators == ("0", "2")


@pytest.mark.parametrize(
    ("visible", "ids"),
    [("3, 1", ("3", "1")), ("GPU-ab12", ("GPU-ab12",)), ("", ()), ("-1", ()), ("0,-1,2", ("0",))],
)
def test_the_inherited_device_list_comes_first(nvidia_smi, monkeypatch, visible, ids):
    nvidia_smi("print(7)")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert survey().accelerators == ids


def test_a_hanging_query_is_given_up(nvidia_smi, monkeypatch):
    nvidia_smi("import signal; signal.pause()")
    monkeypatch.setattr(host, "DEVICE_QUERY_TIMEOUT", 0.2)
    with pytest.raises(StartupError, match="nvidia-smi gave no answer"):
        survey()
    assert survey(accelerators=False).accelerators == ()
