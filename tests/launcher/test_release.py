import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_dp import Config, StartupError
from fastdeploy_dp.checkpoint.model_spec import read_spec
from fastdeploy_dp.config.devices import Host
from fastdeploy_dp.config.plan import make_plan
from fastdeploy_dp.host.memory import RANK_HEAP_BYTES
from fastdeploy_dp.launcher import release_builder
from fastdeploy_dp.launcher.actions import ResizeRelease
from fastdeploy_dp.launcher.release import make_release, resize_release


def first_release(model, free_memory):
    cfg, host = Config(model=str(model), dp=1, device="cpu"), Host("host", ("0",), 1, free_memory, (), False)
    return make_release(cfg, model, make_plan(cfg, host), free_memory)


@given(st.integers(2 << 30, 8 << 30), st.lists(st.integers(1, 3), min_size=1, max_size=5))
def test_scaling_up_step_by_step_never_promises_more_memory_than_is_free(tiny_model, free, steps):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fastdeploy_dp.host.memory.MAX_DEFAULT_KV_TOKENS", 1 << 60)
        release = first_release(tiny_model, free)
        running = [release.rank_cfg]
        for added in steps:
            try:
                resized = resize_release(release, "cpu", added, running, free)
            except StartupError as error:
                assert "restart --rolling" in str(error)
                break
            assert resized.version == release.version
            running += [resized.rank_cfg] * added
    tokens = sum(cfg.kv_cache_tokens + cfg.host_cache_tokens for cfg in running)
    assert tokens * read_spec(tiny_model).kv_bytes_per_token + len(running) * RANK_HEAP_BYTES <= free


def test_one_rank_at_a_time_reaches_four(tiny_model):
    release = first_release(tiny_model, 8 << 30)
    running = [release.rank_cfg]
    for _ in range(3):
        running.append(resize_release(release, "cpu", 1, running, 8 << 30).rank_cfg)
    assert all(cfg.kv_cache_tokens >= cfg.max_model_len for cfg in running)


def test_an_unforeseen_failure_to_prepare_a_model_is_answered_and_logged(monkeypatch):
    def fail(*_):
        raise OSError("stale file handle")

    monkeypatch.setattr(release_builder, "resize_release", fail)
    request = ResizeRelease("1", None, (SimpleNamespace(device="cpu"),), (), 1.0)
    node, log = SimpleNamespace(host=SimpleNamespace(free_memory=0)), []
    result = asyncio.run(release_builder.build_release(request, node, None, log.append, log.append))
    assert "stale file handle" in result.message
    assert "Traceback" in log[0]
