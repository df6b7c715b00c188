"""What shows that a silent engine works: changes in its /metrics, and compilers."""

import asyncio
import shutil
import time
from types import SimpleNamespace

import pytest

from fastdeploy_dp.external.client import EngineInfo
from fastdeploy_dp.external.control import ManagedEngine
from fastdeploy_dp.external.engines import ENGINE_ADAPTERS
from fastdeploy_dp.external.health import HealthMonitor
from fastdeploy_dp.external.launch import EngineCommand
from fastdeploy_dp.external.process import EngineProcess
from harness.deployment import free_port, wait_for


@pytest.mark.parametrize(
    ("kind", "metric", "without_new_requests", "with_new_requests"),
    [
        ("vllm", 'vllm:prompt_tokens_total{engine="0"}', True, True),
        ("vllm", 'vllm:kv_cache_usage_perc{engine="0"}', True, True),
        ("fastdeploy", "fastdeploy:generation_tokens_total", True, True),
        ("fastdeploy", "fastdeploy:gpu_cache_usage_perc", True, True),
        ("fastdeploy", "fastdeploy:prompt_tokens_total", False, False),
        ("command", 'sglang:generation_tokens_total{model_name="a b"}', True, True),
        ("command", "tgi_request_generated_tokens_sum", True, True),
        ("command", "sglang:prompt_tokens_total", True, False),
        ("command", "request_max_output_tokens_count", True, False),
        ("command", "http_requests_total", False, False),
    ],
)
def test_a_count_of_accepted_requests_is_not_progress(kind, metric, without_new_requests, with_new_requests):
    async def counts(last_post):
        engine, pages = ManagedEngine(EngineInfo("http://127.0.0.1:9"), ENGINE_ADAPTERS[kind].api), [1, 2]

        async def fetch_monitoring(path, timeout):
            return f"# HELP tokens\n{metric} {pages.pop(0)}.0\nuptime_seconds {len(pages)}\n"

        engine.fetch_monitoring, engine.last_post = fetch_monitoring, last_post
        monitor = HealthMonitor(engine, None, 0.08, None, lambda: False)
        assert not await monitor._counters_changed()
        return await monitor._counters_changed()

    now = time.monotonic()
    assert [asyncio.run(counts(sent)) for sent in (now - 30, now + 30)] == [
        without_new_requests,
        with_new_requests,
    ]


def test_a_compiler_counts_for_all_engines_of_its_group_and_for_no_other(tmp_path):
    def start(name, group_port, *command):
        plan = SimpleNamespace(engine_port=free_port(), group_port=group_port, pinned=False)
        return EngineProcess(EngineCommand([*command], {}, []), plan, tmp_path / name, log_output=False)

    (compiler := tmp_path / "cc1plus").symlink_to(shutil.which("sh"))
    member, replica = (
        start("member", port := free_port(), "sleep", "60"),
        start("replica", None, "sleep", "60"),
    )
    busy = start("busy", port, str(compiler), "-c", "while :; do :; done")
    try:
        wait_for(member.is_compiling)
        assert busy.is_compiling() and not replica.is_compiling()
    finally:
        for engine in (busy, member, replica):
            asyncio.run(engine.stop())
