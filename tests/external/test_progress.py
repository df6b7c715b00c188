"""Which changes in an engine's /metrics show that its model works."""

import asyncio
import time

import pytest

from fastdeploy_dp.external.client import EngineClient
from fastdeploy_dp.external.engines import ENGINE_ADAPTERS
from fastdeploy_dp.external.health import HealthMonitor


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
        engine, pages = EngineClient("http://127.0.0.1:9", None, ENGINE_ADAPTERS[kind]), [1, 2]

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
