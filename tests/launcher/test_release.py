import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_dp import Config, StartupError
from fastdeploy_dp.cache_sizes import RANK_HEAP_BYTES
from fastdeploy_dp.checkpoint.model_spec import read_spec
from fastdeploy_dp.config.plan import Host, make_plan
from fastdeploy_dp.ipc.cluster import Changes
from fastdeploy_dp.launcher.release import Resize, build_release, make_release, resize_release


def plan_for(model, ranks):
    return make_plan(Config(model=str(model), dp=ranks, device="cpu"), Host("host", ("0",), 1, 0, (), False))


def first_release(model, free_memory):
    return make_release(
        Config(model=str(model), dp=1, device="cpu"), model, plan_for(model, 1), free_memory, Changes()
    )


@given(st.integers(2 << 30, 8 << 30), st.lists(st.integers(1, 3), min_size=1, max_size=5))
def test_scaling_up_step_by_step_never_promises_more_memory_than_is_free(tiny_model, free, steps):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fastdeploy_dp.cache_sizes.MAX_DEFAULT_KV_TOKENS", 1 << 60)
        release = first_release(tiny_model, free)
        for added in steps:
            before = release.cache_sizes
            try:
                release = resize_release(release, plan_for(tiny_model, len(before) + added).ranks, free)
            except StartupError as error:
                assert "restart --rolling" in str(error)
                break
            assert before.items() < release.cache_sizes.items()
    tokens, ranks = sum(map(sum, release.cache_sizes.values())), len(release.cache_sizes)
    assert tokens * read_spec(tiny_model).kv_bytes_per_token + ranks * RANK_HEAP_BYTES <= free


def test_one_rank_at_a_time_reaches_four(tiny_model):
    release = first_release(tiny_model, 8 << 30)
    for count in (2, 3, 4):
        release = resize_release(release, plans := plan_for(tiny_model, count).ranks, 8 << 30)
    assert all(cfg.kv_cache_tokens >= cfg.max_model_len for cfg in map(release.cfg_for, plans))


def test_an_unforeseen_failure_to_prepare_a_model_is_answered_and_logged(monkeypatch):
    def fail(*_):
        raise OSError("stale file handle")

    monkeypatch.setattr("fastdeploy_dp.launcher.release.resize_release", fail)
    log = []
    result = asyncio.run(build_release(Resize(None, (), 0), None, None, log.append, log.append))
    assert "stale file handle" in result.message
    assert "Traceback" in log[0]
